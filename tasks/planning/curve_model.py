"""Estimating the curves of a sweep where they have not been measured. The estimates serve only to choose sizes.

A curve's log time is modelled as the sum of three parts:

- A trend: a fixed time that gives way to one that grows with the size.
- A random walk along the sizes. Its steps last, as those at the edge of a tile or a switch of protocol do.
- A spike at each size, which the next size does not share: noise, or a kernel that was chosen for that size alone.

Each step and spike has a mean, which is learnt from the neighbouring curves at the same size, and a variance, which is
learnt from them and from the curve's own points. A Kalman smoother and these two updates take turns.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.floating[Any]]
Marks = NDArray[np.bool_]
Indices = NDArray[np.intp]

# The trends that are tried, as (p, g) in time^p = a + b * size^(p * g). A higher p is a sharper knee.
_TRENDS = ((1, 1), (2, 1), (4, 1), (1, 2))
# A trend that misses a gap's rise in log time by much less than this fits it as well as an exact one.
_CLOSE_FIT = 0.03
# A trend's share falls with this power of its misfit over the whole sweep. More comes closer to picking one trend.
_SWEEP_MISFIT_POWER = 6.0
# How often the means and variances are updated. The time taken is proportional to it.
_PASSES = 5
# The next three are first guesses at standard deviations of log time. The passes then scale them to the times.
# A spike.
_SPIKE = 0.02
# The walk, while the size grows by a factor of e.
_DRIFT = 0.03
# The further step just after a power of two.
_STEP = 0.03
# After a size of n times a power of two, with n odd, that step is smaller by n to this power.
_STEP_FALLOFF = 0.5
# How many of the nearest curves each curve learns from. The time taken is proportional to it.
_NEIGHBOURS = 32
# The squared distance between two curves' log sizes at which a neighbour's weight has fallen to a quarter.
_REACH = 0.6
# A neighbour's weight is multiplied by this for each variable in which it differs at all.
_OTHER_VALUE = 0.3
# Neighbours whose weights add up to this count half as much as near ones. The weight of a very near one is 1.
_LEAST_NEARNESS = 0.1
# A correlation of spikes well below this counts as none. Less favours more strongly the neighbours that agree.
_WEAK_CORRELATION = 0.03
# The weights below are in measured points.
# All of a curve's neighbours together, if they are near and are measured at the size in question.
_NEIGHBOURS_WEIGHT = 6.0
# The belief that a step or a spike has a mean of zero. More makes a curve follow its neighbours less.
_ZERO_MEAN_WEIGHT = 0.25
# The belief that a stretch of curve is as rough as the whole sweep, against what the neighbours show near it.
_SWEEP_WEIGHT = 0.5
# The belief that one size is as rough as its stretch, against what the neighbours show at that size.
_STRETCH_WEIGHT = 2.0
# The belief that a curve is as rough as its neighbours, against what its own points show.
_OTHERS_WEIGHT = 3.0
# The belief that one step or spike is as large as those around it. Less takes a surprise more readily for an outlier.
_TAIL_WEIGHT = 4.0
# The number of positions over which evidence of roughness fades by a factor of e.
_STRETCH = 4.0
# The variance of a curve's log time before its first point. It is large enough to say nothing.
_UNKNOWN_LEVEL = 1e3
# Added to variances and sums of squares, so that exact times divide nothing by zero.
_TINY = 1e-10


@dataclass(frozen=True)
class Estimate:
    """What the curves probably look like. Each field has a row for each curve and a column for each position.

    `times_us` holds the measured time where there is one. The variances are of log time, and `step_variance` is that of
    the step from the position before.
    """

    times_us: Numbers
    step_variance: Numbers
    spike_variance: Numbers


def gap_ends(known: Marks) -> tuple[Indices, Indices]:
    """For each point, the nearest measured position before it, and the nearest at or after it.

    Where a curve has none on one side, the one on the other side stands for both.
    """
    places = np.arange(known.shape[1])
    first = np.maximum.accumulate(np.where(known, places, -1), 1)
    first = np.pad(first[:, :-1], ((0, 0), (1, 0)), constant_values=-1)
    last = np.minimum.accumulate(np.where(known, places, len(places))[:, ::-1], 1)[:, ::-1]
    return np.where(first < 0, last, first), np.where(last == len(places), first, last)


def rise_over_gaps(values: Numbers, ends: tuple[Indices, Indices]) -> Numbers:
    """How much `values` grow over the gap that each point lies in, or ends. One row stands for all curves."""
    first, last = (np.take_along_axis(np.atleast_2d(values), end, 1) for end in ends)
    return last - first


def estimate_curves(positions: Numbers, sizes: Numbers, times_us: Numbers, earlier_us: Numbers | None) -> Estimate:
    """Fits the model to `times_us`, which is NaN where nothing is measured. Each curve needs two times.

    `sizes` has a row for each curve, with the other sizes that define it. The rows of `earlier_us`, which are
    another stack's times of the same curves, join the fit as further curves, and so as the nearest neighbours.
    """
    own = slice(len(sizes))
    if earlier_us is not None:
        usable = (~np.isnan(earlier_us)).sum(1) > 2
        sizes, times_us = np.concatenate([sizes, sizes[usable]]), np.concatenate([times_us, earlier_us[usable]])
    known = ~np.isnan(times_us)
    trend = _trend(positions, times_us)
    residuals = np.where(known, np.log(times_us) - trend, 0)
    steps, spikes = _Part(_prior_steps(positions), len(sizes)), _Part(np.full(len(positions), _SPIKE), len(sizes))
    fitted, of_steps, of_spikes = _smooth(residuals, known, steps, spikes)
    neighbours = _Neighbours(sizes, of_spikes.score / np.sqrt(of_spikes.information + _TINY))
    for _ in range(_PASSES):
        steps.learn(of_steps, neighbours)
        spikes.learn(of_spikes, neighbours)
        fitted, of_steps, of_spikes = _smooth(residuals, known, steps, spikes)
    return Estimate(np.where(known, times_us, np.exp(trend + fitted))[own], steps.variance[own], spikes.variance[own])


def _trend(positions: Numbers, times_us: Numbers) -> Numbers:
    """Each curve's trend in log time, up to a constant: a blend of a flat line and the `_TRENDS`, by their fit."""
    known = ~np.isnan(times_us)
    relative = np.where(known, times_us / np.nanmax(times_us, 1, keepdims=True), 1)
    trends = [np.zeros(known.shape)]
    for power, growth in _TRENDS:
        x, y = (positions / positions[-1]) ** (power * growth), relative**power
        # These weights make it a least-squares fit of relative errors.
        weights = known / y**2
        weights /= weights.sum(1, keepdims=True)
        mean_x, mean_y = (weights @ x)[:, None], (weights * y).sum(1, keepdims=True)
        centred = weights * (x - mean_x)
        slope = (centred * (y - mean_y)).sum(1, keepdims=True) / (centred * (x - mean_x)).sum(1, keepdims=True)
        slope = np.maximum(slope, 0)
        trends.append(np.log(np.maximum(mean_y - slope * mean_x, 0) + slope * x) / power)
    # A geometric mean forgives a trend one cliff if it fits the other gaps well.
    ends = gap_ends(known)
    missed = np.array([abs(rise_over_gaps(np.log(relative) - trend, ends)) for trend in trends])
    misfits = np.log(missed + _CLOSE_FIT).mean(2, where=known & (ends[0] < ends[1]), keepdims=True)
    shares = np.exp(-misfits - _SWEEP_MISFIT_POWER * misfits.mean(1, keepdims=True))
    return np.asarray((shares * trends).sum(0) / shares.sum(0))


