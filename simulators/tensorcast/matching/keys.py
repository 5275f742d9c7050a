"""A model of how TensorCast tells rows apart. The writer avoids, and `verify` reports, rows that it cannot."""

import itertools
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from opledger.core.tensors import NZ, dtype_name, profiler_dtype
from opledger.simulators.tensorcast.mapping.generate import kernels_of, queried_entries
from opledger.simulators.tensorcast.mapping.respelled import DECLARATION
from opledger.simulators.tensorcast.matching.compared import Keys as Keys
from opledger.simulators.tensorcast.matching.padding import buckets_of, is_padded_size, pads_to
from opledger.storage.columns import Flags, Integers, codes, distinct, flags, mapped, run_starts

# The only dtypes that the simulator asks for. It asks for float16 tensors as DT_BF16.
ASKED_DTYPES = ("DT_BF16", "FLOAT", "INT8", "INT32", "INT64", "BOOL")
# Cases that the simulator cannot tell apart may share a row if the bytes that they move are within this ratio. It
# admits an elementwise operator with and without a broadcast input.
SHARED_WORK = 1.6

# The simulator's own source treats the kernel names below specially. These are facts about the simulator, not about
# the kernels: a new kernel, or a subclass under another name, gets none of this treatment.

# Products, whose weight also matches when it is transposed.
_PRODUCTS = {
    "MatMul", "MatMulV2", "MatMulV3", "MatMulCommon", "QuantBatchMatmulV3", "BatchMatMulV2", "TransposeBatchMatMul",
    "GroupedMatmul", "GroupedMatmulSwigluQuant",
}  # fmt: skip
# Kernels for which a FLOAT row and a DT_BF16 row answer the same queries.
_FLOATS_ALIKE = {
    "MatMulV2", "PadV3", "PadV3AiCore", "MoeGatingTopK", "_triton_rope", "ApplyRotaryPosEmb",
    "split_qkv_rmsnorm_rope_kernel",
}  # fmt: skip
# Attention kernels that are matched on `_SPARSE_KEYS` as well as on `_ATTENTION_KEYS`.
_SPARSE_ATTENTION = {"SparseFlashAttention", "LightningIndexer", "LightningIndexerVllm"}
_ATTENTION_KEYS = ("avg_seq_len", "sparse_mode", "num_key_value_heads")
_SPARSE_KEYS = ("topk", "block_size", "actual_seq_lengths_values", "actual_seq_lengths_kv_values", "phase")
# A cell of shapes, such as "4,128;;128".
_SHAPES = r"^(\d{1,15}(,\d{1,15})*)?(;(\d{1,15}(,\d{1,15})*)?)*$"


@dataclass(frozen=True)
class Lookup:
    """How some tables are searched. `kernels` are searched as one, in order, and `count` inputs are compared.

    The simulator never opens an `unmapped` table, so there every attribute may tell rows apart.
    `by_batch` also tells attention rows apart by what only their re-spelled copies show to the simulator.
    """

    kernels: tuple[str, ...]
    mode: Literal["inputs", "elementwise", "attention", "moe_fused"]
    count: int | None
    unmapped: bool = False
    by_batch: bool = False

    @property
    def side(self) -> str:
        return "output" if self.mode == "elementwise" else "input"

    @property
    def compared(self) -> int | None:
        return 1 if self.mode in ("elementwise", "attention") else self.count

    @property
    def attributes(self) -> tuple[str, ...]:
        if self.mode != "attention":
            return ("ep_size", "cache_mode", "quant_mode") if self.kernels[0].startswith("mla_") else ("ep_size",)
        if self.kernels[0] in _SPARSE_ATTENTION:
            return _ATTENTION_KEYS + _SPARSE_KEYS
        return _ATTENTION_KEYS + (("batch_size", "kv_cache_mode") if self.by_batch else ())


def lookup_of(kernel: str, mapping: Mapping[str, Any]) -> Lookup:
    entries = queried_entries(mapping)
    plain_product = kernels_of(entries.get("aten.mm.default", {}))
    naming = [entry for entry in entries.values() if kernel in kernels_of(entry)]
    own = [entry for entry in naming if entry.get("kernel_type") == kernel] or naming
    modes = {entry.get("query_mode") for entry in own}
    counts = [entry.get("tc_input_count") for entry in own]
    # Copies can tell apart what the entries that still name their kernel do not, so all of its inputs count.
    copied = any(kernel in about["from"] for about in (mapping.get(DECLARATION) or {}).values())
    count = max(filter(None, counts)) if counts and all(counts) and not copied else None
    if kernel in plain_product:
        return Lookup(tuple(plain_product), "inputs", entries["aten.mm.default"].get("tc_input_count"))
    if "attention_special" in modes or kernel in _SPARSE_ATTENTION or kernel == "FusedInferAttentionScore":
        return Lookup((kernel,), "attention", None)
    # The MLA decomposer ignores the size of the cache pool, which is in the inputs after the fifth.
    count = 5 if kernel == "KvRmsNormRopeCache" else count
    mode: Any = next((mode for mode in ("elementwise", "moe_fused") if mode in modes), "inputs")
    # The simulator's decomposers also open the vendor's kernels that no entry names.
    unmapped = not naming and kernel not in (mapping.get("torch_npu_reference") or [kernel])
    return Lookup((kernel,), mode, count, unmapped)


