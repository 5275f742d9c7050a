"""Choosing the findings that the report's verdict is based on, and the order in which they are shown."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone

from opledger.core.finding import Finding, Severity, passed
from opledger.core.measurement import FAILURES
from opledger.storage.runs import RunDirectory
from opledger.storage.store import Store
from opledger.tasks.report.history import PastRun

# Only the runs that began within this time of the store's newest run count towards the verdict.
_ONE_NIGHT = timedelta(hours=20)
# A stack whose last run is this much older than the store's newest is taken to be retired, and is no longer overdue.
_RETIRED = timedelta(days=30)
# A stack that has not been measured for this long is overdue, and gets a warning.
_OVERDUE = timedelta(days=2)
_SEVERITIES = ("error", "warning", "info")
# Each check's heading, in display order: those that bear most on the published numbers first, and unlisted ones last.
_TITLES = {
    "cluster": "A cluster gave no results",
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
    "change": "Confirmed changes",
    "suspect": "Suspect values",
    "diff": "The database moved",
    "standing": "Still open from earlier runs",
    "mapping": "Mapping",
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


def same_night(runs: Sequence[PastRun], newest: datetime) -> list[PastRun]:
    """The measuring runs of the latest night. `newest` is when the store's newest run began."""
    return [run for run in runs if run.manifest.get("kind") == "run" and newest - run.started < _ONE_NIGHT]


def reported_runs(runs: Sequence[PastRun], newest: datetime) -> list[PastRun]:
    """Of one stack's runs, each cluster's last in the latest night."""
    return list({run.manifest.get("cluster"): run for run in same_night(runs, newest)}.values())


def stack_findings(store: Store, runs: Sequence[PastRun], newest: datetime) -> Iterator[Finding]:
    """Yields the findings of one stack's runs in the latest night, and a warning if the stack is overdue.

    Each cluster's last run gives all of its findings. It supersedes the failures of that night's earlier runs, so those
    give only the changes and slow devices that they found.
    """
    reported = [run.id for run in reported_runs(runs, newest)]
    for run in same_night(runs, newest):
        if run.id in reported:
            yield from _run_findings(store, run, runs)
        else:
            yield from (finding for finding in _findings(store, run) if finding.check in ("change", "slow-device"))
    if last := max((run.started for run in runs if run.manifest.get("kind") == "run"), default=None):
        age = datetime.now(timezone.utc) - last
        if age > _OVERDUE and newest - last < _RETIRED:
            yield Finding("age", "warning", f"last measured {age.days} days ago, on {last:%Y-%m-%d}")


def _run_findings(store: Store, run: PastRun, runs: Sequence[PastRun]) -> Iterator[Finding]:
    if run.manifest["state"] != "finished":
        state = (
            "is still going, or was killed" if run.manifest["state"] == "running" else f"was {run.manifest['state']}"
        )
        yield Finding("unfinished", "warning", f"{state}; `opledger run --resume` measures the rest", f"run {run.id}")
    findings = _findings(store, run)
    acceptances = (each for each in runs if each.manifest.get("kind") == "accept" and each.id > run.id)
    accepted = {finding.place for each in acceptances for finding in _findings(store, each)}
    yield from (finding for finding in findings if finding.check != "suspect" or finding.place not in accepted)
    if passed(findings) and (failed := sum(run.statuses[status] for status in FAILURES)):
        yield Finding("accounting", "error", f"the ledger has failed cases of it: {failed:,}", f"run {run.id}")


def _findings(store: Store, run: PastRun) -> list[Finding]:
    return RunDirectory(store.runs / run.id).findings()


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
