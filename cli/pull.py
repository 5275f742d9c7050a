"""`opledger pull`."""

from pathlib import Path
from typing import Annotated

import typer

from opledger.cli.options import DEFAULT_STORE, JsonOption, StackOption, StoreOption
from opledger.cli.output import log, out, print_json
from opledger.core.stack import Stack

commands = typer.Typer()


@commands.command()
def pull(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty directory, or one pulled before.")],
    stack: StackOption,
    snapshot: Annotated[str | None, typer.Option(metavar="ID", help="Default: the current one.")] = None,
    store: StoreOption = DEFAULT_STORE,
    as_json: JsonOption = False,
) -> None:
    """Copy a stack's database to this host, verified, and print the path for the simulator."""
    from opledger.tasks.publishing import pull as pulling

    parsed = Stack.parse(stack)
    pulled = pulling.pull(store, parsed, directory, snapshot)
    if as_json:
        print_json({"ok": True, "stack": str(parsed), **vars(pulled), "database": str(pulled.database)})
    else:
        log.print(f"snapshot {pulled.snapshot}: {pulled.files} files {'pulled' if pulled.changed else 'up to date'}")
        out.print(str(pulled.database))
