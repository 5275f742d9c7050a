"""`opledger diff` and `report`."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from opledger.cli.options import DEFAULT_STORE, AnyStackOption, JsonOption, StoreOption, TracesOption
from opledger.cli.output import out, print_json, print_table
from opledger.core.errors import InputError

if TYPE_CHECKING:
    from opledger.tasks.comparing.diff import Diff

commands = typer.Typer()

_SIDE = "A directory, a snapshot, a stack, or SNAPSHOT:STACK."


@commands.command()
def diff(
    old: Annotated[str, typer.Argument(metavar="[OLD]", help=_SIDE)] = "previous",
    new: Annotated[str, typer.Argument(metavar="[NEW]", help=_SIDE)] = "current",
    stack: AnyStackOption = None,
    trace: TracesOption = None,
    min_change: Annotated[
        str | None, typer.Option(metavar="PERCENT", help="Smaller changes are noise. Default: 5%, or --fail-above.")
    ] = None,
    fail_above: Annotated[
        str | None, typer.Option(metavar="PERCENT", help="Exit with 1 if a row, or the traces, got this much slower.")
    ] = None,
    fail_on_lost: Annotated[bool, typer.Option("--fail-on-lost", help="Exit with 1 if rows were lost.")] = False,
    top: Annotated[int, typer.Option(metavar="N", min=1, help="How many lines of each list to print.")] = 10,
    store: StoreOption = DEFAULT_STORE,
    as_json: JsonOption = False,
) -> None:
    """Compare two snapshots, stacks or database directories."""
    from opledger.simulators.tensorcast.lookup.tables import Tables
    from opledger.simulators.tensorcast.traces import read_trace
    from opledger.storage.location import store_at
    from opledger.tasks.comparing.diff import MIN_CHANGE, compare, failures
    from opledger.tasks.comparing.diff_sides import pairs, side_named

    threshold = None if fail_above is None else _fraction("--fail-above", fail_above)
    floor = MIN_CHANGE if threshold is None else min(MIN_CHANGE, threshold)
    floor = floor if min_change is None else _fraction("--min-change", min_change)
    traces = [read_trace(path) for path in trace or ()]
    opened = store_at(store)
    sides = [side_named(text, opened) for text in (old, new)]
    before, after = (side.narrowed(stack) if stack else side for side in sides)
    diffs = [
        compare(
            Tables(before.stacks[first]) if first else None,
            Tables(after.stacks[second]) if second else None,
            (before.describe(first), after.describe(second)),
            traces,
            floor,
        )
        for first, second in pairs(before, after)
    ]
    failed = [f"{each.new}: {reason}" for each in diffs for reason in failures(each, threshold, fail_on_lost)]
    if as_json:
        print_json({"ok": not failed, "failures": failed, "diffs": [each.to_json() for each in diffs]})
    else:
        for each in diffs:
            _print_diff(each, top)
        for reason in failed:
            out.print(f"failed: {reason}", style="red")
    raise typer.Exit(1 if failed else 0)


def _fraction(option: str, text: str) -> float:
    # The percent sign is required, because a bare 0.1 could mean 10% or 0.1%.
    if not re.fullmatch(r"\d{1,6}(\.\d+)?\s*%", text.strip()):
        raise InputError(f"{option} {text}: write a percentage with its sign, such as 10%")
    return float(text.strip().rstrip("%")) / 100


def _print_diff(diff: "Diff", top: int) -> None:
    def effect(microseconds: float | None) -> list[str]:
        return [f"{microseconds:+,.1f}" if microseconds else ""] if diff.trace else []

    def listed(heading: str, lines: list[str]) -> None:
        if lines:
            more = [f"and {len(lines) - top:,} more; --json lists them"] * (len(lines) > top)
            out.print("\n  ".join([f"\n{heading}:", *lines[:top], *more]))

    out.print(f"old: {diff.old}\nnew: {diff.new}")
    out.print(f"rows: {', '.join(f'{count:,} {name}' for name, count in diff.totals.items())}")
    if trace := diff.trace:
        out.print(
            f"traces: {trace.old_us:,.1f} us -> {trace.new_us:,.1f} us, {trace.change:+.1%} beyond noise; "
            f"both databases answer {trace.share:.1%} of their time"
        )
        listed("no longer answered", trace.lost_ops)
    effect_column = ["trace us"] * bool(trace)
    if diff.differing:
        out.print()
        rows = []
        for each in diff.differing:
            counts = (each.compared, each.slower, each.faster, len(each.added), len(each.lost))
            typical = "" if each.typical_change is None else f"{each.typical_change:+.1%}"
            rows.append([each.kernel, *counts, typical, *effect(each.effect_us)])
        print_table(["kernel", "compared", "slower", "faster", "added", "lost", "typical", *effect_column], rows)
    for heading in ("slower", "faster"):
        rows = []
        for kernel, row in diff.ranked(heading == "slower")[:top]:
            figures = (f"{row.old_us:,.2f}", f"{row.new_us:,.2f}", f"{row.change:+.1%}", f"{row.noise:.0%}")
            rows.append([f"{kernel} {row.case}", *figures, *effect(row.effect_us)])
        if rows:
            out.print()
            print_table([heading, "old us", "new us", "change", "noise", *effect_column], rows)
    listed("lost", [f"{each.kernel} {case}" for each in diff.kernels for case in each.lost])
    listed("added", [f"{each.kernel} {case}" for each in diff.kernels for case in each.added])
    listed("mapping", [f"{change.key}: {change}" for change in diff.mapping])
    out.print()


@commands.command()
def report(
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The page.")] = Path("report.html"),
    against: Annotated[
        str | None, typer.Option(metavar="OLD", help=f"What to compare with. {_SIDE} Default: each stack's past.")
    ] = None,
    trace: TracesOption = None,
    fail_on: Annotated[
        Literal["error", "warning"] | None,
        typer.Option(help="Exit with 1 if the verdict has an error, or also if it has a warning such as a slowdown."),
    ] = None,
    store: StoreOption = DEFAULT_STORE,
    as_json: JsonOption = False,
) -> None:
    """Write one self-contained HTML page on the state of a store."""
    from opledger.simulators.tensorcast.traces import read_trace
    from opledger.storage.location import store_at
    from opledger.tasks.comparing.diff_sides import side_named
    from opledger.tasks.report.page import Page

    if output.is_dir():
        raise InputError(f"--output {output} is a directory; name a file, such as {output / 'report.html'}")
    opened = store_at(store)
    page = Page.of(opened, (), side_named(against, opened) if against else None, [read_trace(t) for t in trace or ()])
    if not page.stacks and not any(finding.check == "cluster" for finding in page.findings):
        raise InputError(f"{opened.location} holds no measurements; `opledger run` or `opledger import` adds some")
    page.write(output)
    if as_json:
        findings = [finding.to_json() for finding in page.findings]
        print_json({"ok": page.ok, "verdict": page.verdict, "report": str(output.absolute()), "findings": findings})
    else:
        out.print(f"{page.verdict}\nreport: {output.absolute()}")
    raise typer.Exit(1 if fail_on and page.level in ("error", fail_on) else 0)
