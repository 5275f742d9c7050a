"""Choosing the sizes at which to measure, so that linear interpolation between them is accurate.

A curve is a kernel's time against one size, with its other sizes fixed. Each round estimates the curves between their
measured points, plans the best use of all that is left of the budget, and measures the most useful part of that plan.
"""

from dataclasses import dataclass

import numpy as np

from opledger.tasks.planning.curve_model import Estimate, Marks, Numbers, estimate_curves, gap_ends, rise_over_gaps
from opledger.tasks.planning.knots import Knots

# Estimated time to build one case's inputs and check its output.
_CASE_SETUP_US = 10_000
# Calls assumed for each case. A higher count makes slow cases dearer to refine.
_CALLS_PER_CASE = 10
# Estimated time to hand one round to workers that are already running, and to collect its results.
_ROUND_US = 50_000
# The share of the budget that may go on rounds. More rounds learn more, and leave less for points.
_ROUNDS_SHARE = 0.04
# The fewest and the most rounds after the first.
_ROUNDS = (4, 8)
# A sweep with a smaller budget cannot pay for the rounds that finding a step takes. It has them on top of its budget.
_SMALL_BUDGET_US = 500_000
# Powers of two are often faster than the sizes around them. Unmeasured ones add this share less time to the budget.
_GRID_DISCOUNT = 0.12
# A new point is priced this many standard deviations above its estimated time, so that the last round stays in budget.
_CAUTION = 1.0
# Refining stops when less than this share of the budget is left.
_NEGLIGIBLE_SHARE = 0.01
# A gap holds a cliff if the time changes over it by this factor more than the size does. Cliffs get further rounds.
_CLIFF = 1.5
# A point midway between two others is in line if its time is within this share of their mean. More skips more.
_STRAIGHT = 0.001
# Points between its ends that each curve starts with. More cost points that could have been placed better.
_FIRST_POINTS = 2
# The same in a sweep of few curves, which learn less from each other.
_FIRST_POINTS_ALONE = 3
# The number of curves from which a sweep starts with the fewer points.
_MANY_CURVES = 25
# How far those points differ between curves, as a share of their spacing. More shows more sizes in the first round.
_STAGGER = 0.5


