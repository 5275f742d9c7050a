"""The points of a workload at which it is audited and reported, and the grid of its prefills."""

import random
from collections.abc import Iterator

from opledger.core.workload import ModelWorkload, Point, ladder_over

# A workload with no more points than this is measured at exactly those.
_FEW_POINTS = 5
# The batch at which TensorCast's padding first mixes up attention's rows.
_PADDED_BATCH = 16


def every_point(workload: ModelWorkload) -> list[Point] | None:
    """All points of a workload of one batch and one context, or None if it has more than a few."""
    batch, context = workload.batch, workload.context
    if batch.low < batch.high or context.low < context.high:
        return None
    prompts = range(1, workload.prompts_at_once(context.low) + 1) if "prefill" in workload.phases else ()
    points = [Point("decode", batch.low, context.low)] * ("decode" in workload.phases)
    points += (Point("prefill", requests, context.low) for requests in prompts)
    return points if len(points) <= _FEW_POINTS else None


def audit_points(workload: ModelWorkload) -> list[Point]:
    """Both ends of the workload, and points between that were not measured. They are the same each time."""
    if points := every_point(workload):
        return points
    batch, context, draw = workload.batch, workload.context, random.Random(0).randint
    points = []
    if "decode" in workload.phases:
        padded = _PADDED_BATCH if batch.low <= _PADDED_BATCH <= batch.high else batch.high
        points += (Point("decode", batch.low, context.low), Point("decode", batch.high, context.high))
        points += (
            Point("decode", size, draw(context.low, context.high)) for size in (padded, draw(batch.low, batch.high))
        )
    if "prefill" in workload.phases:
        length = draw(context.low, context.high)
        points += [Point("prefill", 1, context.low)] * (not points)
        points.append(Point("prefill", draw(1, workload.prompts_at_once(length)), length))
        points.append(Point("prefill", workload.prompts_at_once(context.high), context.high))
    return list(dict.fromkeys(points))


def reference_points(workload: ModelWorkload) -> list[Point]:
    """The largest step of each phase, which is among the audit's."""
    longest = workload.context.high
    batches = {"decode": workload.batch.high, "prefill": workload.prompts_at_once(longest)}
    return [Point(phase, batches[phase], longest) for phase in workload.phases]


def prefill_grid(workload: ModelWorkload) -> Iterator[Point]:
    """Each length has the batches of the next shorter one, so that every prompt between the two has neighbours."""
    lengths = workload.context.to_measure
    for shorter, length in zip([lengths[0], *lengths], lengths, strict=False):
        yield from (Point("prefill", batch, length) for batch in ladder_over(1, workload.prompts_at_once(shorter)))
