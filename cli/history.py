"""`opledger accept`."""

import typer

commands = typer.Typer()
