"""Charts as the numbers that charts.js draws."""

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
    """`spread` is the width of a band around `y`, in percent of it. `old` is the earlier value at each point."""

    name: str
    x: Sequence[float]
    y: Sequence[float | None]
    spread: Sequence[float | None] = ()
    old: Sequence[float | None] = ()
    style: Literal["line", "dots", "limit"] = "line"


@dataclass(frozen=True)
class Chart:
    """With `chosen`, only that series is drawn, and the reader may pick another."""

    title: str
    x: Axis
    y: Axis
    series: list[Series] = field(default_factory=list)
    note: str = ""
    chosen: int | None = None


def rounded(values: Iterable[float], digits: int = 4) -> list[float | None]:
    """Short in JSON, which has no NaN."""
    return [float(f"{value:.{digits}g}") if value - value == 0 else None for value in values]


def thinned(items: Sequence[T], most: int) -> list[T]:
    """Evenly spaced, with the first and the last."""
    count = min(len(items), most)
    return [items[step * (len(items) - 1) // max(count - 1, 1)] for step in range(count)]
