"""The cases that answer every step within a workload's ranges, worked out from a few simulated steps."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from opledger.collectors.operators.catalogue import Catalogue
from opledger.collectors.operators.tokens import sized
from opledger.core.case import Case
from opledger.core.collective import is_collective
from opledger.core.errors import InvalidCase
from opledger.core.stack import DeviceKind
from opledger.core.workload import ModelWorkload, ladder_over
from opledger.simulators.common.demand import Demand, DemandedCase, Unsupported
from opledger.simulators.common.points import prefill_grid
from opledger.simulators.common.steps import Rule
from opledger.simulators.tensorcast.matching.padding import padded_sizes
from opledger.simulators.tensorcast.process.model import Step
from opledger.simulators.tensorcast.respelling.by_tokens import PHASED_LAYER
from opledger.simulators.tensorcast.traces import Call, Trace, Unanswerable, demand_of
from opledger.simulators.tensorcast.traces.calls import Query
from opledger.simulators.tensorcast.traces.families import as_the_optimiser_decodes
from opledger.simulators.tensorcast.traces.needs import case_for, searches_for
from opledger.simulators.tensorcast.workloads.curves import Place, pieces, place_of, with_pieces
from opledger.simulators.tensorcast.workloads.points import Probe
from opledger.simulators.tensorcast.workloads.unreadable import answers_one_step, check_between_sizes

# The kernels whose row of one token the interpolator keeps on their curve.
_KEEP_ONE = ("MatMulV2", "QuantBatchMatmulV3")
# The recent keys that DeepSeek-V4 keeps of each request.
_WINDOW = 128


@dataclass(frozen=True)
class Called:
    """One look-up of a probe's step, and the cases that answer it in all the steps that the probe stands for.

    `grid` has them by batch and size, where the batch is 1 for all kernels but attention, and `at` builds the case of
    any batch and size or raises InvalidCase. `curve` is equal for the look-ups whose grids are parts of one curve.
    """

    calls: int
    size: float
    curve: Hashable
    rule: Rule
    grid: dict[tuple[int, int], Case]
    at: Callable[[int, int], Case]
    irregular: Sequence[int] = ()
    is_attention: bool = False


def demand_over(
    workload: ModelWorkload,
    probed: Sequence[tuple[Probe, Step]],
    listed: Sequence[Step],
    mapping: Mapping[str, Any],
    catalogue: Catalogue,
    kind: DeviceKind,
    grid: Sequence[int],
) -> tuple[Demand, list[list[Called]]]:
    """The demand of a workload's full grid, and each probe's look-ups. A call's share is divided among its cases.

    `listed` is all of the workload's steps, or none. They give the cases of the calls that are not interpolated.
    """
    shares: dict[Case, float] = defaultdict(float)
    refused: dict[tuple[str, str], float] = defaultdict(float)
    ops: dict[Case, set[str]] = defaultdict(set)
    free, steps, lookups = 0.0, [step for probe, step in probed if not probe.for_tower], list[list[Called]]()
    towers = [_part_of(step.trace, lambda call: call.in_tower) for probe, step in probed if probe.for_tower]
    in_towers: dict[str, list[Case]] = defaultdict(list)
    for need in demand_of(towers, mapping, catalogue, kind, grid).needs:
        shares[need.case], ops[need.case] = 0.0, set(need.ops)
        for op in need.ops if need.calls else ():
            in_towers[op].append(need.case)
    one_by_one = 0.0
    # Attention's grid is the dearest to build, and the probes of one phase share it.
    built: dict[str, Case] = {}

    def attention_case(query: Query) -> Case:
        if (text := repr(query)) not in built:
            built[text] = case_for(query, catalogue, kind)
        return built[text]

    for probe, step in probed:
        lookups.append([])
        if probe.for_tower:
            continue
        for call, count, share in zip(step.trace.calls, step.trace.counts, step.trace.shares(len(steps)), strict=True):
            if listed and answers_one_step(call):
                one_by_one += share
                continue
            try:
                check_between_sizes(call, step.trace, mapping)
                found = [(search, case_for(search, catalogue, kind)) for search in searches_for(call, mapping, grid)]
            except Unanswerable as error:
                refused[call.op, str(error)] += share
                continue
            free += share * (not found)
            if call.in_tower:
                for each in in_towers[call.op] if found else ():
                    shares[each] += share / len(in_towers[call.op])
                continue
            for search, case in found:
                if isinstance(search, Query) and search.mode == "attention":
                    called = _attention(search, count, step, workload, attention_case)
                    cases = list(called.grid.values())
                else:
                    called = _curve(case, count, probe, step, workload, catalogue)
                    cases = [*called.grid.values(), *_fewer_experts(case, step, steps, catalogue)]
                    cases += [other for each in cases for other in as_the_optimiser_decodes(each, catalogue)]
                lookups[-1].append(called)
                for each in cases:
                    shares[each] += share / len(found) / len(cases)
                    ops[each].add(call.op)
    exact = demand_of([_part_of(step.trace, answers_one_step) for step in listed], mapping, catalogue, kind, grid)
    for need in exact.needs:
        shares[need.case] += one_by_one * need.share
        ops[need.case].update(need.ops)
    for refusal in exact.unsupported:
        refused[refusal.op, refusal.reason] += one_by_one * (refusal.share or 0)
    free += one_by_one * exact.free_share
    needs = (DemandedCase(case, 0, shares[case], tuple(sorted(ops[case]))) for case in shares)
    return Demand(sorted(needs, key=lambda need: -need.share), Unsupported.ranked(refused), free), lookups


def _part_of(trace: Trace, wanted: Callable[[Call], bool]) -> Trace:
    """The trace with the wanted calls alone."""
    own = list(map(wanted, trace.calls))
    calls, counts = tuple(itertools.compress(trace.calls, own)), tuple(itertools.compress(trace.counts, own))
    return Trace(trace.name, calls, counts, tuple(itertools.compress(trace.times_us, own)), ())


def _curve(case: Case, calls: int, probe: Probe, step: Step, workload: ModelWorkload, catalogue: Catalogue) -> Called:
    """The case's curve, over the sizes that it takes in the steps that the probe stands for."""
    alone = Called(calls, 1, case, "linear", {(1, 1): case}, lambda *_: case)
    place = place_of(case, catalogue, step.point.batch * step.point.new_tokens(step.layout))
    if place is None:
        return alone
    rule: Rule = "fitted" if is_collective(case.kernel_type) else "linear" if pieces(case) else "padded"
    down = probe.down if rule == "padded" else probe.down_for_experts
    # The experts' products answer through the interpolator alone, but the exact look-up pads a concatenation's pieces.
    rule = "padded" if case.kernel_type == "ConcatD" else rule
    sizes = set(ladder_over(place.size * down, place.size * probe.up))
    sizes |= {size for size in _head_counts(case) if min(sizes) <= size <= max(sizes)}
    if case.kernel_type == "ScatterNdUpdateV2":
        # A prefill writes only its last window of keys, in two parts of any size.
        sizes |= set(ladder_over(1, _WINDOW if step.point.phase == "prefill" else 1))
    if case.kernel_type in PHASED_LAYER.values():
        # The phases share a table, so neither may reach further towards the other than its own steps do.
        low, high = workload.context.low, workload.batch.high * (1 + step.layout.mtp)
        own = ladder_over(low, max(low, *sizes)) if step.point.phase == "prefill" else ladder_over(min(sizes), high)
        rule, sizes = "linear", sizes.intersection(own)
    if rule == "padded":
        sizes |= {padded for size in sizes for padded in padded_sizes(size)}
    cases = {(1, size): each for size, each in _cases_at(place, sorted(sizes))}
    irregular = [*_head_counts(case), *_after_one(case)]
    return (
        Called(calls, place.size, place.curve, rule, cases, lambda _, size: place.at(size), irregular)
        if cases
        else alone
    )