def asked_spelling(dtypes: str) -> str:
    """A dtypes cell as the simulator would spell the same tensors."""
    names = (dtype_name(spelling) for spelling in dtypes.split(";"))
    return ";".join("DT_BF16" if name == "fp16" else profiler_dtype(name) for name in names)


def readable(shapes: pa.ChunkedArray) -> Flags:
    """Whether each cell holds at least one shape, and nothing else. The simulator raises on the others."""
    return flags(pc.and_(pc.match_substring_regex(shapes, _SHAPES), pc.match_substring_regex(shapes, r"\d")))


def lacks_attributes(rows: pa.Table, lookup: Lookup) -> Flags:
    """Attention rows without a mean KV length never match."""
    if lookup.mode != "attention":
        return np.zeros(len(rows), bool)
    return flags(mapped(lambda attrs: "avg_seq_len" not in json.loads(attrs), rows["attrs"], kind=pa.bool_()))


def transposed_first(rows: pa.Table, lookup: Lookup) -> Flags:
    """Products of a transposed first input, as in a backward pass. The simulator takes them for the plain product."""
    if not lookup.kernels[0].startswith(("MatMul", "BatchMatMul")):
        return np.zeros(len(rows), bool)
    matrix = r"^(?:\d+,)*(?P<rows>\d+),(?P<columns>\d+)"
    first = pc.extract_regex(rows["input_shapes"], matrix + r";[\d,]+;*$")
    made = pc.struct_field(pc.extract_regex(rows["output_shapes"], matrix + "$"), "rows")
    swapped = pc.and_(
        pc.not_equal(pc.struct_field(first, "rows"), made), pc.equal(pc.struct_field(first, "columns"), made)
    )
    return flags(pc.and_not(swapped.fill_null(False), pc.starts_with(rows["input_formats"], NZ)))


def misaligned(rows: pa.Table, lookup: Lookup) -> Flags:
    """Rows with an empty slot before a compared one. The simulator drops its shape but not its dtype."""
    if lookup.mode in ("elementwise", "attention"):
        return np.zeros(len(rows), bool)
    before = "*" if lookup.count is None else f"{{0,{min(lookup.count, 1000) - 1}}}"
    return flags(pc.match_substring_regex(rows["input_shapes"], rf"^([\d,]+;){before};+\d"))


def keys_of(rows: pa.Table, lookup: Lookup) -> Keys:
    """What the simulator compares in each row. The rows must be `readable`, and have the ledger's column names."""
    side, products = lookup.side, not _PRODUCTS.isdisjoint(lookup.kernels)
    dims = _dimensions(rows[f"{side}_shapes"], lookup.compared)
    slots = dims.shape[1]
    if lookup.mode == "attention":
        # A query of (requests, heads, 1, dim) is read as (tokens, heads, dim).
        squeezed = dims[:, 0, -4] > 0
        dims[squeezed, 0, -4:] = np.column_stack([0 * dims[squeezed, 0, -1], dims[squeezed][:, 0, [-4, -3, -1]]])
        paddable = dims
    else:
        if side == "input":
            _untile(dims, rows["input_formats"])
        # A leading 1 is a batch to one query, and a single token that pads to 16 to another.
        paddable = dims.copy()
        leading = np.minimum((dims == 0).sum(axis=2, keepdims=True), dims.shape[2] - 1)
        first = np.take_along_axis(dims, leading, 2)
        np.put_along_axis(dims, leading, np.where((first == 1) & (leading < dims.shape[2] - 1), 0, first), 2)
    eager = np.full(len(rows), lookup.mode in ("elementwise", "moe_fused"))
    if products and slots > 1:
        # A transposed weight must match exactly, and the match then forgets that the other input was padded.
        eager = (dims[:, 1, -1] == dims[:, 0, -1]) & (dims[:, 1, -1] != dims[:, 1, -2])
        dims[eager, 1, -2:] = dims[eager, 1, -2:][:, ::-1]
        paddable[eager, 1] = 0
    ranks = (dims > 0).any(axis=2).sum(axis=1)
    kind = codes(lambda dtypes, attrs: _kind(dtypes, attrs, lookup), rows[f"{side}_dtypes"], rows["attrs"])
    used = dims.any(axis=0)
    return Keys(dims[:, used], paddable[:, used], kind * (slots + 1) + ranks, eager)


