"""Which findings the verdict rests on, and in which order a reader meets them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta

from opledger.core.errors import InputError
from opledger.core.finding import Finding, Severity, passed
from opledger.core.measurement import FAILURES
from opledger.storage.runs import RunDirectory
from opledger.storage.store import Store
from opledger.tasks.report.history import PastRun

# A retired stack's last run must not colour every later verdict.
_ONE_NIGHT = timedelta(hours=20)
_SEVERITIES = ("error", "warning", "info")
# The more a check says about the published numbers, the earlier it comes. Others follow these.
_TITLES = {
    "cluster": "A cluster gave no results",
    "night": "The nightly run failed",
    "values": "Wrong results",
    "plausibility": "Plausibility of times",
    "crashed": "Crashes",
    "timeout": "Timeouts",
    "out_of_memory": "Out of memory",
    "error": "Kernel errors",
    "accounting": "Missing results",
    "slow-device": "Slow hardware",
    "unpublished": "Not published",
    "unfinished": "Unfinished run",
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
    """Findings of one check and severity. `stack` is empty for those that belong to none."""

    severity: Severity
    check: str
    stack: str
    findings: list[Finding]

    @property
    def title(self) -> str:
        return _TITLES.get(self.check) or self.check.replace("-", " ").replace("_", " ").capitalize()


def reported_runs(runs: Sequence[PastRun], newest: datetime) -> list[PastRun]:
    """Each cluster's last run of a stack, if it is of the same night as the store's newest."""
    last = {run.manifest.get("cluster"): run for run in runs if run.manifest.get("kind") == "run"}
    return [run for run in last.values() if newest - run.started < _ONE_NIGHT]


def run_findings(store: Store, run: PastRun) -> Iterator[Finding]:
    if run.manifest["state"] != "finished":
        state = (
            "is still going, or was killed" if run.manifest["state"] == "running" else f"was {run.manifest['state']}"
        )
        yield Finding("unfinished", "warning", f"{state}; `opledger run --resume` measures the rest", f"run {run.id}")
    with readable(directory := RunDirectory(store.runs / run.id)):
        findings = directory.findings()
    yield from findings
    if passed(findings) and (failed := sum(run.statuses[status] for status in FAILURES)):
        yield Finding("accounting", "error", f"the ledger has failed cases of it: {failed:,}", f"run {run.id}")


@contextmanager
def readable(directory: RunDirectory) -> Iterator[None]:
    """A verdict that skipped a run's damaged file might be too kind."""
    try:
        yield
    except ValueError as error:
        raise InputError(f"{directory.path} holds damaged JSON ({error}); restore it or move it away") from None


def concerns_of(findings: Mapping[str, Iterable[Finding]]) -> list[Concern]:
    """`findings` are by stack."""
    groups: dict[tuple[Severity, str, str], list[Finding]] = defaultdict(list)
    for stack, own in findings.items():
        for finding in dict.fromkeys(own):
            groups[finding.severity, finding.check, stack].append(finding)
    ranks = {check: rank for rank, check in enumerate(_TITLES)}
    return sorted(
        (Concern(*key, members) for key, members in groups.items()),
        key=lambda each: (_SEVERITIES.index(each.severity), bool(each.stack), ranks.get(each.check, len(ranks))),
    )
