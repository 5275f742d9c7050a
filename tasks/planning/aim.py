"""Aiming a model's run at its step time: which cases to open with, and which of the others to measure next."""

import heapq
import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from opledger.simulators.common.steps import Curve, Floats, StepModel
from opledger.tasks.planning.gaps import Line, Split

# A kernel with at least this share of some step is measured to the configured precision, and in every repeat.
_LARGE_SHARE = 0.15
# A smaller kernel's median need only be known so well that its doubt is this part of the error allowed to the step.
_PART_OF_THE_ERROR = 0.5
# The widest interval that is ever enough for a median, as a fraction of it.
COARSEST = 0.2
# How many like curves on either side, by their time, serve as a curve's guides.
_GUIDES = 2
# The device seconds that a case is assumed to cost at least, and where nothing on its curve says more.
_LEAST_SECONDS = 0.001
# A time's two neighbours are close if their sizes differ by at most this factor. The curve hardly bends between them.
_CLOSE = 4
# How many times with close neighbours it takes to estimate the noise.
_MISSES_FOR_NOISE = 4


@dataclass(frozen=True)
class Aim:
    """A workload's steps, and the mean relative error of their time at which measuring may stop."""

    name: str
    step_error: float
    model: StepModel

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> "Aim":
        return cls(record["name"], record["step_error"], StepModel.from_json(record["model"]))

    @cached_property
    def ids(self) -> set[str]:
        return {case_id for curve in self.model.curves for case_id in curve.ids}

    def precisions(self, times_us: Mapping[str, float]) -> dict[str, float | None]:
        """The precision that is enough for each case, by its curve's share of the steps at those times."""
        found: dict[str, float | None] = {}
        for curve, share in zip(self.model.curves, _weighed(self.model, times_us)[1], strict=True):
            enough = round(min(_PART_OF_THE_ERROR * self.step_error / max(share, 1e-9), COARSEST), 3)
            found |= dict.fromkeys(curve.ids, None if share >= _LARGE_SHARE else enough)
        return found


def opening(curve: Curve, possible: Collection[str]) -> list[str]:
    """The fewest of the `possible` cases from which the reader answers the curve's whole range, and from no wrong row.

    They are the ends of the first line and of each line that reaches further than those of all larger batches, the
    irregular sizes, and the sizes that any of those pad to.
    """
    lines = [
        own
        for line in curve.case_ids
        if (own := {size: each for size, each in zip(curve.sizes, line, strict=True) if each and each in possible})
    ]
    chosen, reach = list[str](), 0
    for line in reversed(lines):
        if max(line) > reach or line is lines[0]:
            sizes = {min(line), max(line), *(size for size in curve.irregular if size in line)}
            sizes |= {padded for size in sizes for padded in curve.padded(size)}
            chosen += (line[size] for size in sorted(sizes) if size in line)
        reach = max(reach, *line)
    return chosen


@dataclass(frozen=True)
class Known:
    """What a run knows when it chooses. The mappings are by case id.

    `times_us` were measured on this stack and `earlier_us` on another of the same device. `seconds` are the device
    times of measured cases. Only the `offered` cases can be chosen. `noise` is the standard deviation of a log time.
    If the host's other work can disturb the times, the noise may be larger, and is then estimated from them.
    """

    times_us: Mapping[str, float]
    seconds: Mapping[str, float]
    offered: Collection[str]
    earlier_us: Mapping[str, float]
    noise: float
    is_disturbed: bool


