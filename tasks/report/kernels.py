"""One kernel on the page: its line in the table of kernels, and the view behind it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from urllib.parse import urlencode

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from opledger.simulators.tensorcast.lookup.table import Table
from opledger.storage.columns import Flags, Integers
from opledger.tasks.comparing.timeline import Floats, Timeline
from opledger.tasks.report.charts import Chart
from opledger.tasks.report.curves import charts_of, curves_of, drawn_curves
from opledger.tasks.report.history import History
from opledger.tasks.report.runs import Unsettled


@dataclass(frozen=True)
class LoneRow:
    """A published row that lies on no curve."""

    case: str
    latency_us: float
    spread: float | None
    stale: bool


class KernelView:
    """`ratio` is the geometric mean of the changes of the `remeasured` cases, which got a new time in the latest night.

    `drift` is the typical time against the first times. It leaves out the stale cases, as `current` does.
    """

    def __init__(
        self,
        id: str,
        name: str,
        timeline: Timeline,
        history: History,
        night: pd.DataFrame,
        unsettled: Sequence[Unsettled],
    ) -> None:
        """`night` holds the timeline's moves of the latest night."""
        self.id, self.name, self.unsettled, self._timeline = id, name, unsettled, timeline
        cases = timeline.kernels == name
        self._stale: Flags = timeline.case_ids.isin([each.case_id for each in unsettled])
        self.current: Flags = cases & ~self._stale
        again = night[cases[night["case"]] & night["before_us"].notna()]
        self.remeasured = again["case"].nunique()
        logs = float(np.log(again["after_us"] / again["before_us"]).sum())
        self.ratio = float(np.exp(logs / self.remeasured)) if self.remeasured else None
        typical = history.kernels_chart({name: self.current})
        self.drift = float(history.typical(self.current)[-1]) if typical else None
        oldest = pc.min(timeline.rows["measured_at"].filter(cases))
        self.oldest: datetime | None = pd.Timestamp(oldest.value, tz="UTC") if oldest.is_valid else None
        times, shown = history.cases_chart(cases)
        self.charts: list[Chart] = [chart for chart in (times, typical) if chart]
        # For each chart that shows one series at a time, the series of each case.
        self._series = {"case": {case: at for at, case in enumerate(shown)}} if times and times.chosen == 0 else {}
        self.rows, self.stale_rows, self.lone_rows = 0, 0, list[LoneRow]()
        self.spread: float | None = None

    def add_table(self, table: Table, behind: Integers, old_us: Floats | None) -> None:
        """Adds what the kernel has published. `behind` has each row's case, and `old_us` its earlier time."""
        stale, spreads = np.isin(behind, np.flatnonzero(self._stale)), table.rows["spread"]
        self.rows, self.stale_rows = len(behind), int(stale.sum())
        self.spread = float(spreads.median()) if spreads.count() else None
        curves = curves_of(table)
        charts = charts_of(table, curves, np.full(self.rows, np.nan) if old_us is None else old_us, stale)
        self.charts[:0] = charts
        if charts and charts[0].chosen is not None:
            drawn = enumerate(drawn_curves(curves))
            self._series["curve"] = {case: at for at, curve in drawn for case in behind[curve.positions].tolist()}
        for at in (int(curve.positions[0]) for curve in curves if len(curve.positions) == 1):
            spread = None if pd.isna(spreads[at]) else float(spreads[at])
            self.lone_rows.append(LoneRow(table.label(at), table.latency_us[at], spread, bool(stale[at])))

    @property
    def statuses(self) -> list[tuple[str, int]]:
        """How many of its cases stand with each status that gives no time."""
        return Counter(each.status for each in self.unsettled).most_common()

    def link(self, case_id: str = "") -> str:
        """The address of the view, with its charts turned to a case."""
        case = self._timeline.position(case_id)
        choices = {key: series[case] for key, series in self._series.items() if case is not None and case in series}
        return f"#{self.id}?{urlencode(choices)}".removesuffix("?")
