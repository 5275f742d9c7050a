"""When to stop sampling a case."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from opledger.core.statistics import Statistics, usable

# The median is not tested before there are this many samples, unless they have taken `_SLOW_SECONDS`. Five slow calls
# give a 94% interval, and each has averaged much of its own noise.
_TESTED_SAMPLES, _SLOW_SECONDS = 10, 0.1
# From this many samples on, noise that has levelled off ends the sampling.
_LEVELLED_SAMPLES = 80
# The first batch of a case that needs half of the usual precision or less. Fewer would have no median to speak of.
_MINOR_SAMPLES = 3


@dataclass(frozen=True)
class StoppingRule:
    """A sequential stopping rule: sample in growing batches, until the median is known well enough.

    Sampling stops when the median's 95% confidence interval is within `precision` of it, when the noise has levelled
    off, or at a limit. The interval assumes independent samples, but no particular distribution. The rule reads no
    clock, so every rank of a collective reaches the same decision from the same numbers.
    """

    # The target half-width of the confidence interval, as a fraction of the median.
    precision: float = 0.02
    # The first batch, which is always taken.
    min_samples: int = 5
    # Sampling stops at this count, however uncertain the median is.
    max_samples: int = 640
    # The median is not tested before sampling has taken this long.
    min_seconds: float = 0.02
    # Sampling stops after this long, once the first batch is complete.
    max_seconds: float = 1.0

    def loosened(self, precision: float | None) -> "StoppingRule":
        """The rule for a case that needs less precision. Its time limit falls as the samples that this takes do."""
        if precision is None or precision <= self.precision:
            return self
        least = min(self.min_samples, _MINOR_SAMPLES) if precision >= 2 * self.precision else self.min_samples
        seconds = max(self.max_seconds * (self.precision / precision) ** 2, min(self.max_seconds, _SLOW_SECONDS))
        return replace(self, precision=precision, min_samples=least, max_seconds=seconds)

    def more(self, samples_us: Sequence[float], elapsed_s: float) -> int:
        """How many more samples to take, or 0 to stop. `elapsed_s` is how long the samples so far have taken."""
        count = len(samples_us)
        if count < self.min_samples:
            return self.min_samples - count
        if count >= self.max_samples or elapsed_s >= self.max_seconds or not usable(samples_us):
            return 0
        is_tested = elapsed_s >= (self.min_seconds if count >= _TESTED_SAMPLES else _SLOW_SECONDS)
        if is_tested and self._settled(samples_us):
            return 0
        # Smaller batches overshoot less, but each test is another chance to stop by luck.
        batch = max(self.min_samples, count // 2) if is_tested else count
        affordable = int((self.max_seconds - elapsed_s) * count / max(elapsed_s, 1e-9))
        return max(1, min(batch, self.max_samples - count, affordable))

    def _settled(self, samples_us: Sequence[float]) -> bool:
        whole = Statistics.of(samples_us)
        if (whole.uncertainty or 0) <= self.precision:
            return True
        # The noise has levelled off if there are many samples, and their second half moved the median by at most
        # `precision` and the spread by at most a tenth.
        if len(samples_us) < _LEVELLED_SAMPLES:
            return False
        half = Statistics.of(samples_us[: len(samples_us) // 2])
        spread_moved = abs((whole.spread or 0) - (half.spread or 0)) > 0.1 * (whole.spread or 0)
        return abs(half.median_us / whole.median_us - 1) <= self.precision and not spread_moved
