"""A stack's runs: what they cost, and how far their times are from today's."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from opledger.core.stack import Stack
from opledger.storage import ledger
from opledger.storage.retractions import is_retraction
from opledger.storage.store import Store
from opledger.tasks.report.charts import Axis, Chart, Series, rounded, thinned

# The ledger is read for this many of the newest runs, and for as many spread over the older ones.
RECENT_RUNS = 30
_COLUMNS = ("case_id", "kernel_type", "source", "status", "method", "median_us", "device_seconds")
_MEASURED = (pc.field("status") == "ok") & (pc.field("source") == "microbench")


@dataclass
class PastRun:
    """One run of a stack. `rows` is None if its parts of the ledger were not read."""

    id: str
    manifest: Mapping[str, Any] = field(default_factory=dict)
    parts: list[Path] = field(default_factory=list)
    rows: pa.Table | None = None

    @property
    def started(self) -> datetime:
        return datetime.strptime(self.id[:15], "%Y%m%dT%H%M%S").replace(tzinfo=timezone.utc)

    @property
    def device_seconds(self) -> float:
        """The time that devices spent on its cases. It leaves out waiting for them and starting workers."""
        return (pc.sum(self.rows["device_seconds"]).as_py() or 0.0) if self.rows else 0.0

    @property
    def statuses(self) -> Counter[str]:
        counts = pc.value_counts(self.rows["status"]).to_pylist() if self.rows else []
        return Counter({each["values"]: each["counts"] for each in counts})


def past_runs(store: Store, stack: Stack, manifests: Mapping[str, Mapping[str, Any]]) -> list[PastRun]:
    """The stack's runs, by the time at which they started."""
    parts: dict[str, list[Path]] = defaultdict(list)
    for path in ledger.parts(store, stack):
        if not is_retraction(path.name):
            parts[ledger.run_of(path)].append(path)
    runs = [PastRun(name, manifests.get(name, {}), parts[name]) for name in sorted({*parts, *manifests})]
    for run in [*thinned(runs[:-RECENT_RUNS], RECENT_RUNS), *runs[-RECENT_RUNS:]]:
        run.rows = ledger.read(run.parts, _COLUMNS)
    return runs


def history_charts(runs: list[PastRun], latest: pa.Table) -> list[Chart]:
    date = Axis("", "date", log=False)
    charts = []
    drift = _drift(runs, latest)
    if len(drift.x) > 1:
        note = "Each run's times as a share of the same cases' newest: the median, and a band for the middle half."
        charts.append(Chart("Latency against today's", date, Axis("", "percent", log=False), [drift], note))
    timed = [run for run in runs if run.device_seconds]
    if len(timed) > 1:
        cost = Series("", [run.started.timestamp() for run in timed], [round(run.device_seconds, 3) for run in timed])
        charts.append(Chart("Device time of each run", date, Axis("", "seconds", log=False), [cost]))
    return charts


def _drift(runs: list[PastRun], latest: pa.Table) -> Series:
    """Each run's times as percentages of today's. Times are compared only where their method is the same."""
    good = [(run, run.rows.filter(_MEASURED)) for run in runs if run.rows]
    if not good:
        return Series("", [], [])
    today, past = latest.filter(_MEASURED), pa.concat_tables(rows for _, rows in good)
    newest = today["median_us"].take(pc.index_in(_comparable(past), _comparable(today)))
    ends = np.cumsum([len(rows) for _, rows in good])
    times, medians, spreads = [], [], []
    for (run, _), ratios in zip(good, np.split(pc.divide(past["median_us"], newest).to_numpy(), ends), strict=False):
        if np.isfinite(ratios).any():
            low, median, high = np.nanquantile(ratios, [0.25, 0.5, 0.75])
            times.append(run.started.timestamp())
            medians.append(100 * median)
            spreads.append(100 * (high - low) / median)
    return Series("", times, rounded(medians), rounded(spreads, 2))


def _comparable(rows: pa.Table) -> pa.ChunkedArray:
    return pc.binary_join_element_wise(rows["case_id"], rows["method"], " ")
