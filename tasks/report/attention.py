"""The findings that the report's verdict is based on, and the order in which they are shown."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timedelta, timezone

import numpy as np

from opledger.core.finding import Finding, Severity
from opledger.storage import snapshots
from opledger.storage.runs import RunDirectory
from opledger.storage.store import Store
from opledger.tasks.comparing.changes import KernelChange
from opledger.tasks.report import formats
from opledger.tasks.report.runs import RETIRED, PastRun, newest_start
from opledger.tasks.report.stack import StackReport

# A stack that has not been measured for this long is overdue, and gets a warning.
_OVERDUE = timedelta(days=2)
# A step gets a warning if a smaller share of it is measured.
_ENOUGH_MEASURED = 0.95
_SEVERITIES = ("error", "warning", "info")
# Each check's heading, in display order: those that bear most on the published numbers first, and unlisted ones last.
_TITLES = {
    "cluster": "A cluster failed",
    "night": "The nightly run failed",
    "values": "Wrong results",
    "engine-error": "Predictions miss the real engine",
    "plausibility": "Plausibility of times",
    "crashed": "Crashes",
    "timeout": "Timeouts",
    "out_of_memory": "Out of memory",
    "error": "Kernel errors",
    "accounting": "Missing results",
    "slow-device": "Slow hardware",
    "unpublished": "Not published",
    "unfinished": "Unfinished run",
    "age": "Not measured lately",
    "change": "Changed times",
    "suspect": "Suspect values",
    "diff": "The database moved",
    "standing": "Still open from earlier runs",
    "coverage": "Steps that are not wholly measured",
    "mapping": "The mapping changed",
    "deferred": "Left for a later run",
    "unsupported": "Cannot be measured",
    "skipped": "Skipped",
    "noise": "Noisy measurements",
}


@dataclass(frozen=True)
class Concern:
    """The findings that share a severity, a check and a stack. `stack` is empty if they belong to no stack."""

    severity: Severity
    check: str
    stack: str
    findings: list[Finding]

    @property
    def title(self) -> str:
        return _TITLES.get(self.check) or self.check.replace("-", " ").replace("_", " ").capitalize()


def stack_findings(store: Store, report: StackReport, newest: datetime) -> Iterator[Finding]:
    """What there is to say of a stack, apart from its ranked changes. The store's newest run began at `newest`."""
    # Each cluster's last run supersedes that night's earlier ones, but for the changes and slow devices they found.
    reported = {run.manifest.get("cluster"): run.id for run in report.tonight}.values()
    said = [
        finding
        for run in report.tonight
        for finding in _of_run(store, run, report)
        if run.id in reported or finding.check in ("change", "slow-device")
    ]
    yield from _with_unsettled(said, report)
    if (last := newest_start(report.runs)) and newest - last < RETIRED:
        yield from _noise(report)
        if (age := datetime.now(timezone.utc) - last) > _OVERDUE:
            yield Finding("age", "warning", f"last measured {age.days} days ago, on {last:%Y-%m-%d}")
    yield from _of_database(store, report)
    yield from _of_workloads(report)
    yield from _of_comparison(report)


def change_finding(change: KernelChange) -> Finding:
    before, after = formats.time(change.before_us), formats.time(change.after_us)
    message = f"{formats.change(change.ratio)}, from {before} to {after} ({change.basis})"
    severity: Severity = "info" if change.basis == "accepted" else "warning"
    return Finding("change", severity, message, f"{change.kernel} {change.case}", before, after)


def _of_run(store: Store, run: PastRun, report: StackReport) -> Iterator[Finding]:
    """A run's own findings, without those that later runs have settled or that the ledger tells better."""
    if (state := run.manifest["state"]) != "finished":
        state = "is still going, or was killed" if state == "running" else f"was {state}"
        yield Finding("unfinished", "warning", f"{state}; `opledger run --resume` measures the rest", f"run {run.id}")
    acceptances = (each for each in report.runs if each.kind == "accept" and each.id > run.id)
    accepted = {finding.place for each in acceptances for finding in RunDirectory(store.runs / each.id).findings()}
    settled = {"suspect": accepted, "change": _told_by_the_ledger(run, report)}
    for finding in RunDirectory(store.runs / run.id).findings():
        wide_spread = finding.check == "noise" and finding.seen
        retracted = finding.check == "change" and report.timeline.taken_back(run.id)
        # The page sees a rollback's hold by itself, and sees when it is lifted.
        hold = finding.check == "rollback"
        if not (wide_spread or retracted or hold or finding.place in settled.get(finding.check, ())):
            yield finding


def _told_by_the_ledger(run: PastRun, report: StackReport) -> set[str]:
    """The cases whose change in a run is ranked, or is over. Another cluster's time hides a change, and ends none."""
    timeline, moves = report.timeline, report.night_moves
    if len({each.manifest.get("cluster") for each in report.tonight}) == 1:
        cases = set(moves["case"][moves["basis"] == "confirmed"])
    else:
        cases = {timeline.position(each.case_id) for each in report.changes.kernels if each.run_id == run.id}
    if not timeline.taken_back(run.id):
        cases |= {case for case in moves["case"].tolist() if timeline.taken_back(run.id, case)}
    return {str(timeline.case(case)) for case in cases}


