"""Refined sweeps: the candidates that a suite offers, and which of them to measure next."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from opledger.tasks.planning.refiner import Refiner

# Curves that differ in a name, such as a dtype, are as far apart as curves whose sizes differ by this factor.
_OTHER_NAME = 8


@dataclass(frozen=True)
class Family:
    """The curves of one sweep. `case_ids` has a row for each curve, with None where a position gives no valid case."""

    positions: list[int]
    sizes: list[list[int]]
    case_ids: list[list[str | None]]
    effort: float

    def wanted(self, times_us: Mapping[str, float], offered: Collection[str]) -> list[str]:
        """Those of the `offered` cases to measure next."""
        times = np.array([[times_us.get(case_id or "", np.nan) for case_id in row] for row in self.case_ids])
        barred = np.array([[case_id not in offered for case_id in row] for row in self.case_ids])
        refiner = Refiner(np.array(self.positions, float), np.array(self.sizes, float), self.effort)
        chosen = zip(*np.nonzero(refiner.wanted(times, barred)), strict=True)
        return [case_id for curve, position in chosen if (case_id := self.case_ids[curve][position])]


def candidate_positions(listed: Collection[int], multiple: int) -> list[int]:
    """The listed sizes and, between them, four round sizes in each octave and the first size after each.

    Tiles fill and protocols switch at round sizes, so a step lies between such a pair.
    """
    low, high = min(listed), max(listed)
    rounds = {2**power * quarters // 4 for power in range(high.bit_length()) for quarters in range(4, 8)}
    sizes = {(size // multiple + past) * multiple for size in rounds for past in (0, 1)}
    return sorted({*listed, *(size for size in sizes if low < size < high)})


def sizes_of(curves: Sequence[Sequence[int | str]]) -> list[list[int]]:
    """The values that define each curve, as positive numbers whose ratios say how alike two curves are."""
    names = list(dict.fromkeys(value for curve in curves for value in curve if isinstance(value, str)))
    return [
        [1 if isinstance(value, str) else max(1, value) for value in curve]
        + [_OTHER_NAME if name in curve else 1 for name in names]
        for curve in curves
    ]
