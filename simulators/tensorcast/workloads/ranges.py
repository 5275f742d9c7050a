"""The cases that answer every step within a workload's ranges, worked out from a few simulated steps."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from opledger.collectors.operators.catalogue import Catalogue
from opledger.collectors.operators.tokens import sized
from opledger.core.case import Case
from opledger.core.collective import is_collective
from opledger.core.errors import InvalidCase
from opledger.core.stack import DeviceKind
from opledger.core.workload import ModelWorkload, Point, ladder_over
from opledger.simulators.tensorcast.matching.padding import padded_sizes
from opledger.simulators.tensorcast.process.model import Step
from opledger.simulators.tensorcast.traces import Demand, DemandedCase, Unanswerable, Unsupported
from opledger.simulators.tensorcast.traces.calls import Query
from opledger.simulators.tensorcast.traces.needs import case_for, searches_for
from opledger.simulators.tensorcast.workloads.curves import Place, pieces, place_of, with_pieces
from opledger.simulators.tensorcast.workloads.points import Probe


def demand_over(
    workload: ModelWorkload,
    probed: Sequence[tuple[Probe, Step]],
    mapping: Mapping[str, Any],
    catalogue: Catalogue,
    kind: DeviceKind,
    grid: Sequence[int],
) -> Demand:
    """The demand of a workload, from its probes. A call's share is divided among the cases of its curve."""
    shares: dict[Case, float] = defaultdict(float)
    refused: dict[tuple[str, str], float] = defaultdict(float)
    ops: dict[Case, set[str]] = defaultdict(set)
    free, steps = 0.0, [step for _, step in probed]
    for probe, step in probed:
        for call, share in zip(step.trace.calls, step.trace.shares(len(steps)), strict=True):
            try:
                found = [(search, case_for(search, catalogue, kind)) for search in searches_for(call, mapping, grid)]
            except Unanswerable as error:
                refused[call.op, str(error)] += share
                continue
            free += share * (not found)
            for search, case in found:
                if isinstance(search, Query) and search.mode == "attention":
                    curve = [case_for(query, catalogue, kind) for query in _attention(search, step, workload)]
                else:
                    curve = [*_curve(case, probe, step, catalogue), *_fewer_experts(case, step, steps, catalogue)]
                for each in curve:
                    shares[each] += share / len(found) / len(curve)
                    ops[each].add(call.op)
    needs = (DemandedCase(case, 0, shares[case], tuple(sorted(ops[case]))) for case in shares)
    return Demand(sorted(needs, key=lambda need: -need.share), Unsupported.ranked(refused), free)


def _curve(case: Case, probe: Probe, step: Step, catalogue: Catalogue) -> list[Case]:
    """The case's curve, over the sizes that it takes in the steps that the probe stands for."""
    place = place_of(case, catalogue, step.point.batch * step.point.new_tokens(step.layout))
    if place is None:
        return [case]
    down = probe.down_for_experts if pieces(case) or is_collective(case.kernel_type) else probe.down
    sizes = set(ladder_over(place.size * down, place.size * probe.up))
    if not is_collective(case.kernel_type):
        sizes |= {size for size in _head_counts(case) if min(sizes) <= size <= max(sizes)}
        # A row answers the sizes that it pads to, unless they have rows of their own.
        sizes |= {padded for size in sizes for padded in padded_sizes(size) if not pieces(case)}
    return list(_cases_at(place, sorted(sizes))) or [case]


def _cases_at(place: Place, sizes: Sequence[int]) -> Iterator[Case]:
    for size in sizes:
        # A size that the kernel refuses, such as half an element of a collective, is never asked for.
        with suppress(InvalidCase):
            yield place.at(size)


def _head_counts(case: Case) -> list[int]:
    """The interpolator puts a RoPE with as many tokens as heads on a curve of its own, which leaves a gap."""
    is_rope = case.kernel_type in ("_triton_rope", "ApplyRotaryPosEmb")
    return [spec.shape[2] + beside for spec in case.inputs[:2] for beside in (-1, 0, 1)] if is_rope else []


def _fewer_experts(case: Case, step: Step, steps: Sequence[Step], catalogue: Catalogue) -> Iterator[Case]:
    """The case with each longer list, up to that of the layout's largest step.

    The simulator deals tokens out to the experts in turn and lists only those that get some, so a list grows by the
    experts of one token until it has them all. A concatenation lists each expert once for each rank.
    """
    routing = [call for call in step.trace.calls if call.name == "init_routing_v2"]
    if not (count := pieces(case)) or not routing:
        return
    joined = case.kernel_type == "ConcatD"
    lists = (
        len(call.args[0])
        for other in steps
        for call in other.trace.calls
        if other.layout == step.layout and (call.name == "cat" if joined else call.name.startswith("grouped_matmul"))
    )
    stride, most = routing[0].inputs[1].shape[-1] * (step.layout.ep if joined else 1), max(lists)
    if count < most:
        for longer in (*range(count, most, stride), most):
            yield with_pieces(case, longer, catalogue[case.kernel_type])


def _attention(query: Query, step: Step, workload: ModelWorkload) -> Iterator[Query]:
    """The query at each batch and length of the grid that covers the step's phase."""
    if step.point.phase == "prefill":
        points = list(_prefill_grid(workload))
    else:
        batches, new = workload.batch.to_measure, step.point.new_tokens(step.layout)
        if query.attrs.get("rope"):
            # The simulator asks for latent attention by tokens alone, so a larger batch would get a smaller one's time.
            batches = sorted({*batches, *(-(-size // new) for size in padded_sizes(batches[-1] * new))})
        points = [Point("decode", *sizes) for sizes in itertools.product(batches, workload.context.to_measure)]
    for point in points:
        new = point.new_tokens(step.layout)
        length = point.context + new * (point.phase == "decode")
        lengths = {"query_lengths": [new] * point.batch, "kv_lengths": [length] * point.batch}
        yield replace(query, inputs=(sized(query.inputs[0], 0, new * point.batch),), attrs={**query.attrs, **lengths})


def _prefill_grid(workload: ModelWorkload) -> Iterator[Point]:
    """Each length has the batches of the next shorter one, so that every prompt between the two has neighbours."""
    lengths = workload.context.to_measure
    for shorter, length in zip([lengths[0], *lengths], lengths, strict=False):
        yield from (Point("prefill", batch, length) for batch in ladder_over(1, workload.prompts_at_once(shorter)))
