"""Copies for DeepSeek-V4's compressor, indexer and sparse attention, each of which answers its own step alone.

The reader sees neither a layer's compression ratio nor the requests' lengths. Only the sizes of the caches and of the
indices show them, so a copy has all of the call's tensors, in the sizes that the simulator gives them.
"""

import math
from collections.abc import Callable, Iterator, Sequence

from opledger.core.case import Case
from opledger.core.tensors import TensorSpec
from opledger.simulators.tensorcast.respelling.by_tokens import declared
from opledger.simulators.tensorcast.respelling.operators import Spelled, Spelling

# The simulator's block size, and the recent keys that each request keeps in every published model.
_BLOCK = _WINDOW = 128
# The simulator takes a step for a decode if its requests have fewer new tokens than this.
_PREFILL_TOKENS = 5
# The compressor whose keys are the indexer's. They have a cache of their own, without recent keys.
_INDEXER_DIM = 128
# The degrees of tensor parallelism at which attention is answered. The published models have 64 or 128 heads.
_TENSOR_PARALLEL = (1, 2, 4, 8, 16, 32, 64, 128)

# The inputs of each call that a case answers.
_Calls = Iterator[list[TensorSpec]]


def chosen_keys(ratio: int, length: int, topk: int) -> int:
    """How many compressed keys the simulator lists for each token, after the recent ones."""
    return 0 if ratio == 1 else max(min(length // ratio, topk or length), 1)


def _is_decode(case: Case) -> bool:
    return bool(case.inputs[0].shape[0] < _PREFILL_TOKENS * case.attrs["batch_size"])


def _cache(case: Case, dim: int, window: int) -> TensorSpec:
    """The simulator leaves room for as many more tokens as a decode has, and for one after a prefill."""
    requests, ratio = case.attrs["batch_size"], case.attrs["cmp_ratio"]
    tokens = sum(case.attrs["actual_seq_lengths_kv_values"]) + (
        case.inputs[0].shape[0] if _is_decode(case) else requests
    )
    slots = requests * window + (tokens // ratio if ratio > 1 else 0)
    return TensorSpec((max(math.ceil(slots / _BLOCK), 1), _BLOCK, dim), "bf16")


def _batched(shape: Sequence[int], dtype: str = "bf16") -> TensorSpec:
    return TensorSpec((1, *shape), dtype)


def _lengths(case: Case) -> list[TensorSpec]:
    return [TensorSpec((case.attrs["batch_size"],), "int64")] * 2


def _compressor(case: Case) -> _Calls:
    dim = case.attrs["head_dim"]
    yield [_batched(case.inputs[0].shape), _cache(case, dim, _WINDOW * (dim != _INDEXER_DIM)), *_lengths(case)]


def _indexer(case: Case) -> _Calls:
    """Each rank runs all heads, but the simulator asks with its share of them, at any degree of tensor parallelism."""
    tokens, heads, dim = case.inputs[0].shape
    for own in (count for count in range(heads, 0, -1) if heads % count == 0):
        yield [_batched((tokens, own, dim)), _batched((tokens, own)), _cache(case, dim, 0), *_lengths(case)]


def _attention(case: Case) -> _Calls:
    """A decode reads the cache. A prefill reads its new keys and their compressed ones, and names the cache last."""
    (tokens, heads, dim), attrs, ratio = case.inputs[0].shape, case.attrs, case.attrs["cmp_ratio"]
    keys = attrs["window"] + chosen_keys(ratio, max(attrs["actual_seq_lengths_kv_values"]), attrs.get("topk", 0))
    query, cache = _batched((tokens, heads, dim)), _cache(case, dim, max(attrs["window"], _WINDOW))
    new_keys = _batched((tokens + (tokens // ratio if ratio > 1 else 0), dim))
    for ranks in _TENSOR_PARALLEL:
        # The simulator passes every rank the sinks of all heads.
        rest = [TensorSpec((heads * ranks,), "fp32"), _batched((tokens, keys), "int32")]
        yield [query, cache, *rest] if _is_decode(case) else [query, new_keys, *rest, cache]


def _spelling(name: str, kernel: str, calls_of: Callable[[Case], _Calls]) -> Spelling:
    def spell(cases: Sequence[Case]) -> Iterator[Spelled]:
        for case, whole in declared(cases):
            for inputs in calls_of(whole):
                # No copy is on a curve with another, not even with one of the same case.
                yield Spelled(case, inputs, inputs[:1], (whole, *inputs), tuple(inputs))

    how = "with all of the call's tensors, since only the cache's size shows the layer and the context"
    # The exact look-up would pad the cache's blocks, and so take one layer's row for another's.
    return Spelling(name, (f"tensor_cast.{name}.default",), (kernel,), how, spell, exact=False, always=True)


COMPRESSED = (
    _spelling("compressor", "Compressor", _compressor),
    _spelling("quant_lightning_indexer", "VllmQuantLightningIndexer", _indexer),
    _spelling("sparse_attn_sharedkv", "SparseAttnSharedkv", _attention),
)
