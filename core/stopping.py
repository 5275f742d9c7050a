"""When to stop sampling a case."""

from collections.abc import Sequence
from dataclasses import dataclass

from opledger.core.statistics import Statistics, usable


@dataclass(frozen=True)
class StoppingRule:
    """A sequential stopping rule: sample in batches that double, until the median is known well enough.

    Sampling stops when the median's 95% confidence interval is within `precision` of it, when the noise has levelled
    off, or at a limit. The interval assumes independent samples, but no particular distribution. The rule reads no
    clock, so every rank of a collective reaches the same decision from the same numbers.
    """

    # The target half-width of the confidence interval, as a fraction of the median.
    precision: float = 0.02
    # The first batch, which is always taken. The median is not tested before there are twice as many samples.
    min_samples: int = 5
    # Sampling stops at this count, however uncertain the median is.
    max_samples: int = 640
    # The median is not tested before sampling has taken this long.
    min_seconds: float = 0.02
    # Sampling stops after this long, once the first batch is complete.
    max_seconds: float = 1.0

    def more(self, samples_us: Sequence[float], elapsed_s: float) -> int:
        """How many more samples to take, or 0 to stop. `elapsed_s` is how long the samples so far have taken."""
        count = len(samples_us)
        if count < self.min_samples:
            return self.min_samples - count
        if count >= self.max_samples or elapsed_s >= self.max_seconds or not usable(samples_us):
            return 0
        if count >= 2 * self.min_samples and elapsed_s >= self.min_seconds and self._settled(samples_us):
            return 0
        affordable = int((self.max_seconds - elapsed_s) * count / max(elapsed_s, 1e-9))
        return max(1, min(count, self.max_samples - count, affordable))

    def _settled(self, samples_us: Sequence[float]) -> bool:
        whole = Statistics.of(samples_us)
        if (whole.uncertainty or 0) <= self.precision:
            return True
        # The noise has levelled off if there are many samples, and their second half moved the median by at most
        # `precision` and the spread by at most a tenth.
        if len(samples_us) < 16 * self.min_samples:
            return False
        half = Statistics.of(samples_us[: len(samples_us) // 2])
        spread_moved = abs((whole.spread or 0) - (half.spread or 0)) > 0.1 * (whole.spread or 0)
        return abs(half.median_us / whole.median_us - 1) <= self.precision and not spread_moved
