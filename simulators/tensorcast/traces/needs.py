"""The cases that answer whole traces, merged and ordered by their share of the model's time."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from opledger.collectors.operators.catalogue import Catalogue
from opledger.core.case import Case
from opledger.core.collective import Collective
from opledger.core.errors import InvalidCase
from opledger.core.stack import DeviceKind
from opledger.core.tensors import TensorSpec
from opledger.simulators.common.demand import Demand, DemandedCase, Unsupported
from opledger.simulators.tensorcast.matching.keys import Lookup, lookup_of
from opledger.simulators.tensorcast.traces.calls import Call, Query, Trace, Unanswerable, Unreadable, Values
from opledger.simulators.tensorcast.traces.families import as_the_optimiser_decodes
from opledger.simulators.tensorcast.traces.padding import padded_cases
from opledger.simulators.tensorcast.traces.queries import Search, searches_of, under_sequence_parallelism
from opledger.simulators.tensorcast.traces.rows import row_for

# The origins of the entries that are never sent to copies.
_USERS = ("override", "plugin")


def cases_of(
    call: Call, mapping: Mapping[str, Any], catalogue: Catalogue, kind: DeviceKind, grid: Sequence[int]
) -> list[Case]:
    """The completed cases whose times the simulator adds up for a call: none if it is free. Raises Unanswerable."""
    return [case_for(search, catalogue, kind) for search in searches_for(call, mapping, grid)]


def searches_for(call: Call, mapping: Mapping[str, Any], grid: Sequence[int]) -> list[Search]:
    entry = mapping["operator_mappings"].get(call.op)
    if entry is None and not call.asked and not any(isinstance(arg, TensorSpec | Values | tuple) for arg in call.args):
        raise Unreadable("it matches a call by its tensors, and this one takes none")
    if entry is None:
        raise Unanswerable("the mapping has no entry for it; add one to the stack's overrides.yaml")
    try:
        searches = searches_of(call, entry, grid)
    except InvalidCase as error:
        raise Unanswerable(str(error)) from None
    if call.in_tower and call.name == "addmm" and mapping.get("answers_ranges") and entry.get("origin") not in _USERS:
        return list(map(_bias_last, searches))
    return searches


def _bias_last(search: Search) -> Search:
    """A product with its bias where a profiler lists it. Such a row's copy answers its own size alone."""
    return replace(search, inputs=(*search.inputs[1:], *search.inputs[:1])) if isinstance(search, Query) else search


def case_for(query: Search, catalogue: Catalogue, kind: DeviceKind) -> Case:
    """The case of the first of the query's kernels that can answer it."""
    if isinstance(query, Collective):
        return query.case
    reasons = []
    for operator in (catalogue[kernel] for kernel in query.kernels if kernel in catalogue):
        if operator.ascend_only and kind != "npu":
            reasons.append(f"{operator.kernel_type} exists only on Ascend")
            continue
        try:
            return row_for(query, operator, kind)
        except InvalidCase as error:
            reasons.append(str(error))
    raise Unanswerable(reasons[0] if reasons else f"the catalogue has no {query.kernels[0]}; declare it in a plugin")


def demand_of(
    traces: Sequence[Trace], mapping: Mapping[str, Any], catalogue: Catalogue, kind: DeviceKind, grid: Sequence[int]
) -> Demand:
    calls: Counter[Case] = Counter()
    shares: dict[Case, float] = defaultdict(float)
    largest: dict[Case, float] = defaultdict(float)
    ops: dict[Case, set[str]] = defaultdict(set)
    refused: dict[tuple[str, str], float] = defaultdict(float)
    free = 0.0
    for trace in traces:
        own: dict[Case, float] = defaultdict(float)
        for call, count, share in zip(trace.calls, trace.counts, trace.shares(len(traces)), strict=True):
            try:
                cases = cases_of(call, mapping, catalogue, kind, grid)
            except Unanswerable as error:
                refused[call.op, str(error)] += share
                continue
            if not cases:
                free += share
            for case in cases:
                calls[case] += count
                # A trace has one time for the whole call.
                shares[case] += share / len(cases)
                own[case] += share * len(traces) / len(cases)
                largest[case] = max(largest[case], own[case])
                ops[case].add(call.op)
    asked = sorted(calls, key=lambda case: -shares[case])
    needs = {
        case: DemandedCase(case, calls[case], shares[case], tuple(sorted(ops[case])), largest[case]) for case in asked
    }
    lookups = {kernel: lookup_of(kernel, mapping) for kernel in {case.kernel_type for case in asked}}
    for case in asked:
        entries = (mapping["operator_mappings"][op] for op in needs[case].ops)
        others = [other for entry in entries for other in under_sequence_parallelism(case, entry)]
        if case.kernel_type in catalogue and not _is_attention(needs[case], lookups[case.kernel_type]):
            others += padded_cases(case, catalogue[case.kernel_type])
        if mapping.get("answers_ranges"):
            others += as_the_optimiser_decodes(case, catalogue)
        for other in others:
            needs.setdefault(other, DemandedCase(other, 0, 0.0, needs[case].ops, 0.0))
    return Demand(list(needs.values()), Unsupported.ranked(refused), free)


def _is_attention(need: DemandedCase, lookup: Lookup) -> bool:
    """Attention gets no padded sizes: the simulator pads its tokens both ways, so two rows would answer each other."""
    return lookup.mode == "attention" or any(op.startswith("tensor_cast.attention") for op in need.ops)
