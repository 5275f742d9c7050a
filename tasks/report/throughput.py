"""What each kernel achieves, against the device's declared peak."""

from collections.abc import Iterable
from dataclasses import dataclass

import pandas as pd

from opledger.core.collective import OPS
from opledger.core.hardware import Peak
from opledger.simulators.tensorcast.lookup.table import Table
from opledger.storage.columns import Flags
from opledger.tasks.comparing.timeline import Timeline
from opledger.tasks.report.charts import SHOWN_TOGETHER, Axis, Chart, Series, rounded, thinned
from opledger.tasks.report.curves import bus_gb_s

# The most dots of one kernel on the roofline.
_DOTS = 100


@dataclass(frozen=True)
class Best:
    """The rates of one row: that of a kernel with the most operations a second, or else with the most bytes."""

    kernel: str
    case: str
    tera_ops: float = 0.0
    memory_gb_s: float = 0.0
    bus_gb_s: float = 0.0


def rates_of(timeline: Timeline, published: Flags) -> pd.DataFrame:
    """The rates of the published cases, by position. Only microbenchmarks know their arithmetic and their bytes."""
    rows: pd.DataFrame = timeline.rows.select(
        ["kernel_type", "source", "flops", "bytes_moved", "median_us"]
    ).to_pandas()
    rows = rows[published & (rows["source"] == "microbench") & (rows["bytes_moved"] > 0)]
    return rows.assign(
        tera_ops=rows["flops"] / rows["median_us"] / 1e6,
        memory_gb_s=rows["bytes_moved"] / rows["median_us"] / 1e3,
        intensity=rows["flops"] / rows["bytes_moved"],
    )


def best_rates(rates: pd.DataFrame, timeline: Timeline, tables: Iterable[Table]) -> list[Best]:
    highest = rates.sort_values(["tera_ops", "memory_gb_s"], ascending=False).drop_duplicates("kernel_type")
    best = [
        Best(kernel, timeline.shapes(case), tera_ops, memory_gb_s)
        for case, kernel, tera_ops, memory_gb_s in highest[["kernel_type", "tera_ops", "memory_gb_s"]].itertuples()
    ]
    for table in tables:
        if table.kernel in OPS and table.latency_us:
            rate, position = max((bus_gb_s(table, at, us), at) for at, us in enumerate(table.latency_us))
            best.append(Best(table.kernel, table.label(position), bus_gb_s=rate))
    return best


def roofline(rates: pd.DataFrame, timeline: Timeline, peak: Peak | None) -> Chart | None:
    rates = rates[rates["flops"] > 0].sort_values("intensity")
    if rates.empty:
        return None
    kernels = rates.groupby("kernel_type")["tera_ops"].max().nlargest(SHOWN_TOGETHER).index
    series = []
    for kernel in kernels:
        own = rates[rates["kernel_type"] == kernel]
        own = own.iloc[thinned(range(len(own)), _DOTS)]
        x, labels = [float(f"{value:.4g}") for value in own["intensity"]], list(map(timeline.shapes, own.index))
        series.append(Series(kernel, x, rounded(own["tera_ops"]), labels=labels, style="dots"))
    whole = sum(len(each.x) for each in series) == len(rates)
    if peak:
        low, high = min(each.x[0] for each in series), max(each.x[-1] for each in series)
        ridge = peak.tera_ops * 1e3 / peak.memory_gb_s
        corners = sorted({low, min(max(ridge, low), high), high})
        roof = [min(peak.tera_ops, intensity * peak.memory_gb_s / 1e3) for intensity in corners]
        series.append(Series("declared peak", corners, rounded(roof), style="limit"))
    note = f"A sample: up to {_DOTS} rows each of up to {SHOWN_TOGETHER} kernels, those with the highest rates."
    return Chart("roofline", "Roofline", Axis("operations per byte"), Axis("TOP/s"), series, "" if whole else note)
