"""The indexer, which chooses the compressed keys that each token attends to."""

import math
from collections.abc import Mapping, Sequence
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
    require,
    torch,
)
from opledger.collectors.operators.builtin.deepseek_v4.requests import (
    METADATA,
    blocks_of,
    cached,
    derived_slots,
    first_input,
    paging,
    request_attributes,
    requests_of,
    scattered_table,
    token_places,
)
from opledger.collectors.operators.tokens import TokenAxes
from opledger.collectors.operators.vllm_ascend import custom_operator

# The portable call takes this many query tokens at a time, which bounds its temporaries.
_CHUNK = 32


def _blocks(case: Case) -> list[range]:
    ratio, size = case.attrs["cmp_ratio"], case.attrs["block_size"]
    return [blocks_of(range(request.length // ratio), size) for request in requests_of(case)]


class VllmQuantLightningIndexer(Operator):
    """The positions of each token's `topk` best compressed keys, filled up with -1. A suite lists the int8 query.

    A token sees one key for each whole group of `cmp_ratio` positions up to its own.
    """

    kernel_type = "VllmQuantLightningIndexer"
    ascend = Reference("torch.ops._C_ascend.npu_vllm_quant_lightning_indexer", ("aclnnVllmQuantLightningIndexer",))

    def attributes(self, case: Case) -> Mapping[str, Any]:
        first_input(case, "the query", 3, "int8")
        attrs = request_attributes(case, topk=512, cmp_ratio=4, block_size=128)
        require(attrs["topk"] <= 2048, "topk must be from 1 to 2048")
        return attrs

    def layout(self, case: Case) -> Sequence[TensorSpec]:
        query, size, (blocks, table) = case.inputs[0], case.attrs["block_size"], paging(_blocks(case))
        cache, scales = TensorSpec((blocks, size, 1, query.shape[2]), "int8"), TensorSpec((blocks, size, 1), "fp16")
        by_head, lengths = TensorSpec(query.shape[:2], "fp16"), TensorSpec(table.shape[:1], "int32")
        return derived_slots(case, [query, cache, by_head, by_head, scales, lengths, lengths, table, METADATA])

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        return [TensorSpec((case.inputs[0].shape[0], 1, case.attrs["topk"]), "int32")]

    def token_axes(self, case: Case) -> TokenAxes:
        # More tokens would be other requests.
        return {}

    def ascend_limit(self, case: Case) -> str:
        return "" if case.inputs[0].shape[1:] == (64, 128) else "64 heads of 128"

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        query, cache, by_head, _, scales, lengths, *_ = case.inputs
        return [
            make.like(query),
            make.like(cache),
            make.normal(by_head),
            *(make.uniform(spec, 0.005, 0.02) for spec in (by_head, scales)),
            make.values(lengths, case.attrs["actual_seq_lengths_values"]),
            make.values(lengths, case.attrs["actual_seq_lengths_kv_values"]),
            scattered_table(_blocks(case), make),
            None,
        ]

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        query, cache, weights, query_scales, key_scales, _, _, table, _ = tensors
        ratio, topk, table = case.attrs["cmp_ratio"], case.attrs["topk"], table.long()
        seen = [(at + 1) // ratio for _, at in token_places(case)]
        limits, order = torch.tensor(seen, device=query.device)[:, None], torch.arange(max(seen), device=query.device)
        requests = [(request, len(own)) for request, own in zip(requests_of(case), _blocks(case), strict=True)]

        def call() -> Tensor:
            output: Tensor = query.new_full(case.outputs[0].shape, -1, dtype=torch.int32)
            # The scales are positive, so they can be applied after the ReLU.
            factors = (weights.float() * query_scales)[:, None]
            for row, (request, blocks) in zip(table, requests, strict=True):
                keys, scales = cache[row[:blocks]].flatten(0, 2).float(), key_scales[row[:blocks]].flatten()
                for start in request.tokens[::_CHUNK]:
                    rows = slice(start, min(start + _CHUNK, request.tokens.stop))
                    count = seen[rows.stop - 1]
                    scores = (factors[rows] @ (query[rows].float() @ keys[:count].T).relu_())[:, 0] * scales[:count]
                    best = scores.masked_fill_(order[:count] >= limits[rows], -math.inf).topk(min(count, topk))
                    output[rows, 0, : min(count, topk)] = best.indices.masked_fill_(best.values.isinf(), -1)
            return output

        return call

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        kernel, requests = custom_operator("npu_vllm_quant_lightning_indexer"), requests_of(case)
        query, *_, ends, lengths, table, _ = tensors
        options = {"actual_seq_lengths_query": ends, "actual_seq_lengths_key": lengths, "sparse_mode": 3}
        options |= {"query_quant_mode": 0, "key_quant_mode": 0, "layout_query": "TND", "layout_key": "PA_BSND"}
        options |= {"sparse_count": case.attrs["topk"], "cmp_ratio": case.attrs["cmp_ratio"]}
        metadata = custom_operator("npu_vllm_quant_lightning_indexer_metadata")(
            num_heads_q=query.shape[1],
            num_heads_k=1,
            head_dim=query.shape[2],
            batch_size=len(requests),
            max_seqlen_q=max(len(request.tokens) for request in requests),
            max_seqlen_k=max(request.length for request in requests),
            device=str(query.device),
            **options,
        )
        return lambda: kernel(*tensors[:5], block_table=table, metadata=metadata, **options)

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        """Rounding may swap keys with nearly equal scores, so the chosen keys are judged by their scores."""
        query, cache, weights, query_scales, key_scales, _, _, table, _ = tensors
        places, topk, scores = token_places(case), case.attrs["topk"], {}
        for token in pick.indices(len(query), 6).tolist():
            number, at = places[token]
            own = table[number].tolist(), range((at + 1) // case.attrs["cmp_ratio"])
            heads = exact(query[token]) * exact(query_scales[token])[:, None]
            products = (cached(cache, *own) * cached(key_scales, *own)) @ heads.T
            scores[token] = (products.clamp(min=0) @ exact(weights[token])).tolist()
        lowest = -2 * max((abs(score) for row in scores.values() for score in row), default=1)

        def ranked(row: list[float], chosen: Sequence[int]) -> list[float]:
            """The scores of the distinct valid choices, best first, and then a value below them all."""
            return [*sorted((row[at] for at in set(chosen) if 0 <= at < len(row)), reverse=True), *[lowest] * topk][
                :topk
            ]

        def chosen_scores(output: Tensor) -> Tensor:
            return torch.tensor([ranked(row, output[token, 0].tolist()) for token, row in scores.items()])

        return [Expected(torch.tensor([ranked(row, range(len(row))) for row in scores.values()]), chosen_scores, 2**-6)]

    def flops(self, case: Case) -> int:
        # A token that sees no more keys than topk could take them all without scoring any.
        seen = ((at + 1) // case.attrs["cmp_ratio"] for _, at in token_places(case))
        return 2 * math.prod(case.inputs[0].shape[1:]) * sum(keys for keys in seen if keys > case.attrs["topk"])

    def bytes_moved(self, case: Case) -> int:
        seen = (request.length // case.attrs["cmp_ratio"] for request in requests_of(case))
        return case.outputs[0].nbytes + case.inputs[0].shape[2] * sum(n for n in seen if n > case.attrs["topk"])

    def footprint(self, case: Case) -> int:
        _, heads, dim = case.inputs[0].shape
        keys = case.inputs[7].shape[1] * case.attrs["block_size"]
        return int(super().footprint(case) + keys * (5 * dim + 4 * _CHUNK * (heads + 4)))
