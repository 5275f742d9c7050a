"""`opledger diff`, `report` and `query`."""

import typer

commands = typer.Typer()
