"""The error that remains in a model's step time, from steps that played no part in choosing its cases.

A held-out step is priced from the measured cases as the reader would price it. Its largest calls are then measured at
exactly their sizes. Those times never reach the ledger, so the error is that of the database as it is published.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from opledger.simulators.common.steps import StepModel

# The share of a held-out step's time that is checked, largest calls first. The rest is taken to be as far off.
_CHECKED_SHARE = 0.8


@dataclass(frozen=True)
class Priced:
    """The calls of one case in a step, and the reader's time and the device seconds that are expected for one."""

    case_id: str
    calls: int
    us: float
    seconds: float


def priced_steps(model: StepModel, times_us: Mapping[str, float], seconds: Mapping[str, float]) -> list[list[Priced]]:
    """The largest calls of each held-out step. A call that the measured cases cannot price is left to the audit."""
    steps = []
    for lookups in model.held_out:
        calls: dict[str, Priced] = {}
        for each in lookups:
            curve = model.curves[each.curve]
            us, cost = (curve.answers(curve.known(own), each.batch, [each.size]).item() for own in (times_us, seconds))
            if us > 0:
                earlier = calls[each.case_id].calls if each.case_id in calls else 0
                calls[each.case_id] = Priced(each.case_id, earlier + each.calls, us, cost if cost > 0 else 0.0)
        step, left = [], _CHECKED_SHARE * math.fsum(each.calls * each.us for each in calls.values())
        for priced in sorted(calls.values(), key=lambda each: -each.calls * each.us):
            if left > 0:
                step.append(priced)
                left -= priced.calls * priced.us
        steps.append(step)
    return [step for step in steps if step]


def step_errors(steps: Sequence[Sequence[Priced]], true_us: Mapping[str, float]) -> list[float]:
    """The relative error of each step whose calls all have a true time."""
    return [
        abs(sum(each.calls * each.us for each in step) / sum(each.calls * true_us[each.case_id] for each in step) - 1)
        for step in steps
        if all(each.case_id in true_us for each in step)
    ]