def _dimensions(shapes: pa.ChunkedArray, count: int | None) -> Integers:
    """(rows, slots, axes) with at least four axes. Empty slots are left out, as the simulator does."""
    cells = pc.split_pattern(shapes.combine_chunks(), ";")
    slots = cells.flatten()
    filled = flags(pc.not_equal(slots, ""))
    row = pc.list_parent_indices(cells).to_numpy()[filled]
    slot = np.arange(len(row)) - np.searchsorted(row, row)
    kept = slot < (count or len(row))
    sizes = pc.split_pattern(slots.filter(filled).filter(kept), ",")
    owner, ends = pc.list_parent_indices(sizes).to_numpy(), sizes.offsets.to_numpy()[1:]
    axis = np.arange(len(owner)) - ends[owner]
    dims = np.zeros((len(shapes), slot[kept].max() + 1, max(4, -axis.min())), np.int64)
    dims[row[kept][owner], slot[kept][owner], axis] = sizes.flatten().cast(pa.int64()).to_numpy()
    return dims


def _untile(dims: Integers, formats: pa.ChunkedArray) -> None:
    cells, which = distinct(formats)
    slots = dims.shape[1]
    by_cell = [[layout == NZ for layout in (cell.split(";") + [""] * slots)[:slots]] for (cell,) in cells]
    tiled = np.array(by_cell, bool)[which] & (dims[:, :, -4] > 0)
    stored = dims[tiled]
    a, b, c, d = stored[:, -4:].T
    dims[tiled] = np.column_stack([0 * a, 0 * a, stored[:, :-4], a * d, b * c])


def _kind(dtypes: str, attrs: str, lookup: Lookup) -> str:
    compared = [dtype for dtype in asked_spelling(dtypes).split(";")[: lookup.compared] if dtype != "DT_UNDEFINED"]
    if lookup.mode == "elementwise":
        # The first row of the shape answers for every dtype, scaled by its width.
        compared = ["" if dtype in ASKED_DTYPES and dtype != "BOOL" else dtype for dtype in compared]
    elif not _FLOATS_ALIKE.isdisjoint(lookup.kernels):
        compared = ["DT_BF16" if dtype == "FLOAT" else dtype for dtype in compared]
    values = json.loads(attrs)
    return json.dumps([compared, values if lookup.unmapped else [values.get(name) for name in lookup.attributes]])


def padded_pairs(keys: Keys) -> Iterator[tuple[int, Integers]]:
    """Each row whose query also matches other rows through padding, with those rows."""
    buckets = buckets_of(keys)
    order = np.lexsort(buckets.T)
    for members in np.split(order, np.flatnonzero(run_starts(buckets[order]))[1:]):
        if len(members) < 2:
            continue
        dims = keys.dims[members]
        columns = (dims != dims[0]).any(axis=0)
        varying, paddable = dims[:, columns], keys.paddable[members][:, columns]
        for large in np.flatnonzero(is_padded_size(varying).any(axis=1)):
            equal = varying == varying[large]
            smaller = (equal | (pads_to(paddable, varying[large]) & (paddable > 0))).all(axis=1) & ~equal.all(axis=1)
            if smaller.any():
                yield int(members[large]), members[smaller]


def shadowed(keys: Keys, precedence: Integers) -> Iterator[tuple[int, int]]:
    """Each row whose own query a smaller row answers, with that row. The lowest `precedence` is tried first."""
    for row, smaller in padded_pairs(keys):
        eager = smaller[keys.eager[smaller]]
        if len(eager) and precedence[eager].min() < precedence[row]:
            yield row, int(eager[precedence[eager].argmin()])


def attention_rivals(keys: Keys) -> Iterator[tuple[int, int]]:
    """Pairs with equal keys, or with token counts of which one pads to the other. Each matches the other's query."""
    order = np.lexsort(keys.whole.T)
    for equal in np.split(order, np.flatnonzero(run_starts(keys.whole[order]))[1:]):
        yield from itertools.combinations(equal.tolist(), 2)
    for row, smaller in padded_pairs(keys):
        yield from ((row, int(other)) for other in smaller if (keys.dims[other, 1:] == keys.dims[row, 1:]).all())
