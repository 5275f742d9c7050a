"""The calls of Qwen3.5, Qwen3-Next, Qwen3-VL and DeepSeek-V4 that do not look like their kernels' rows.

Their rows answer through copies, which `respelling/` spells as the simulator asks.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from opledger.collectors.operators.catalogue import Catalogue
from opledger.core.case import Case
from opledger.core.tensors import TensorSpec
from opledger.simulators.tensorcast.respelling.by_tokens import PHASED_LAYER
from opledger.simulators.tensorcast.respelling.compressed import chosen_keys
from opledger.simulators.tensorcast.traces.calls import Call, Query, Unanswerable, Unreadable, Values
from opledger.simulators.tensorcast.traces.latent import even_lengths

# The simulator's optimiser does not tell a model that its requests have a state. Each decode then calls a prompt's
# kernel in place of one of these, with a token for each request.
_WITHOUT_STATE = {"CausalConv1dUpdate": "CausalConv1dPrefill", "RecurrentGatedDeltaRule": "ChunkGatedDeltaRule"}
# The most tokens that a request has in a decode: one, and five that are predicted.
_MOST_DECODED = 6


def translated(call: Call, kernels: Sequence[str]) -> Query | None:
    """The row that answers the call, if one of the kernels has slots that are known to differ from the call's."""
    own, translate = _TRANSLATIONS.get(call.name, ("", None))
    return translate(call, own) if translate and own in kernels else None


def as_the_optimiser_decodes(case: Case, catalogue: Catalogue) -> Iterator[Case]:
    """The case that the optimiser asks for in place of a decode's, if it is another."""
    if kernel := _WITHOUT_STATE.get(case.kernel_type):
        yield catalogue[kernel].complete(Case.of(kernel, case.inputs))


def _row(kernel: str, *inputs: TensorSpec, attrs: Mapping[str, Any] | None = None) -> Query:
    return Query((kernel,), inputs, mode="row", attrs=attrs or {})


def _tokens_first(spec: TensorSpec) -> TensorSpec:
    """The simulator has (1, tokens, ...) for a prefill, and (requests, 1, ...) for a decode."""
    return TensorSpec((math.prod(spec.shape[:2]), *spec.shape[2:]), spec.dtype) if len(spec.shape) > 2 else spec


def _flattened(call: Call, kernel: str) -> Query:
    return _row(kernel, *map(_tokens_first, call.inputs))


def _gating(call: Call, kernel: str) -> Query:
    """The simulator passes every rank the weights of all heads."""
    *activations, a_log, dt_bias = (_tokens_first(call.arg(index, TensorSpec)) for index in range(6))
    return _row(kernel, *activations, *(TensorSpec((call.arg(6, int),), x.dtype) for x in (a_log, dt_bias)))


def _convolution(call: Call, kernel: str) -> Query:
    (batch, channels, tokens), dtype = call.shape(0, 3), call.args[0].dtype
    return _row(kernel, *(TensorSpec((rows, channels), dtype) for rows in (batch * tokens, call.arg(1, int))))


def _whole_layer(call: Call, kernel: str) -> Query:
    names = ("key_heads", "value_heads", "key_dim", "value_dim", "conv_width")
    attrs = {name: call.arg(index, int) for index, name in enumerate(names, 3)}
    return _row(PHASED_LAYER["decode" if _decodes(call) else "prefill"], _first(call), attrs=attrs)


def _decodes(call: Call) -> bool:
    """The call's positions count on from the context in a decode, just as in a prompt's later chunk.

    Only the step's full attention shows how the tokens divide among requests.
    """
    positions = call.arg(2, Values).shown if call.args[2:3] != (None,) else ()
    if not positions or not positions[0]:
        return False
    if not call.related:
        raise Unanswerable("the trace lacks the full attention that tells a decode from a prompt's later chunk")
    attention = call.related[0]
    return max(attention.lengths(7, attention.shape(4, 2)[0])) <= _MOST_DECODED


def _patches(call: Call, kernel: str) -> Query | None:
    """One operator stands for the convolutions of every rank, and its entry names that of two axes."""
    return _row("Conv3D", *call.inputs) if call.inputs and len(call.inputs[0].shape) == 5 else None


def _first(call: Call) -> TensorSpec:
    x = call.arg(0, TensorSpec)
    if len(x.shape) < 3 or not x.numel:
        raise Unanswerable(f"argument 0 has shape {list(x.shape)}, and should have a batch, tokens and a width")
    return _tokens_first(x)


def _partial_rope(call: Call, kernel: str) -> Query:
    x = _first(call)
    return _row(kernel, x, *[TensorSpec((x.shape[0], 1, 1, call.arg(5, int)), "fp32")] * 2)


def _to_fp8(call: Call, kernel: str) -> Query | None:
    """The same operator quantises to int8, which its entry's own kernel does."""
    is_fp8 = call.outputs and call.outputs[0].dtype == "float8_e4m3fn" and len(call.outputs[0].shape) == 3
    return _row("DynamicQuantFp8", _first(call)) if is_fp8 else None


def _with_axes(*counts: int) -> Callable[[Call, str], Query]:
    """For a kernel whose first inputs have so many axes. After a collective, some lack the batch of one."""

    def translate(call: Call, kernel: str) -> Query:
        inputs = list(call.inputs)
        for slot, (spec, count) in enumerate(zip(inputs, counts, strict=False)):
            inputs[slot] = _tokens_first(spec) if len(spec.shape) > count else spec
        return _row(kernel, *inputs)

    return translate


