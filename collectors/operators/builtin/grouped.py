"""Matrix products with one weight for each expert.

A profiler lists the tokens as one matrix and the weights stacked. The simulator asks with lists: each expert's
tokens, then each expert's weight, then any scales. The attribute `experts` marks a case as such a list. Both forms
are measured stacked, as vllm-ascend calls the kernel.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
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
    slots,
    torch,
    torch_dtype,
    torch_npu,
)
from opledger.collectors.operators.builtin.elementwise import gated
from opledger.collectors.operators.builtin.matmul import (
    INT8_DEVIATION,
    float_output,
    int8_operand,
    int8_product,
    int8_rows,
    last_axes_limit,
)
from opledger.collectors.operators.builtin.quantise import as_int8_by_token, to_int8_by_token
from opledger.collectors.operators.tokens import TokenAxes
from opledger.core.tensors import NZ


@dataclass(frozen=True)
class Groups:
    """x is (tokens, K) and the weight (experts, K, N). `sizes` holds each expert's tokens."""

    x: TensorSpec
    weight: TensorSpec
    sizes: list[int]

    @property
    def width(self) -> int:
        return self.weight.logical_shape[2]

    @property
    def spans(self) -> list[tuple[int, slice]]:
        """The experts that have tokens, and their rows."""
        ends = itertools.pairwise([0, *itertools.accumulate(self.sizes)])
        return [(expert, slice(start, end)) for expert, (start, end) in enumerate(ends) if end > start]


def _listed(case: Case) -> Groups:
    experts = case.attrs["experts"]
    require(0 < 2 * experts <= len(case.inputs), f"needs the tokens and then the weights of {experts} experts")
    tokens, weights = case.inputs[:experts], case.inputs[experts : 2 * experts]
    expect(weights[0], "a weight", (None, None))
    require(len(set(weights)) == 1, "the experts' weights must be alike")
    for spec in tokens:
        expect(spec, "each expert's tokens", (None, weights[0].logical_shape[0]), weights[0].dtype)
    sizes = [spec.shape[0] for spec in tokens]
    x = TensorSpec((sum(sizes), tokens[0].shape[1]), tokens[0].dtype)
    return Groups(x, replace(weights[0], shape=(experts, *weights[0].shape)), sizes)