def _prior_steps(positions: Numbers) -> Numbers:
    """The standard deviation of the step into each position. Tiles fill at round sizes, so it is larger after them."""
    before = positions[:-1].astype(np.int64)
    odd_factor = before / (before & -before)
    variance = _DRIFT**2 * np.diff(np.log(positions)) + (_STEP / odd_factor**_STEP_FALLOFF) ** 2
    steps: Numbers = np.sqrt(np.concatenate([[_TINY], variance]))
    return steps


class _Evidence(NamedTuple):
    """What a curve's points say of the mean of each step or spike: the log likelihood's slope and its curvature."""

    score: Numbers
    information: Numbers


class _Neighbours:
    """Each curve's nearest curves, with weights.

    Some variables move a curve's steps and others only scale them: products with the same N fill their waves at the
    same M, whatever K is. So keeping a variable's value adds weight as far as it makes the `surprises` agree, which
    are the measured points' spikes in standard deviations.
    """

    def __init__(self, sizes: Numbers, surprises: Numbers) -> None:
        apart, differing = np.zeros((2, len(sizes), len(sizes)), np.float32)
        for column in np.log(sizes).T.astype(np.float32):
            apart += (column[:, None] - column) ** 2
            differing += column[:, None] != column
        nearness = _OTHER_VALUE ** (differing - 1) / (1 + apart / _REACH) ** 2
        np.fill_diagonal(nearness, 0)
        count = min(_NEIGHBOURS, len(sizes))
        self._nearest = np.argpartition(-nearness, count - 1, axis=1)[:, :count]
        weights = np.take_along_axis(nearness, self._nearest, 1).astype(float)

        signs = np.tanh(surprises)
        products = weights * np.einsum("cp,cnp->cn", signs, signs[self._nearest])
        overlaps = weights * np.einsum("cp,cnp->cn", abs(signs), abs(signs)[self._nearest])
        for column in sizes.T:
            same = column[:, None] == column[self._nearest]
            kept, changed = (max(0, products[pairs].sum() / (overlaps[pairs].sum() + 1)) for pairs in (same, ~same))
            weights[same] *= max(1, (kept + _WEAK_CORRELATION) / (changed + _WEAK_CORRELATION))
        weights *= _NEIGHBOURS_WEIGHT / (weights.sum(1, keepdims=True) + _LEAST_NEARNESS)
        self._weights = weights[:, None].astype(np.float32)

    def total(self, values: Numbers) -> Numbers:
        """The weighted sum of the neighbours' rows of `values`, for each curve."""
        return np.asarray(self._weights @ values.astype(np.float32)[self._nearest], float)[:, 0]


