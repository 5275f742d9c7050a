"""A workload's steps as sums over curves, by which a step can be priced from the times of a few cases.

The prices follow the reader's interpolation. They serve to choose cases and to state an error, and are never stored.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
# For each batch, its times by size.
_Lines = Mapping[int, Mapping[int, float]]

# How the reader answers between a curve's rows:
#   linear  on the straight line between the two nearest rows
#   padded  likewise, but a row also answers the sizes that it pads to, unless those have rows of their own
#   fitted  on one straight line through all rows, kept between the two nearest rows' times, as for a collective
#   power   as a power of the size, as for the length of a prompt
Rule = Literal["linear", "padded", "fitted", "power"]


@dataclass(frozen=True)
class Curve:
    """The full grid of one kernel's cases that differ only in size. Attention has one line for each batch.

    `case_ids` has a row for each of `batches` and a column for each of `sizes`, with None where there is no case.
    `irregular` are the sizes whose rows the reader does not treat like their neighbours, and which it therefore needs.
    Under the rule `padded`, `pads_to` has for each of `sizes` the larger ones that its row would answer.
    """

    kernel: str
    rule: Rule
    batches: list[int]
    sizes: list[int]
    case_ids: list[list[str | None]]
    irregular: list[int]
    pads_to: Sequence[Sequence[int]] = ()

    def padded(self, size: int) -> Sequence[int]:
        return self.pads_to[self.sizes.index(size)] if self.pads_to else ()

    @property
    def ids(self) -> list[str]:
        return [case_id for line in self.case_ids for case_id in line if case_id]

    def known(self, values: Mapping[str, float]) -> Floats:
        """The values, which are given by case id, in the layout of `case_ids`. NaN stands for none."""
        return np.array([[values.get(case_id or "", np.nan) for case_id in line] for line in self.case_ids])

    def answers(self, known: Floats, batch: int, sizes: list[int]) -> Floats:
        """The reader's time for each of the sizes at one batch, from the `known` times. NaN beyond their range."""
        lines = {
            own: {size: us for size, us in zip(self.sizes, line, strict=True) if us > 0}
            for own, line in zip(self.batches, known.tolist(), strict=True)
        }
        between = times_between({own: line for own, line in lines.items() if line}, batch, sizes, self.rule == "power")
        if self.rule != "fitted" or len(rows := lines[batch]) < 2:
            return between
        at, took = np.array(list(rows.items())).T
        above = np.searchsorted(at, sizes).clip(max=len(at) - 1)
        below = (np.searchsorted(at, sizes, side="right") - 1).clip(min=0)
        ends = np.sort([took[below], took[above]], axis=0)
        return np.where(np.isnan(between), np.nan, np.clip(fitted_line(at, took, np.array(sizes)), *ends))


def times_between(lines: _Lines, batch: int, lengths: Sequence[int], prompts: bool) -> Floats:
    """Interpolates along the measured batches' lines, and then between the two nearest. NaN is beyond their range."""
    asked = np.array(lengths, float)
    smaller, larger = [other for other in lines if other <= batch], [other for other in lines if other >= batch]
    low, below = _nearest(lines, sorted(smaller, reverse=True), asked, prompts)
    high, above = _nearest(lines, sorted(larger), asked, prompts)
    return below + (above - below) * (batch - low) / np.maximum(high - low, 1)


def _nearest(lines: _Lines, batches: Sequence[int], lengths: Floats, prompts: bool) -> tuple[Floats, Floats]:
    """For each length, the first of the batches whose line reaches it, and that line's time. NaN where none does."""
    found, times = np.full(len(lengths), np.nan), np.full(len(lengths), np.nan)
    for batch in batches:
        if not (open_ := np.isnan(times)).any():
            break
        known, took = np.array(sorted(lines[batch].items())).T
        if prompts:
            # A prompt's time grows as a power of its length, between the first and the second.
            along = np.exp(np.interp(np.log(lengths), np.log(known), np.log(took), left=np.nan, right=np.nan))
        else:
            along = np.interp(lengths, known, took, left=np.nan, right=np.nan)
        found[open_], times[open_] = batch, along[open_]
    return found, times


def fitted_line(sizes: Floats, times: Floats, asked: Floats) -> Floats:
    """The least-squares line through the times, at the `asked` sizes."""
    centred = sizes - sizes.mean()
    line: Floats = times.mean() + (asked - sizes.mean()) * (centred @ times) / (centred @ centred)
    return line


@dataclass(frozen=True)
class Term:
    """The calls of a step that lie on one curve, which is named by its position in `StepModel.curves`.

    Their size is `scale` for each of the step's `tokens` or `requests`. For attention it is the `context` plus `scale`.
    """

    curve: int
    calls: int
    scale: float
    follows: Literal["tokens", "requests", "context"]

    def size(self, batch: Any, context: Any, prefill: bool) -> Any:
        """The size in a step of that batch and context, which may be arrays. A decode's tokens go by its requests."""
        if self.follows == "context":
            return context + self.scale
        return self.scale * batch * (context if prefill and self.follows == "tokens" else 1)


@dataclass(frozen=True)
class Steps:
    """The steps of one phase in one layout: what they call, and a sample of their batches and contexts."""

    prefill: bool
    terms: list[Term]
    batches: list[int]
    contexts: list[int]


@dataclass(frozen=True)
class Lookup:
    """The calls of a held-out step that lie on one curve, with the case that does exactly their work."""

    curve: int
    calls: int
    batch: int
    size: int
    case_id: str


@dataclass(frozen=True)
class StepModel:
    """`held_out` are steps at random sizes, on or off the grid, that play no part in choosing cases."""

    curves: list[Curve]
    steps: list[Steps]
    held_out: list[list[Lookup]]

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> "StepModel":
        """Reads what `dataclasses.asdict` gave."""
        steps = [Steps(**each | {"terms": [Term(**term) for term in each["terms"]]}) for each in record["steps"]]
        held_out = [[Lookup(**each) for each in step] for step in record["held_out"]]
        return cls([Curve(**each) for each in record["curves"]], steps, held_out)
