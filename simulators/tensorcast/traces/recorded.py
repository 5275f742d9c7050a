"""Turning a line of a query-demand file into the search that a Chrome trace would have given."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from opledger.collectors.operators.lengths import MAX_REQUESTS
from opledger.core.collective import OPS, Collective
from opledger.core.tensors import TensorSpec
from opledger.simulators.tensorcast.mapping.generate import kernels_of
from opledger.simulators.tensorcast.traces.calls import Query, Unanswerable
from opledger.simulators.tensorcast.traces.latent import attention_query, cache_write, even_lengths, scatter_write

_USE_CHROME = "plan from a trace written with --chrome-trace-file"
# A line leaves out what the simulator does not match. These are DeepSeek's and vllm-ascend's values.
_LATENT_ROPE, _BLOCK_SIZE = 64, 128


def recorded_search(asked: Query, entry: Mapping[str, Any]) -> Query | Collective:
    kernel, attrs = asked.kernels[0], asked.attrs
    dtype = attrs["dtype"]
    if kernel in OPS:
        tier = attrs.get("topology_tier")
        if type(tier) is not int:
            raise Unanswerable(f"the line does not give the group's topology_tier; {_USE_CHROME}")
        # A line gives bytes and no dtype. Models send their activations.
        size = _size(asked, "message_bytes")
        return Collective(OPS[kernel], "int8" if size % 2 else "bf16", size, _size(asked, "num_devices"), tier)
    if asked.mode.startswith("attention"):
        return _attention(asked, dtype)
    if asked.mode == "cache_postprocess":
        tokens, latent, rope = (_size(asked, name) for name in ("tokens", "kv_lora_rank", "rope_dim"))
        return cache_write(tokens, latent, rope, _size(asked, "block_size"), dtype)
    if asked.mode == "scatter_cache_write":
        tokens = _size(asked, "tokens")
        return scatter_write(tokens, _size(asked, "feature_dim"), -(-tokens // _BLOCK_SIZE) * _BLOCK_SIZE, dtype)
    if asked.mode == "mlapo_preprocess":
        x = TensorSpec((_size(asked, "num_tokens"), _size(asked, "hidden_size")), dtype)
        return Query(asked.kernels, (x,), mode="row", attrs={name: attrs[name] for name in attrs if name != "dtype"})
    if asked.mode == "moe_fused":
        if len(asked.inputs) < 4:
            raise Unanswerable(f"the line does not give the experts' weights; {_USE_CHROME}")
        return Query(asked.kernels, asked.inputs, mode="row", attrs={"ep_size": _size(asked, "ep_size")})
    # The mapping may have changed since the line was written. A part of a larger operator keeps its own kernel.
    whole = entry.get("kernel_type") and not entry.get("composite") and entry.get("query_mode") != "moe_fused"
    kernels = tuple(kernels_of(dict(entry))) if whole and asked.mode != "mtp_projection" else asked.kernels
    if kernel in kernels:
        kernels = tuple(dict.fromkeys([kernel, *kernels]))
    # Each expert's tokens, then each expert's weight.
    listed = kernel.startswith("GroupedMatmul") and all(len(spec.shape) == 2 for spec in asked.inputs)
    mode = "elementwise" if asked.mode == "elementwise" else "inputs"
    return replace(asked, kernels=kernels, mode=mode, attrs={"experts": len(asked.inputs) // 2} if listed else {})


def _size(asked: Query, name: str, default: int | None = None) -> int:
    return _sizes(asked, name, [asked.attrs.get(name, default)])[0]


def _sizes(asked: Query, name: str, values: Any) -> list[int]:
    if not isinstance(values, list) or not values or not all(type(value) is int and value > 0 for value in values):
        raise Unanswerable(f"the line does not give {name} in positive whole numbers; {_USE_CHROME}")
    return values


def _attention(asked: Query, dtype: str) -> Query:
    attrs, shapes = asked.attrs, [spec.shape for spec in asked.inputs if spec.numel]
    paged = shapes[1] if len(shapes) > 3 and len(shapes[1]) == 4 else ()
    derived = [shapes[0][0], asked.inputs[0].numel // shapes[0][0] // paged[3], paged[3]] if paged else None
    shape = _sizes(asked, "q_shape_3d", attrs.get("q_shape_3d", derived))
    if len(shape) != 3:
        raise Unanswerable("q_shape_3d does not have three axes")
    tokens, latent = shape[0], attrs.get("sparse_mode") == 0
    kv_lengths = attrs.get("actual_seq_lengths_kv_values")
    if kv_lengths is None:
        # The last input of ordinary attention has one element for each request.
        known = tokens if latent or tokens == 1 else shapes[-1][0] if paged else None
        mean = attrs.get("avg_seq_len")
        kv_lengths = [int(mean) if type(mean) is float and math.isfinite(mean) else mean]
        kv_lengths *= min(_size(asked, "batch_size", known), MAX_REQUESTS + 1)
    kv_lengths = _sizes(asked, "the KV lengths", kv_lengths)
    query_lengths = even_lengths(tokens, len(kv_lengths))
    if "actual_seq_lengths_values" in attrs:
        given = _sizes(asked, "the query lengths", attrs["actual_seq_lengths_values"])
        query_lengths = given if sum(given) == tokens else [b - a for a, b in itertools.pairwise([0, *given])]
    return attention_query(
        asked.kernels,
        TensorSpec(tuple(shape), dtype),
        query_lengths,
        kv_lengths,
        kv_heads=_size(asked, "num_kv_heads", paged[2] if paged else None),
        block_size=_size(asked, "block_size", paged[1] if paged else _BLOCK_SIZE),
        rope=_LATENT_ROPE if asked.mode == "attention" else 0,
        latent=latent,
        topk=attrs.get("topk"),
    )
