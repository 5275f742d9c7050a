"""`opledger validate`."""

import typer

commands = typer.Typer()
