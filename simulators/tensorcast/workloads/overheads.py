"""The cases of an engine's time outside its kernels that go with a demand."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from opledger.collectors.operators.catalogue import Catalogue
from opledger.collectors.operators.engine import LAYER_OVERHEAD, STEP_OVERHEAD, Launch
from opledger.core.case import Case
from opledger.core.tensors import TensorSpec
from opledger.core.workload import ModelWorkload, ladder_over
from opledger.simulators.common.demand import Demand, DemandedCase
from opledger.simulators.tensorcast.database.overheads import CARRIERS
from opledger.simulators.tensorcast.traces import Trace

_EMBEDDING = "aten.embedding.default"

# The number of requests in a step with so many new tokens.
Requests = Callable[[int], int]


def with_overhead_cases(demand: Demand, requests: Requests, launch: Launch, catalogue: Catalogue) -> Demand:
    """Adds a step's overhead for each row of the embedding, and a layer's. Each takes half of its carrier's share."""
    needs = []
    for need in demand.needs:
        if _EMBEDDING not in need.ops or need.case.kernel_type != "GatherV2" or len(need.case.inputs[1].shape) != 1:
            needs.append(need)
            continue
        table, ids = need.case.inputs[:2]
        step = Case.of(STEP_OVERHEAD, (table, ids), (), {"requests": requests(ids.numel)})
        halved = replace(need, share=need.share / 2)
        needs += [halved, replace(halved, case=catalogue[STEP_OVERHEAD].complete(step), ops=())]
    if launch == "eager":
        layer = catalogue[LAYER_OVERHEAD].complete(Case.of(LAYER_OVERHEAD, [TensorSpec((1,), "int64")]))
        share = 0.0
        if carriers := [need for need in needs if need.case.kernel_type == CARRIERS[LAYER_OVERHEAD]]:
            heaviest = max(carriers, key=lambda need: need.share)
            share = heaviest.share / 2
            needs[needs.index(heaviest)] = replace(heaviest, share=share)
        needs.append(DemandedCase(layer, 0, share, ()))
    return replace(demand, needs=needs)


def requests_in(workload: ModelWorkload) -> Requests:
    """As many tokens as a decode can have are a decode's. More are the fewest prompts that hold them."""
    most = ladder_over(workload.batch.high, workload.batch.high)[-1] if "decode" in workload.phases else 1

    def requests(tokens: int) -> int:
        if tokens <= most or "prefill" not in workload.phases:
            return tokens
        return math.ceil(tokens / workload.context.high)

    return requests


def requests_like(traces: Sequence[Trace]) -> Requests:
    """As in the traced step with the nearest number of tokens."""
    attention = (call for trace in traces for call in trace.calls if call.name == "attention" and len(call.args) > 4)
    tables = ((call.args[0], call.args[4]) for call in attention)
    steps = {x.shape[0]: table.shape[0] for x, table in tables if isinstance(table, TensorSpec) and x.shape} or {1: 1}

    def requests(tokens: int) -> int:
        nearest = min(steps, key=lambda own: abs(own - tokens))
        return tokens if steps[nearest] == nearest else min(tokens, steps[nearest])

    return requests
