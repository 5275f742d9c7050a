"""Latent attention's prefill in steps, as the ATB library runs it."""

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
    expect,
    integer_attributes,
    require,
    torch,
    torch_npu,
)
from opledger.collectors.operators.builtin.reduction import softmax
from opledger.collectors.operators.tokens import TokenAxes
from opledger.core.tensors import HOLE

_MASK, _PREVIOUS, _PREVIOUS_LSE = 5, 13, 14
_MASK_SIZE = 512


class RingMla(Operator):
    """Inputs as (tokens, heads, dim), of `batch_size` equally long requests. Outputs: attention and its log-sum-exp.

    The first step is causal. A later one, which has slots 13 and 14, attends to a chunk of the context without a
    mask and merges that with the previous output. A suite lists those two straight after the value.
    """

    kernel_type = "RINGMLAPrefillBF16Kernel"
    ascend = Reference("torch_npu.atb.npu_ring_mla")

    def attributes(self, case: Case) -> Mapping[str, Any]:
        return integer_attributes(case, batch_size=1)

    def layout(self, case: Case) -> Sequence[TensorSpec]:
        given = case.inputs
        require(len(given) >= 5, "takes the inputs query; query RoPE; key; key RoPE; value")
        short = len(given) == 7 and len(given[_MASK].shape) == 3
        previous = (*(given[5:] if short else given[_PREVIOUS:]), HOLE, HOLE)[:2]
        mask = TensorSpec((_MASK_SIZE, _MASK_SIZE), "bf16") if previous[0].absent else HOLE
        return [*given[:_MASK], mask, *[HOLE] * (_PREVIOUS - _MASK - 1), *previous]

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        query, query_rope, key, key_rope, value = case.inputs[:_MASK]
        expect(query, "the query", (None, None, 128), "bf16")
        tokens, heads, _ = query.shape
        expect(query_rope, "the query RoPE", (tokens, heads, 64), "bf16")
        first = case.inputs[_PREVIOUS].absent
        expect(key, "the key", (tokens if first else None, heads, 128), "bf16")
        expect(key_rope, "the key RoPE", (*key.shape[:2], 64), "bf16")
        expect(value, "the value", key.shape, "bf16")
        batch = case.attrs["batch_size"]
        require(batch > 0 and tokens % batch == key.shape[0] % batch == 0, "batch_size must divide queries and keys")
        if not first:
            expect(case.inputs[_PREVIOUS], "the previous output", query.shape, "bf16")
            expect(case.inputs[_PREVIOUS_LSE], "the previous log-sum-exp", (heads, tokens), "fp32")
        return [query, TensorSpec((heads, tokens), "fp32")]

    def token_axes(self, case: Case) -> TokenAxes:
        return {}

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        previous, lse = case.inputs[_PREVIOUS:]
        keys = case.inputs[2].shape[0] // case.attrs["batch_size"]
        state = [None, None] if previous.absent else [make.normal(previous), make.normal(lse, mean=math.log(keys))]
        return [*map(make.normal, case.inputs[:_MASK]), *state]

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        *parts, previous, previous_lse = tensors
        batch = case.attrs["batch_size"]
        query, query_rope, key, key_rope, value = (part.unflatten(0, (batch, -1)).transpose(1, 2) for part in parts)
        future = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool, device=query.device).triu(1)

        def call() -> tuple[Tensor, Tensor]:
            scores = (query @ key.mT).float().add_(query_rope @ key_rope.mT).mul_(192**-0.5)
            if previous is None:
                scores.masked_fill_(future, -math.inf)
            output = (scores.softmax(-1).to(value.dtype) @ value).transpose(1, 2).flatten(0, 1)
            lse = scores.logsumexp(-1).transpose(0, 1).flatten(1)
            if previous is None:
                return output, lse
            share = torch.sigmoid(lse - previous_lse).T[..., None]
            return torch.lerp(previous.float(), output.float(), share).to(output.dtype), lse.logaddexp(previous_lse)

        return call

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        *parts, previous, previous_lse = tensors
        query, batch, first = parts[0], case.attrs["batch_size"], previous is None
        # ATB reads the lengths on the host.
        lengths = torch.tensor([[len(part) // batch] * batch for part in (query, parts[2])], dtype=torch.int32)
        mask = torch.ones(_MASK_SIZE, _MASK_SIZE, dtype=query.dtype).triu(1).to(query.device)
        arguments = (*parts, mask, lengths[0] if first else lengths, query.shape[1], query.shape[1])
        options = {
            "pre_out": previous,
            "prev_lse": previous_lse,
            "qk_scale": 192**-0.5,
            "kernel_type": "kernel_type_high_precision",
            "mask_type": "mask_type_triu" if first else "no_mask",
            "input_layout": "type_bsnd",
            "calc_type": "calc_type_first_ring" if first else "calc_type_default",
            "output": torch.empty_like(query),
            "softmax_lse": query.new_empty(case.outputs[1].shape, dtype=torch.float32),
        }
        return lambda: torch_npu.atb.npu_ring_mla(*arguments, **options)

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        query, query_rope, key, key_rope, value, previous, previous_lse = tensors
        queries, keys = (len(part) // case.attrs["batch_size"] for part in (query, key))
        outputs, sums = [], []
        for token in pick.indices(len(query), 6).tolist():
            start = token // queries * keys
            seen = slice(start, token + 1 if previous is None else start + keys)
            pairs = ((query, key), (query_rope, key_rope))
            scores = torch.stack([(exact(q[token]) * exact(k[seen])).sum(-1).T for q, k in pairs]).sum(0) / 192**0.5
            values = exact(value[seen])
            if previous is not None:  # All the earlier keys act as one, whose score is their log-sum-exp.
                scores = torch.cat((scores, exact(previous_lse[:, token, None])), 1)
                values = torch.cat((values, exact(previous[token, None])))
            outputs.append(torch.einsum("hl,lhd->hd", softmax(scores), values))
            sums.append(scores.exp().sum(-1).log())
        return [
            Expected(torch.stack(outputs), lambda output: pick.along(output, 0, 6)),
            Expected(torch.stack(sums, 1), lambda lse: pick.along(lse, 1, 6), rtol=2**-6),
        ]

    def flops(self, case: Case) -> int:
        (tokens, heads, _), keys = case.inputs[0].shape, case.inputs[2].shape[0] // case.attrs["batch_size"]
        pairs = tokens * (keys + 1) // 2 if case.inputs[_PREVIOUS].absent else tokens * keys
        return int(2 * pairs * heads * (128 + 64 + 128))

    def bytes_moved(self, case: Case) -> int:
        return sum(spec.nbytes for spec in (*case.inputs[:_MASK], *case.outputs))

    def footprint(self, case: Case) -> int:
        # The portable call holds every score, three times over in fp32.
        (tokens, heads, _), keys = case.inputs[0].shape, case.inputs[2].shape[0] // case.attrs["batch_size"]
        return int(super().footprint(case) + 12 * tokens * heads * keys)