def _cases_at(place: Place, sizes: Sequence[int]) -> Iterator[tuple[int, Case]]:
    for size in sizes:
        # A size that the kernel refuses, such as half an element of a collective, is never asked for.
        with suppress(InvalidCase):
            yield size, place.at(size)


def _head_counts(case: Case) -> list[int]:
    """The interpolator puts a RoPE with as many tokens as heads on a curve of its own, which leaves a gap."""
    is_rope = case.kernel_type in ("_triton_rope", "ApplyRotaryPosEmb")
    return [spec.shape[2] + beside for spec in case.inputs[:2] for beside in (-1, 0, 1)] if is_rope else []


def _after_one(case: Case) -> list[int]:
    """The interpolator takes a first axis of 1 for a batch and drops it, so that its curve begins at the next size."""
    return [] if case.kernel_type in _KEEP_ONE or is_collective(case.kernel_type) else [2]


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


def _attention(
    query: Query, calls: int, step: Step, workload: ModelWorkload, case_of: Callable[[Query], Case]
) -> Called:
    """The query at each batch and KV length of the grid that covers the step's phase."""
    prefill, decoded = step.point.phase == "prefill", 1 + step.layout.mtp

    def at(batch: int, length: int) -> Case:
        new = length if prefill else decoded
        lengths = {"query_lengths": [new] * batch, "kv_lengths": [length] * batch}
        return case_of(
            replace(query, inputs=(sized(query.inputs[0], 0, new * batch),), attrs={**query.attrs, **lengths})
        )

    if prefill:
        sizes = [(point.batch, point.context) for point in prefill_grid(workload)]
    else:
        batches = workload.batch.to_measure
        if query.attrs.get("rope"):
            # The simulator asks for latent attention by tokens alone, so a larger batch would get a smaller one's time.
            batches = sorted({*batches, *(-(-size // decoded) for size in padded_sizes(batches[-1] * decoded))})
        sizes = list(itertools.product(batches, (context + decoded for context in workload.context.to_measure)))
    grid = {each: at(*each) for each in sizes}
    length = step.point.context + decoded * (not prefill)
    return Called(calls, length, grid[sizes[0]], "power" if prefill else "linear", grid, at, is_attention=True)
