"""The data of the report's charts, which is embedded in the page as JSON and drawn by charts.js."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeVar

T = TypeVar("T")

Unit = Literal["count", "bytes", "us", "seconds", "date", "percent"]


@dataclass(frozen=True)
class Axis:
    label: str
    unit: Unit = "count"
    log: bool = True


@dataclass(frozen=True)
class Series:
    """One line or set of points in a chart.

    `spread` is the width of a band around `y`, in percent of it. `old` is the earlier value at each point.
    """

    name: str
    x: Sequence[float]
    y: Sequence[float | None]
    spread: Sequence[float | None] = ()
    old: Sequence[float | None] = ()
    style: Literal["line", "dots", "limit"] = "line"


@dataclass(frozen=True)
class Chart:
    """One chart. If `chosen` is set, only the series at that index is drawn, and the reader may pick another."""

    title: str
    x: Axis
    y: Axis
    series: list[Series] = field(default_factory=list)
    note: str = ""
    chosen: int | None = None


def rounded(values: Iterable[float], digits: int = 4) -> list[float | None]:
    """Rounds to significant digits, to keep the JSON short. NaN and infinity, which JSON lacks, become None."""
    return [float(f"{value:.{digits}g}") if value - value == 0 else None for value in values]


def thinned(items: Sequence[T], most: int) -> list[T]:
    """Picks at most `most` evenly spaced items, including the first and the last."""
    count = min(len(items), most)
    return [items[step * (len(items) - 1) // max(count - 1, 1)] for step in range(count)]
