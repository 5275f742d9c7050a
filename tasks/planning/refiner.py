"""Choosing the sizes at which to measure, so that linear interpolation between them is accurate.

A curve is a kernel's time against one size, with its other sizes fixed. The curves of one sweep are assumed to bend and
step at similar places. Each round guesses what a curve does between its measured points, from similar curves, and
picks the points that remove the most expected interpolation error for the device time that they cost.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.floating[Any]]
Marks = NDArray[np.bool_]

# Estimated time to build one case's inputs and check its output.
_CASE_SETUP_US = 10_000
# Calls assumed for each case. A higher count makes slow cases dearer to refine.
_CALLS_PER_CASE = 10
# The share of the budget that may be spent. The rest allows for error in the estimated costs.
_SPENDABLE_SHARE = 0.98
# Refining stops when less than this share of the budget is left.
_NEGLIGIBLE_SHARE = 0.005
# The share of the budget that one round spends. Less would learn more between rounds, and start more workers.
_ROUND_SHARE = 0.07
# One curve in this many is a scout: it is measured at every position, to show where the others bend.
_CURVES_PER_SCOUT = 25
# Points that each curve starts with, in a sweep too small to have a scout.
_FIRST_POINTS = 5
# Points that each other curve starts with, in a sweep that has scouts.
_FIRST_POINTS_WITH_SCOUTS = 3
# The relative error, summed over a gap's positions, that each new point must remove. More leaves coarser curves.
_MIN_GAIN = 0.01
# How many similar curves lend their shapes to the guess for one gap.
_SIMILAR_CURVES = 8
# A curve that differs by one of the next three scales has a quarter of the weight of an identical curve.
# The distance between the logarithms of the sizes that define the two curves.
_SIZE_SCALE = 1.0
# The difference in how much log time rises over the gap.
_RISE_SCALE = 0.1
# The difference in log time at the end of the gap.
_TIME_SCALE = 1.0
# The weight of the guesses made from a curve's own slopes. An identical, fully measured curve weighs 1.
_OWN_SLOPES_WEIGHT = 0.02


@dataclass(frozen=True)
class Refiner:
    """Chooses the next points to measure on the curves of one sweep.

    `positions` are the candidate sizes, ascending and the same for every curve. `sizes` has a row for each curve, with
    the other sizes that define it. The budget is `effort` times the cost of measuring every power of two.

    It keeps no state, so times from an earlier run or from before an interruption count like any others.
    """

    positions: Numbers
    sizes: Numbers
    effort: float = 1.0

    def wanted(self, times_us: Numbers, barred: Marks) -> Marks:
        """Marks the points to measure next, and none once the sweep is done.

        Both arguments and the result have a row for each curve and a column for each position. `times_us` is NaN where
        no time is known, and `barred` marks the points that cannot be measured.
        """
        known = ~np.isnan(times_us)
        available = known | ~barred
        opening = self._opening(available) & ~known
        curves = np.flatnonzero(known.sum(1) >= 2)
        if opening.any() or not len(curves):
            return opening
        lines = np.array([np.interp(self.positions, self.positions[known[c]], times_us[c, known[c]]) for c in curves])
        wanted = np.zeros_like(known)
        wanted[curves] = self._next_round(lines, known[curves], available[curves], np.log(self.sizes[curves]))
        return wanted

    def _opening(self, available: Marks) -> Marks:
        """The first round: each curve's ends and a few points between them, and every point of the scouts."""
        opening = np.zeros_like(available)
        scouts = _spread_out(np.log(self.sizes), int(min(1, self.effort) * len(available) / _CURVES_PER_SCOUT))
        between = np.linspace(0, len(self.positions) - 1, _FIRST_POINTS_WITH_SCOUTS if scouts else _FIRST_POINTS)
        opening[scouts] = opening[:, between.round().astype(int)] = True
        for curve, row in enumerate(available):
            if row.any():
                opening[curve, np.flatnonzero(row)[[0, -1]]] = True
        return opening & available

    def _next_round(self, lines: Numbers, known: Marks, available: Marks, sizes: Numbers) -> Marks:
        """The points that gain the most for their cost, up to one round's share of the budget.

        `lines` holds each curve's times, interpolated between the `known` points. `sizes` holds logarithms.
        """
        costs = _CASE_SETUP_US + _CALLS_PER_CASE * lines
        budget = (
            _SPENDABLE_SHARE
            * self.effort
            * sum(self._grid_cost(row, has) for row, has in zip(lines, known, strict=True))
        )
        left = budget - costs[known].sum()
        # A small remainder is spent now, because a round of its own would start the workers again.
        allowed = left if left < 1.5 * _ROUND_SHARE * budget else _ROUND_SHARE * budget
        wanted = np.zeros_like(known)
        if left < _NEGLIGIBLE_SHARE * budget:
            return wanted
        offers = []
        for curve in range(len(lines)):
            apart = ((sizes - sizes[curve]) ** 2).sum(1) / _SIZE_SCALE**2
            knots = np.flatnonzero(known[curve])
            for first, last in itertools.pairwise(knots):
                gap = slice(first, last + 1)
                if available[curve, first + 1 : last].any():
                    shapes, weights = self._guesses(lines, known, apart, curve, gap)
                    price = np.where(available[curve, gap], costs[curve, gap], np.inf)
                    worth, points = _best_points(self.positions[gap], shapes, weights, price)
                    offers += [(worth, curve, first + points)] if worth else []
        spent = 0.0
        for _, curve, points in sorted(offers, key=lambda offer: -offer[0]):
            if spent < allowed and spent + costs[curve, points].sum() <= left:
                spent += costs[curve, points].sum()
                wanted[curve, points] = True
        return wanted

    def _grid_cost(self, line: Numbers, known: Marks) -> float:
        """A lower bound, in microseconds, on the cost of measuring one curve at every power of two.

        Assumes that between two measured points both the time and the time per unit of size are monotonic.
        """
        x, y = self.positions[known], line[known]
        grid = np.unique(np.clip(2.0 ** np.arange(64), x[0], x[-1]))
        left, right = np.searchsorted(x, grid, "right") - 1, np.searchsorted(x, grid)
        least = np.maximum(np.minimum(y[left], y[right]), grid * np.minimum(y[left] / x[left], y[right] / x[right]))
        return float((_CASE_SETUP_US + _CALLS_PER_CASE * least).sum())

    def _guesses(self, lines: Numbers, known: Marks, apart: Numbers, curve: int, gap: slice) -> tuple[Numbers, Numbers]:
        """The shapes that a curve may have in the gap between two measured points, and the probability of each.

        `apart` holds every curve's squared distance from this one in log size, in units of `_SIZE_SCALE`.
        """
        x, own, first, last = self.positions[gap], lines[curve, gap], gap.start, gap.stop - 1
        # It may bend like other curves. Those count most that have similar sizes and times, and points in the gap.
        rise = np.log(lines[:, last] / lines[:, first])
        unlike = (
            apart + ((rise - rise[curve]) / _RISE_SCALE) ** 2 + (np.log(lines[:, last] / own[-1]) / _TIME_SCALE) ** 2
        )
        likeness = known[:, first + 1 : last].mean(1) ** 2 / (1 + unlike) ** 2
        donors = np.argsort(-likeness, kind="stable")[:_SIMILAR_CURVES]
        theirs = lines[donors, gap]
        chords = theirs[:, :1] + (theirs[:, -1:] - theirs[:, :1]) * (x - x[0]) / (x[-1] - x[0])
        # Or it continues the slope of each neighbouring gap, and steps from one line to the other somewhere between.
        slopes = np.diff(lines[curve]) / np.diff(self.positions)
        before = slopes[first - known[curve, :first].any()]
        after = slopes[last - 1 + known[curve, last + 1 :].any()]
        sides = np.clip([own[0] + before * (x - x[0]), own[-1] - after * (x[-1] - x)], own.min(), own.max())
        switches = np.linspace(0, len(x) - 1, 6)[1:-1, None]
        switched = np.where(np.arange(len(x)) < switches, sides[0], sides[1])
        weights = np.concatenate([likeness[donors], np.full(len(switched), _OWN_SLOPES_WEIGHT / len(switched))])
        return np.concatenate([own * theirs / chords, switched]), weights / weights.sum()