def _sinkhorn(call: Call, kernel: str) -> Query:
    return replace(_with_axes(2, 3)(call, kernel), attrs={"sinkhorn_iters": call.arg(5, int)})


def _hash_gate(call: Call, kernel: str) -> Query:
    """Above TP 1 the simulator passes a rank its own tokens' scores, and all tokens' ids."""
    scores, ids = _tokens_first(call.arg(0, TensorSpec)), call.arg(4, TensorSpec)
    return _row(kernel, scores, TensorSpec((1, *scores.shape[:1]), ids.dtype), call.arg(5, TensorSpec))


def _cache_write(call: Call, kernel: str) -> Query:
    """The cache is just large enough, so that the layers, whose caches differ, share their cases."""
    keys, (_, block_size, dim) = _first(call), call.shape(1, 3)
    cache = TensorSpec((math.ceil(keys.shape[0] / block_size), block_size, dim), keys.dtype)
    return _row(kernel, cache, TensorSpec((keys.shape[0], 2), "int32"), keys)


def _requests(call: Call, kv_at: int, tokens: int, query_at: int | None = None) -> dict[str, Any]:
    """The attributes for the lengths in those arguments. Without the queries' own, the tokens divide evenly."""
    values = call.arg(kv_at, Values)
    if values.elided:
        raise Unanswerable("the trace shows only the ends of the requests' lengths")
    kv = call.lengths(kv_at, len(values.shown))
    query = even_lengths(tokens, len(kv)) if query_at is None else call.lengths(query_at, len(kv))
    return {"actual_seq_lengths_values": list(itertools.accumulate(query)), "actual_seq_lengths_kv_values": kv}


def _compressor(call: Call, kernel: str) -> Query:
    if any(other.inputs == call.inputs and other.args[2:3] != call.args[2:3] for other in call.related):
        raise Unreadable("it does not see a layer's compression ratio, and at this size two ratios have equal caches")
    x, names = _first(call), ("cmp_ratio", "head_dim", "rope_head_dim")
    attrs = {name: call.arg(index, int) for index, name in enumerate(names, 2)}
    return _row(kernel, x, attrs=attrs | _requests(call, 6, x.shape[0], 7))


def _indexer(call: Call, kernel: str) -> Query:
    """The simulator divides the heads among the ranks. The engine gives each rank all of them."""
    tokens, heads, *dim = _first(call).shape
    query = TensorSpec((tokens, heads * call.arg(4, int), *dim), "int8")
    return _row(kernel, query, attrs={"topk": call.arg(3, int)} | _requests(call, 5, query.shape[0], 6))


def _sparse_attention(call: Call, kernel: str) -> Query:
    """The call has neither the lengths nor its layer's ratio. The layer's cache write and compressor have them."""
    query, layer = _first(call), {other.name: other for other in call.related}
    if "scatter_nd_update_mla" not in layer:
        raise Unanswerable("the trace lacks the cache write of its layer, which has the requests' lengths")
    attrs: dict[str, Any]
    if compressor := layer.get("compressor"):
        attrs = _requests(compressor, 6, query.shape[0], 7) | {"cmp_ratio": compressor.arg(2, int)}
    else:
        attrs = _requests(layer["scatter_nd_update_mla"], 4, query.shape[0]) | {"cmp_ratio": 1}
    if indexer := layer.get("quant_lightning_indexer"):
        attrs["topk"] = indexer.arg(3, int)
    chosen = chosen_keys(max(attrs["cmp_ratio"], 1), max(attrs["actual_seq_lengths_kv_values"]), attrs.get("topk", 0))
    return _row(kernel, query, attrs=attrs | {"window": call.shape(3, 3)[2] - chosen})


_TRANSLATIONS: dict[str, tuple[str, Callable[[Call, str], Query | None]]] = {
    "apply_rope_inplace": ("InplacePartialRotaryMul", _partial_rope),
    "compressor": ("Compressor", _compressor),
    "convolution": ("Conv2D", _patches),
    "dynamic_quantize_symmetric": ("DynamicQuant", _to_fp8),
    "hc_post": ("HcPost", _with_axes(2, 3, 2, 3)),
    "hc_pre_inv_rms": ("HcPreInvRms", _with_axes(3)),
    "moe_gating_top_k_hash": ("MoeGatingTopKHash", _hash_gate),
    "hc_pre_sinkhorn": ("HcPreSinkhorn", _sinkhorn),
    "quant_lightning_indexer": ("VllmQuantLightningIndexer", _indexer),
    "scatter_nd_update_mla": ("ScatterNdUpdateV2", _cache_write),
    "sparse_attn_sharedkv": ("SparseAttnSharedkv", _sparse_attention),
    "linear_attention": (PHASED_LAYER["prefill"], _whole_layer),
    "linear_attn_causal_conv": ("CausalConv1dPrefill", _convolution),
    "linear_attn_causal_conv_update": ("CausalConv1dUpdate", _convolution),
    "linear_attn_chunk_gated_delta_rule": ("ChunkGatedDeltaRule", _flattened),
    "linear_attn_fused_gdn_gating": ("FusedGdnGating", _gating),
    "linear_attn_gated_rmsnorm": ("GatedRmsNorm", _flattened),
    "linear_attn_recurrent_gated_delta_rule": ("RecurrentGatedDeltaRule", _flattened),
}
