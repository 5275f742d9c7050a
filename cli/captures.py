"""`opledger check` and `opledger import`."""

import re
from pathlib import Path
from typing import Annotated

import typer

from opledger.cli.options import DEFAULT_STORE, JsonOption, StackOption, StoreOption
from opledger.cli.output import out, print_findings, print_json, print_table, report_findings
from opledger.core.errors import InputError
from opledger.core.stack import Stack

_CAPTURE = "A PROF_ or torch_npu.profiler directory, a parent of several, or one kernel CSV or database file."

commands = typer.Typer()


@commands.command()
def check(
    path: Annotated[Path, typer.Argument(metavar="PATH", help=_CAPTURE)],
    expect: Annotated[
        str | None,
        typer.Option(metavar="NAME|FILE", help="operator, communication, communication-full, or a profile of yours."),
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="A parameter of the profile, such as ranks=8 or chip=A3."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Check a profiler capture: that it is whole, holds real kernels, and has what a profile expects."""
    from opledger.collectors.captures.checks import check_capture

    report_findings(check_capture(path, expect, dict(map(_setting, settings or ()))), as_json)


@commands.command("import")
def import_(
    path: Annotated[Path, typer.Argument(metavar="PATH", help=f"{_CAPTURE} Or a directory with op_mapping.yaml.")],
    stack: StackOption,
    store: StoreOption = DEFAULT_STORE,
    grid: Annotated[
        str | None,
        typer.Option(metavar="N,N", help="The device grid, for the tiers of collectives. Known for Atlas 800 A2, A3."),
    ] = None,
    world_size: Annotated[
        int | None,
        typer.Option(min=1, max=2**20, metavar="N", help="The ranks in the profiled job, if the capture does not say."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Record a profiler capture in the ledger, or adopt an existing database."""
    from opledger.simulators.tensorcast.mapping.generate import FILE_NAME
    from opledger.storage.location import store_at
    from opledger.tasks.importing.capture import CaptureImport, import_capture
    from opledger.tasks.importing.database import Adoption, import_database

    named, axes, opened = Stack.parse(stack), _grid(grid) if grid else None, store_at(store)
    # A stack's own directory, its mapping, or the root of a tree of databases.
    candidates = (path.parent if path.name == FILE_NAME else path, path / str(named))
    database = next((directory for directory in candidates if (directory / FILE_NAME).is_file()), None)
    result: Adoption | CaptureImport = (
        import_database(opened, named, database, axes)
        if database
        else import_capture(opened, named, path, axes, world_size)
    )
    if as_json:
        print_json({"ok": True, **result.to_json()})
        return
    print_findings(result.findings, per_check=5)
    for line in result.summary():
        out.print(line)
    if result.unpublishable:
        rows = ((f"{count:,}", reason) for reason, count in result.unpublishable.most_common())
        print_table(("rows" if database else "kernels", "kept in the ledger but not published, because"), rows)
    if result.cases["ok"]:
        out.print("run `opledger publish` to regenerate the database")


def _setting(text: str) -> tuple[str, str]:
    name, _, value = (part.strip() for part in text.partition("="))
    if not (name and value):
        raise InputError(f"--set {text}: write NAME=VALUE, such as ranks=8")
    return name, value


def _grid(text: str) -> tuple[int, ...]:
    sizes = re.split(r"\s*[,x ]\s*", text.strip("[] "))
    if not all(re.fullmatch(r"[1-9][0-9]{0,5}", size) for size in sizes):
        raise InputError(f"--grid {text}: write the sizes of the axes, outermost first, such as 48,8,2")
    return tuple(map(int, sizes))
