"""Deriving a profiled run's times again from its raw captures."""

from typing import Any

from opledger.collectors.ascend.profiling import ProfiledJob, attributed, capture_findings
from opledger.core.case import CASE_COLUMNS, Case
from opledger.core.errors import InputError
from opledger.core.stack import Stack, is_safe_name
from opledger.storage import ledger
from opledger.storage.runs import RunDirectory
from opledger.storage.store import Store


def derive_again(store: Store, run_id: str) -> list[dict[str, Any]]:
    """A row for each attempt in each capture."""
    directory = RunDirectory(store.runs / run_id)
    if not is_safe_name(run_id):
        raise InputError(f"{run_id!r} is not a run id; they are the names under STORE/runs")
    store.fetch(directory.path / "captures")
    jobs = sorted(directory.path.glob("captures/*/job.json"))
    if not jobs:
        raise InputError(
            f"{directory.path} has no captures: only runs in kernel mode do, for as long as `keep.captures`"
        )
    parts = ledger.parts(store, Stack.parse(directory.read("manifest")["stack"]), run_id)
    recorded = {row["case_id"]: row for row in ledger.read(parts, ["case_id", "median_us", *CASE_COLUMNS]).to_pylist()}
    rows = []
    for job in (ProfiledJob.load(path.parent) for path in jobs):
        for attempt in attributed(job, capture_findings(job)):
            row = recorded.get(attempt.case_id)
            rows.append(
                {
                    "case": str(Case.from_json(row)) if row else attempt.case_id,
                    "derived_us": seen.median_us if (seen := attempt.statistics) else None,
                    "ledger_us": row["median_us"] if row else None,
                    "reason": attempt.reason,
                }
            )
    return rows
