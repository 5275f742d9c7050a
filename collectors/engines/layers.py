"""The engine's layer for each kind of case, loaded with the tensors that the case's declaration made."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from opledger.collectors.engines.vllm_api import Workbench
from opledger.collectors.operators import Call, Case
from opledger.collectors.operators.builtin.attention.fused import KEY_ROPE, paged_requests
from opledger.collectors.operators.builtin.norm import EPSILON
from opledger.collectors.operators.builtin.projection import projected


@dataclass(frozen=True)
class LayerCall:
    """One call of a layer. `outputs` turns its result into the declaration's outputs, and is not timed.

    `activations` are the inputs that the step's previous kernel would have just written. `vary` changes the
    inputs in place between two calls, so that a captured graph sees the change too.
    """

    call: Call
    activations: Sequence[torch.Tensor]
    outputs: Callable[[Any], Any] = lambda result: result
    vary: Call = lambda: None


def layer_call(bench: Workbench, case: Case, tensors: list[Any]) -> LayerCall:
    """Raises NotImplementedError for a form of the kernel that none of the engine's layers has."""
    return _BUILDERS[case.kernel_type](bench, case, tensors)


def _only(condition: object, form: str) -> None:
    if not condition:
        raise NotImplementedError(f"vLLM is measured only for {form}, and nothing stands in for its kernel")


def _linear(bench: Workbench, case: Case, tensors: list[Any]) -> LayerCall:
    x, weight, bias = tensors
    layer = bench.linear(weight if weight.shape[1] == x.shape[1] else weight.T, bias)
    return LayerCall(lambda: layer(x), [x], lambda result: result[0])


def _embedding(bench: Workbench, case: Case, tensors: list[Any]) -> LayerCall:
    table, ids = tensors[:2]
    _only(table.ndim == 2 and table.is_floating_point(), "rows of an embedding table")
    layer = bench.embedding(table)
    return LayerCall(lambda: layer(ids), [ids])


def _norm(bench: Workbench, case: Case, tensors: list[Any]) -> LayerCall:
    x, gamma = tensors
    layer = bench.norm(gamma, EPSILON)
    return LayerCall(lambda: layer(x), [x])


def _add_norm(bench: Workbench, case: Case, tensors: list[Any]) -> LayerCall:
    x, residual, gamma, beta = tensors
    _only(beta is None, "a norm without a bias")
    layer = bench.norm(gamma, EPSILON)
    return LayerCall(lambda: layer(x, residual), [residual, x], lambda result: (result[0], None, result[1]))


def _normed_projection(bench: Workbench, case: Case, tensors: list[Any]) -> LayerCall:
    x, weight, *gammas = tensors
    linear, (query_norm, key_norm) = bench.linear(weight, None), (bench.norm(gamma, EPSILON) for gamma in gammas)
    return LayerCall(projected(case, x, lambda x: linear(x)[0], query_norm, key_norm), [x])


def _swiglu(bench: Workbench, case: Case, tensors: list[Any]) -> LayerCall:
    (x,) = tensors
    layer = bench.swiglu(x)
    return LayerCall(lambda: layer(x), [x])


def _rope(bench: Workbench, case: Case, tensors: list[Any]) -> LayerCall:
    query, key, cos, sin = (tensor.flatten(0, 1).flatten(1) for tensor in tensors)
    half = cos.shape[1] // 2
    layer = bench.rope(torch.cat((cos[:, :half], sin[:, :half]), 1))
    positions = torch.arange(len(query), device=query.device)

    def outputs(result: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [turned.reshape(spec.shape) for turned, spec in zip(result, case.outputs, strict=True)]

    return LayerCall(lambda: layer(positions, query, key), [query, key], outputs)


def _attention(bench: Workbench, case: Case, tensors: list[Any]) -> LayerCall:
    """The layer also writes the new tokens into its cache."""
    query = tensors[0]
    _only(case.attrs["kv_cache_mode"] == "paged" and query.ndim == 3 and tensors[KEY_ROPE] is None, "paged GQA")
    new, keys, values = paged_requests(case, tensors)
    layer = bench.attention(query.shape[1], new, keys, values)
    latest = (torch.cat([own[-count:] for own, count in zip(each, new, strict=True)]) for each in (keys, values))
    flat, key, value = (tensor.flatten(1) for tensor in (query, *latest))
    return LayerCall(lambda: layer(flat, key, value), [flat, key, value], lambda result: result.view(query.shape))


def _experts(bench: Workbench, case: Case, tensors: list[Any]) -> LayerCall:
    x, gate_up, down, logits = tensors
    layer, draws = bench.experts(gate_up, down, case.attrs["top_k"]), itertools.cycle(logits.unbind())
    drawn = next(draws).clone()
    return LayerCall(lambda: layer(x, drawn), [x, drawn], vary=lambda: drawn.copy_(next(draws)))


_BUILDERS: dict[str, Callable[[Workbench, Case, list[Any]], LayerCall]] = {
    **dict.fromkeys(["MatMulV2", "MatMulV3", "MatMulCommon"], _linear),
    **dict.fromkeys(["AddRmsNorm", "AddRmsNormBias"], _add_norm),
    **dict.fromkeys(["_triton_rope", "ApplyRotaryPosEmb"], _rope),
    "FusedInferAttentionScore": _attention,
    "FusedMoE": _experts,
    "GatherV2": _embedding,
    "QkvProjectionNorm": _normed_projection,
    "RmsNorm": _norm,
    "SwiGlu": _swiglu,
}
