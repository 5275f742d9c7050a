"""Fused attention: paged or contiguous grouped-query attention, and latent attention with separate RoPE parts."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opledger.collectors.operators import (
    Call,
    Case,
    Expected,
    Maker,
    Operator,
    Picker,
    Reference,
    Tensor,
    TensorSpec,
    exact,
    expect,
    require,
    torch,
    torch_npu,
)
from opledger.collectors.operators.lengths import block_table, length_attributes, request_lengths, settled
from opledger.collectors.operators.tokens import sized
from opledger.core.tensors import HOLE

SLOT_COUNT = 31
MASK, QUERY_LENGTHS, KV_LENGTHS, BLOCK_TABLE, QUERY_ROPE, KEY_ROPE = 4, 5, 6, 14, 24, 25
# With sparse_mode 3 the kernel takes this fixed causal mask, whatever the lengths.
_MASK_SPEC = TensorSpec((2048, 2048), "int8")


@dataclass(frozen=True)
class _Operands:
    """The tensors in one layout: queries as (tokens, heads, dim), keys as (blocks, block size, heads, dim)."""

    query: Tensor
    key: Tensor
    value: Tensor
    query_rope: Tensor | None
    key_rope: Tensor | None

    @classmethod
    def of(cls, case: Case, tensors: list[Any]) -> "_Operands":
        kv_heads = case.attrs["num_key_value_heads"]

        def queries(tensor: Any) -> Any:
            return None if tensor is None else tensor.reshape(*tensor.shape[:2], -1)

        def keys(tensor: Any) -> Any:
            if tensor is None or tensor.ndim == 4:
                return None if tensor is None else tensor.transpose(1, 2)
            return tensor.unflatten(2, (kv_heads, -1)) if case.attrs["kv_cache_mode"] == "paged" else tensor[:, None]

        query, key, value = tensors[:3]
        return cls(queries(query), keys(key), keys(value), queries(tensors[QUERY_ROPE]), keys(tensors[KEY_ROPE]))


class FusedInferAttentionScore(Operator):
    """A suite lists query; key; value and, for latent attention, query RoPE; key RoPE.

    | Form | Query | Key and value |
    | paged | (tokens, heads, dim) | (blocks, block size, KV heads x dim) |
    | kv_cache_mode: contiguous | (tokens, heads, dim) | (all KV tokens, KV heads, dim) |
    | latent decode | (requests, heads, 1, dim) | (blocks, KV heads, block size, dim) |
    """

    kernel_type = "FusedInferAttentionScore"
    ascend = Reference(
        "torch_npu.npu_fused_infer_attention_score",
        ("aclnnFusedInferAttentionScoreV2", "aclnnFusedInferAttentionScoreV3"),
    )
    version = 2

    def attributes(self, case: Case) -> Mapping[str, Any]:
        require(len(case.inputs) >= 3, "takes the inputs query; key; value; optional query RoPE; optional key RoPE")
        query, key = case.inputs[:2]
        require(len(query.shape) == len(key.shape) in (3, 4), "query and key must both have 3 axes, or both 4")
        latent = len(query.shape) == 4
        no_table = len(case.inputs) > BLOCK_TABLE and case.inputs[BLOCK_TABLE].absent
        paged = latent or (case.attrs.get("kv_cache_mode", "paged") == "paged" and not no_table)
        given = {name: value for name, value in case.attrs.items() if not latent or name != "actual_seq_lengths_values"}
        table = case.inputs[BLOCK_TABLE].shape if len(case.inputs) > BLOCK_TABLE else ()
        query_lengths, kv_lengths = request_lengths(given, query.shape[0], table[0] if table else query.shape[0])
        if not paged and sum(kv_lengths) > key.shape[0] == kv_lengths[-1]:
            # A profile of a call without a block table holds running totals.
            given["actual_seq_lengths_kv_values"] = [end - start for start, end in itertools.pairwise([0, *kv_lengths])]
            query_lengths, kv_lengths = request_lengths(given, query.shape[0], len(kv_lengths))
        block_size = key.shape[2 if latent else 1] if paged else 0
        attrs = length_attributes(query_lengths, kv_lengths, block_size) | {
            "num_heads": query.shape[1],
            "num_key_value_heads": key.shape[2] // query.shape[2] if paged and not latent else key.shape[1],
            "sparse_mode": 0 if latent else 3,
            "input_layout": "BNSD_NBSD" if latent else "TND",
            "kv_cache_mode": "paged" if paged else "contiguous",
        }
        return settled(case, attrs, "num_heads", "num_key_value_heads", "sparse_mode", "input_layout")

    def layout(self, case: Case) -> Sequence[TensorSpec]:
        attrs, given = case.attrs, case.inputs
        require(len(given) in (3, 5) or len(given) > BLOCK_TABLE, "takes 3 inputs, 5 with RoPE, or the profiler's 31")
        if len(given) > BLOCK_TABLE:
            used = (0, 1, 2, MASK, QUERY_LENGTHS, KV_LENGTHS, BLOCK_TABLE, QUERY_ROPE, KEY_ROPE)
            others = [str(slot) for slot, spec in enumerate(given) if spec.shape and slot not in used]
            require(not others, f"cannot build slot {', '.join(others)}: bias and quantisation are not covered")
        layout = [*given[:3], *[HOLE] * (SLOT_COUNT - 3)]
        ropes = given[3:] if len(given) == 5 else given[QUERY_ROPE : KEY_ROPE + 1]
        layout[QUERY_ROPE : QUERY_ROPE + len(ropes)] = ropes
        layout[KV_LENGTHS] = TensorSpec((attrs["batch_size"],), "int64")
        if attrs["input_layout"] == "TND":
            layout[MASK], layout[QUERY_LENGTHS] = _MASK_SPEC, layout[KV_LENGTHS]
        if attrs["kv_cache_mode"] == "paged":
            layout[BLOCK_TABLE] = TensorSpec((attrs["batch_size"], max(attrs["block_table_valid_blocks"])), "int32")
        return layout

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        attrs, (query, key, value) = case.attrs, case.inputs[:3]
        query_rope, key_rope = case.inputs[QUERY_ROPE], case.inputs[KEY_ROPE]
        latent, paged = attrs["input_layout"] != "TND", attrs["kv_cache_mode"] == "paged"
        kv_heads, dim = attrs["num_key_value_heads"], query.shape[-1]
        expect(query, "the query", (None, None, 1, None) if latent else None, "bf16", "fp16")
        require(kv_heads and attrs["num_heads"] % kv_heads == 0, "the query's heads must be a multiple of the key's")
        merged = kv_heads if paged and not latent else 1
        expect(key, "the key", (*key.shape[:-1], dim * merged), query.dtype)
        expect(value, "the value", key.shape, query.dtype)
        needed = sum(attrs["block_table_valid_blocks"] if paged else attrs["actual_seq_lengths_kv_values"])
        require(key.shape[0] >= needed, f"these lengths need a first axis of {needed} in the key and value")
        require(not latent or attrs["batch_size"] == query.shape[0], "latent decode has one token for each request")
        require(query_rope.absent == key_rope.absent, "query RoPE and key RoPE come together")
        if not query_rope.absent:
            expect(query_rope, "the query RoPE", (*query.shape[:-1], None), query.dtype)
            expect(key_rope, "the key RoPE", (*key.shape[:-1], query_rope.shape[-1] * merged), query.dtype)
        return [TensorSpec((query.shape[1], query.shape[0], 1, dim), query.dtype) if latent else query]

    def ascend_limit(self, case: Case) -> str:
        attrs, dim = case.attrs, case.inputs[0].shape[-1]
        latent = attrs["input_layout"] != "TND" or (dim == 512 and not case.inputs[QUERY_ROPE].absent)
        if latent and dim != 512:
            return "a latent head dimension of 512"
        if not latent and dim not in (128, 192):
            return "a head dimension of 128 or 192"
        if attrs["block_size"] % 16 or attrs["block_size"] > 1024:
            return "blocks in multiples of 16, up to 1,024"
        return latent_heads_limit(attrs["num_heads"]) if latent else ""

    def distributed(self, case: Case, distribution: str) -> Case:
        """Spreads equal cached lengths evenly from half to one and a half times their mean, which is kept."""
        attrs = case.attrs
        batch, length = attrs["batch_size"], attrs["avg_seq_len"]
        cached = length - case.inputs[0].shape[0] // batch
        if attrs["kv_cache_mode"] != "paged" or batch == 1 or set(attrs["actual_seq_lengths_kv_values"]) != {length}:
            return case
        lengths = [length + int(cached * (2 * request - batch + 1) / (2 * batch - 2)) for request in range(batch)]
        blocks = sum(math.ceil(each / attrs["block_size"]) for each in lengths)
        slots = (slot for slot in (0, 1, 2, QUERY_ROPE, KEY_ROPE) if not case.inputs[slot].absent)
        inputs = [
            sized(case.inputs[slot], 0, blocks) if slot in (1, 2, KEY_ROPE) else case.inputs[slot] for slot in slots
        ]
        given = {
            "actual_seq_lengths_values": attrs["actual_seq_lengths_values"],
            "actual_seq_lengths_kv_values": lengths,
        }
        return self.complete(Case.of(case.kernel_type, inputs, (), given))

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        specs = case.inputs
        tensors = [
            make.like(specs[slot]) if slot in (0, 1, QUERY_ROPE, KEY_ROPE) else None for slot in range(SLOT_COUNT)
        ]
        # In latent decode, keys and values are one cache.
        tensors[2] = tensors[1] if len(specs[0].shape) == 4 else make.normal(specs[2])
        if not specs[BLOCK_TABLE].absent:
            valid_blocks = case.attrs["block_table_valid_blocks"]
            tensors[BLOCK_TABLE] = block_table(specs[BLOCK_TABLE], valid_blocks, specs[1].shape[0], make)
        return tensors

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        """Gathers the blocks, then runs one scaled_dot_product_attention for each distinct pair of lengths."""
        operands, device = _Operands.of(case, tensors), tensors[0].device
        groups: dict[tuple[int, int], list[tuple[range, list[int]]]] = defaultdict(list)
        for tokens, length, blocks in _requests(case, tensors):
            groups[len(tokens), length].append((tokens, blocks))
        batches = [
            (
                torch.tensor([list(tokens) for tokens, _ in requests], device=device),
                torch.tensor([blocks for _, blocks in requests], device=device),
                length,
                None
                if new in (1, length)
                else torch.ones(new, length, dtype=torch.bool, device=device).tril(length - new),
            )
            for (new, length), requests in groups.items()
        ]

        def call() -> Tensor:
            output = torch.empty_like(operands.query)
            for tokens, blocks, length, mask in batches:
                query, key, value = operands.query[tokens], operands.key[blocks], operands.value[blocks]
                if operands.query_rope is not None and operands.key_rope is not None:
                    query = torch.cat((query, operands.query_rope[tokens]), -1)
                    key = torch.cat((key, operands.key_rope[blocks]), -1)
                key, value = (cache.flatten(1, 2)[:, :length].transpose(1, 2) for cache in (key, value))
                output[tokens] = torch.nn.functional.scaled_dot_product_attention(
                    query.transpose(1, 2), key, value, mask, is_causal=tokens.shape[1] == length, enable_gqa=True
                ).transpose(1, 2)
            return output

        def latent_call() -> Tensor:
            """The heads that share a cache act as its queries. scaled_dot_product_attention would copy it for each."""
            output, kv_heads = torch.empty_like(operands.query), operands.key.shape[2]
            for tokens, blocks, length, _ in batches:
                pairs = ((operands.query, operands.key), (operands.query_rope, operands.key_rope))
                parts = [
                    (query[tokens[:, 0]].unflatten(1, (kv_heads, -1)), key[blocks].flatten(1, 2)[:, :length])
                    for query, key in pairs
                    if query is not None and key is not None
                ]
                scores, *rope = (query * _key_width(case) ** -0.5 @ key.permute(0, 2, 3, 1) for query, key in parts)
                weights = (scores.add_(*rope) if rope else scores).softmax(-1)
                output[tokens[:, 0]] = (weights @ parts[0][1].transpose(1, 2)).flatten(1, 2)
            return output.transpose(0, 1).unsqueeze(2)

        return latent_call if tensors[0].ndim == 4 else call

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        attrs, causal = case.attrs, case.attrs["input_layout"] == "TND"
        kv_lengths = attrs["actual_seq_lengths_kv_values"]
        arguments = {
            "atten_mask": torch.ones(_MASK_SPEC.shape, dtype=torch.int8).triu(1).to(tensors[0].device)
            if causal
            else None,
            "actual_seq_lengths": attrs["actual_seq_lengths_values"] if causal else None,
            # Without a block table, TND lengths are running totals.
            "actual_seq_lengths_kv": kv_lengths if attrs["block_size"] else list(itertools.accumulate(kv_lengths)),
            "block_table": tensors[BLOCK_TABLE],
            "query_rope": tensors[QUERY_ROPE],
            "key_rope": tensors[KEY_ROPE],
            "scale": _key_width(case) ** -0.5,
        } | {
            name: attrs[name]
            for name in ("num_heads", "num_key_value_heads", "input_layout", "sparse_mode", "block_size")
        }
        return lambda: torch_npu.npu_fused_infer_attention_score(*tensors[:3], **arguments)[0]

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        operands, requests = _Operands.of(case, tensors), _requests(case, tensors)
        sharing = case.attrs["num_heads"] // case.attrs["num_key_value_heads"]
        rows = []
        for token in pick.indices(len(operands.query), 6).tolist():
            tokens, length, blocks = next(request for request in requests if token in request[0])
            visible = length - (tokens[-1] - token)
            scores = torch.zeros(())
            for query, key in ((operands.query, operands.key), (operands.query_rope, operands.key_rope)):
                if query is not None and key is not None:
                    keys = exact(key[blocks].flatten(0, 1)[:visible])
                    scores = scores + torch.einsum(
                        "hgd,lhd->hgl", exact(query[token]).unflatten(0, (-1, sharing)), keys
                    )
            weights = (scores / math.sqrt(_key_width(case))).softmax(-1)
            values = exact(operands.value[blocks].flatten(0, 1)[:visible])
            rows.append(torch.einsum("hgl,lhd->hgd", weights, values).flatten(0, 1))

        def tokens_first(output: Tensor) -> Tensor:
            return pick.along(output.squeeze(2).transpose(0, 1) if output.ndim == 4 else output, 0, 6)

        return [Expected(torch.stack(rows), tokens_first)]

    def flops(self, case: Case) -> int:
        ends, kv_lengths = case.attrs["actual_seq_lengths_values"], case.attrs["actual_seq_lengths_kv_values"]
        news = (end - start for start, end in itertools.pairwise([0, *ends]))
        pairs = sum(new * length - new * (new - 1) // 2 for new, length in zip(news, kv_lengths, strict=True))
        return int(2 * pairs * case.attrs["num_heads"] * (_key_width(case) + case.inputs[0].shape[-1]))

    def bytes_moved(self, case: Case) -> int:
        query = case.inputs[0]
        width = _key_width(case) + (0 if len(query.shape) == 4 else query.shape[-1])
        per_token = 2 * case.attrs["num_key_value_heads"] * width
        return int(2 * query.nbytes + sum(case.attrs["actual_seq_lengths_kv_values"]) * per_token)


def latent_heads_limit(heads: int) -> str:
    return "a number of heads that is a power of two, up to 128" if heads & (heads - 1) or heads > 128 else ""


def _key_width(case: Case) -> int:
    return case.inputs[0].shape[-1] + sum(case.inputs[QUERY_ROPE].shape[-1:])


def paged_requests(case: Case, tensors: list[Any]) -> tuple[list[int], list[Tensor], list[Tensor]]:
    """The number of each request's new tokens, and all of its keys and its values as (tokens, KV heads, dim)."""
    operands, requests = _Operands.of(case, tensors), _requests(case, tensors)
    keys, values = (
        [cache[blocks].flatten(0, 1)[:length] for _, length, blocks in requests]
        for cache in (operands.key, operands.value)
    )
    return [len(tokens) for tokens, _, _ in requests], keys, values


def _requests(case: Case, tensors: list[Any]) -> list[tuple[range, int, list[int]]]:
    """Each request's query tokens, KV length and blocks. Without paging, a block is one token."""
    lengths = case.attrs["actual_seq_lengths_kv_values"]
    if tensors[BLOCK_TABLE] is None:
        blocks = [list(range(*span)) for span in itertools.pairwise([0, *itertools.accumulate(lengths)])]
    else:
        rows = zip(tensors[BLOCK_TABLE].tolist(), case.attrs["block_table_valid_blocks"], strict=True)
        blocks = [row[:valid] for row, valid in rows]
    tokens = (range(*span) for span in itertools.pairwise([0, *case.attrs["actual_seq_lengths_values"]]))
    return list(zip(tokens, lengths, blocks, strict=True))
