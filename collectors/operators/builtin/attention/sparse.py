"""DeepSeek's sparse attention: an indexer that chooses each token's keys, and attention over those alone."""

import itertools
import math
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
    slots,
    torch,
    torch_npu,
)
from opledger.collectors.operators.builtin.attention.fused import latent_heads_limit
from opledger.collectors.operators.builtin.reduction import softmax
from opledger.collectors.operators.lengths import block_table, length_attributes, request_lengths, settled
from opledger.collectors.operators.vllm_ascend import custom_operator

# The portable calls take this many query tokens at a time, which bounds their temporaries.
_CHUNK = 32


@dataclass(frozen=True)
class _Request:
    tokens: range
    length: int

    def visible(self, token: int) -> int:
        return self.length - (self.tokens[-1] - token)


def _requests(case: Case) -> list[_Request]:
    spans = itertools.pairwise([0, *case.attrs["actual_seq_lengths_values"]])
    lengths = case.attrs["actual_seq_lengths_kv_values"]
    return [_Request(range(*span), length) for span, length in zip(spans, lengths, strict=True)]


def _chunks(case: Case) -> list[tuple[int, _Request, range]]:
    return [
        (number, request, request.tokens[start : start + _CHUNK])
        for number, request in enumerate(_requests(case))
        for start in range(0, len(request.tokens), _CHUNK)
    ]


def _visible_keys(case: Case, token: int, cache: Tensor, table: Tensor) -> Tensor:
    """The cache's rows that a token may attend to, in float64."""
    number, request = next(item for item in enumerate(_requests(case)) if token in item[1].tokens)
    return exact(cache[table[number].long()].flatten(0, 2)[: request.visible(token)])


def _attributes(case: Case, table_slot: int, topk: int) -> dict[str, Any]:
    require(len(case.inputs) >= 2, "takes at least a query and a paged key cache")
    query, cache = case.inputs[:2]
    expect(query, "the query", (None, None, None), "bf16", "fp16")
    expect(cache, "the key cache", (None, None, 1, query.shape[2]), query.dtype)
    table = case.inputs[table_slot].shape if len(case.inputs) > table_slot else ()
    attrs = length_attributes(*request_lengths(case.attrs, query.shape[0], (table or query.shape)[0]), cache.shape[1])
    blocks, topk = sum(attrs["block_table_valid_blocks"]), case.attrs.get("topk", topk)
    require(cache.shape[0] >= blocks, f"these lengths need {blocks} blocks in the cache")
    require(type(topk) is int and 0 < topk <= 2048, "topk must be from 1 to 2048")
    return attrs | {
        "topk": topk,
        "num_heads": query.shape[1],
        "num_key_value_heads": 1,
        "sparse_mode": 3,
        "input_layout": "TND",
        "cache_layout": "PA_BSND",
        "kv_cache_mode": "paged",
    }


_FIXED = ("num_heads", "num_key_value_heads", "sparse_mode", "input_layout", "cache_layout", "block_size")


def _paging(case: Case) -> tuple[TensorSpec, TensorSpec]:
    """The slots of a list of lengths, and of the block table."""
    batch = case.attrs["batch_size"]
    return TensorSpec((batch,), "int32"), TensorSpec((batch, max(case.attrs["block_table_valid_blocks"])), "int32")


def _paging_tensors(case: Case, make: Maker) -> tuple[Tensor, Tensor, Tensor]:
    lengths, table = _paging(case)
    return (
        make.values(lengths, case.attrs["actual_seq_lengths_values"]),
        make.values(lengths, case.attrs["actual_seq_lengths_kv_values"]),
        block_table(table, case.attrs["block_table_valid_blocks"], case.inputs[1].shape[0], make),
    )


