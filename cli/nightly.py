"""`opledger init`, `deploy` and `serve`."""

import typer

commands = typer.Typer()
