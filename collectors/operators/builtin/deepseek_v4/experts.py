"""Choosing a token's experts, and their activation."""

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
    require,
    slots,
    torch,
    torch_npu,
)
from opledger.collectors.operators.builtin.elementwise import gated
from opledger.collectors.operators.builtin.reduction import count_attribute, few_rows
from opledger.collectors.operators.tokens import TokenAxes
from opledger.collectors.operators.vllm_ascend import custom_operator
from opledger.core.tensors import FLOATS, HOLE

# The time depends on neither value. This limit is low enough to clamp some of the inputs, so the check sees it.
_LIMIT = 1.5
_ROUTE_SCALE = 1.5


def _routing_slots(case: Case) -> tuple[TensorSpec, ...]:
    """Logits, bias, token ids and table. Three inputs are the simulator's, which has no slot for the absent bias."""
    if len(case.inputs) == 3:
        logits, ids, table = slots(case, "logits", "token ids", "table")
        return logits, HOLE, ids, table
    return slots(case, "logits", "bias", "token ids", "table", optional=3)


class MoeGatingTopKHash(Operator):
    """The weights and ids of each token's k experts. A score is the square root of a logit's softplus.

    The experts are those with the best biased scores or, given a table, those that it lists for the token's id. Their
    weights are their scores, scaled to a fixed sum.
    """

    kernel_type = "MoeGatingTopKHash"
    serves = ("tensor_cast.moe_gating_top_k.default", "tensor_cast.moe_gating_top_k_hash.default")
    ascend = Reference("torch.ops._C_ascend.moe_gating_top_k_hash", ("aclnnMoeGatingTopKHash",))

    def attributes(self, case: Case) -> Mapping[str, Any]:
        table = _routing_slots(case)[3]
        listed = {"k": table.shape[-1]} if table.shape else {}
        return count_attribute(Case.of(case.kernel_type, case.inputs, case.outputs, {**listed, **case.attrs}))

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        logits, bias, ids, table = _routing_slots(case)
        expect(logits, "the logits", (None, None), *FLOATS)
        require(logits.shape[1] <= 2048, "takes at most 2048 experts")
        if not bias.absent:
            expect(bias, "the bias", logits.shape[1:], *FLOATS)
        require(ids.absent == table.absent, "takes token ids and their table together")
        if not table.absent:
            expect(ids, "the token ids", (1, logits.shape[0])[-2 if len(ids.shape) > 1 else -1 :], "int32", "int64")
            expect(table, "the table", (None, case.attrs["k"]), "int32", "int64")
        shape = (logits.shape[0], case.attrs["k"])
        return [TensorSpec(shape, logits.dtype), TensorSpec(shape, "int32")]

    def token_axes(self, case: Case) -> TokenAxes:
        ids = _routing_slots(case)[2]
        return {0: 0} if ids.absent else {0: 0, len(case.inputs[:4]) - 2: len(ids.shape) - 1}

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        logits, bias, ids, table = _routing_slots(case)
        # The kernel takes the bias in the logits' dtype.
        tensors = [
            make.normal(logits),
            None if bias.absent else make.normal(TensorSpec(bias.shape, logits.dtype), std=0.2),
        ]
        if table.absent:
            return [*tensors, None, None]
        (words, count), experts = table.shape, logits.shape[1]
        listed = torch.randint(experts, (words, 1), generator=make.generator) + torch.arange(count) * (experts // count)
        return [*tensors, make.integers(ids, 0, words).flatten(), make.values(table, listed % experts)]

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        (logits, bias, ids, table), count = tensors, case.attrs["k"]

        def call() -> tuple[Tensor, Tensor]:
            scores = torch.nn.functional.softplus(logits.float()).sqrt_()
            if table is None:
                experts = (scores if bias is None else scores + bias).topk(count).indices
            else:
                experts = table.index_select(0, ids).long()
            weights = scores.gather(1, experts)
            return (weights * (_ROUTE_SCALE / weights.sum(1, keepdim=True))).to(logits.dtype), experts.int()

        return call

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        kernel = custom_operator("moe_gating_top_k_hash")
        options = dict(zip(("x", "bias", "input_ids", "tid2eid"), tensors, strict=True)) | {"k": case.attrs["k"]}
        options |= {"routed_scaling_factor": _ROUTE_SCALE, "group_select_mode": 1, "norm_type": 2}
        return lambda: kernel(**options)

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        """Experts with equal scores may come in any order, so each is judged by its biased score."""
        (logits, bias, ids, table), rows = tensors, few_rows(pick)
        scores = (1 + rows(logits).exp()).log() ** 0.5
        biased = scores if bias is None else scores + exact(bias)
        if table is None:
            order = [sorted(range(len(row)), key=row.__getitem__, reverse=True) for row in biased.tolist()]
            experts = torch.tensor(order)[:, : case.attrs["k"]]
        else:
            experts = torch.tensor([table[word].tolist() for word in pick.along(ids, 0, 8).tolist()])

        def pointed_to(output: Tensor) -> Tensor:
            indices = rows(output).long()
            inside = indices.clamp(0, scores.shape[1] - 1)
            return biased.gather(1, inside).masked_fill(inside != indices, math.nan)

        weights = scores.gather(1, experts)
        return [
            Expected(_ROUTE_SCALE * weights / weights.sum(1)[:, None], rows),
            Expected(biased.gather(1, experts), pointed_to, 2**-13) if table is None else Expected(experts, rows),
        ]

    def bytes_moved(self, case: Case) -> int:
        # With a table, only the listed experts' logits are needed.
        read = case.inputs[0] if _routing_slots(case)[3].absent else case.outputs[0]
        return sum(spec.nbytes for spec in (read, *case.outputs))


class ClampedSwiGlu(Operator):
    """SwiGLU of a gate that is clamped above and an up that is clamped on both sides.

    vllm-ascend has no kernel for it without quantisation. Its two clamps, join and SwiGlu are timed together.
    """

    kernel_type = "ClampedSwiGlu"
    serves = ("tensor_cast.v4_clamped_swiglu.default",)
    ascend = Reference("torch_npu.npu_swiglu", ("aclnnClamp", "aclnnCat", "aclnnSwiGlu"))

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        gate, up = slots(case, "gate", "up")
        expect(gate, "gate", None, *FLOATS)
        expect(up, "up", gate.shape, gate.dtype)
        return [gate]

    def token_axes(self, case: Case) -> TokenAxes:
        return {0: 0, 1: 0}

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        (gate, up), silu = tensors, torch.nn.functional.silu
        return lambda: silu(gate.clamp(max=_LIMIT)) * up.clamp(-_LIMIT, _LIMIT)

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        # In the model both are halves of one product's output.
        gate, up = torch.cat(tensors, -1).chunk(2, -1)
        return lambda: torch_npu.npu_swiglu(torch.cat((gate.clamp(max=_LIMIT), up.clamp(-_LIMIT, _LIMIT)), -1))

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        gate, up = map(pick.rows, tensors)
        limited = gate.where(gate < _LIMIT, _LIMIT), up.where(up.abs() < _LIMIT, _LIMIT * up.sign())
        return [Expected(gated(torch.cat(limited, -1)), pick.rows)]

    def footprint(self, case: Case) -> int:
        return super().footprint(case) + 2 * case.inputs[0].nbytes
