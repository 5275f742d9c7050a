"""Building a workload's step model from the look-ups of its probes, and drawing the steps that are held out."""

import random
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress

from opledger.core.case import Case
from opledger.core.errors import InvalidCase
from opledger.core.workload import ModelWorkload, Point
from opledger.simulators.common.steps import Curve, Lookup, StepModel, Steps, Term
from opledger.simulators.tensorcast.matching.padding import padded_sizes
from opledger.simulators.tensorcast.process.model import Step
from opledger.simulators.tensorcast.traces import Unanswerable
from opledger.simulators.tensorcast.workloads.points import random_points
from opledger.simulators.tensorcast.workloads.ranges import Called

# The steps of each phase over which the cases are weighed. More give smoother weights, and cost no device time.
_WEIGHED_STEPS = 256
# One step is held out for every so many cases of the grid, so that checking costs a like part of any workload.
_CASES_FOR_A_HELD_OUT_STEP = 200
# The fewest and the most steps that are held out. The stated error is uncertain by 0.75 / sqrt(steps) of itself.
_LEAST_HELD_OUT, _MOST_HELD_OUT = 6, 32


def step_model(
    workload: ModelWorkload, probed: Sequence[Step], lookups: Sequence[Sequence[Called]]
) -> tuple[StepModel, list[Case]]:
    """The model, and the cases of its held-out steps. `lookups` has a list for each of the `probed` steps."""
    parts: dict[Hashable, list[Called]] = {}
    for called in (called for own in lookups for called in own):
        parts.setdefault(called.curve, []).append(called)
    curves, positions = list(map(_curve, parts.values())), {key: index for index, key in enumerate(parts)}
    draw = random.Random(0)
    weighed = {phase: random_points(workload, phase, _WEIGHED_STEPS, draw) for phase in workload.phases}
    steps = []
    for step, own, per_request in _standing_for_a_phase(probed, lookups):
        terms = [_term(called, positions[called.curve], step.point, per_request) for called in own]
        batches, contexts = zip(*((point.batch, point.context) for point in weighed[step.point.phase]), strict=True)
        steps.append(Steps(step.point.phase == "prefill", terms, list(batches), list(contexts)))
    count = sum(len(curve.ids) for curve in curves) // _CASES_FOR_A_HELD_OUT_STEP
    builders = [own[0] for own in parts.values()]
    drawn = _held_out_points(workload, steps, min(max(count, _LEAST_HELD_OUT), _MOST_HELD_OUT))
    held_out = [list(_exact(own, point, curves, builders)) for own, point in drawn]
    model = StepModel(curves, steps, [[lookup for lookup, _ in step] for step in held_out])
    return model, list(dict.fromkeys(case for step in held_out for _, case in step))


def _curve(parts: Sequence[Called]) -> Curve:
    grid = {place: case for called in parts for place, case in called.grid.items()}
    batches, sizes = (sorted(set(axis)) for axis in zip(*grid, strict=True))
    ids = [[grid[batch, size].id if (batch, size) in grid else None for size in sizes] for batch in batches]
    irregular = sorted({size for called in parts for size in called.irregular} & set(sizes))
    pads_to = list(map(padded_sizes, sizes)) if parts[0].rule == "padded" else []
    return Curve(grid[next(iter(grid))].kernel_type, parts[0].rule, batches, sizes, ids, irregular, pads_to)


def _standing_for_a_phase(
    probed: Sequence[Step], lookups: Sequence[Sequence[Called]]
) -> Iterator[tuple[Step, Sequence[Called], set[tuple[Hashable, float]]]]:
    """Each layout's probes, less its smallest step if another has that phase.

    With each come the curves of the layout's smallest step, which is its first, and their sizes for each request.
    """
    for layout in dict.fromkeys(step.layout for step in probed):
        own = [(step, called) for step, called in zip(probed, lookups, strict=True) if step.layout == layout]
        # A probe for the vision tower has no look-up on a curve.
        own = [own[0], *(each for each in own[1:] if each[1])]
        (smallest, its_lookups), *larger = own
        per_request = {(called.curve, called.size / smallest.point.batch) for called in its_lookups}
        covered = any(step.point.phase == smallest.point.phase for step, _ in larger)
        yield from ((step, called, per_request) for step, called in (larger if covered else own))


def _term(called: Called, curve: int, point: Point, per_request: set[tuple[Hashable, float]]) -> Term:
    if called.is_attention:
        return Term(curve, called.calls, called.size - point.context, "context")
    # After its last layer, a prefill keeps one token of each request, however long the prompts are.
    if point.phase == "decode" or (called.curve, called.size / point.batch) in per_request:
        return Term(curve, called.calls, called.size / point.batch, "requests")
    return Term(curve, called.calls, called.size / point.batch / point.context, "tokens")


def _held_out_points(workload: ModelWorkload, steps: Sequence[Steps], count: int) -> list[tuple[Steps, Point]]:
    """The phases take turns, and so do the layouts within each. The draw owes nothing to any measured time."""
    draw, by_phase = random.Random(1), []
    for phase in workload.phases:
        own = [each for each in steps if each.prefill == (phase == "prefill")]
        draw.shuffle(own)
        points = random_points(workload, phase, count // len(workload.phases), draw) if own else []
        by_phase.append([(own[turn % len(own)], point) for turn, point in enumerate(points)])
    return [each for turn in zip(*by_phase, strict=True) for each in turn]


def _exact(
    steps: Steps, point: Point, curves: Sequence[Curve], builders: Sequence[Called]
) -> Iterator[tuple[Lookup, Case]]:
    """A step's look-ups, each with the case of exactly its size. One whose size its kernel refuses is left out."""
    for term in steps.terms:
        sizes, batch = curves[term.curve].sizes, point.batch if term.follows == "context" else 1
        size = min(max(round(term.size(point.batch, point.context, steps.prefill)), sizes[0]), sizes[-1])
        with suppress(InvalidCase, Unanswerable):
            case = builders[term.curve].at(batch, size)
            yield Lookup(term.curve, term.calls, batch, size, case.id), case
