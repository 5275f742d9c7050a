"""A stack's runs: which of them make up a night, what they cost, and the cases that they left without a new time."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from opledger.core.case import CASE_COLUMNS, Case
from opledger.core.measurement import FAILURES
from opledger.core.stack import Stack
from opledger.storage import ledger
from opledger.storage.retractions import is_retraction
from opledger.storage.store import Store
from opledger.tasks.comparing.timeline import started_at

# The runs that began within this time of the newest make up the latest night.
ONE_NIGHT = timedelta(hours=20)
# What lies this far behind the store's newest run is taken to be retired, and no longer bears on the verdict.
RETIRED = timedelta(days=30)
# The statuses are read of this many of the newest runs, and of any others in their night.
_RECENT_RUNS = 30
# A deferred case was not tried, so it is not a failure and does not clear an earlier one.
_NOT_TRIED = "deferred"
_FINE = ("ok", "untimed")


@dataclass
class PastRun:
    """One run, import, acceptance or validation of a stack. `rows` is None if its parts of the ledger were not read."""

    id: str
    manifest: Mapping[str, Any] = field(default_factory=dict)
    parts: list[Path] = field(default_factory=list)
    rows: pa.Table | None = None

    @property
    def kind(self) -> str:
        return str(self.manifest.get("kind", ""))

    @property
    def started(self) -> datetime:
        return started_at(self.id)

    @property
    def device_seconds(self) -> float:
        """The time that devices spent on its cases. It leaves out waiting for them and starting workers."""
        return (pc.sum(self.rows["device_seconds"]).as_py() or 0.0) if self.rows else 0.0

    @property
    def statuses(self) -> Counter[str]:
        counts = pc.value_counts(self.rows["status"]).to_pylist() if self.rows else []
        return Counter({each["values"]: each["counts"] for each in counts})


@dataclass(frozen=True)
class Unsettled:
    """A case whose last attempt gave nothing to publish."""

    case_id: str
    case: Case
    status: str
    reason: str
    run_id: str

    @property
    def failed(self) -> bool:
        return self.status in FAILURES


def past_runs(store: Store, stack: Stack, manifests: Mapping[str, Mapping[str, Any]]) -> list[PastRun]:
    """The stack's runs, by the time at which they started."""
    parts: dict[str, list[Path]] = defaultdict(list)
    for path in ledger.parts(store, stack):
        if not is_retraction(path.name):
            parts[ledger.run_of(path)].append(path)
    runs = [PastRun(name, manifests.get(name, {}), parts[name]) for name in sorted({*parts, *manifests})]
    last = newest_start(runs)
    for age, run in enumerate(reversed(runs)):
        if age < _RECENT_RUNS or (last and last - run.started < ONE_NIGHT):
            run.rows = ledger.read(run.parts, ["case_id", "status", "device_seconds"])
    return runs


def newest_start(runs: Sequence[PastRun]) -> datetime | None:
    """When the newest run that measured began."""
    return max((run.started for run in runs if run.kind == "run"), default=None)


def unsettled_cases(runs: Sequence[PastRun]) -> Iterator[Unsettled]:
    """The cases whose last attempt in the recent runs gave nothing to publish, those of the newest run first."""
    tried = [(run, run.rows.filter(pc.field("status") != _NOT_TRIED)) for run in runs if run.rows]
    troubled = {run.id: rows["case_id"].filter(_gave_no_time(rows)) for run, rows in tried}
    ever = pa.chunked_array([chunk for ids in troubled.values() for chunk in ids.chunks], pa.string())
    settled = pa.array([], pa.string())
    for run, rows in reversed(tried):
        standing = troubled[run.id].filter(pc.invert(pc.is_in(troubled[run.id], settled)))
        settled = pa.concat_arrays([settled, *rows["case_id"].filter(pc.is_in(rows["case_id"], ever)).chunks])
        if len(standing):
            details = ledger.read(run.parts, ["case_id", "status", "reason", *CASE_COLUMNS])
            details = details.filter(pc.and_(pc.is_in(details["case_id"], standing), _gave_no_time(details)))
            for row in details.to_pylist():
                yield Unsettled(row["case_id"], Case.from_json(row), row["status"], row["reason"], run.id)


def _gave_no_time(rows: pa.Table) -> pa.ChunkedArray:
    return pc.invert(pc.is_in(rows["status"], pa.array([*_FINE, _NOT_TRIED])))
