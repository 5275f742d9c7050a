"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

DEFAULT_STORE = "./opledger-store"

StoreOption = Annotated[str, typer.Option("--store", metavar="DIR|URL", help="The store.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]
StackOption = Annotated[str, typer.Option("--stack", metavar="STACK", help="DEVICE/framework/version.")]
ConfigOption = Annotated[Path | None, typer.Option("--config", metavar="FILE", help="The clusters and settings.")]
ClusterOption = Annotated[str | None, typer.Option("--cluster", metavar="NAME", help="One of the configured clusters.")]
AnyStackOption = Annotated[str | None, typer.Option("--stack", metavar="STACK", help="DEVICE/framework/version.")]
SuitesOption = Annotated[
    list[str] | None,
    typer.Option("--suite", metavar="NAME|FILE", help="A suite, or a database to measure again. Default: quick."),
]
TracesOption = Annotated[
    list[str] | None, typer.Option("--trace", metavar="FILE", help="A simulator trace. May be repeated.")
]
OperatorsOption = Annotated[
    list[str] | None, typer.Option("--operator", metavar="KERNEL", help="Only this kernel. May be repeated.")
]
