"""Holding a simulator's answers, and the reach of its tables, against the ledger's rows."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from opledger.core.finding import Finding, Severity
from opledger.core.workload import Point
from opledger.simulators.common.interface import Audit
from opledger.simulators.common.points import audit_points
from opledger.simulators.exporting.queries import Lookup, Queries
from opledger.simulators.exporting.rows import Rows

# An answer may differ from its rows by this fraction.
_TOLERANCE = 0.01


@dataclass(frozen=True)
class Answer:
    """The real simulator's microseconds for each operator of a step, and the part of those that its tables gave."""

    us: Mapping[str, float]
    tabled_us: Mapping[str, float]


@dataclass(frozen=True)
class Habits:
    """How a simulator goes wrong in silence: what it does `beyond` its rows, and why it may answer `above` them.

    One that does not interpolate has a `reach`: a row stands only for the sizes within that factor of its own.
    """

    title: str
    beyond: str
    above: str = ""
    reach: float = math.inf


def points_to_check(queries: Queries, rows: Rows) -> list[Point]:
    """The audit's usual points, and the ends of each of attention's lines that lies within the workload's ranges.

    Another workload's line may cross those ranges and not span them, and the reader would then leave its rows.
    """
    workload, shape = queries.workload, queries.decoder.attention(queries.layout.tp)
    batch, context, points = workload.batch, workload.context, audit_points(workload)
    points = [each for each in points if each.context in context and (each.phase == "prefill" or each.batch in batch)]
    if "decode" in workload.phases:
        lines = {work.batch for work in rows.curves.get(("decode", shape), ())}
        points += (Point("decode", b, c) for b in sorted(lines) if b in batch for c in (context.low, context.high))
    if "prefill" in workload.phases:
        lines = {work.size for work in rows.curves.get(("prefill", shape), ())}
        points += (
            Point("prefill", b, c) for c in sorted(lines) if c in context for b in (1, workload.prompts_at_once(c))
        )
    return list(dict.fromkeys(points))


def uncovered(queries: Sequence[Queries], rows: Rows, habits: Habits) -> Iterator[Finding]:
    """Warns of the work within the workloads' ranges that lies beyond the rows. This needs no simulator."""
    faults: dict[tuple[str, Severity, str], list[str]] = defaultdict(list)
    for own in queries:
        lookups = [each for point in points_to_check(own, rows) for each in own.step(point) if not each.estimated]
        ops = {work.curve: lookup.op for lookup in lookups for work in lookup.works}
        works = {work: None for lookup in lookups for work in lookup.works}
        # A gap between rows harms only a simulator that does not interpolate.
        works |= {work: None for phase in own.workload.phases for work in own.grid(phase) if habits.reach < math.inf}
        for work in (work for work in works if work.curve in ops and not rows.around(work, habits.reach)):
            message = f"{work}, of {own.workload.name} at {own.layout}: no rows lie around it, so {habits.title}"
            faults["beyond-rows", "warning", ops[work.curve]].append(f"{message} {habits.beyond}")
    return _findings(faults, "sizes")


def judge(steps: Sequence[tuple[Queries, Point]], answers: Sequence[Answer], rows: Rows, habits: Habits) -> Audit:
    """Each step weighs the same in the shares, and each operator by the simulator's own time for it."""
    shares = dict.fromkeys(("measured", "interpolated", "guessed", "free"), 0.0)
    faults: dict[tuple[str, Severity, str], list[str]] = defaultdict(list)
    for (queries, point), answer in zip(steps, answers, strict=True):
        lookups: dict[str, list[Lookup]] = defaultdict(list)
        for lookup in (each for each in queries.step(point) if not each.estimated):
            lookups[lookup.op].append(lookup)
        whole = sum(answer.us.values()) * len(steps)
        for op in sorted({*lookups, *answer.us}):
            us = answer.tabled_us.get(op, 0.0)
            source, fault = _judged(us, lookups[op], rows, habits)
            shares[source] += us / whole
            shares["guessed"] += (answer.us.get(op, 0.0) - us) / whole
            if fault:
                check, severity, message = fault
                faults[check, severity, op].append(f"{_name(queries, point)}: {message}")
    return Audit(habits.title, len(steps), shares, list(_findings(faults, "steps")))


def _judged(
    us: float, lookups: Sequence[Lookup], rows: Rows, habits: Habits
) -> tuple[str, tuple[str, Severity, str] | None]:
    """Where an operator's time came from, and what is wrong with it."""
    said = f"{habits.title} answers {us:.4g} us"
    if not lookups:
        return "guessed", (
            "unchecked",
            "warning",
            f"{said}, and opledger does not know its rows",
        ) if us > 1e-3 else None
    around = {work: rows.around(work, habits.reach) for lookup in lookups for work in lookup.works}
    for work in (work for work, times in around.items() if not times):
        return "guessed", ("beyond-rows", "error", f"{said}, but no rows lie around {work}, so it {habits.beyond}")
    low, high = (
        sum(lookup.calls * statistics.fmean(end(around[work]) for work in lookup.works) for lookup in lookups)
        for end in (min, max)
    )
    if not low * (1 - _TOLERANCE) <= us <= high * (1 + _TOLERANCE):
        why = f"; {habits.above}" if us > high and habits.above else ""
        return "guessed", ("wrong-row", "error", f"{said}, and the measurements {low:.4g} to {high:.4g}{why}")
    return "measured" if all(work in rows for work in around) else "interpolated", None


def _name(queries: Queries, point: Point) -> str:
    return f"{queries.workload.name}'s {point}, {queries.layout}"


def _findings(faults: Mapping[tuple[str, Severity, str], list[str]], unit: str) -> Iterator[Finding]:
    for (check, severity, op), (first, *others) in faults.items():
        yield Finding(check, severity, f"{len(others) + 1} {unit}, such as {first}" if others else first, op)
