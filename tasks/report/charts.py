"""The data of the report's charts, which is embedded in the page as JSON and drawn by charts.js."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeVar

T = TypeVar("T")

# On an axis of runs, a value is a position in the stack's timeline.
Unit = Literal["count", "bytes", "us", "ratio", "run"]
# A chart with more series than this shows one at a time.
SHOWN_TOGETHER = 6


@dataclass(frozen=True)
class Axis:
    label: str
    unit: Unit = "count"
    log: bool = True


@dataclass(frozen=True)
class Series:
    """One line or set of points in a chart. With the style `steps`, a value holds until the next.

    The further lists are empty, or say something of each point: its `spread` in percent, its `old` value, and its
    own name in `labels`. `stale` has the positions of the points whose last measurement gave no new time.
    """

    name: str
    x: Sequence[float]
    y: Sequence[float | None]
    spread: Sequence[float | None] = ()
    old: Sequence[float | None] = ()
    labels: Sequence[str] = ()
    stale: Sequence[int] = ()
    style: Literal["line", "steps", "dots", "limit"] = "line"


@dataclass(frozen=True)
class Chart:
    """One chart. If `chosen` is set, only the series at that index is drawn, and the reader may pick another.

    The page's address keeps that choice under `key`. On an axis of runs, those in `marked` get their events' marks.
    """

    key: str
    title: str
    x: Axis
    y: Axis
    series: list[Series] = field(default_factory=list)
    note: str = ""
    chosen: int | None = None
    marked: Sequence[int] = ()


def rounded(values: Iterable[float], digits: int = 4) -> list[float | None]:
    """Rounds to significant digits, to keep the JSON short. NaN and infinity, which JSON lacks, become None."""
    return [float(f"{value:.{digits}g}") if value - value == 0 else None for value in values]


def thinned(items: Sequence[T], most: int) -> list[T]:
    """Picks at most `most` evenly spaced items, including the first and the last."""
    count = min(len(items), most)
    return [items[step * (len(items) - 1) // max(count - 1, 1)] for step in range(count)]