@dataclass(frozen=True)
class Refiner:
    """Chooses the next points to measure on the curves of one sweep.

    `positions` are the candidate sizes, ascending and the same for every curve. `sizes` has a row for each curve, with
    the other sizes that define it. The budget is `effort` times the cost of measuring, in one round, each curve at the
    sizes in `grid`. Those default to its ends and every power of two between them.

    It keeps no state, so times from an earlier run or from before an interruption count like any others.
    """

    positions: Numbers
    sizes: Numbers
    effort: float = 1.0
    grid: Numbers | None = None

    def wanted(self, times_us: Numbers, barred: Marks, earlier_us: Numbers | None = None) -> Marks:
        """Marks the points to measure next, and none once the sweep is done.

        The arguments and the result have a row for each curve and a column for each position. `times_us` is NaN where
        no time is known, and `barred` marks the points that cannot be measured. `earlier_us` may hold another stack's
        times, as a hint of where the steps lie.
        """
        known = ~np.isnan(times_us)
        opening, unmeasured = self._opening(known | ~barred), ~known & ~barred
        curves = known.sum(1) >= 2
        if (opening & unmeasured).any() or not unmeasured[curves].any():
            return opening & unmeasured
        wanted = np.zeros_like(known)
        hints = None if earlier_us is None else earlier_us[curves]
        estimate = estimate_curves(self.positions, self.sizes[curves], times_us[curves], hints)
        wanted[curves] = self._next_round(estimate, times_us[curves], unmeasured[curves], opening[curves])
        return wanted

    def _opening(self, available: Marks) -> Marks:
        """The first round: each curve's ends, and a few points between them that differ from curve to curve."""
        count = _FIRST_POINTS if len(available) >= _MANY_CURVES else _FIRST_POINTS_ALONE
        opening = np.zeros_like(available)
        for curve, row in enumerate(available):
            # Multiples of the golden ratio spread evenly, so that neighbouring curves get different offsets.
            offset = _STAGGER * ((0.5 + curve * (5**0.5 - 1) / 2) % 1 - 0.5)
            between = (len(row) - 1) * (np.arange(count) + 1 + offset) / (count + 1)
            opening[curve, between.round().astype(int)] = True
            if row.any():
                opening[curve, np.flatnonzero(row)[[0, -1]]] = True
        return opening & available

    def _next_round(self, estimate: Estimate, times_us: Numbers, unmeasured: Marks, opening: Marks) -> Marks:
        """The most useful points of the best plan, up to one round's share of the budget."""
        known, wanted = ~np.isnan(times_us), np.zeros_like(unmeasured)
        doubt = np.exp(_CAUTION * ~known * np.sqrt(estimate.step_variance + estimate.spike_variance))
        costs = _CASE_SETUP_US + _CALLS_PER_CASE * estimate.times_us * doubt
        budget = self.effort * self._grid_cost(estimate.times_us, known)

        rounds, round_us = _ROUNDS[1], 0
        if budget >= _SMALL_BUDGET_US:
            rounds, round_us = int(np.clip(_ROUNDS_SHARE * budget / _ROUND_US, *_ROUNDS)), _ROUND_US
        budget -= rounds * round_us
        left = budget - costs[known].sum()
        cliffs, halvings = self._cliffs(times_us, unmeasured)
        if left <= max(_NEGLIGIBLE_SHARE * budget, 0 if halvings else round_us):
            return wanted
        # The rounds spend equal parts of what the opening left, so the remainder tells how many are still to come.
        to_come = max(1, halvings, round(rounds * left / (budget - costs[opening].sum())))

        planned = Knots(self.positions, estimate, known, unmeasured & ~self._straight(times_us)).ranked(costs, left)
        spent = 0.0
        for point in (*zip(*np.nonzero(cliffs), strict=True), *zip(*planned, strict=True)):
            if not wanted[point] and spent < left / to_come and spent + costs[point] <= left:
                spent += costs[point]
                wanted[point] = True
        return wanted

    def _cliffs(self, times_us: Numbers, unmeasured: Marks) -> tuple[Marks, int]:
        """The middle of each gap that holds a cliff, and how many halvings the widest of those gaps needs."""
        first, last = ends = gap_ends(~np.isnan(times_us))
        excess = abs(rise_over_gaps(np.log(times_us), ends)) - rise_over_gaps(np.log(self.positions), ends)
        middles = unmeasured & (excess > np.log(_CLIFF)) & (np.arange(len(self.positions)) == (first + last) // 2)
        return middles, int(np.ceil(np.log2((last - first)[middles].max(initial=1))))

    def _straight(self, times_us: Numbers) -> Marks:
        """Marks every stretch over which four measured points in a row lie on one line. Three may do so by chance."""
        straight = np.zeros(times_us.shape, bool)
        for curve, at in enumerate(map(np.flatnonzero, ~np.isnan(times_us))):
            x, y = self.positions[at], times_us[curve, at]
            along = (x[1:-1] - x[:-2]) / (x[2:] - x[:-2])
            line = y[:-2] + (y[2:] - y[:-2]) * along
            # A point close to one end of a line is near it whatever the other end does, so it must fit more closely.
            in_line = abs(line / y[1:-1] - 1) < _STRAIGHT * 4 * along * (1 - along)
            for first in np.flatnonzero(in_line[:-1] & in_line[1:]):
                straight[curve, at[first] : at[first + 3]] = True
        return straight

    def _grid_cost(self, estimated_us: Numbers, known: Marks) -> float:
        """A low estimate, in microseconds, of the cost of measuring the grid as far as each curve reaches.

        An unmeasured time is also reckoned as if, over its gap, both the time and the time per unit of size were
        monotonic. That keeps one slow point from raising the budget.
        """
        x, ends = self.positions, gap_ends(known)
        first, last = (np.take_along_axis(estimated_us, end, 1) for end in ends)
        least = np.maximum(np.minimum(first, last), x * np.minimum(first / x[ends[0]], last / x[ends[1]]))
        low_us = np.where(known, estimated_us, (1 - _GRID_DISCOUNT) * np.minimum(estimated_us, least))
        total = 0.0
        for times, measured in zip(low_us, known, strict=True):
            smallest, largest = x[measured][[0, -1]]
            if self.grid is None:
                grid = np.unique(np.clip(2.0 ** np.arange(64), smallest, largest))
            else:
                grid = self.grid[(smallest <= self.grid) & (self.grid <= largest)]
            total += (_CASE_SETUP_US + _CALLS_PER_CASE * np.interp(grid, x, times)).sum()
        return total
