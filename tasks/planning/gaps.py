"""The error to expect between the measured sizes of a line, and the size whose measurement would remove most of it.

A line is a time against one size. Between two measured sizes, the true log time is taken to be a guess at its shape
plus a Brownian bridge over the log size. The bridge is rough where the gap's ends missed the line through their own
neighbours, which is how a cliff draws measurements until it lies between two adjacent sizes.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from opledger.simulators.common.steps import Floats, Rule, fitted_line

# The roughness assumed before anything is known: a standard deviation of log time over one doubling of the size.
_ROUGHNESS = 0.07
# The same along a prompt's length, where the time turns from the first power to the second.
_PROMPT_ROUGHNESS = 0.14
# The part of the assumed roughness that remains where the gap's ends, or a guide, show the line to be straight.
_LEAST_ROUGHNESS = 0.3
# How far the guess at a gap's shape moves from the reader's line towards a flat start and a proportional end.
_KNEE = 0.5
# The mean absolute value of a normal error, in standard deviations.
_MEAN_ABSOLUTE = math.sqrt(2 / math.pi)


@dataclass(frozen=True)
class Split:
    """Measuring position `at` of the gap from `low` to `high` should remove `gain` from the step's relative error."""

    low: int
    at: int
    high: int
    gain: float
    seconds: float


@dataclass(frozen=True)
class Line:
    """All arrays have a value for each of the ascending `sizes`.

    `times` are NaN where nothing is measured. `weights` say how much of the step rests on each size, and `seconds` what
    measuring it would cost, which is infinite where it cannot be measured. Each of the `guides` holds the times of a
    like line, with NaN where it has none. `noise` is the standard deviation of a measured log time.
    """

    rule: Rule
    sizes: Floats
    times: Floats
    weights: Floats
    seconds: Floats
    guides: Sequence[Floats]
    noise: float

    @cached_property
    def gaps(self) -> list[tuple[int, int]]:
        """The positions of each two consecutive measured sizes that have others between them."""
        return [(low, high) for low, high in itertools.pairwise(self._measured) if high > low + 1]

    def error(self, low: int, high: int) -> float:
        """The step's expected relative error from the sizes between two positions, once both are measured."""
        guess, roughness = self._belief
        inside = slice(low + 1, high)
        answer = self._chord(guess, low, high)
        if self.rule == "fitted":
            answer = np.clip(self._fit[inside], *sorted(guess[[low, high]]))
        variance = roughness[inside] ** 2 * self._bridge(low, high) * _MEAN_ABSOLUTE**2
        return float(self.weights[inside] @ np.sqrt(variance + (answer / guess[inside] - 1) ** 2))

    def best_split(self, low: int, high: int) -> Split | None:
        """The size between two positions that removes the most error for its cost."""
        whole = self.error(low, high)
        splits = (
            Split(low, at, high, whole - self.error(low, at) - self.error(at, high), float(self.seconds[at]))
            for at in range(low + 1, high)
            if whole > 0 and self.seconds[at] < math.inf
        )
        return max((each for each in splits if each.gain > 0), key=lambda each: each.gain / each.seconds, default=None)

    @cached_property
    def _measured(self) -> list[int]:
        return [int(position) for position in np.flatnonzero(self.times > 0)]

    @cached_property
    def _octaves(self) -> Floats:
        return np.log2(self.sizes)

    @cached_property
    def _fit(self) -> Floats:
        return fitted_line(self.sizes[self._measured], self.times[self._measured], self.sizes)

    def _chord(self, times: Floats, low: int, high: int) -> Floats:
        """The times that interpolating between two positions gives for those between."""
        x, y = (self._octaves, np.log(times)) if self.rule == "power" else (self.sizes, times)
        between = y[low] + (y[high] - y[low]) * (x[low + 1 : high] - x[low]) / (x[high] - x[low])
        chord: Floats = np.exp(between) if self.rule == "power" else between
        return chord

    def _bridge(self, low: int, high: int) -> Floats:
        """The variance between two positions of a Brownian bridge whose roughness is 1."""
        start, end, inside = self._octaves[low], self._octaves[high], self._octaves[low + 1 : high]
        variance: Floats = (inside - start) * (end - inside) / (end - start)
        return variance

    def _surprise(self, times: Floats, low: int, at: int, high: int) -> float:
        """The roughness that a time shows by missing the line between two others, beyond what noise explains."""
        miss = math.log(self._chord(times, low, high)[at - low - 1] / times[at])
        return math.sqrt(max(miss**2 - 1.5 * self.noise**2, 0) / self._bridge(low, high)[at - low - 1])

    @cached_property
    def _belief(self) -> tuple[Floats, Floats]:
        """The guess at each size's time, and the roughness around it."""
        measured = self._measured
        triples = zip(measured, measured[1:], measured[2:], strict=False)
        surprises = {at: self._surprise(self.times, low, at, high) for low, at, high in triples}
        guess, roughness = self.times.copy(), np.zeros(len(self.sizes))
        assumed = _PROMPT_ROUGHNESS if self.rule == "power" else _ROUGHNESS
        for low, high in self.gaps:
            inside, chord = slice(low + 1, high), self._chord(self.times, low, high)
            seen = [surprises[end] for end in (low, high) if end in surprises]
            # The assumed roughness counts as one more observation.
            variance = (assumed**2 + sum(each**2 for each in seen)) / (1 + len(seen))
            shape, guided = self._guided_shape(low, high)
            guess[inside] = chord * np.where(guided.any(), shape, self._knee(low, high, chord))
            floor = (_LEAST_ROUGHNESS * assumed) ** 2
            roughness[inside] = np.sqrt(np.where(guided, max(floor, variance / 4), max(floor, variance)))
        return guess, roughness

    def _knee(self, low: int, high: int, chord: Floats) -> Floats:
        """The ratio to the chord that a roofline suggests: a kernel's time is flat until its device is full."""
        proportional = self.times[high] * self.sizes[low + 1 : high] / self.sizes[high]
        roofline = np.maximum(min(self.times[low], self.times[high]), proportional)
        ratio: Floats = (roofline / chord) ** (0 if self.rule == "power" else _KNEE)
        return ratio

    def _guided_shape(self, low: int, high: int) -> tuple[Floats, Floats]:
        """The guides' mean ratio to their own chord between two positions, and where any of them has a time."""
        logs, seen = [], np.zeros(high - low - 1, bool)
        for guide in self.guides:
            known = np.flatnonzero(guide > 0)
            inside = guide[low + 1 : high] > 0
            if inside.any() and known[0] <= low and high <= known[-1]:
                whole = np.interp(self.sizes, self.sizes[known], guide[known])
                if self.rule == "power":
                    whole = np.exp(np.interp(self._octaves, self._octaves[known], np.log(guide[known])))
                logs.append(np.log(whole[low + 1 : high] / self._chord(whole, low, high)))
                seen |= inside
        mean = np.mean(logs, axis=0) if logs else np.zeros(len(seen))
        # A departure that the guides' noise could explain is mostly left out.
        return np.exp(mean * mean**2 / (mean**2 + 1.5 * self.noise**2 / max(len(logs), 1))), seen