class GroupedMatmul(Operator):
    kernel_type = "GroupedMatmul"
    serves: tuple[str, ...] = (
        "tensor_cast.grouped_matmul.default",
        "tensor_cast.grouped_matmul_swiglu.default",
        "tensor_cast.grouped_matmul_quant.default",
        "tensor_cast.grouped_matmul_quant_int4.default",
        "tensor_cast.grouped_matmul_fp8.default",
        "tensor_cast.grouped_matmul_mxfp4.default",
    )
    ascend = Reference("torch_npu.npu_grouped_matmul", ("aclnnGroupedMatmulV4", "aclnnGroupedMatmulV5"))
    version = 2
    takes_empty_inputs = True
    stacked_slots: tuple[str, ...] = ("x", "weight", "-", "scale", "-", "-", "-", "group list", "token scale")

    def attributes(self, case: Case) -> Mapping[str, Any]:
        return integer_attributes(case, experts=None) if case.attrs else {}

    def groups(self, case: Case) -> Groups:
        if case.attrs:
            return _listed(case)
        x, weight, *_ = given = slots(case, *self.stacked_slots, optional=len(self.stacked_slots) - 2)
        expect(x, "x", (None, None))
        expect(weight, "the weight", (None, x.shape[1], None), x.dtype)
        tokens, (experts, _, width) = x.shape[0], weight.logical_shape
        require(0 < experts <= 1024, "takes 1 to 1024 experts")
        shapes = {"scale": (experts, width), "group list": (experts,), "token scale": (tokens,)}
        for slot, (name, spec) in enumerate(zip(self.stacked_slots, given, strict=True)):
            if slot > 1 and spec.shape and spec.numel:
                require(name in shapes, f"cannot build slot {slot}: bias and offsets are not covered")
                expect(spec, f"the {name}", shapes[name])
        return Groups(x, weight, [(tokens + expert) // experts for expert in range(experts)])

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        groups = self.groups(case)
        expect(groups.x, "x", None, "bf16", "fp16", "int8")
        require(groups.x.numel and groups.width, "no expert has any work")
        dtype = float_output(case) if groups.x.dtype == "int8" else groups.x.dtype
        return [TensorSpec((groups.x.shape[0], groups.width), dtype)]

    def ascend_limit(self, case: Case) -> str:
        groups = self.groups(case)
        return last_axes_limit(groups.x, groups.weight)

    def token_axes(self, case: Case) -> TokenAxes:
        return {}

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        groups = self.groups(case)
        (tokens, depth), experts = groups.x.shape, len(groups.sizes)
        ends = make.values(TensorSpec((experts,), "int64"), list(itertools.accumulate(groups.sizes)))
        if groups.x.dtype != "int8":
            return [make.normal(groups.x), make.weight(groups.weight, std=depth**-0.5), ends, None, None]
        unit = 1 / (INT8_DEVIATION**2 * math.sqrt(depth))
        scale = TensorSpec((experts, groups.width), "bf16" if case.outputs[0].dtype == "bf16" else "fp32")
        token_scale = make.uniform(TensorSpec((tokens,), "fp32"), 0.5, 2)
        return [
            make.like(groups.x),
            make.weight(groups.weight),
            ends,
            make.uniform(scale, unit / 2, 2 * unit),
            token_scale,
        ]

    def product(self, case: Case, tensors: list[Any]) -> Callable[[], Tensor]:
        """One product for each expert. Quantised ones come out in fp32."""
        x, weight, _, scale, token_scale = tensors
        spans = self.groups(case).spans
        if scale is None:
            return lambda: torch.cat([x[rows] @ weight[expert] for expert, rows in spans])
        scale, token_scale, weight = scale.float(), token_scale[:, None], int8_operand(weight)
        experts = [((int8_rows(x[rows]), weight[at], len(x[rows])), scale[at]) for at, rows in spans]
        return lambda: token_scale * torch.cat([int8_product(*operands) * own for operands, own in experts])

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        product, dtype = self.product(case, tensors), torch_dtype(case.outputs[0].dtype)
        return lambda: product().to(dtype)

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        x, weight, ends, scale, token_scale = tensors
        arguments = {"group_list": ends, "split_item": 2, "group_type": 0, "group_list_type": 0}
        if scale is not None:
            dtype = torch_dtype(case.outputs[0].dtype)
            arguments |= {"scale": [scale], "per_token_scale": [token_scale], "output_dtype": dtype}
        return lambda: torch_npu.npu_grouped_matmul([x], [weight], **arguments)[0]

    def sampled(self, case: Case, tensors: list[Any], pick: Picker) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """A few whole rows of the product in float64, and how to take the same rows from an output."""
        x, weight, _, scale, token_scale = tensors
        spans, rows = self.groups(case).spans, []
        for token in pick.indices(len(x), 6).tolist():
            expert = next(expert for expert, span in spans if token < span.stop)
            row = torch.mv(exact(weight[expert]).T, exact(x[token]))
            rows.append(row if scale is None else row * exact(scale[expert]) * exact(token_scale[token]))
        return torch.stack(rows), lambda output: pick.along(output, 0, 6)

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        return [Expected(*self.sampled(case, tensors, pick))]

    def flops(self, case: Case) -> int:
        groups = self.groups(case)
        return 2 * groups.x.numel * groups.width

    def bytes_moved(self, case: Case) -> int:
        groups = self.groups(case)
        return groups.x.nbytes + groups.weight.nbytes // len(groups.sizes) * len(groups.spans) + case.outputs[0].nbytes


class GroupedMatmulSwigluQuant(GroupedMatmul):
    """The int8 product, then SwiGLU, then int8 again with a scale for each token."""

    kernel_type = "GroupedMatmulSwigluQuant"
    serves = (
        "tensor_cast.grouped_matmul_quant_swiglu.default",
        "tensor_cast.grouped_matmul_quant_int4_swiglu.default",
        "tensor_cast.grouped_matmul_fp8_swiglu.default",
        "tensor_cast.grouped_matmul_mxfp4_swiglu.default",
    )
    ascend = Reference("torch_npu.npu_grouped_matmul_swiglu_quant", ("aclnnGroupedMatmulSwigluQuantWeightNZ",))
    stacked_slots = ("x", "weight", "scale", "token scale", "group list")

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        groups = self.groups(case)
        expect(groups.x, "x", None, "int8")
        require(groups.x.numel and groups.width, "no expert has any work")
        require(groups.width % 2 == 0, "the weight's last axis holds gate and up, so it must be even")
        tokens = groups.x.shape[0]
        return [TensorSpec((tokens, groups.width // 2), "int8"), TensorSpec((tokens,), "fp32")]

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        product = self.product(case, tensors)

        def call() -> tuple[Tensor, Tensor]:
            gate, up = product().chunk(2, -1)
            return to_int8_by_token(torch.nn.functional.silu(gate) * up)

        return call

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        if self.groups(case).weight.format != NZ:
            raise NotImplementedError("on Ascend this kernel takes only FRACTAL_NZ weights; write :nz after them")
        return lambda: torch_npu.npu_grouped_matmul_swiglu_quant(*tensors)

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        rows, where = self.sampled(case, tensors, pick)
        return as_int8_by_token(gated(rows), where)