class LightningIndexer(Operator):
    """The positions of each token's `topk` best keys, filled up with -1. A suite lists query; key cache."""

    kernel_type = "LightningIndexer"
    ascend = Reference("torch_npu.npu_lightning_indexer", ("aclnnLightningIndexer",))

    def attributes(self, case: Case) -> Mapping[str, Any]:
        asked = case.outputs[0].shape if case.outputs else ()
        return settled(case, _attributes(case, 5, asked[-1] if asked else 2048), *_FIXED)

    def layout(self, case: Case) -> Sequence[TensorSpec]:
        query, cache, weights, *_ = slots(case, "query", "key cache", "weights", "ends", "lengths", "table", optional=4)
        if not weights.absent:
            expect(weights, "the weights", query.shape[:2], query.dtype)
        lengths, table = _paging(case)
        return [query, cache, TensorSpec(query.shape[:2], query.dtype), lengths, lengths, table]

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        query = case.inputs[0]
        expect(query, "the query", (None, None, 128))
        return [TensorSpec((query.shape[0], 1, case.attrs["topk"]), "int32")]

    def ascend_limit(self, case: Case) -> str:
        return "" if case.attrs["num_heads"] == 64 else "64 heads"

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        return [*map(make.normal, case.inputs[:3]), *_paging_tensors(case, make)]

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        query, cache, weights, _, _, table = tensors
        chunks, table = _chunks(case), table.long()

        def call() -> Tensor:
            output: Tensor = query.new_full(case.outputs[0].shape, -1, dtype=torch.int32)
            for number, request, tokens in chunks:
                rows, last = slice(tokens.start, tokens.stop), request.visible(tokens[-1])
                keys = cache[table[number]].flatten(0, 2)[:last]
                scores = ((query[rows] @ keys.T).relu_().float() * weights[rows, :, None]).sum(1)
                future = torch.ones_like(scores, dtype=torch.bool).triu_(last - len(tokens) + 1)
                best = scores.masked_fill_(future, -math.inf).topk(min(last, output.shape[2]))
                output[rows, 0, : best.indices.shape[1]] = best.indices.masked_fill_(best.values.isinf(), -1)
            return output

        return call

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        names = ("actual_seq_lengths_query", "actual_seq_lengths_key", "block_table")
        options = dict(zip(names, tensors[3:], strict=True)) | {"sparse_count": case.attrs["topk"], "sparse_mode": 3}
        return lambda: torch_npu.npu_lightning_indexer(
            *tensors[:3], layout_query="TND", layout_key="PA_BSND", **options
        )

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        """Rounding may swap keys with nearly equal scores, so the chosen keys are judged by their scores."""
        query, cache, weights, _, _, table = tensors
        tokens, topk = pick.indices(len(query), 6).tolist(), case.attrs["topk"]
        scores = [
            (_visible_keys(case, token, cache, table) @ exact(query[token]).T).clamp(min=0) @ exact(weights[token])
            for token in tokens
        ]

        def ranked(row: Tensor, chosen: list[int]) -> Tensor:
            """The scores of the distinct valid choices, best first, and then a value below them all."""
            values = row[[position for position in set(chosen) if 0 <= position < len(row)]].sort(descending=True)[0]
            return torch.cat((values, (-2 * row.abs().max()).repeat(topk)))[:topk]

        def chosen_scores(output: Tensor) -> Tensor:
            return torch.stack([ranked(row, output[at, 0].tolist()) for at, row in zip(tokens, scores, strict=True)])

        return [Expected(torch.stack([ranked(row, list(range(len(row)))) for row in scores]), chosen_scores, 2**-6)]

    def flops(self, case: Case) -> int:
        # A token that sees no more keys than topk could take them all without scoring any.
        seen = (request.visible(token) for request in _requests(case) for token in request.tokens)
        return 2 * math.prod(case.inputs[0].shape[1:]) * sum(keys for keys in seen if keys > case.attrs["topk"])

    def bytes_moved(self, case: Case) -> int:
        scored = sum(request.length for request in _requests(case) if request.length > case.attrs["topk"])
        return case.outputs[0].nbytes + scored * 128 * 2

    def footprint(self, case: Case) -> int:
        longest = max(case.attrs["actual_seq_lengths_kv_values"])
        return int(super().footprint(case) + 10 * _CHUNK * case.attrs["num_heads"] * longest)


