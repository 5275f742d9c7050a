"""`opledger check` and `opledger import`."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from opledger.cli.options import DEFAULT_STORE, JsonOption, StoreOption, parsed
from opledger.cli.output import out, print_findings, print_json, print_table, report_findings
from opledger.core.errors import InputError
from opledger.core.finding import Finding
from opledger.core.stack import Stack, stacks_like
from opledger.core.topology import MAX_RANKS, require_bounded

if TYPE_CHECKING:
    from opledger.core.hardware import Peak

_CAPTURE = "A PROF_ or torch_npu.profiler directory, a parent of several, or one kernel CSV or database file."
_IMPORTED = "A capture as for `check`, a directory with op_mapping.yaml, a log, or a directory of logs."
_SHOWN_REASONS = 20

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
    path: Annotated[Path, typer.Argument(metavar="PATH", help=_IMPORTED)],
    stack: Annotated[str, typer.Option("--stack", metavar="STACK", help="DEVICE/framework/version, in full.")],
    store: StoreOption = DEFAULT_STORE,
    grid: Annotated[
        str | None,
        typer.Option(metavar="N,N", help="The device grid, for the tiers of collectives. Known for Atlas 800 A2, A3."),
    ] = None,
    world_size: Annotated[
        int | None,
        typer.Option(min=1, max=MAX_RANKS, metavar="N", help="The ranks in the job, if the file does not say."),
    ] = None,
    operator: Annotated[
        str | None, typer.Option(metavar="NAME", help="A log's collective, such as all_reduce, if it does not say.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A configuration that has the stack's `peak`.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Record a profiler capture, an existing database, or a log of nccl-tests or hccl_test in the ledger."""
    from opledger.storage.ledger import stacks
    from opledger.storage.location import store_at
    from opledger.tasks.importing.capture import CaptureImport
    from opledger.tasks.importing.sources import import_path

    opened, axes = store_at(store), parsed("--grid", grid or None, _grid)
    named, doubts = _destination(stack, stacks(opened))
    result = import_path(opened, named, path, axes, world_size, operator, _peak(config, named))
    result.findings.extend(doubts)
    if as_json:
        print_json({"ok": True, **result.to_json()})
        return
    print_findings(result.findings, per_check=5)
    for line in result.summary():
        out.print(line)
    if reasons := result.unpublishable.most_common():
        rows = [(f"{count:,}", reason) for reason, count in reasons[:_SHOWN_REASONS]]
        if rest := reasons[_SHOWN_REASONS:]:
            rows.append((f"{sum(count for _, count in rest):,}", "other reasons, which --json lists"))
        counted = "kernels" if isinstance(result, CaptureImport) else "rows"
        print_table((counted, "kept in the ledger but not published, because"), rows)
    if result.cases["ok"]:
        out.print("run `opledger publish` to regenerate the database")


def _destination(text: str, known: list[Stack]) -> tuple[Stack, list[Finding]]:
    """The stack to file under. A part of a name is never completed, since the rows may be of a device that is new."""
    like = " or ".join(stacks_like(text, known))
    try:
        stack = Stack.parse(text)
    except InputError as error:
        raise InputError(f"an import needs the stack's whole name; did you mean {like}?") if like else error from None
    message = f"is a new stack; if you meant {like}, retract this import and give that name"
    return stack, [Finding("stack", "warning", message, str(stack))] if like and stack not in known else []


def _peak(config: Path | None, stack: Stack) -> "Peak | None":
    if config is None:
        return None
    from opledger.tasks.config import Configuration

    targets = [each for each in Configuration.load(config).select(None, str(stack)) if each.cluster.stack == str(stack)]
    if not targets:
        raise InputError(f"no cluster of {config} has the stack {stack}; give its whole name")
    return next(filter(None, (target.peak for target in targets)), None)


def _setting(text: str) -> tuple[str, str]:
    name, _, value = (part.strip() for part in text.partition("="))
    if not (name and value):
        raise InputError(f"--set {text}: write NAME=VALUE, such as ranks=8")
    return name, value


def _grid(text: str) -> tuple[int, ...]:
    sizes = re.split(r"\s*[,x ]\s*", text.strip("[] "))
    if not all(re.fullmatch(r"[1-9][0-9]{0,5}", size) for size in sizes):
        raise ValueError(f"{text!r} is not a grid; write the sizes of the axes, outermost first, such as 48,8,2")
    require_bounded(grid := tuple(map(int, sizes)))
    return grid