class _Part:
    """The means and variances of every curve's steps, or of its spikes, at each position.

    `prior` is the standard deviation that is expected at each position. Roughness is a multiple of it.
    """

    def __init__(self, prior: Numbers, curves: int) -> None:
        self._prior = prior
        self.mean: Numbers = np.zeros((curves, len(prior)))
        self.variance: Numbers = np.tile(prior**2, (curves, 1))
        places = np.arange(len(prior))
        self._nearby = np.exp(-abs(places[:, None] - places) / _STRETCH)

    def learn(self, evidence: _Evidence, neighbours: _Neighbours) -> None:
        # `seen` is the share of each variance that the curve's points resolve, and `shift` is their correction.
        seen, shift = self.variance * evidence.information, self.variance * evidence.score
        seen_by_others = neighbours.total(seen)
        self.mean = neighbours.total(seen * (self.mean + shift)) / (seen_by_others + _ZERO_MEAN_WEIGHT)

        # `shown / seen` estimates the roughness. It uses absolute values, which outliers sway less than squares.
        shown = np.sqrt(np.pi / 2 * seen) * abs(shift) / self._prior
        shown_by_others = neighbours.total(shown)
        # Each estimate is the prior of the next, which looks more closely.
        rough = shown.sum() / seen.sum() + _TINY
        rough = (shown_by_others @ self._nearby + _SWEEP_WEIGHT * rough) / (
            seen_by_others @ self._nearby + _SWEEP_WEIGHT
        )
        rough = (shown_by_others + _STRETCH_WEIGHT * rough) / (seen_by_others + _STRETCH_WEIGHT)
        rough *= (shown / rough @ self._nearby + _OTHERS_WEIGHT) / (seen @ self._nearby + _OTHERS_WEIGHT)
        self.variance = (_TAIL_WEIGHT * (rough * self._prior) ** 2 + shift**2) / (_TAIL_WEIGHT + seen) + _TINY


def _smooth(residuals: Numbers, known: Marks, steps: _Part, spikes: _Part) -> tuple[Numbers, _Evidence, _Evidence]:
    """The expected residuals at every position, and the evidence on the steps and on the spikes.

    This is the Kalman filter and disturbance smoother of the local level model, run on all curves at once.
    """
    prior = steps.mean.cumsum(1) + spikes.mean
    # Positions come first from here on, so that each turn of a loop reads one row.
    observed, step, spike = (each.T.copy() for each in (residuals - prior, steps.variance, spikes.variance))
    levels, variances, precisions = np.empty((3, *observed.shape))
    level, variance = np.zeros(len(known)), np.full(len(known), _UNKNOWN_LEVEL)
    for at, measured in enumerate(known.T):
        levels[at], variances[at] = level, variance + step[at]
        precisions[at] = measured / (variances[at] + spike[at])
        gain = variances[at] * precisions[at]
        level, variance = level + gain * (observed[at] - level), variances[at] * (1 - gain)

    gains, innovations = variances * precisions, (observed - levels) * precisions
    score, information = np.zeros((2, len(observed) + 1, len(known)))
    for at in reversed(range(len(observed))):
        carried = 1 - gains[at]
        score[at] = innovations[at] + carried * score[at + 1]
        information[at] = precisions[at] + carried**2 * information[at + 1]
    return (
        prior + (levels + variances * score[:-1]).T,
        _Evidence(score[:-1].T, information[:-1].T),
        _Evidence((innovations - gains * score[1:]).T, (precisions + gains**2 * information[1:]).T),
    )
