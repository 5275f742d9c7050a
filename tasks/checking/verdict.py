"""Whether a case's times in this run differ from its history."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from opledger.tasks.checking.history import MOST_NOISE, CaseHistory

# In standard errors. Doubt costs only a second measurement, so it is raised far more readily than an alarm.
_DOUBT, _ALARM = 2.2, 3.6
# How far apart one run's own times may lie, in standard deviations.
_AGREEMENT = 6
_MOST_TIMES = 3
_SCATTER_CASES = range(10, 101)


@dataclass(frozen=True)
class Verdict:
    """`finding` holds if nothing more is measured, and `again` says that more should be."""

    finding: Literal["steady", "changed", "suspect"]
    again: bool = False


@dataclass(frozen=True)
class ChangeTest:
    """`noise` is the standard deviation of log time from run to run. Less than `min_change` never counts."""

    noise: float
    min_change: float

    def slower(self, time_us: float, than_us: float, runs: int = 1) -> bool:
        """Whether one time is doubtfully far above another, which is the average of `runs`."""
        return math.log(time_us / than_us) > self._bound(_DOUBT, 1, runs)

    def verdict(self, times_us: Sequence[float], history: CaseHistory) -> Verdict:
        shifts = [math.log(time_us / history.level_us) for time_us in times_us]
        if max(map(abs, shifts)) <= self._bound(_DOUBT, 1, history.runs):
            return Verdict("steady")
        shift, count = abs(sum(shifts) / len(shifts)), len(shifts)
        # A large change is confirmed by a second time of about that size, even if the two are not close.
        if max(shifts) - min(shifts) > max(math.log1p(self.min_change), _AGREEMENT * self.noise, shift / 2):
            return Verdict("suspect")
        if shift > self._bound(_ALARM, count, history.runs):
            return Verdict("changed") if count > 1 else Verdict("suspect", again=True)
        return Verdict("steady", again=count < _MOST_TIMES and shift > self._bound(_DOUBT, count, history.runs))

    def _bound(self, errors: float, count: int, runs: int) -> float:
        return max(math.log1p(self.min_change), errors * self.noise * math.sqrt(1 / count + 1 / runs))


def scatter(times_us: Sequence[tuple[float, CaseHistory]]) -> float:
    """The noise that many cases show against their levels in one run, or 0 for a few.

    It is Rousseeuw and Croux's Qn, from the small differences between cases, so cases that really moved add little.
    """
    if len(times_us) < _SCATTER_CASES[0]:
        return 0
    sample = times_us[:: math.ceil(len(times_us) / _SCATTER_CASES[-1])]
    shifts = [math.log(time_us / history.level_us) / math.sqrt(1 + 1 / history.runs) for time_us, history in sample]
    apart = sorted(abs(one - other) for one, other in itertools.combinations(shifts, 2))
    return min(2.22 * apart[len(apart) // 4], MOST_NOISE)
