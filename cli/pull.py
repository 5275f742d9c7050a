"""`opledger pull`."""

import typer

commands = typer.Typer()
