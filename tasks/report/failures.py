"""The cases whose last attempt gave nothing to publish, grouped by cause."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from opledger.core.case import CASE_COLUMNS, Case
from opledger.core.measurement import FAILURES
from opledger.storage import ledger
from opledger.tasks.report.history import RECENT_RUNS, PastRun

# The most cases that one group lists by name.
_EXAMPLES = 10
# A deferred case was not tried, so it is not a failure and does not clear an earlier one.
_NOT_TRIED = "deferred"
_FINE = ("ok", "untimed")
_NUMBERS = re.compile(r"\d[\d.]*")


@dataclass
class FailureGroup:
    """The cases of one kernel and run that have the same status and, apart from its numbers, the same reason.

    `kept` counts those that still have an earlier good value.
    """

    status: str
    kernel: str
    reason: str
    run_id: str
    count: int = 0
    kept: int = 0
    examples: list[str] = field(default_factory=list)

    @property
    def failed(self) -> bool:
        return self.status in FAILURES


def failure_groups(runs: Sequence[PastRun], latest: pa.Table) -> list[FailureGroup]:
    """Groups the cases whose last attempt in the recent runs gave nothing to publish.

    Failures come before the other statuses, such as skipped, and larger groups before smaller ones.
    """
    settled = pa.array([], pa.string())
    groups: dict[tuple[str, ...], FailureGroup] = {}
    recent = [
        (run, run.rows.filter(pc.not_equal(run.rows["status"], _NOT_TRIED))) for run in runs[-RECENT_RUNS:] if run.rows
    ]
    troubled = {run.id: rows["case_id"].filter(_gave_no_time(rows)) for run, rows in recent}
    ever = pa.chunked_array([chunk for ids in troubled.values() for chunk in ids.chunks], pa.string())
    for run, rows in reversed(recent):
        standing = troubled[run.id].filter(pc.invert(pc.is_in(troubled[run.id], settled)))
        settled = pa.concat_arrays([settled, *rows["case_id"].filter(pc.is_in(rows["case_id"], ever)).chunks])
        if not len(standing):
            continue
        details = ledger.read(run.parts, ["case_id", "status", "reason", *CASE_COLUMNS])
        details = details.filter(pc.and_(pc.is_in(details["case_id"], standing), _gave_no_time(details)))
        kept = pc.is_in(details["case_id"], latest["case_id"]).to_pylist()
        cells = (details[name].to_pylist() for name in ("status", "kernel_type", "reason"))
        for at, (status, kernel, reason) in enumerate(zip(*cells, strict=True)):
            key = (status, kernel, run.id, _NUMBERS.sub("", reason))
            group = groups.setdefault(key, FailureGroup(status, kernel, reason, run.id))
            group.count += 1
            group.kept += kept[at]
            if group.count <= _EXAMPLES:
                group.examples.append(str(Case.from_json(details.slice(at, 1).to_pylist()[0])))
    return sorted(groups.values(), key=lambda group: (not group.failed, -group.count))


def _gave_no_time(rows: pa.Table) -> pa.ChunkedArray:
    return pc.invert(pc.is_in(rows["status"], pa.array([*_FINE, _NOT_TRIED])))