def _with_unsettled(findings: list[Finding], report: StackReport) -> Iterator[Finding]:
    """The findings, and one for each unsettled case that they lack. An error says what simulators read instead."""
    tonight, places = {run.id for run in report.tonight}, {finding.place for finding in findings}
    kept: dict[str, str] = defaultdict(str)
    added = []
    for each in report.unsettled:
        place, message = str(each.case), f"{each.status.replace('_', ' ')} in run {each.run_id}: {each.reason}"
        if earlier_us := report.published_us(each.case_id):
            kept[place] = f"; simulators still read its earlier time, {formats.time(earlier_us)}"
        if each.run_id in tonight and place in places:
            continue
        if each.failed and each.run_id in tonight:
            added.append(Finding(each.status, "error", each.reason + kept[place], place))
        else:
            severity: Severity = "warning" if each.failed or each.status == "suspect" else "info"
            added.append(Finding("standing", severity, message + kept[place], place))
    for finding in findings:
        yield replace(finding, message=finding.message + kept[finding.place] * (finding.severity == "error"))
    yield from added


def _noise(report: StackReport) -> Iterator[Finding]:
    """The published rows whose spread exceeded the limit of their run, the widest first."""
    rows = report.timeline.rows
    by_run = {run.id: run.manifest.get("limits", {}).get("max_spread", np.inf) for run in report.runs}
    limits = np.array([by_run.get(run_id, np.inf) for run_id in rows["run_id"].to_pylist()])
    spreads = rows["spread"].fill_null(0).to_numpy()
    for case in sorted(np.flatnonzero(report.in_tables & (spreads > limits)).tolist(), key=lambda case: -spreads[case]):
        seen, place = f"{spreads[case]:.0%}", str(report.timeline.case(case))
        yield Finding(
            "noise", "warning", f"published with a spread of {seen}", place, f"at most {limits[case]:.0%}", seen
        )


def _of_database(store: Store, report: StackReport) -> Iterator[Finding]:
    if report.ahead:
        command = "rollback --lift" if snapshots.held(snapshots.history(store)) else "publish"
        message = f"its newest measurements are not in the current snapshot; `opledger {command}` adds them"
        yield Finding("unpublished", "warning", message)


def _of_workloads(report: StackReport) -> Iterator[Finding]:
    for model, result in report.engine_errors.items():
        if result.get("guessed") or result["worst_error"] > result["tolerance"]:
            message = f"the worst step is {result['worst_error']:.1%} off, and {result['tolerance']:.0%} is allowed"
            message += "".join(f"; the prediction lacks {op}" for op in result.get("guessed", ()))
            yield Finding("engine-error", "warning" if result["measured_since"] else "error", message, model)
    for step in (view.step for view in report.steps):
        if lacking := [
            *((call.share, str(call.case)) for call in step.missing),
            *((s, op) for op, s in step.unanswered.items()),
        ]:
            message = f"{formats.percent(1 - step.measured)} of it has no time; the largest part is {max(lacking)[1]}"
            yield Finding("coverage", "warning" if step.measured < _ENOUGH_MEASURED else "info", message, str(step))


def _of_comparison(report: StackReport) -> Iterator[Finding]:
    """An earlier snapshot counts only if the latest night replaced it. Its times have been judged by the runs."""
    if not (comparison := report.comparison):
        return
    replaced_at, totals = comparison.baseline.replaced_at, comparison.diff.totals
    if replaced_at and not (report.tonight and replaced_at >= report.tonight[0].started):
        return
    if moved := ", ".join(f"{totals[name]:,} {name}" for name in ("slower", "faster", "lost") if totals[name]):
        severity: Severity = "warning" if totals["lost"] or comparison.baseline.chosen else "info"
        yield Finding("diff", severity, f"rows: {moved}, against {comparison.baseline.name}")
    if reasons := Counter(reason for _, reason in comparison.mapping):
        counts = ", ".join(f"{count:,} because of {reason}" for reason, count in reasons.most_common())
        yield Finding("mapping", "warning", f"entries changed: {counts}")


def concerns_of(findings: Mapping[str, Iterable[Finding]]) -> list[Concern]:
    """Groups findings, which are given by stack name, into concerns. The most severe come first."""
    groups: dict[tuple[Severity, str, str], list[Finding]] = defaultdict(list)
    for stack, own in findings.items():
        for finding in dict.fromkeys(own):
            groups[finding.severity, finding.check, stack].append(finding)
    ranks = {check: rank for rank, check in enumerate(_TITLES)}
    return sorted(
        (Concern(*key, members) for key, members in groups.items()),
        key=lambda each: (_SEVERITIES.index(each.severity), bool(each.stack), ranks.get(each.check, len(ranks))),
    )
