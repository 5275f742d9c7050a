"""Attention over a window of recent keys and over compressed ones. One head of keys also serves as the values."""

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
    cache_rows,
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
from opledger.core.tensors import HOLE

# The portable call takes this many query tokens at a time, which bounds its temporaries.
_CHUNK = 32


def _blocks(case: Case) -> tuple[list[range], list[range]]:
    """Each request's columns in the table of the window's cache, and in that of the compressed one."""
    window, ratio, size = (case.attrs[name] for name in ("window", "cmp_ratio", "block_size"))
    requests = requests_of(case)
    return (
        [blocks_of(range(max(each.positions[0] + 1 - window, 0), each.length), size) for each in requests],
        [blocks_of(range(each.length // ratio), size) for each in requests],
    )


def _compressed(case: Case, length: int) -> int:
    """How many compressed keys the last token of a sequence of this length attends to."""
    seen: int = length // case.attrs["cmp_ratio"] if case.attrs["cmp_ratio"] > 1 else 0
    return min(seen, int(case.attrs.get("topk", seen)))


class SparseAttnSharedkv(Operator):
    """Each token attends to its last `window` keys, and to compressed keys as `cmp_ratio` says.

    At ratio 1 there are none, at 4 it takes the `topk` that the indexer chose, and at 128 all that it can see. Each
    head also has a sink: a score that takes its share of the softmax and has no value. A suite lists the query.
    """

    kernel_type = "SparseAttnSharedkv"
    ascend = Reference("torch.ops._C_ascend.npu_sparse_attn_sharedkv", ("aclnnSparseAttnSharedkv",))

    def attributes(self, case: Case) -> Mapping[str, Any]:
        first_input(case, "the query", 3, "bf16", "fp16")
        chosen = {"topk": 512} if case.attrs.get("cmp_ratio") == 4 else {}
        attrs = request_attributes(case, cmp_ratio=None, window=128, block_size=128, **chosen)
        require(attrs["cmp_ratio"] in (1, 4, 128), "cmp_ratio must be 1, 4 or 128")
        require(attrs.get("topk", 1) <= 2048, "topk must be from 1 to 2048")
        return attrs

    def layout(self, case: Case) -> Sequence[TensorSpec]:
        query, batch = case.inputs[0], case.attrs["batch_size"]
        tokens, heads, dim = query.shape
        (recent, recent_table), (pooled, pooled_table) = (
            (TensorSpec((blocks, case.attrs["block_size"], 1, dim), query.dtype), table)
            for blocks, table in map(paging, _blocks(case))
        )
        if case.attrs["cmp_ratio"] == 1:
            pooled = pooled_table = HOLE
        chosen = TensorSpec((tokens, 1, case.attrs["topk"]), "int32") if "topk" in case.attrs else HOLE
        keys = [recent, pooled, HOLE, chosen, recent_table, pooled_table]
        lengths = [TensorSpec((batch + 1,), "int32"), HOLE, HOLE, HOLE, TensorSpec((batch,), "int32")]
        return derived_slots(case, [query, *keys, *lengths, TensorSpec((heads,), "fp32"), METADATA])

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        return case.inputs[:1]

    def token_axes(self, case: Case) -> TokenAxes:
        # More tokens would be other requests.
        return {}

    def ascend_limit(self, case: Case) -> str:
        fits = (case.inputs[0].shape[2], case.attrs["window"]) == (512, 128) and case.attrs.get("topk", 512) in (
            512,
            1024,
        )
        return "" if fits else "heads of 512, a window of 128 and a topk of 512 or 1,024"

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        tensors: list[Any] = [*map(make.like, case.inputs[:3]), *[None] * 11]
        if topk := case.attrs.get("topk"):
            # Each token's choices ascend, and are spread evenly over the keys that it sees.
            seen = torch.tensor([[(at + 1) // case.attrs["cmp_ratio"]] for _, at in token_places(case)])
            spread = torch.arange(topk) * seen.clamp(min=topk) // topk
            tensors[4] = make.values(case.inputs[4], spread.masked_fill(spread >= seen, -1))
        for slot, blocks in zip((5, 6), _blocks(case), strict=True):
            tensors[slot] = None if case.inputs[slot].absent else scattered_table(blocks, make)
        tensors[7] = make.values(case.inputs[7], [0, *case.attrs["actual_seq_lengths_values"]])
        tensors[11] = make.values(case.inputs[11], case.attrs["actual_seq_lengths_kv_values"])
        # Sinks this large take a share that the check can see.
        tensors[12] = make.normal(case.inputs[12], mean=3)
        return tensors

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        query, recent, pooled, _, chosen, recent_table, pooled_table = tensors[:7]
        size, scale, sinks = case.attrs["block_size"], query.shape[2] ** -0.5, tensors[12][None, :, None]
        requests, positions = torch.tensor(token_places(case)).view(-1, 2, 1).unbind(1)
        # For each cache, the positions that each token attends to. Negative ones stand for no key.
        sources = [(recent, recent_table, positions - torch.arange(case.attrs["window"]))]
        if most := _compressed(case, max(case.attrs["actual_seq_lengths_kv_values"])):
            every = (positions + 1) // case.attrs["cmp_ratio"] - 1 - torch.arange(most)
            sources.append((pooled, pooled_table, every if chosen is None else chosen[:, 0, :most].cpu().long()))
        gathers = [
            (cache.flatten(0, 2), cache_rows(table, requests, at, size).to(query.device))
            for cache, table, at in sources
        ]
        absent = torch.cat([at < 0 for _, _, at in sources], 1)[:, None].to(query.device)

        def call() -> Tensor:
            output = torch.empty_like(query)
            for start in range(0, len(query), _CHUNK):
                rows = slice(start, start + _CHUNK)
                keys = torch.cat([torch.nn.functional.embedding(places[rows], cache) for cache, places in gathers], 1)
                scores = (query[rows] @ keys.mT).float().mul_(scale).masked_fill_(absent[rows], -math.inf)
                shares = torch.cat((scores, sinks.expand(len(scores), -1, 1)), 2).softmax(2)
                output[rows] = shares[..., :-1].to(keys.dtype) @ keys
            return output

        return call

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        kernel, requests, query = custom_operator("npu_sparse_attn_sharedkv"), requests_of(case), tensors[0]
        options = {"cu_seqlens_q": tensors[7], "seqused_kv": tensors[11], "cmp_ratio": case.attrs["cmp_ratio"]}
        options |= {"ori_mask_mode": 4, "cmp_mask_mode": 3, "layout_q": "TND", "layout_kv": "PA_ND"}
        options |= {"ori_win_left": case.attrs["window"] - 1, "ori_win_right": 0}
        metadata = custom_operator("npu_sparse_attn_sharedkv_metadata")(
            num_heads_q=query.shape[1],
            num_heads_kv=1,
            head_dim=query.shape[2],
            batch_size=len(requests),
            max_seqlen_q=max(len(request.tokens) for request in requests),
            max_seqlen_kv=max(request.length for request in requests),
            cmp_topk=case.attrs.get("topk", 0),
            has_ori_kv=True,
            has_cmp_kv=tensors[2] is not None,
            device=str(query.device),
            **options,
        )
        names = ("ori_kv", "cmp_kv", "ori_sparse_indices", "cmp_sparse_indices", "ori_block_table", "cmp_block_table")
        options |= dict(zip(names, tensors[1:7], strict=True))
        options |= {"sinks": tensors[12], "metadata": metadata, "softmax_scale": query.shape[2] ** -0.5}
        # The second output is undefined unless it is asked for.
        return lambda: kernel(query, **options)[0]

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        query, recent, pooled, _, chosen, recent_table, pooled_table = tensors[:7]
        places, rows = token_places(case), []
        for token in pick.indices(len(query), 6).tolist():
            number, at = places[token]
            keys = cached(recent, recent_table[number].tolist(), range(at + 1)[-case.attrs["window"] :])
            if pooled is not None:
                wanted = range((at + 1) // case.attrs["cmp_ratio"]) if chosen is None else chosen[token, 0].tolist()
                keys = torch.cat((keys, cached(pooled, pooled_table[number].tolist(), [n for n in wanted if n >= 0])))
            powers = (exact(query[token]) @ keys.T / math.sqrt(keys.shape[1])).exp()
            rows.append(powers @ keys / (powers.sum(1) + exact(tensors[12]).exp())[:, None])
        return [Expected(torch.stack(rows), lambda output: pick.along(output, 0, 6))]

    def flops(self, case: Case) -> int:
        pairs = sum(min(at + 1, case.attrs["window"]) + _compressed(case, at + 1) for _, at in token_places(case))
        return int(4 * pairs * math.prod(case.inputs[0].shape[1:]))

    def bytes_moved(self, case: Case) -> int:
        query, before = case.inputs[0], case.attrs["window"] - 1
        keys = sum(
            min(each.length, len(each.tokens) + before) + _compressed(case, each.length) for each in requests_of(case)
        )
        return int(2 * query.nbytes + keys * query.shape[2] * 2)

    def footprint(self, case: Case) -> int:
        tokens, heads, dim = case.inputs[0].shape
        keys = case.attrs["window"] + _compressed(case, max(case.attrs["actual_seq_lengths_kv_values"]))
        return int(super().footprint(case) + keys * (40 * tokens + min(tokens, _CHUNK) * (4 * dim + 16 * heads)))
