"""The trace that the same model would give at another token count or context length.

The tables here describe the simulator's operators whose arguments are not simply their kernel's inputs. Any other
operator follows the token axes of the declaration that serves it.
"""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

from opledger.collectors.operators import Operator
from opledger.collectors.operators.catalogue import Catalogue, load_catalogue, served_by_built_ins, served_by_plugins
from opledger.collectors.operators.lengths import MAX_REQUESTS
from opledger.collectors.operators.tokens import sized
from opledger.core.case import Case
from opledger.core.errors import InputError
from opledger.core.tensors import FLOATS, TensorSpec
from opledger.simulators.tensorcast.mapping.rules.builtin import views
from opledger.simulators.tensorcast.traces.calls import Call, Trace, Unanswerable, Values, without_batch
from opledger.simulators.tensorcast.traces.padding import token_axes_of

# Where each attention operator has its block table. The requests' starts, KV lengths and query lengths follow it.
_BLOCK_TABLES = {"attention": 4, "attention_quant": 4, "multihead_latent_attention": 2}
# The arguments that are paged caches.
_CACHES = {
    "attention": (1, 2),
    "attention_quant": (1, 2),
    "multihead_latent_attention": (1,),
    "reshape_and_cache": (2,),
    "concat_and_cache_mla": (2,),
}
# Operators whose first two arguments may each be an activation, a weight or a number.
_ARITHMETIC = ("add", "mul", "div", "pow", "convert_element_type")
# The arguments that have an axis of tokens, in the operators of dense models. So has every output.
_ACTIVATIONS = {
    **dict.fromkeys(["mm", "matmul_all_reduce", "static_quant_linear", "static_quant_linear_all_reduce"], (0,)),
    **dict.fromkeys(["all_reduce", "all_gather", "quantize", "clone"], (0,)),
    **dict.fromkeys(["dynamic_quantize_symmetric", "dynamic_quantize_asymmetric"], (0,)),
    **dict.fromkeys(["attention", "attention_quant"], (0,)),
    **dict.fromkeys([*_ARITHMETIC, "swiglu"], (0, 1)),
    **dict.fromkeys(["addmm", "embedding"], (1,)),
    "apply_rope": (0, 1, 2, 3),
    "reshape_and_cache": (0, 1, 3),
}


@dataclass(frozen=True)
class _Batch:
    requests: int
    length: int
    context: int
    block_size: int

    @property
    def tokens(self) -> int:
        return self.requests * self.length

    @property
    def blocks(self) -> int:
        """The blocks in the simulator's cache, which has room for one more token in each request."""
        return math.ceil(self.requests * (self.context + self.length + 1) / self.block_size)


def resized(trace: Trace, tokens: int | None, context: int | None, catalogue: Catalogue | None = None) -> Trace:
    """The trace at another size. Without a `catalogue`, the built-in declarations apply.

    `tokens` are one rank's: more requests in a decode, longer ones in a prefill. `context` is what each has cached.
    The times stay those of the original, so shares only roughly order the result.
    """
    if tokens is None and context is None:
        return trace
    try:
        old = _batch(trace)
        new = _target(old, old.tokens if tokens is None else tokens, old.context if context is None else context)
        caches = {call.args[at] for call in trace.calls for at in _CACHES.get(call.name, ()) if _is_tensor(call, at)}
        free, servers = views(), _servers(catalogue or load_catalogue())
        calls = (call if call.op in free else _with_batch(call, old, new, caches, servers) for call in trace.calls)
        return replace(trace, name=f"{trace.name} at {new.tokens} tokens, context {new.context}", calls=tuple(calls))
    except Unanswerable as error:
        raise InputError(f"trace {trace.name} cannot be resized: {error}; write a trace at that size instead") from None


def _servers(catalogue: Catalogue) -> dict[str, Operator]:
    """The declaration for each served operator. Its bare name, such as `tanh`, stands for the other overloads."""
    served = {**served_by_built_ins(), **served_by_plugins(catalogue)}
    return {key: catalogue[kernel] for op, kernel in served.items() for key in (op, Call(op).name)}


def _is_tensor(call: Call, index: int) -> bool:
    return index < len(call.args) and isinstance(call.args[index], TensorSpec)


def _batch(trace: Trace) -> _Batch:
    if not trace.order:
        raise Unanswerable("query demands do not say which axes are tokens")
    batches = set()
    for call in trace.calls:
        if "sparse" in call.name or "indexer" in call.name:
            raise Unanswerable(f"it is not known how {call.op} depends on the lengths")
        if call.name in _BLOCK_TABLES:
            table = _BLOCK_TABLES[call.name]
            requests, (blocks, block_size, *_) = call.shape(table, 2)[0], call.shape(1, 4 if table == 4 else 3)
            for total, new in zip(call.lengths(table + 2, requests), call.lengths(table + 3, requests), strict=False):
                batches.add(batch := _Batch(requests, new, total - new, block_size))
            if len(batches) == 1 and blocks != batch.blocks:
                raise Unanswerable(f"its cache has {blocks} blocks, where its lengths alone would give {batch.blocks}")
    if len(batches) != 1:
        raise Unanswerable("it needs attention over one batch of equally long requests")
    return batches.pop()