def _best_points(x: Numbers, shapes: Numbers, weights: Numbers, costs: Numbers) -> tuple[float, NDArray[np.intp]]:
    """The best ratio of expected error removed to cost in a gap, and the one or two points that achieve it.

    Pairs are tried because a step needs a point on each side. The ratio is 0 if no choice gains enough.
    """
    # errors[i, j] is the expected error of one line from i to j, summed over the points between.
    start, point, end = np.nonzero(np.less.outer(x, x)[:, :, None] & np.less.outer(x, x))
    along = (x[point] - x[start]) / (x[end] - x[start])
    missed = weights @ np.abs((shapes[:, start] * (1 - along) + shapes[:, end] * along) / shapes[:, point] - 1)
    errors = np.bincount(start * len(x) + end, missed, len(x) ** 2).reshape(len(x), -1)
    left, right = (index + 1 for index in np.triu_indices(len(x) - 2))
    gains = errors[0, -1] - errors[0, left] - errors[left, right] - errors[right, -1]
    two = left != right
    worth = np.where(gains > _MIN_GAIN * (1 + two), gains, 0) / (costs[left] + np.where(two, costs[right], 0))
    best = worth.argmax()
    return float(worth[best]), np.unique([left[best], right[best]])


def _spread_out(points: Numbers, count: int) -> list[int]:
    """The indices of `count` representative points. Each in turn most reduces the distances to a chosen one."""
    distances = np.linalg.norm(points[:, None] - points, axis=2)
    nearest, chosen = np.full(len(points), np.inf), []
    for _ in range(count):
        chosen.append(int(np.minimum(nearest, distances).sum(1).argmin()))
        nearest = np.minimum(nearest, distances[chosen[-1]])
    return chosen
