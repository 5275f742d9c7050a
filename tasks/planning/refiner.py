"""Choosing where to measure a family of curves, so that straight lines between the points are right."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.floating[Any]]
Marks = NDArray[np.bool_]

# What a case costs: building and checking it, and so many calls.
_OVERHEAD_US, _CALLS = 10_000, 10
# The grid's cost is itself an estimate, so a little of it is left unspent.
_MARGIN = 0.98
# Points that every curve starts with. Scouts make up for some of them.
_FIRST_POINTS, _FIRST_POINTS_WITH_SCOUTS = 5, 3
_CURVES_PER_SCOUT = 25
# The share of the budget that one round spends. Less would learn more between rounds, and start more workers.
_ROUND = 0.07
# A stretch is straight if refining it would not win this much, summed over its candidates, for each new point.
_STRAIGHT = 0.01
_DONORS = 8
# The differences at which another curve stops being a guide: in log size, log rise over a gap, and log time.
_SIZE, _RISE, _LEVEL = 1.0, 0.1, 1.0
# What a curve's own slopes count for as a guide. A whole curve just like it counts 1.
_OWN = 0.02


@dataclass(frozen=True)
class Refiner:
    """`positions` are the candidates on every curve's axis, ascending. `sizes` has a row for each curve: the other
    sizes that define it. It may spend `effort` times what measuring every power of two would cost.

    It keeps no state, so times from an earlier run or before an interruption serve like any others.
    """

    positions: Numbers
    sizes: Numbers
    effort: float = 1.0

    def wanted(self, times_us: Numbers, barred: Marks) -> Marks:
        """What to measure next; nothing once it is done. Both arrays have a row for each curve and a column for each
        position. `times_us` is NaN where no time is known, and `barred` marks what cannot be measured."""
        known = ~np.isnan(times_us)
        available = known | ~barred
        opening = self._opening(available) & ~known
        curves = np.flatnonzero(known.sum(1) >= 2)
        if opening.any() or not len(curves):
            return opening
        lines = np.array([np.interp(self.positions, self.positions[known[c]], times_us[c, known[c]]) for c in curves])
        wanted = np.zeros_like(known)
        wanted[curves] = self._best_buys(lines, known[curves], available[curves], np.log(self.sizes[curves]))
        return wanted

    def _opening(self, available: Marks) -> Marks:
        """Every curve's ends and a few points between, and the whole of a few curves, which scout for the rest."""
        opening = np.zeros_like(available)
        scouts = _spread_out(np.log(self.sizes), int(min(1, self.effort) * len(available) / _CURVES_PER_SCOUT))
        between = np.linspace(0, len(self.positions) - 1, _FIRST_POINTS_WITH_SCOUTS if scouts else _FIRST_POINTS)
        opening[scouts] = opening[:, between.round().astype(int)] = True
        for curve, row in enumerate(available):
            if row.any():
                opening[curve, np.flatnonzero(row)[[0, -1]]] = True
        return opening & available

    def _best_buys(self, lines: Numbers, known: Marks, available: Marks, sizes: Numbers) -> Marks:
        costs = _OVERHEAD_US + _CALLS * lines
        budget = _MARGIN * self.effort * sum(self._grid_cost(row, has) for row, has in zip(lines, known, strict=True))
        left = budget - costs[known].sum()
        allowed = left if left < 1.5 * _ROUND * budget else _ROUND * budget
        wanted = np.zeros_like(known)
        if left < 0.005 * budget:
            return wanted
        offers = []
        for curve in range(len(lines)):
            apart = ((sizes - sizes[curve]) ** 2).sum(1) / _SIZE**2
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
        """The least that the powers of two would cost, if neither time nor time per unit turns between two points."""
        x, y = self.positions[known], line[known]
        grid = np.unique(np.clip(2.0 ** np.arange(64), x[0], x[-1]))
        left, right = np.searchsorted(x, grid, "right") - 1, np.searchsorted(x, grid)
        least = np.maximum(np.minimum(y[left], y[right]), grid * np.minimum(y[left] / x[left], y[right] / x[right]))
        return float((_OVERHEAD_US + _CALLS * least).sum())

    def _guesses(self, lines: Numbers, known: Marks, apart: Numbers, curve: int, gap: slice) -> tuple[Numbers, Numbers]:
        """Shapes that the curve may have between two measured points, and how likely each is."""
        x, own, first, last = self.positions[gap], lines[curve, gap], gap.start, gap.stop - 1
        # Curves that are near it, rise like it and were measured inside the gap bend as it probably does.
        rise = np.log(lines[:, last] / lines[:, first])
        unlike = apart + ((rise - rise[curve]) / _RISE) ** 2 + (np.log(lines[:, last] / own[-1]) / _LEVEL) ** 2
        likeness = known[:, first + 1 : last].mean(1) ** 2 / (1 + unlike) ** 2
        donors = np.argsort(-likeness, kind="stable")[:_DONORS]
        theirs = lines[donors, gap]
        chords = theirs[:, :1] + (theirs[:, -1:] - theirs[:, :1]) * (x - x[0]) / (x[-1] - x[0])
        # Or it keeps the slope that it has on either side, and switches from one to the other somewhere between.
        slopes = np.diff(lines[curve]) / np.diff(self.positions)
        before = slopes[first - known[curve, :first].any()]
        after = slopes[last - 1 + known[curve, last + 1 :].any()]
        sides = np.clip([own[0] + before * (x - x[0]), own[-1] - after * (x[-1] - x)], own.min(), own.max())
        switches = np.linspace(0, len(x) - 1, 6)[1:-1, None]
        switched = np.where(np.arange(len(x)) < switches, sides[0], sides[1])
        weights = np.concatenate([likeness[donors], np.full(len(switched), _OWN / len(switched))])
        return np.concatenate([own * theirs / chords, switched]), weights / weights.sum()


def _best_points(x: Numbers, shapes: Numbers, weights: Numbers, costs: Numbers) -> tuple[float, NDArray[np.intp]]:
    """The one or two points that remove the most expected error for their cost. A step takes two."""
    # errors[i, j] is the expected error of one line from i to j, summed over the points between.
    start, point, end = np.nonzero(np.less.outer(x, x)[:, :, None] & np.less.outer(x, x))
    along = (x[point] - x[start]) / (x[end] - x[start])
    missed = weights @ np.abs((shapes[:, start] * (1 - along) + shapes[:, end] * along) / shapes[:, point] - 1)
    errors = np.bincount(start * len(x) + end, missed, len(x) ** 2).reshape(len(x), -1)
    left, right = (index + 1 for index in np.triu_indices(len(x) - 2))
    gains = errors[0, -1] - errors[0, left] - errors[left, right] - errors[right, -1]
    two = left != right
    worth = np.where(gains > _STRAIGHT * (1 + two), gains, 0) / (costs[left] + np.where(two, costs[right], 0))
    best = worth.argmax()
    return float(worth[best]), np.unique([left[best], right[best]])


def _spread_out(points: Numbers, count: int) -> list[int]:
    """`count` of the points, each in turn the one that brings the others nearest to a chosen one."""
    distances = np.linalg.norm(points[:, None] - points, axis=2)
    nearest, chosen = np.full(len(points), np.inf), []
    for _ in range(count):
        chosen.append(int(np.minimum(nearest, distances).sum(1).argmin()))
        nearest = np.minimum(nearest, distances[chosen[-1]])
    return chosen