def _target(old: _Batch, tokens: int, context: int) -> _Batch:
    if tokens < 1 or context < 0:
        raise Unanswerable("tokens must be positive, and the context must not be negative")
    if old.length == 1:
        if tokens > MAX_REQUESTS:
            raise Unanswerable(f"{tokens} requests are more than the limit of {MAX_REQUESTS}")
        return replace(old, requests=tokens, context=context)
    if tokens % old.requests:
        raise Unanswerable(f"{tokens} tokens do not divide among its {old.requests} requests")
    return replace(old, length=tokens // old.requests, context=context)


def _with_batch(call: Call, old: _Batch, new: _Batch, caches: set[TensorSpec], servers: dict[str, Operator]) -> Call:
    def cache(spec: TensorSpec) -> TensorSpec:
        return sized(spec, 1 if len(spec.shape) == 5 else 0, new.blocks)

    args = list(call.args)
    if call.name in ("copy_", "copy") and call.inputs and set(call.inputs) <= caches:
        return replace(call, args=tuple(map(cache, call.inputs)), output=cache(call.inputs[0]))
    for index in _CACHES.get(call.name, ()):
        args[index] = cache(call.arg(index, TensorSpec))
    if call.name in _BLOCK_TABLES:
        table, total = _BLOCK_TABLES[call.name], new.context + new.length
        args[table : table + 4] = [
            replace(args[table], shape=(new.requests, math.ceil(total / new.block_size))),
            Values(tuple(itertools.accumulate([new.length] * new.requests, initial=0))),
            Values((total,) * new.requests),
            Values((new.length,) * new.requests),
        ]
    call = replace(call, args=tuple(args))
    operator = servers.get(call.op) or servers.get(call.name)
    return call if new.tokens == old.tokens else _with_tokens(call, old, new, operator)


def _declared_arguments(call: Call, operator: Operator | None) -> list[int]:
    """The positions of the arguments that start with an axis of tokens, according to the operator's declaration."""
    positions = [index for index, arg in enumerate(call.args) if isinstance(arg, TensorSpec) and arg.shape]
    # Routing is left out, because the tokens that each expert gets do not follow from the token count.
    if operator is None or call.name.startswith("moe_") or not positions or len(positions) != len(call.inputs):
        return []
    inputs, outputs = ([without_batch(spec) for spec in specs] for specs in (call.inputs, call.outputs))
    axes = token_axes_of(Case.of(operator.kernel_type, inputs, outputs), operator)
    return [] if any(axes.values()) else [index for slot, index in enumerate(positions) if slot in axes]


def _is_weight(spec: TensorSpec) -> bool:
    """Whether an operand of arithmetic is a vector of floats, such as the weight of a norm that was not fused."""
    return len(spec.shape) == 1 and spec.dtype in FLOATS


def _with_tokens(call: Call, old: _Batch, new: _Batch, operator: Operator | None) -> Call:
    """The call at the new token count.

    Axes are chosen by the operator's meaning, never by their size: 128 tokens look like a head of 128.
    """
    listed = call.name == "index" or call.name in _ACTIVATIONS or "rms_norm" in call.name
    declared = [] if listed else _declared_arguments(call, operator)
    if declared and all(map(_is_weight, call.inputs)):
        return call

    def grown(value: Any, axis: int | None = None) -> Any:
        if isinstance(value, tuple):
            return tuple(map(grown, value))
        if not isinstance(value, TensorSpec) or not value.shape:
            return value
        if call.name in _ARITHMETIC and _is_weight(value):
            return value
        if (declared or call.name in _ARITHMETIC) and len(value.shape) > 3:
            raise Unanswerable(f"{call.op} has {value}, whose tokens may come before or after its heads")
        axis = int(len(value.shape) > 2) if axis is None else axis
        size = value.shape[axis] if axis < len(value.shape) else None
        # After its last layer, a prefill keeps one token of each request.
        if size not in (old.tokens, old.requests):
            raise Unanswerable(f"{call.op} has {value}, in which no axis is known to be the {old.tokens} tokens")
        return sized(value, axis, new.tokens if size == old.tokens else new.requests)

    args = list(call.args)
    if call.name == "index":
        # Rows of a table by position, or the last tokens of the hidden states.
        indices = call.arg(1, tuple)
        args[:2] = [grown(args[0]) if len(indices) > 1 else args[0], grown(indices)]
    elif listed:
        for index in _ACTIVATIONS.get(call.name, (0, 1) if call.name.startswith("add_") else (0,)):
            if _is_tensor(call, index):
                axis = 2 if call.name == "apply_rope" and index < 2 else 1 if call.name == "embedding" else None
                args[index] = grown(args[index], axis)
        if call.name.startswith("static_quant_linear") and _is_tensor(call, 4) and len(args[4].shape) == 2:
            args[4] = grown(args[4])
    elif declared:
        for index in declared:
            args[index] = grown(args[index])
    else:
        raise Unanswerable(f"it is not known how {call.op} depends on the token count, as in all but dense models")
    return replace(call, args=tuple(args), output=grown(call.output))
