"""`opledger check` and `opledger import`."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from opledger.cli.options import DEFAULT_STORE, JsonOption, StackOption, StoreOption
from opledger.cli.output import out, print_findings, print_json, print_table, report_findings
from opledger.core.errors import InputError
from opledger.core.stack import Stack

if TYPE_CHECKING:
    from opledger.tasks.import_capture import ImportResult

CaptureArgument = Annotated[
    Path,
    typer.Argument(
        metavar="PATH",
        help="A PROF_ or torch_npu.profiler directory, a parent of several, or one kernel CSV or database file.",
    ),
]

commands = typer.Typer()


@commands.command()
def check(
    path: CaptureArgument,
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
    path: CaptureArgument,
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
    """Record a profiler capture in the ledger."""
    from opledger.storage.store import Store
    from opledger.tasks.import_capture import import_capture

    result = import_capture(Store.at(store), Stack.parse(stack), path, _grid(grid) if grid else None, world_size)
    if as_json:
        print_json({"ok": True, **result.to_json()})
    else:
        _print_import(result)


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


def _print_import(result: "ImportResult") -> None:
    print_findings(result.findings, per_check=5)
    for capture in result.already_imported:
        out.print(f"already imported: {capture}")
    if not result.run_id:
        return
    out.print(
        f"imported {result.kernels:,} kernels ({result.total_us:,.3f} us) as {result.cases.total():,} cases, "
        f"of which {result.cases['ok']:,} can be published (run {result.run_id})"
    )
    if result.unpublishable:
        rows = ((f"{count:,}", reason) for reason, count in result.unpublishable.most_common())
        print_table(("kernels", "kept in the ledger but not published, because"), rows)
    if result.cases["ok"]:
        out.print("run `opledger publish` to regenerate the database")
