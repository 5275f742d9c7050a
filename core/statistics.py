"""What a set of timing samples says, and when there are enough of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Statistics:
    """A summary of timing samples.

    `spread` is the interquartile range and `uncertainty` the half-width of the median's 95% interval. Both are
    fractions of the median, and None where the samples behind a figure are unknown.
    """

    sample_count: int
    median_us: float
    mean_us: float
    std_us: float | None = None
    min_us: float | None = None
    spread: float | None = None
    uncertainty: float | None = None

    @classmethod
    def of(cls, samples_us: Sequence[float]) -> "Statistics":
        if not usable(samples_us):
            raise ValueError("timing samples must be positive and finite")
        ordered = sorted(samples_us)
        count = len(ordered)
        median = _quantile(ordered, 0.5)
        mean = math.fsum(ordered) / count
        # The median's rank is binomial, which gives an interval that assumes nothing about the distribution.
        reach = min(0.5, 0.98 / math.sqrt(count))
        return cls(
            sample_count=count,
            median_us=median,
            mean_us=mean,
            std_us=math.dist(ordered, [mean] * count) / math.sqrt(count),
            min_us=ordered[0],
            spread=(_quantile(ordered, 0.75) - _quantile(ordered, 0.25)) / median,
            uncertainty=(_quantile(ordered, 0.5 + reach) - _quantile(ordered, 0.5 - reach)) / 2 / median,
        )


@dataclass(frozen=True)
class Reported:
    """The figures of another writer's table, which does not say how many samples stand behind them."""

    median_us: float
    mean_us: float
    std_us: float | None = None
    sample_count: None = None
    spread: None = None


def without_waiting(rank_samples_us: Sequence[Sequence[float]]) -> list[float]:
    """Each call's least time over the ranks. The rank that arrives last waits for nobody, so its time is the work."""
    if len(rank_samples_us) == 1:
        return list(rank_samples_us[0])
    return list(map(min, zip(*rank_samples_us, strict=False)))


def usable(samples_us: Sequence[float]) -> bool:
    """Whether there are samples, and all are positive and finite. One that is NaN makes their sum so."""
    return bool(samples_us) and min(samples_us) > 0 and sum(samples_us) < math.inf


def _quantile(ordered: Sequence[float], fraction: float) -> float:
    position = fraction * (len(ordered) - 1)
    below = math.floor(position)
    return ordered[below] + (ordered[math.ceil(position)] - ordered[below]) * (position - below)
