"""The points of a workload at which steps are simulated: a few to learn its operators, and others to aim by."""

import bisect
import itertools
import math
import random
from dataclasses import dataclass, replace

from opledger.core.workload import Layout, ModelWorkload, Phase, Point, Sizes, ladder_over

# A size is scaled from a large step's to the smallest step's. Rounding up may have inflated it, by less than this.
_ROUNDING = 0.9
# The odd step that is simulated may fall this much short of the largest.
_NEGLIGIBLE = 1.005
# The most steps of one layout that are simulated one by one, for the calls that are not interpolated.
MOST_LISTED_STEPS = 32


@dataclass(frozen=True)
class Probe:
    """A step to simulate. Its operators' sizes stand for all from `down` to `up` times as large."""

    point: Point
    down: float = 1.0
    up: float = 1.0
    # The like of `down` for the experts' products and the collectives.
    down_for_experts: float = 1.0
    # Whether only its vision tower counts, whose calls are measured at exactly their sizes.
    for_tower: bool = False


def probes(workload: ModelWorkload, layout: Layout, experts: int) -> list[Probe]:
    """The smallest step, and the largest of each phase. Each operator's sizes grow from the one to the other.

    The large steps have an odd number of tokens, because a model pads what does not divide among its ranks and experts,
    and the padding is an operator too. Experts that are split among ranks are fused only when none is padded, so such
    a layout also gets a step whose tokens divide evenly. With an image in each prompt, there is a step for each number
    of them too.
    """
    batch, context, phases = workload.batch, workload.context, workload.phases
    found = [Probe(Point("decode", batch.low, context.low) if "decode" in phases else Point("prefill", 1, context.low))]
    if "decode" in phases and batch.low < batch.high:
        found.append(_probe(workload, Point("decode", batch.high | 1, context.high)))
    if "prefill" in phases:
        requests = workload.prompts_at_once(context.low) | 1
        length = max(3, (_most_tokens(workload, "prefill") // requests - 1) | 1)
        # A shorter prompt than the workload's may not hold its image.
        length = max(length, context.low | 1) if workload.image else length
        found.append(_probe(workload, Point("prefill", requests, length)))
    if experts and layout.ep < layout.devices:
        even = experts * layout.tp
        point = Point("prefill", 1, even) if "prefill" in phases else Point("decode", even, context.low)
        smallest = batch.low if "decode" in phases else context.low
        found.append(replace(_probe(workload, point), down_for_experts=_ROUNDING * smallest / even))
    if workload.image and "prefill" in phases:
        counts = range(1, workload.prompts_at_once(context.low) + 1)
        found += (Probe(Point("prefill", requests, context.low), for_tower=True) for requests in counts)
    return found


def listed_points(workload: ModelWorkload) -> list[Point]:
    """Every step of a workload with one context and listed batches. Any other has none, and so has one with too many.

    Steps that differ only in their context would look alike to the reader in a layer whose cache does not grow.
    """
    context, batches = workload.context.low, workload.batch.spans if "decode" in workload.phases else ()
    prompts = workload.prompts_at_once(context) if "prefill" in workload.phases else 0
    ranged = context < workload.context.high or any(low < high for low, high in batches)
    if ranged or len(batches) + prompts > MOST_LISTED_STEPS:
        return []
    decodes = (Point("decode", batch, context) for batch, _ in batches)
    return [*decodes, *(Point("prefill", requests + 1, context) for requests in range(prompts))]


def _probe(workload: ModelWorkload, point: Point) -> Probe:
    """A step that stands for its whole phase."""
    if point.phase == "decode":
        tokens, least = point.batch, workload.batch.low
    else:
        tokens, least = point.batch * point.context, workload.context.low
    down, up = _ROUNDING * least / tokens, _most_tokens(workload, point.phase) / tokens
    # A step that is about as large as the largest needs no scaling, which could reach for the ladder's next size.
    return Probe(point, down, 1.0 if 1 / 2 < up < _NEGLIGIBLE else up, down)


def _most_tokens(workload: ModelWorkload, phase: Phase) -> int:
    """The requests of the largest decode, or the tokens of the largest prefill, rounded up to the ladder."""
    if phase == "decode":
        return workload.batch.high
    longest = workload.context.high
    most = min(
        workload.batch.high * longest, workload.max_batched_tokens or workload.prompts_at_once(longest) * longest
    )
    return ladder_over(most, most)[-1]


def random_points(workload: ModelWorkload, phase: Phase, count: int, draw: random.Random) -> list[Point]:
    """Steps of one phase, spread over the workload's ranges by Latin hypercube sampling."""
    quantiles = [[(slot + draw.random()) / count for slot in draw.sample(range(count), count)] for _ in range(2)]
    points = []
    for of_batch, of_context in zip(*quantiles, strict=True):
        context = _size_at(workload.context, of_context)
        batches = workload.batch if phase == "decode" else Sizes(((1, workload.prompts_at_once(context)),))
        points.append(Point(phase, _size_at(batches, of_batch), context))
    return points


def _size_at(sizes: Sizes, quantile: float) -> int:
    """A quantile of sizes whose chance falls with their square root.

    That is halfway between equal chances for all sizes, which would hardly draw a small batch, and for all octaves.
    """
    roots = [(math.sqrt(low), math.sqrt(high + 1)) for low, high in sizes.spans]
    ends = list(itertools.accumulate(high - low for low, high in roots))
    span = min(bisect.bisect(ends, quantile * ends[-1]), len(ends) - 1)
    low, high = sizes.spans[span]
    return min(max(int((roots[span][1] - ends[span] + quantile * ends[-1]) ** 2), low), high)
