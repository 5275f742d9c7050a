"""Normalisation."""

from collections.abc import Sequence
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
    slots,
    torch,
    torch_npu,
)
from opledger.collectors.operators.tokens import TokenAxes, operand_axes
from opledger.collectors.operators.vllm_ascend import custom_operator
from opledger.core.tensors import FLOATS

EPSILON = 1e-6


def rms_normalised(rows: Tensor, gamma: Tensor) -> Tensor:
    """The float64 reference."""
    return rows / (rows.square().mean(-1, keepdim=True) + EPSILON).sqrt() * exact(gamma)


class RmsNorm(Operator):
    kernel_type = "RmsNorm"
    serves = ("tensor_cast.rms_norm.default",)
    ascend = Reference("torch_npu.npu_rms_norm", ("aclnnRmsNorm",))

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        x, gamma = slots(case, "x", "gamma")
        expect(x, "x", None, *FLOATS)
        expect(gamma, "gamma", x.shape[-1:], x.dtype)
        return [x, TensorSpec((*x.shape[:-1], 1), "fp32")]

    def token_axes(self, case: Case) -> TokenAxes:
        return {0: 0}

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        return [make.normal(case.inputs[0], std=3), make.normal(case.inputs[1], mean=1, std=0.2)]

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        x, gamma = tensors
        return lambda: torch.rms_norm(x, gamma.shape, gamma, EPSILON)

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        x, gamma = tensors
        return lambda: torch_npu.npu_rms_norm(x, gamma, EPSILON)

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        return [Expected(rms_normalised(pick.rows(tensors[0]), tensors[1]), pick.rows)]


class AddRmsNormBias(Operator):
    """Outputs: the normalised sum, the reciprocal deviation, and the sum."""

    kernel_type = "AddRmsNormBias"
    ascend = Reference("torch.ops._C_ascend.npu_add_rms_norm_bias", ("aclnnAddRmsNormBias",))

    def layout(self, case: Case) -> Sequence[TensorSpec]:
        return slots(case, "x", "residual", "gamma", "beta", optional=1)

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        x, residual, *weights = case.inputs
        expect(x, "x", None, *FLOATS)
        expect(residual, "the residual", x.shape, x.dtype)
        for name, weight in zip(("gamma", "beta"), weights, strict=False):
            if not weight.absent:
                expect(weight, name, x.shape[-1:], x.dtype)
        return [x, TensorSpec((*x.shape[:-1], 1), "fp32"), x]

    def token_axes(self, case: Case) -> TokenAxes:
        return operand_axes(case)

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        x, residual, gamma, beta = slots(case, "x", "residual", "gamma", "beta", optional=1)
        return [make.normal(x), make.normal(residual, std=3), make.normal(gamma, mean=1, std=0.2), make.like(beta)]

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        x, residual, gamma, beta = tensors

        def call() -> tuple[Tensor, None, Tensor]:
            total = x + residual
            normalised = torch.rms_norm(total, gamma.shape, gamma, EPSILON)
            return normalised if beta is None else normalised + beta, None, total

        return call

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        kernel = custom_operator("npu_add_rms_norm_bias")
        return lambda: kernel(*tensors, EPSILON)

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected | None]:
        x, residual, gamma, beta = tensors
        total = pick.rows(x) + pick.rows(residual)
        normalised = rms_normalised(total, gamma) + (0 if beta is None else exact(beta))
        return [Expected(normalised, pick.rows), None, Expected(total, pick.rows)]


class AddRmsNorm(AddRmsNormBias):
    kernel_type = "AddRmsNorm"
    ascend = Reference("torch_npu.npu_add_rms_norm", ("aclnnAddRmsNorm",))

    def layout(self, case: Case) -> Sequence[TensorSpec]:
        return slots(case, "x", "residual", "gamma")

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        return lambda: torch_npu.npu_add_rms_norm(*tensors[:3], EPSILON)


class LayerNormV3(Operator):
    kernel_type = "LayerNormV3"
    ascend = Reference("torch.native_layer_norm", ("aclnnLayerNorm",))

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        x, gamma, beta = slots(case, "x", "gamma", "beta")
        expect(x, "x", None, *FLOATS)
        expect(gamma, "gamma", x.shape[-1:], x.dtype)
        expect(beta, "beta", x.shape[-1:], x.dtype)
        return [x, *[TensorSpec((*x.shape[:-1], 1), "fp32")] * 2]

    def token_axes(self, case: Case) -> TokenAxes:
        return {0: 0}

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        x, gamma, beta = tensors[:3]
        return lambda: torch.native_layer_norm(x, gamma.shape, gamma, beta, EPSILON)

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        rows = pick.rows(tensors[0])
        centred = rows - rows.mean(-1, keepdim=True)
        return [Expected(rms_normalised(centred, tensors[1]) + exact(tensors[2]), pick.rows)]
