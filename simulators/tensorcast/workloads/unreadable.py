"""The calls that the simulator's reader can match at one size, but that no spelling lets it find between sizes."""

from collections.abc import Mapping
from typing import Any

from opledger.core.tensors import FLOATS
from opledger.simulators.tensorcast.traces import Call, Trace
from opledger.simulators.tensorcast.traces.calls import Unreadable
from opledger.simulators.tensorcast.workloads.points import MOST_LISTED_STEPS


def answers_one_step(call: Call) -> bool:
    """Whether the call's row answers only the step that it was measured for."""
    return call.name in ("compressor", "quant_lightning_indexer", "sparse_attn_sharedkv")


def check_between_sizes(call: Call, trace: Trace, mapping: Mapping[str, Any]) -> None:
    """Raises Unreadable for such a call of the trace, unless the mapping makes it free."""
    if mapping["operator_mappings"].get(call.op, {}).get("zero_cost"):
        return
    if answers_one_step(call):
        raise Unreadable(
            "only its cache's size shows the layer and the context, and that is not interpolated; "
            f"one context with listed batches is answered, up to {MOST_LISTED_STEPS} steps"
        )
    if call.name != "cat" or call.in_tower or not call.inputs or call.args[1:] != (-1,):
        return
    first = call.inputs[0]
    # A concatenation is interpolated along its output's first axis, and a RoPE that is not fused has its heads there.
    if len(first.shape) == 4 and first.shape[2] == trace.tokens:
        raise Unreadable("it does not interpolate a concatenation whose heads come before its tokens")
    if first.dtype not in FLOATS and len(first.shape) == 3:
        raise Unreadable("it does not interpolate a concatenation whose width follows the context")
