"""Refined sweeps: the candidates that a suite offers, and which of them to measure next."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from opledger.tasks.planning.curve_model import Numbers
from opledger.tasks.planning.refiner import Refiner

# Curves that differ in a name, such as a dtype, are as far apart as curves whose sizes differ by this factor.
_OTHER_NAME = 8


@dataclass(frozen=True)
class Family:
    """The curves of one refined sweep. A curve is the time against the refined size, with the other variables fixed.

    `positions` are the candidate sizes. `sizes` and `case_ids` have a row for each curve: the values that define it,
    and its case at each position, or None where the kernel refuses that size. `effort` scales the budget.
    """

    positions: list[int]
    sizes: list[list[int]]
    case_ids: list[list[str | None]]
    effort: float

    def wanted(
        self, times_us: Mapping[str, float], offered: Collection[str], earlier_us: Mapping[str, float] | None = None
    ) -> list[str]:
        """The ids of the `offered` cases to measure next, given the times known so far by case id.

        `earlier_us` may hold an earlier stack's times on the same device. They only hint at where the steps lie.
        """
        times, earlier = self._by_curve(times_us), self._by_curve(earlier_us) if earlier_us else None
        barred = np.array([[case_id not in offered for case_id in row] for row in self.case_ids])
        refiner = Refiner(np.array(self.positions, float), np.array(self.sizes, float), self.effort)
        chosen = zip(*np.nonzero(refiner.wanted(times, barred, earlier)), strict=True)
        return [case_id for curve, position in chosen if (case_id := self.case_ids[curve][position])]

    def _by_curve(self, times_us: Mapping[str, float]) -> Numbers:
        return np.array([[times_us.get(case_id or "", np.nan) for case_id in row] for row in self.case_ids])


def candidate_positions(listed: Collection[int], multiple: int) -> list[int]:
    """The sizes at which a curve may be measured, ascending.

    They are the listed sizes and, between them, four round sizes for each doubling (64, 80, 96, 112) with the next
    `multiple` after each (65, 81, ...). Tiles fill and protocols switch at round sizes, so a step in time usually lies
    between such a pair.
    """
    low, high = min(listed), max(listed)
    rounds = {2**power * quarters // 4 for power in range(high.bit_length()) for quarters in range(4, 8)}
    sizes = {(size // multiple + past) * multiple for size in rounds for past in (0, 1)}
    return sorted({*listed, *(size for size in sizes if low < size < high)})


def sizes_of(curves: Sequence[Sequence[int | str]]) -> list[list[int]]:
    """Each curve's variables as positive numbers, whose ratios say how alike two curves are.

    A name, such as a dtype, gets a column of its own, which is `_OTHER_NAME` for the curves that have it and else 1.
    """
    names = list(dict.fromkeys(value for curve in curves for value in curve if isinstance(value, str)))
    return [
        [1 if isinstance(value, str) else max(1, value) for value in curve]
        + [_OTHER_NAME if name in curve else 1 for name in names]
        for curve in curves
    ]
