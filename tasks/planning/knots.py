"""Placing the knots of a linear interpolation: the unmeasured points that remove the most expected error for a cost."""

import numpy as np

from opledger.tasks.planning.curve_model import Estimate, Indices, Marks, Numbers, gap_ends

# A normal error's squared mean size, as a share of its variance. Less trusts the estimated times more.
_VARIANCE_SHARE = 2 / np.pi
# The relative error, summed over a curve's positions, that each new point must remove. More leaves coarser curves.
_MIN_GAIN = 0.01
# The range in which the price of device time is sought, in relative error removed for each microsecond.
_PRICES = (1e-10, 1e-2)
# How often that range is halved, in the logarithm. Twelve times finds the price to half a percent.
_HALVINGS = 12
# Each further point in one gap is ranked at this share of its worth, because the first may make it needless.
_SAME_GAP = 0.3


class Knots:
    """Plans where to measure, from the expected error of every line that could join two points of a curve.

    `known` marks the measured points, which every plan keeps. `unmeasured` marks those that could be added.
    """

    def __init__(self, positions: Numbers, estimate: Estimate, known: Marks, unmeasured: Marks) -> None:
        self._known, self._unmeasured = known, unmeasured
        self._errors = _line_errors(positions, estimate, known, unmeasured)

    def ranked(self, costs_us: Numbers, budget_us: float) -> tuple[Indices, Indices]:
        """The curves and positions of the best plan that just uses up the budget, with its most useful points first.

        The plan costs less if no more points are worth measuring.
        """
        low, high = _PRICES
        plan = self._plan(low * costs_us)
        for _ in range(_HALVINGS if costs_us[plan].sum() > budget_us else 0):
            price = (low * high) ** 0.5
            smaller = self._plan(price * costs_us)
            low, high, plan = (price, high, smaller) if costs_us[smaller].sum() > budget_us else (low, price, plan)

        # A point's worth is the error that it would remove from its gap if it came alone, for each microsecond.
        curves, at = np.nonzero(plan)
        first, last = (end[plan] for end in gap_ends(self._known))
        whole, left, right = (self._errors[j - i, j, curves] for i, j in ((first, last), (first, at), (at, last)))
        worth = np.maximum(whole - left - right, _MIN_GAIN) / costs_us[curves, at]
        gaps = curves * plan.shape[1] + first
        worth[np.lexsort((-worth, gaps))] *= _SAME_GAP ** (np.arange(len(gaps)) - np.searchsorted(gaps, gaps))
        order = np.argsort(-worth, kind="stable")
        return curves[order], at[order]

    def _plan(self, charges: Numbers) -> Marks:
        """The new points that minimise each curve's expected error plus their `charges`, by dynamic programming."""
        longest, count, curves = len(self._errors) - 1, self._errors.shape[1], np.arange(len(charges))
        charges = np.where(self._unmeasured, charges + _MIN_GAIN, np.where(self._known, 0, np.inf)).T
        # A path runs between the outermost positions, even if its curve has none there that can be measured.
        charges[-1] = 0
        # totals[j] is the least error and charge of a path that ends at j, and lengths[j] is that of its last line.
        totals, lengths = np.zeros((count, len(curves)), np.float32), np.zeros((count, len(curves)), np.intp)
        for end in range(1, count):
            reach = min(end, longest)
            options = totals[end - reach : end][::-1] + self._errors[1 : reach + 1, end]
            best = options.argmin(0)
            totals[end], lengths[end] = options[best, curves] + charges[end], best + 1
        plan, at = np.zeros_like(self._known), np.full(len(curves), count - 1)
        while at.any():
            plan[curves, at] = True
            at -= lengths[at, curves]
        return plan & self._unmeasured


def _line_errors(positions: Numbers, estimate: Estimate, known: Marks, unmeasured: Marks) -> Numbers:
    """The expected relative error of each line, summed over the unmeasured points that it passes.

    It is indexed by the line's length in positions, its last position and its curve. A line that would pass a measured
    point has an infinite error, because the simulator uses every row.
    """
    walked, spikes = estimate.step_variance.cumsum(1), np.where(known, 0, estimate.spike_variance)
    fields = np.array([estimate.times_us, walked, spikes, unmeasured], np.float32)
    known_so_far = known.cumsum(1)
    errors = [np.zeros(known.T.shape, np.float32)] * 2
    for length in range(2, len(positions)):
        curves, first = np.nonzero(known_so_far[:, length - 1 : -1] == known_so_far[:, :-length])
        if not len(curves):
            break
        windows = np.lib.stride_tricks.sliding_window_view(fields, length + 1, axis=2)
        time, walk, spike, counted = windows[:, curves, first]
        x = np.lib.stride_tricks.sliding_window_view(positions, length + 1)
        along = ((x - x[:, :1]) / (x[:, -1:] - x[:, :1])).astype(np.float32)[first]
        line = time[:, :1] * (1 - along) + time[:, -1:] * along
        # `pull` is the share of the line's value that comes from its last point.
        pull = along * time[:, -1:] / line
        variance = (
            spike
            + (1 - pull) ** 2 * (spike[:, :1] + walk - walk[:, :1])
            + pull**2 * (spike[:, -1:] + walk[:, -1:] - walk)
        )
        missed = counted * np.sqrt((line / time - 1) ** 2 + _VARIANCE_SHARE * abs(variance))
        errors.append(np.full(known.T.shape, np.inf, np.float32))
        errors[-1][first + length, curves] = missed[:, 1:-1].sum(1)
    return np.array(errors)
