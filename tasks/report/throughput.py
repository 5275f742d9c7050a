"""What each kernel achieves, against the device's declared peak."""

from collections.abc import Iterable
from dataclasses import dataclass

import pandas as pd
import pyarrow as pa

from opledger.core.collective import OPS
from opledger.core.hardware import Peak
from opledger.simulators.tensorcast.lookup.table import Table
from opledger.tasks.report.charts import Axis, Chart, Series, rounded, thinned
from opledger.tasks.report.curves import bus_gb_s

_DOTS = 400
_KERNELS_DRAWN = 6


@dataclass(frozen=True)
class Best:
    """A kernel's highest rates, which may come from different rows."""

    kernel: str
    tera_ops: float = 0.0
    memory_gb_s: float = 0.0
    bus_gb_s: float = 0.0


def rates_of(latest: pa.Table) -> pd.DataFrame:
    """Only microbenchmarks know their arithmetic and their bytes."""
    rows: pd.DataFrame = latest.select(["kernel_type", "source", "flops", "bytes_moved", "median_us"]).to_pandas()
    rows = rows[(rows["source"] == "microbench") & (rows["bytes_moved"] > 0)]
    return rows.assign(
        tera_ops=rows["flops"] / rows["median_us"] / 1e6,
        memory_gb_s=rows["bytes_moved"] / rows["median_us"] / 1e3,
        intensity=rows["flops"] / rows["bytes_moved"],
    )


def best_rates(rates: pd.DataFrame, tables: Iterable[Table]) -> list[Best]:
    highest = rates.groupby("kernel_type")[["tera_ops", "memory_gb_s"]].max()
    kernels = [Best(*row) for row in highest.sort_values(["tera_ops", "memory_gb_s"], ascending=False).itertuples()]
    return kernels + [
        Best(OPS[table.kernel], bus_gb_s=max(bus_gb_s(table, *row) for row in enumerate(table.latency_us)))
        for table in tables
        if table.kernel in OPS and table.latency_us
    ]


def roofline(rates: pd.DataFrame, peak: Peak | None) -> Chart | None:
    rates = rates[rates["flops"] > 0].sort_values("intensity")
    if rates.empty:
        return None
    kernels = rates.groupby("kernel_type")["tera_ops"].max().nlargest(_KERNELS_DRAWN).index
    series = []
    for kernel in kernels:
        own = rates[rates["kernel_type"] == kernel]
        own = own.iloc[thinned(range(len(own)), _DOTS)]
        series.append(
            Series(
                kernel, [float(f"{value:.4g}") for value in own["intensity"]], rounded(own["tera_ops"]), style="dots"
            )
        )
    if peak:
        low, high = min(each.x[0] for each in series), max(each.x[-1] for each in series)
        ridge = peak.tera_ops * 1e3 / peak.memory_gb_s
        corners = sorted({low, min(max(ridge, low), high), high})
        roof = [min(peak.tera_ops, intensity * peak.memory_gb_s / 1e3) for intensity in corners]
        series.append(Series("declared peak", corners, rounded(roof), style="limit"))
    note = f"A sample: up to {_DOTS} rows each of up to {_KERNELS_DRAWN} kernels, those with the highest rates."
    whole = sum(len(each.x) for each in series[: len(kernels)]) == len(rates)
    return Chart("Roofline", Axis("operations per byte"), Axis("TOP/s"), series, "" if whole else note)
