"""Grouping a table's rows into curves, and charting them. The rows of a curve differ in only one size."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from opledger.core.collective import OPS, Collective
from opledger.simulators.tensorcast.lookup.rows import label, outline
from opledger.simulators.tensorcast.lookup.table import Table, is_count
from opledger.storage.columns import Flags, Integers
from opledger.tasks.comparing.timeline import Floats
from opledger.tasks.report.charts import SHOWN_TOGETHER, Axis, Chart, Series, rounded, thinned
from opledger.tasks.report.formats import natural

# The most curves in one chart. A table with more is sampled evenly, which bounds the page's size.
MAX_CURVES = 1000
# The most points on one curve. A longer curve is sampled evenly.
MAX_POINTS = 400


@dataclass(frozen=True)
class Curve:
    """The rows of one curve: their `sizes` in ascending order, and their `positions` in the table."""

    name: str
    sizes: Integers
    positions: Integers


def curves_of(table: Table) -> list[Curve]:
    """Partitions a table's rows into curves. A row without neighbours is a curve of one point."""
    # Rows with equal attributes share one object.
    distinct = {id(attrs): attrs for attrs in table.attrs}
    telling = [
        name
        for name in sorted(table.attr_names)
        if name in table.needed or table.kernel in OPS or len({str(each.get(name)) for each in distinct.values()}) > 1
    ]
    outlines = {key: _outline_attrs(table, attrs, telling) for key, attrs in distinct.items()}
    families: dict[str, list[list[int]]] = defaultdict(list)
    for position, (inputs, attrs) in enumerate(zip(table.leading(table.compared or 0), table.attrs, strict=True)):
        (template, sizes), (words, counts) = outline(inputs), outlines[id(attrs)]
        # A cast to one dtype and a cast to another are two curves.
        taken, given = (tensors.partition("[")[0] for tensors in (inputs, table.outputs[position]))
        words += "" if given in ("", taken) else f" -> {given}"
        families[template + words].append([position, *sizes, *counts])
    curves = (curve for template, rows in families.items() for curve in _split(template, np.array(rows), table))
    return sorted(curves, key=lambda curve: natural(curve.name))


def _outline_attrs(table: Table, attrs: Mapping[str, Any], names: list[str]) -> tuple[str, list[int]]:
    """Splits a row's attributes into a format string and the sizes that fill it, as `outline` does for tensors.

    Of a collective's attributes, only `message_bytes` counts as a size.
    """
    template, sizes = "", []
    for name in (name for name in names if name in attrs and not isinstance(attrs[name], list)):
        value = attrs[name]
        is_size = name == "message_bytes" if table.kernel in OPS else is_count(value)
        literal = f" {name}={'' if is_size else value}".replace("{", "{{").replace("}", "}}")
        template += literal + "{}" * is_size
        sizes += [value] * is_size
    return template, sizes


def _split(template: str, rows: Integers, table: Table) -> Iterator[Curve]:
    """Splits the rows of one template into curves, along the axis that gives the fewest curves.

    Each of `rows` is a position in the table followed by that row's sizes. Axes that are equal in every row vary
    together, and count as one.
    """
    positions, sizes = rows[:, 0], pd.DataFrame(rows[:, 1:])
    tied: dict[bytes, list[int]] = defaultdict(list)
    for axis in range(sizes.shape[1]):
        if sizes[axis].nunique() > 1 and sizes[axis].min() > 0:
            tied[rows[:, axis + 1].tobytes()].append(axis)
    if not tied:
        yield from (Curve(table.label(at), np.ones(1, np.int64), np.array([at])) for at in positions.tolist())
        return

    def groups(axes: list[int]) -> list[Integers]:
        others = [axis for axis in range(sizes.shape[1]) if axis not in axes]
        return list(map(np.asarray, sizes.groupby(others).indices.values())) if others else [np.arange(len(rows))]

    axes, members = min(((axes, groups(axes)) for axes in tied.values()), key=lambda choice: len(choice[1]))
    for member in members:
        ordered = member[np.argsort(rows[member, axes[0] + 1], kind="stable")]
        cells = ["x" if axis in axes else size for axis, size in enumerate(rows[ordered[0], 1:].tolist())]
        yield Curve(label(template.format(*cells), {}), rows[ordered, axes[0] + 1], positions[ordered])


def drawn_curves(curves: list[Curve]) -> list[Curve]:
    """The curves that get a line, in the order of their chart's series."""
    return thinned([curve for curve in curves if len(curve.sizes) > 1], MAX_CURVES)


def charts_of(table: Table, curves: list[Curve], old_us: Floats, stale: Flags) -> list[Chart]:
    """Builds a table's latency chart and, for a collective, its bus bandwidth chart.

    `old_us` has each row's earlier time, or NaN. A chart that shows one curve at a time opens on the one that moved
    most from those.
    """
    latency, spread = (table.rows[name].to_numpy() for name in ("latency_us", "spread"))
    series, drawn = [], []
    for curve in drawn_curves(curves):
        points = thinned(range(len(curve.sizes)), MAX_POINTS)
        at = curve.positions[points]
        series.append(
            Series(
                curve.name.replace("message_bytes=x ", ""),
                curve.sizes[points].tolist(),
                rounded(latency[at].tolist()),
                spread=rounded((100 * spread[at]).tolist(), 2) if np.isfinite(spread[at]).any() else [],
                old=rounded(old_us[at].tolist()) if (np.abs(old_us[at] - latency[at]) > 0).any() else [],
                stale=np.flatnonzero(stale[at]).tolist(),
            )
        )
        drawn.append(at)
    if not series:
        return []
    shown, whole = sum(map(len, drawn)), sum(len(curve.sizes) for curve in curves if len(curve.sizes) > 1)
    note = f"An even sample: {shown:,} of {whole:,} rows." if shown < whole else ""
    x = Axis("message size", "bytes") if table.kernel in OPS else Axis("size x")
    moved = np.nan_to_num(np.abs(np.log(latency / old_us)))
    most = max(range(len(drawn)), key=lambda at: (moved[drawn[at]].mean(), len(drawn[at]), latency[drawn[at]].max()))
    chosen = most if len(series) > SHOWN_TOGETHER else None
    chart = Chart("curve", "Time by size", x, Axis("time", "us"), series, note, chosen)
    if table.kernel not in OPS:
        return [chart]

    def rates(at: Integers, times: Floats) -> list[float | None]:
        return rounded(bus_gb_s(table, position, times[position]) for position in at.tolist())

    bandwidths = [
        replace(each, y=rates(at, latency), old=each.old and rates(at, old_us))
        for each, at in zip(series, drawn, strict=True)
    ]
    y = Axis("GB/s", log=False)
    return [chart, replace(chart, key="bandwidth", title="Bus bandwidth", y=y, series=bandwidths)]


def bus_gb_s(table: Table, position: int, latency_us: float) -> float:
    """The bus bandwidth of a collective's row. It depends on neither dtype nor tier, so placeholders stand for both."""
    size, ranks = (table.attrs[position][name] for name in ("message_bytes", "num_devices"))
    return Collective(OPS[table.kernel], "int8", max(size, ranks), ranks, 0).bandwidths_gb_s(latency_us)[1]
