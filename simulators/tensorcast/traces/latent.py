"""The latent-attention operators, which the simulator splits into several searches whatever the mapping lists.

The kernel names and shapes here are those that the simulator's decomposers ask for, whatever a kernel declares.
A trace does not say whether sequence parallelism was on. These are the searches without it.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opledger.core.tensors import TensorSpec
from opledger.simulators.tensorcast.traces.calls import Call, Query, Unanswerable

Entry = Mapping[str, Any]


def attention_query(
    kernels: Sequence[str], query: TensorSpec, query_lengths: list[int], kv_lengths: list[int], **attrs: Any
) -> Query:
    """`query` is (tokens, heads, dim)."""
    if len(query_lengths) != len(kv_lengths) or sum(query_lengths) != query.shape[0]:
        raise Unanswerable(f"the requests' lengths do not add up to its {query.shape[0]} tokens")
    lengths = {"query_lengths": query_lengths, "kv_lengths": kv_lengths}
    return Query(tuple(kernels), (query,), mode="attention", attrs=lengths | attrs)


def even_lengths(tokens: int, requests: int) -> list[int]:
    """As the simulator splits tokens for sparse attention: the first requests take the remainder."""
    return [tokens // requests + (request < tokens % requests) for request in range(requests)]


def cache_write(tokens: int, latent: int, rope: int, block_size: int, dtype: str) -> Query:
    cache, table = (math.ceil(tokens / block_size), block_size, 1), (tokens, 1, 1, rope)
    shapes = [(tokens, 1, 1, latent + rope), (latent,), table, table, (tokens,), (*cache, rope), (*cache, latent)]
    inputs = (TensorSpec(shape, "int64" if slot == 4 else dtype) for slot, shape in enumerate(shapes))
    return Query(("KvRmsNormRopeCache",), tuple(inputs), mode="row")


def scatter_write(tokens: int, width: int, rows: int, dtype: str) -> Query:
    inputs = TensorSpec((rows, width), dtype), TensorSpec((tokens, 1), "int32"), TensorSpec((tokens, width), dtype)
    return Query(("ScatterNdUpdate",), inputs, mode="row")


def _query(kernel: str, dtype: str, *shapes: tuple[int, ...]) -> Query:
    return Query((kernel,), tuple(TensorSpec(shape, dtype) for shape in shapes), compared=len(shapes))


def _linear(dtype: str, tokens: int, width: int, depth: int) -> Query:
    return _query("QuantBatchMatmulV3" if dtype == "int8" else "MatMulV2", dtype, (tokens, depth), (depth, width))


def _attention(call: Call, entry: Entry) -> list[Query]:
    (tokens, heads, dim), (_, block_size, cached) = call.shape(0, 3), call.shape(1, 3)
    dtype, requests, sparse = call.args[0].dtype, call.shape(2, 2)[0], "sparse" in call.name
    kv_lengths = call.lengths(4, requests)
    query_lengths = call.lengths(5, requests) if call.args[5:6] != (None,) else even_lengths(tokens, len(kv_lengths))
    decode = max(query_lengths) == 1
    absorbed = decode or (sparse and len(call.args) > 7 and None not in call.args[6:8])
    latent = call.shape(6, 3)[2] if absorbed else call.shape(8, 2)[0]

    def attend(kernel: str, width: int, lengths: list[int], **attrs: Any) -> Query:
        query = TensorSpec((tokens, heads, width), dtype)
        return attention_query([kernel], query, lengths, kv_lengths, block_size=block_size, **attrs)

    rope = cached - latent
    if sparse:
        core = attend("SparseFlashAttention", latent, even_lengths(tokens, len(kv_lengths)), topk=call.arg(10, int))
    elif decode:
        core = attend("FusedInferAttentionScore", latent, query_lengths, kv_heads=1, rope=rope, latent=True)
    else:
        core = attend("FusedInferAttentionScore", dim - rope, query_lengths, kv_heads=heads, rope=rope)
    if not absorbed:
        return [_linear(dtype, tokens, call.shape(8, 2)[1], latent), core]
    first = "QuantBatchMatmulV3" if call.name.endswith("_quant") else "BatchMatMulV2"
    return [
        _query(first, dtype, (heads, tokens, call.shape(6, 3)[1]), call.shape(6, 3)),
        core,
        _query("TransposeBatchMatMul", dtype, (heads, tokens, latent), call.shape(7, 3)),
    ]


def _preprocess(call: Call, entry: Entry) -> list[Query]:
    (tokens, hidden), rank, projected = call.shape(0, 2), call.shape(3, 2)[0], call.shape(6, 2)[0]
    dtype, options, quantised = call.args[0].dtype, entry.get("decomposer_options", {}), call.name == "mlapo_quant"
    if options.get("visible_kernel_regime", {}).get("requires_sequence_parallel"):
        attrs = dict(options.get("opaque_kernel") or {})
        if not attrs or not quantised or call.args[3].dtype != "int8":
            raise Unanswerable("without sequence parallelism, the simulator looks up only its fused int8 form")
        kernel = attrs.pop("kernel_type", "mla_preprocess_0_mix_aic")
        attrs.pop("query_mode", None)
        sizes = {"local_num_heads": 8, "qk_nope_head_dim": 10, "qk_rope_head_dim": 11, "kv_lora_rank": 12}
        attrs |= {name: call.arg(index, int) for name, index in sizes.items()} | {"q_lora_rank": rank}
        return [Query((kernel,), call.inputs[:1], mode="row", attrs=attrs)]

    def linear(width: int, depth: int) -> list[Query]:
        if not quantised:
            return [_linear(dtype, tokens, width, depth)]
        return [
            _query("AscendQuantV2", dtype, (tokens, depth), (depth,), (depth,)),
            _linear("int8", tokens, width, depth),
        ]

    latent, block_size = call.shape(7, 1)[0], options.get("kv_cache_query", {}).get("block_size", 128)
    return [
        *linear(rank + projected, hidden),
        _query("RmsNorm", dtype, (tokens, rank), (rank,)),
        *linear(call.arg(8, int) * call.arg(9, int) if quantised else call.shape(5, 2)[0], rank),
        cache_write(tokens, latent, projected - latent, block_size, dtype),
    ]


def _indexer(call: Call, entry: Entry) -> list[Query]:
    x, (blocks, block_size, _) = call.arg(0, TensorSpec), call.shape(4, 3)
    heads, dim, topk = (call.arg(index, int) for index in (12, 13, 15))
    tokens, kv_lengths = math.prod(x.shape[:-1]), call.lengths(7, call.shape(6, 2)[0])
    (key_width, hidden), (query_width, rank) = call.shape(9, 2), call.shape(8, 2)
    rows = TensorSpec((tokens, dim), x.dtype)
    quantised = call.args[8].dtype == "int8"
    kernels = [entry.get("primary_kernel_type", "LightningIndexer"), *entry.get("alternate_kernel_types", ())]
    query, lengths = TensorSpec((tokens, heads, dim), x.dtype), even_lengths(tokens, len(kv_lengths))
    return [
        _linear(x.dtype, tokens, key_width, hidden),
        _query("LayerNormV3", "fp32", (tokens, key_width), call.shape(11, 1), call.shape(11, 1)),
        *[Query(("Cast",), (rows,), (TensorSpec(rows.shape, "fp32"),), compared=1)] * 2,
        _linear(x.dtype, tokens, *call.shape(10, 2)),
        *[_query("AscendQuantV2", x.dtype, (tokens, rank))] * quantised,
        _linear("int8" if quantised else x.dtype, tokens, query_width, rank),
        scatter_write(tokens, dim, blocks * block_size, x.dtype),
        attention_query(kernels, query, lengths, kv_lengths, block_size=block_size, topk=topk),
    ]


DECOMPOSERS: dict[str, Callable[[Call, Entry], list[Query]]] = {
    "multihead_latent_attention": _attention,
    "multihead_latent_attention_quant": _attention,
    "mla_sparse_attention": _attention,
    "mla_sparse_attention_quant": _attention,
    "mlapo": _preprocess,
    "mlapo_quant": _preprocess,
    "dsa_indexer": _indexer,
}
