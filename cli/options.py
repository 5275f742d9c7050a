"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

DEFAULT_STORE = "./opledger-store"

StoreOption = Annotated[str, typer.Option("--store", metavar="DIR|URL", help="The store.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]
StackOption = Annotated[str, typer.Option("--stack", metavar="STACK", help="DEVICE/framework/version.")]
ConfigOption = Annotated[Path | None, typer.Option("--config", metavar="FILE", help="The clusters and settings.")]
