"""The compressor, which pools each group of 4 or 128 tokens into one key."""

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
from opledger.collectors.operators.builtin.deepseek_v4.rope import (
    ROPE_DIM,
    interleaved_tables,
    rotate_tail_,
    tail_rotated,
)
from opledger.collectors.operators.builtin.norm import EPSILON, rms_normalised
from opledger.collectors.operators.builtin.reduction import softmax
from opledger.collectors.operators.tokens import TokenAxes
from opledger.collectors.operators.vllm_ascend import custom_operator
from opledger.core.tensors import HOLE

# For each ratio: how many groups a key pools, and the tokens in a block of the state as vllm-ascend sets them.
_SPANS = {4: 2, 128: 1}
_STATE_BLOCK = {4: 8, 128: 32}


def _state_blocks(case: Case) -> list[range]:
    """A request needs the state of its new tokens, and of the earlier ones that are pooled with them."""
    ratio = case.attrs["cmp_ratio"]
    firsts = ((max(each.positions[0] // ratio + 1 - _SPANS[ratio], 0), each) for each in requests_of(case))
    return [blocks_of(range(group * ratio, each.length), _STATE_BLOCK[ratio]) for group, each in firsts]


def _completed(case: Case) -> list[tuple[int, int]]:
    """The request's number and the last position of each group that a new token completes."""
    return [(number, at) for number, at in token_places(case) if (at + 1) % case.attrs["cmp_ratio"] == 0]


class Compressor(Operator):
    """Projects each token to values and scores, which it keeps in a paged state, and pools each completed group.

    A key is its group's values weighted by the softmax of their scores, then normalised and rotated. At ratio 4 a
    token has two halves of each, and a key pools its group's second halves with the first halves of the group before.
    The keys come first in the output, whose other rows are undefined. A suite lists x.
    """

    kernel_type = "Compressor"
    ascend = Reference("torch.ops._C_ascend.compressor", ("aclnnCompressor",))

    def attributes(self, case: Case) -> Mapping[str, Any]:
        first_input(case, "x", 2, "bf16", "fp16")
        attrs = request_attributes(case, cmp_ratio=None, head_dim=512, rope_head_dim=ROPE_DIM)
        require(attrs["cmp_ratio"] in _SPANS, "cmp_ratio must be 4 or 128")
        rope = attrs["rope_head_dim"]
        require(rope % 2 == 0 and rope <= attrs["head_dim"], "rope_head_dim must be even and at most head_dim")
        return attrs

    def layout(self, case: Case) -> Sequence[TensorSpec]:
        x, ratio, dim, batch = case.inputs[0], *(case.attrs[name] for name in ("cmp_ratio", "head_dim", "batch_size"))
        (tokens, hidden), width, (blocks, table) = x.shape, _SPANS[ratio] * dim, paging(_state_blocks(case))
        weight = TensorSpec((width, hidden), x.dtype)
        state = TensorSpec((blocks, _STATE_BLOCK[ratio], 2 * width), "fp32")
        bias, gamma = TensorSpec((ratio, width), "fp32"), TensorSpec((dim,), x.dtype)
        angles = TensorSpec((min(tokens, tokens // ratio + batch), case.attrs["rope_head_dim"]), "fp32")
        bounds, starts = TensorSpec((batch + 1,), "int32"), TensorSpec((batch,), "int32")
        return derived_slots(case, [x, weight, weight, state, bias, gamma, angles, angles, table, bounds, HOLE, starts])

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        return [TensorSpec((case.inputs[6].shape[0], case.attrs["head_dim"]), case.inputs[0].dtype), case.inputs[3]]

    def token_axes(self, case: Case) -> TokenAxes:
        # More tokens would be other requests.
        return {}

    def ascend_limit(self, case: Case) -> str:
        if case.inputs[0].shape[1] not in range(1024, 10241, 512):
            return "widths from 1,024 to 10,240 that are multiples of 512"
        sizes = tuple(case.attrs[name] for name in ("cmp_ratio", "head_dim", "rope_head_dim"))
        known = sizes in ((4, 512, 64), (4, 128, 64), (128, 512, 64))
        return "" if known else "a head_dim of 512, or of 128 at ratio 4, with 64 rotated channels"

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        x, weight, _, state, bias, gamma, angles, _, _, bounds, _, starts = case.inputs
        cos, sin = interleaved_tables(angles, make)
        return [
            make.normal(x),
            *(make.weight(weight, std=x.shape[1] ** -0.5) for _ in range(2)),
            make.normal(state),
            make.normal(bias),
            make.normal(gamma, 1, 0.1),
            sin,
            cos,
            scattered_table(_state_blocks(case), make),
            make.values(bounds, [0, *case.attrs["actual_seq_lengths_values"]]),
            None,
            make.values(starts, [request.positions[0] for request in requests_of(case)]),
        ]

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        x, value_weight, score_weight, state, bias, gamma, sin, cos, table, *_ = tensors
        ratio, dim, size = case.attrs["cmp_ratio"], case.attrs["head_dim"], state.shape[1]
        span, linear = _SPANS[ratio], torch.nn.functional.linear
        requests, positions = torch.tensor(token_places(case)).T
        written = cache_rows(table, requests, positions, size).to(x.device)
        bias = bias[(positions % ratio).to(x.device)]
        owners, lasts = torch.tensor(_completed(case), dtype=torch.int64).view(-1, 2, 1).unbind(1)
        members = lasts + torch.arange(1 - span * ratio, 1)
        # Seen in pieces of `dim`, a token's state is its halves of values and then its halves of scores.
        values = cache_rows(table, owners, members, size) * 2 * span + torch.arange(span * ratio) // ratio
        values, scores, absent = (each.to(x.device) for each in (values, values + span, members[..., None] < 0))
        rows, pieces, count = state.flatten(0, 1), state.view(-1, dim), len(members)
        gamma, cos, sin = gamma.float(), cos[:count], sin[:count]

        def call() -> tuple[Tensor, Tensor]:
            rows[written] = torch.cat((linear(x, value_weight).float(), linear(x, score_weight) + bias), 1)
            keys = x.new_zeros(case.outputs[0].shape)
            if count:
                pooled = (pieces[scores].masked_fill_(absent, -math.inf).softmax(1) * pieces[values]).sum(1)
                keys[:count] = rotate_tail_(torch.nn.functional.rms_norm(pooled, (dim,), gamma, EPSILON), cos, sin)
            return keys, state

        return call

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        kernel, ratio, count = custom_operator("compressor"), case.attrs["cmp_ratio"], len(_completed(case))
        options = dict(zip(("state_block_table", "cu_seqlens", "seqused", "start_pos"), tensors[8:], strict=True))
        options |= {"rope_head_dim": case.attrs["rope_head_dim"], "cmp_ratio": ratio, "coff": _SPANS[ratio]}
        options |= {"norm_eps": EPSILON, "rotary_mode": 2, "cache_mode": 1}
        # The rows that the kernel leaves unwritten may hold NaN, which the check would take for a fault.
        return lambda: (kernel(*tensors[:8], **options)[:count], tensors[3])

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        x, value_weight, score_weight, state, bias, gamma, sin, cos, table, *_ = tensors
        ratio, dim, requests = case.attrs["cmp_ratio"], case.attrs["head_dim"], requests_of(case)
        weights, columns = (exact(value_weight), exact(score_weight)), table.tolist()

        def states(number: int, positions: range) -> Tensor:
            """Earlier tokens' rows come from the state, and new ones from x."""
            request = requests[number]
            new = [at for at in positions if at in request.positions]
            rows = exact(x[[request.tokens[request.positions.index(at)] for at in new]])
            fresh = rows @ weights[0].T, rows @ weights[1].T + exact(bias)[[at % ratio for at in new]]
            earlier = cached(state, columns[number], positions[: len(positions) - len(new)])
            return torch.cat((earlier, torch.cat(fresh, 1)))

        groups = _completed(case)
        checked, keys = pick.indices(len(groups), 4).tolist(), torch.zeros(0, dim, dtype=torch.float64)
        for row in checked:
            number, last = groups[row]
            own = range(last + 1 - ratio, last + 1)
            members = states(number, own).view(ratio, 2, -1)[..., -dim:]
            if ratio == 4 and own.start:
                before = states(number, range(own.start - ratio, own.start)).view(ratio, 2, -1)[..., :dim]
                members = torch.cat((before, members))
            pooled = (softmax(members[:, 1].T) * members[:, 0].T).sum(1)
            keys = torch.cat((keys, tail_rotated(rms_normalised(pooled, gamma), cos[row], sin[row])[None]))

        places = token_places(case)
        places = [places[token] for token in pick.indices(len(places), 4).tolist()]
        return [
            Expected(keys, lambda output: output[checked]),
            Expected(
                torch.cat([states(number, range(at, at + 1)) for number, at in places]),
                lambda output: torch.cat([cached(output, columns[number], [at]) for number, at in places]),
                rtol=2**-6,  # The state is fp32, but a product may be rounded to x's dtype on its way there.
            ),
        ]

    def flops(self, case: Case) -> int:
        return 4 * case.inputs[0].shape[0] * case.inputs[1].numel

    def bytes_moved(self, case: Case) -> int:
        return sum(spec.nbytes for spec in case.inputs[:3])

    def footprint(self, case: Case) -> int:
        return super().footprint(case) + case.inputs[8].numel * 8