class SparseFlashAttention(Operator):
    """Latent attention over each token's chosen keys. A suite lists query; latent cache."""

    kernel_type = "SparseFlashAttention"
    ascend = Reference("torch.ops._C_ascend.npu_sparse_flash_attention", ("aclnnSparseFlashAttention",))

    def attributes(self, case: Case) -> Mapping[str, Any]:
        chosen = case.inputs[3].shape if len(case.inputs) > 3 else ()
        attrs = _attributes(case, 4, chosen[-1] if chosen else 2048)
        attrs |= {
            "sparse_block_size": 1,
            "sparse_indices_pattern": "uniform",
            "sparse_indices_valid_count": min(attrs["topk"], max(attrs["actual_seq_lengths_kv_values"])),
        }
        return settled(case, attrs, *_FIXED, "sparse_block_size", "sparse_indices_pattern")

    def layout(self, case: Case) -> Sequence[TensorSpec]:
        require(len(case.inputs) in (2, 9), "takes the inputs query; latent cache, or the profiler's 9")
        query, cache = case.inputs[:2]
        lengths, table = _paging(case)
        chosen = TensorSpec((query.shape[0], 1, case.attrs["topk"]), "int32")
        ropes = [TensorSpec((*spec.shape[:-1], 64), spec.dtype) for spec in (query, cache)]
        for name, given, wanted in zip(("query RoPE", "RoPE cache"), case.inputs[7:], ropes, strict=False):
            expect(given, f"the {name}", wanted.shape, wanted.dtype)
        return [query, cache, cache, chosen, table, lengths, lengths, *ropes]

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        expect(case.inputs[0], "the query", (None, None, 512))
        return case.inputs[:1]

    def ascend_limit(self, case: Case) -> str:
        return latent_heads_limit(case.attrs["num_heads"])

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        # The device faults unless each token's positions ascend and are in range. They are spread evenly.
        seen = torch.tensor([[request.visible(token)] for request in _requests(case) for token in request.tokens])
        topk = case.attrs["topk"]
        spread = torch.arange(topk) * seen.clamp(min=topk) // topk
        query, cache, query_rope, rope_cache = (make.normal(case.inputs[slot]) for slot in (0, 1, 7, 8))
        ends, lengths, table = _paging_tensors(case, make)
        chosen = make.values(case.inputs[3], spread.masked_fill(spread >= seen, -1))
        return [query, cache, cache, chosen, table, ends, lengths, query_rope, rope_cache]

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        query, cache, _, chosen, table, _, _, query_rope, rope_cache = tensors
        chunks, size, table = _chunks(case), cache.shape[1], table.long()
        chosen = chosen[:, 0, : case.attrs["sparse_indices_valid_count"]].long()
        latents, ropes = cache.flatten(0, 2), rope_cache.flatten(0, 2)

        def call() -> Tensor:
            output = torch.empty_like(query)
            for number, _, tokens in chunks:
                rows = slice(tokens.start, tokens.stop)
                positions = chosen[rows].clamp(min=0)
                places = table[number][positions // size] * size + positions % size
                keys = latents[places]
                scores = (query[rows] @ keys.mT).float().add_(query_rope[rows] @ ropes[places].mT).mul_(576**-0.5)
                output[rows] = scores.masked_fill_(chosen[rows, None] < 0, -math.inf).softmax(-1).to(keys.dtype) @ keys
            return output

        return call

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        kernel = custom_operator("npu_sparse_flash_attention")
        names = ("block_table", "actual_seq_lengths_query", "actual_seq_lengths_kv", "query_rope", "key_rope")
        options = dict(zip(names, tensors[4:], strict=True)) | {"layout_query": "TND", "layout_kv": "PA_BSND"}
        return lambda: kernel(*tensors[:4], scale_value=576**-0.5, sparse_block_size=1, sparse_mode=3, **options)

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        query, cache, _, chosen, table, _, _, query_rope, rope_cache = tensors
        rows = []
        for token in pick.indices(len(query), 6).tolist():
            positions = [position for position in chosen[token, 0].tolist() if position >= 0]
            keys, ropes = (_visible_keys(case, token, part, table)[positions] for part in (cache, rope_cache))
            rows.append(softmax((exact(query[token]) @ keys.T + exact(query_rope[token]) @ ropes.T) / 24) @ keys)
        return [Expected(torch.stack(rows), lambda output: pick.along(output, 0, 6))]

    def flops(self, case: Case) -> int:
        topk = case.attrs["topk"]
        pairs = sum(min(topk, request.visible(token)) for request in _requests(case) for token in request.tokens)
        return int(2 * pairs * case.attrs["num_heads"] * (576 + 512))

    def bytes_moved(self, case: Case) -> int:
        keys = sum(min(case.attrs["topk"], request.length) for request in _requests(case))
        return int(2 * case.inputs[0].nbytes + keys * 576 * 2)

    def footprint(self, case: Case) -> int:
        return int(super().footprint(case) + _CHUNK * case.attrs["topk"] * (576 * 2 + 10 * case.attrs["num_heads"]))