class Outlook:
    """The error that an aim's steps are expected to have from what is known, and the cases that would lessen it.

    The error is the mean over the steps of each size's share of the step times its expected relative error. Kernels'
    errors are added as if none cancelled another, since their cliffs mostly lie at the same sizes.
    """

    def __init__(self, aim: Aim, known: Known) -> None:
        self._model, self._known = aim.model, known
        self._times = [curve.known(known.times_us) for curve in aim.model.curves]
        self._weights, _ = _weighed(aim.model, known.times_us)
        self.noise = max(known.noise, self._scatter()) if known.is_disturbed else known.noise

    @cached_property
    def error(self) -> float:
        return math.fsum(line.error(*gap) for line, _ in self._lines for gap in line.gaps)

    def wanted(self, target: float, most_seconds: float = math.inf) -> list[str]:
        """The cheapest cases that should bring the error down to `target`, as far as `most_seconds` pay for them."""
        queue: list[tuple[float, int, Split, Line, list[list[str]]]] = []
        order = itertools.count()

        def offer(line: Line, ids: list[list[str]], low: int, high: int) -> None:
            if split := line.best_split(low, high):
                heapq.heappush(queue, (-split.gain / split.seconds, next(order), split, line, ids))

        error, chosen = self.error, dict[str, None]()
        for line, ids in self._lines if error > target else ():
            for gap in line.gaps:
                offer(line, ids, *gap)
        while queue and error > target:
            *_, split, line, ids = heapq.heappop(queue)
            seconds = 0 if chosen.keys() >= set(ids[split.at]) else split.seconds
            if seconds <= most_seconds:
                chosen |= dict.fromkeys(ids[split.at])
                error, most_seconds = error - split.gain, most_seconds - seconds
                offer(line, ids, split.low, split.at)
                offer(line, ids, split.at, split.high)
        return list(chosen)

    def _scatter(self) -> float:
        """The noise that the heavy curves show, from how far their times lie off the line through close neighbours."""
        misses = []
        for curve, times, weights in zip(self._model.curves, self._times, self._weights, strict=True):
            for line in times if weights.sum() >= _LARGE_SHARE / 2 else ():
                x, y = np.log(curve.sizes)[line > 0], np.log(line[line > 0])
                off = y[1:-1] - y[:-2] - (y[2:] - y[:-2]) * (x[1:-1] - x[:-2]) / (x[2:] - x[:-2])
                misses += np.abs(off[x[2:] - x[:-2] <= math.log(_CLOSE) + 1e-9]).tolist()
        # For independent normal errors, the median miss is 0.83 of their standard deviation.
        return statistics.median(misses) / 0.83 if len(misses) >= _MISSES_FOR_NOISE else 0.0

    @cached_property
    def _lines(self) -> list[tuple[Line, list[list[str]]]]:
        """Each line that can be refined, with the cases that measuring each of its sizes takes."""
        alike: dict[tuple[str, bool], list[int]] = defaultdict(list)
        for index, curve in enumerate(self._model.curves):
            if self._weights[index].any() and len(curve.ids) > 2:
                alike[curve.kernel, len(curve.batches) > 1].append(index)
        lines: list[tuple[Line, list[list[str]]]] = []
        for (_, has_batches), indices in alike.items():
            indices.sort(key=lambda index: np.nanmax(self._times[index]))
            for at, index in enumerate(indices):
                near = [other for other in indices[max(at - _GUIDES, 0) : at + _GUIDES + 1] if other != index]
                lines += self._lines_of(index, [] if has_batches else near)
        return lines

    def _lines_of(self, index: int, neighbours: Sequence[int]) -> Iterator[tuple[Line, list[list[str]]]]:
        """A curve's lines along its sizes, and for attention also those across its batches.

        A batch that has no line yet is interpolated between two that have. So its weight rests on their lines, and on
        a line across the batches, on which measuring a batch means measuring both of its ends.
        """
        curve, times, weights = self._model.curves[index], self._times[index], self._weights[index]
        earlier, noise = curve.known(self._known.earlier_us), self.noise
        seconds = np.fmax(_filled(replace(curve, rule="linear"), curve.known(self._known.seconds)), _LEAST_SECONDS)
        seconds[~self._choosable(curve, times)] = math.inf
        sizes, batches = np.array(curve.sizes, float), np.array(curve.batches, float)
        rows = [int(row) for row in np.flatnonzero((times > 0).any(axis=1))]
        for at, row in enumerate(rows):
            guides = [earlier[row], *(times[other] for other in rows[max(at - 1, 0) : at + 2] if other != row)]
            guides += (self._on_sizes(other, curve.sizes) for other in neighbours)
            resting = np.interp(batches, batches[rows], np.eye(len(rows))[at]) @ weights
            line = Line(curve.rule, sizes, times[row], resting, seconds[row], guides, noise)
            yield line, [[case_id or ""] for case_id in curve.case_ids[row]]
        if len(rows) > 1:
            ends = [sorted({own[0], own[-1]}) for own in map(np.flatnonzero, np.array(curve.case_ids, bool))]
            missing = [[column for column in own if not times[row, column] > 0] for row, own in enumerate(ends)]
            cost = np.array([seconds[row, own].sum() or math.inf for row, own in enumerate(missing)])
            ids = [[curve.case_ids[row][column] or "" for column in own] for row, own in enumerate(missing)]
            # The longer half of the sizes goes by the last column, for the batches that reach it.
            longer = (sizes**2 > sizes[0] * sizes[-1]) & np.array([[bool(line[-1])] for line in curve.case_ids])
            for column, own in ((0, ~longer), (-1, longer)):
                resting = (weights * own).sum(axis=1)
                yield Line("linear", batches, times[:, column], resting, cost, [earlier[:, column]], noise), ids

    def _choosable(self, curve: Curve, times: Floats) -> Any:
        """Which cases are on offer. One waits for the sizes that it pads to, or its row might answer for them."""
        offered = np.array([[case_id in self._known.offered for case_id in line] for line in curve.case_ids])
        if curve.rule == "padded":
            lacking = {size for size, us in zip(curve.sizes, times[0], strict=True) if not us > 0}
            offered &= np.array([lacking.isdisjoint(curve.padded(size)) for size in curve.sizes])
        return offered

    def _on_sizes(self, index: int, sizes: Sequence[int]) -> Floats:
        own = dict(zip(self._model.curves[index].sizes, self._times[index][0], strict=True))
        return np.array([own.get(size, np.nan) for size in sizes])


