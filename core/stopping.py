"""When to stop sampling a case."""

from collections.abc import Sequence
from dataclasses import dataclass

from opledger.core.statistics import Statistics, usable


@dataclass(frozen=True)
class StoppingRule:
    """Stops once the median is known to `precision`, the noise has levelled off, or a limit is reached.

    It sees only numbers, so every rank of a collective reaches the same decision from the same samples.
    """

    precision: float = 0.02
    min_samples: int = 5
    max_samples: int = 640
    min_seconds: float = 0.02
    max_seconds: float = 1.0

    def more(self, samples_us: Sequence[float], elapsed_s: float) -> int:
        """How many further samples to take. `elapsed_s` is the time that those so far have cost."""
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
        # Levelled off: doubling a fair number of samples moved neither the median nor the spread.
        if len(samples_us) < 16 * self.min_samples:
            return False
        half = Statistics.of(samples_us[: len(samples_us) // 2])
        spread_moved = abs((whole.spread or 0) - (half.spread or 0)) > 0.1 * (whole.spread or 0)
        return abs(half.median_us / whole.median_us - 1) <= self.precision and not spread_moved
