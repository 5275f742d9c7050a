"""The statistical test of whether a case's times in this run differ from its history."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from opledger.tasks.checking.history import MOST_NOISE, CaseHistory

# A shift beyond this many standard errors is measured again. It is low, because that costs only a measurement.
_REMEASURE_Z = 2.2
# A mean shift beyond this many standard errors, over two or more times, is a confirmed change.
_CHANGE_Z = 3.6
# One run's times may lie this many standard deviations apart and still agree with each other.
_AGREEMENT_SIGMAS = 6
# A shift between the two thresholds is measured until the case has this many times, and then counts as steady.
_MOST_TIMES = 3
# The fewest cases from which `scatter` estimates a run's noise.
_MIN_SCATTER_CASES = 10
# The most cases that `scatter` uses. Its cost is quadratic in this number.
_MAX_SCATTER_CASES = 100


@dataclass(frozen=True)
class Verdict:
    """The outcome of a change test.

    `again` asks for another measurement of the case. `finding` is the conclusion to use if none is made.
    """

    finding: Literal["steady", "changed", "suspect"]
    again: bool = False


@dataclass(frozen=True)
class ChangeTest:
    """A z-test of a case's new log times against its level, the mean log time of its recent runs.

    It assumes independent, normally distributed log times whose standard deviation from run to run is `noise`. The
    level is itself an estimate, so a short history widens the bounds. Relative changes below `min_change` are ignored.
    """

    noise: float
    min_change: float

    def slower(self, time_us: float, than_us: float, runs: int = 1) -> bool:
        """Whether `time_us` is significantly above `than_us`, which is the mean of `runs` times.

        The test is one-sided, and uses the low threshold that calls for another measurement.
        """
        return math.log(time_us / than_us) > self._bound(_REMEASURE_Z, 1, runs)

    def verdict(self, times_us: Sequence[float], history: CaseHistory) -> Verdict:
        """Classifies the times that this run has measured for one case, one for each attempt.

        A change needs at least two times that agree with each other. Times that disagree are suspect, and so is a large
        shift that has been seen only once.
        """
        shifts = [math.log(time_us / history.level_us) for time_us in times_us]
        if max(map(abs, shifts)) <= self._bound(_REMEASURE_Z, 1, history.runs):
            return Verdict("steady")
        shift, count = abs(sum(shifts) / len(shifts)), len(shifts)
        # A large change is confirmed by a second time of about that size, even if the two are not close.
        if max(shifts) - min(shifts) > max(math.log1p(self.min_change), _AGREEMENT_SIGMAS * self.noise, shift / 2):
            return Verdict("suspect")
        if shift > self._bound(_CHANGE_Z, count, history.runs):
            return Verdict("changed") if count > 1 else Verdict("suspect", again=True)
        return Verdict("steady", again=count < _MOST_TIMES and shift > self._bound(_REMEASURE_Z, count, history.runs))

    def _bound(self, errors: float, count: int, runs: int) -> float:
        """The largest insignificant difference between a mean of `count` log times and a mean of `runs` others.

        It is `errors` standard errors of that difference, or the log ratio of `min_change` if that is larger.
        """
        return max(math.log1p(self.min_change), errors * self.noise * math.sqrt(1 / count + 1 / runs))


def scatter(times_us: Sequence[tuple[float, CaseHistory]]) -> float:
    """Estimates this run's noise from how far its cases lie from their levels. Returns 0 if there are too few cases.

    The estimator is Rousseeuw and Croux's Qn: the first quartile of the pairwise distances between the cases' shifts,
    times 2.22, which makes it a standard deviation for normal data. It is robust, so the cases that really changed add
    little, and a shift that all cases share cancels out.
    """
    if len(times_us) < _MIN_SCATTER_CASES:
        return 0
    sample = times_us[:: math.ceil(len(times_us) / _MAX_SCATTER_CASES)]
    shifts = [math.log(time_us / history.level_us) / math.sqrt(1 + 1 / history.runs) for time_us, history in sample]
    apart = sorted(abs(one - other) for one, other in itertools.combinations(shifts, 2))
    return min(2.22 * apart[len(apart) // 4], MOST_NOISE)