def _weighed(model: StepModel, times_us: Mapping[str, float]) -> tuple[list[Floats], list[float]]:
    """For each curve, each size's mean share of all steps, and the curve's largest share of one phase and layout.

    A size that lies between two of the grid's gives its share to both.
    """
    answers = [np.nan_to_num(_filled(curve, curve.known(times_us))) for curve in model.curves]
    weights, shares = [np.zeros(each.shape) for each in answers], [0.0] * len(answers)
    for steps in model.steps:
        batches, contexts, parts = np.array(steps.batches, float), np.array(steps.contexts, float), []
        for term in steps.terms:
            curve = model.curves[term.curve]
            along = _between(curve.sizes, term.size(batches, contexts, steps.prefill))
            for (row, of_row), (column, of_column) in itertools.product(_between(curve.batches, batches), along):
                us = term.calls * of_row * of_column * answers[term.curve][row, column]
                parts.append((term.curve, row, column, us))
        whole, own = np.maximum(sum(us for *_, us in parts), 1e-9) * len(batches), defaultdict[int, float](float)
        for index, row, column, us in parts:
            np.add.at(weights[index], (row, column), us / whole / len(model.steps))
            own[index] += float((us / whole).sum())
        for index, share in own.items():
            shares[index] = max(shares[index], share)
    return weights, shares


def _filled(curve: Curve, known: Floats) -> Floats:
    """The reader's answer at every size of the grid."""
    return np.array([curve.answers(known, batch, curve.sizes) for batch in curve.batches])


def _between(grid: Sequence[int], sizes: Floats) -> list[tuple[Any, Floats]]:
    """The positions in the grid below and above each size, with their weights in a linear interpolation."""
    place = np.interp(sizes, grid, np.arange(len(grid)))
    below = place.astype(int)
    return [(below, 1 - (place - below)), (below + 1 - (below == len(grid) - 1), place - below)][: len(grid)]
