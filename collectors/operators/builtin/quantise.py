"""Quantisation to int8, alone and fused with a normalisation.

The simulator drops scalar scales from its queries, so scale and offset slots may be left out. They are then built
as vllm-ascend has them.
"""

from collections.abc import Callable, Sequence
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
from opledger.collectors.operators.builtin.norm import EPSILON, rms_normalised
from opledger.collectors.operators.tokens import TokenAxes, operand_axes
from opledger.core.tensors import FLOATS

# Half a step for the rounding to int8, and half a step for each of up to four bf16 intermediates near 127.
_STEPS = 2.5


def to_int8(x: Tensor) -> Tensor:
    return x.round().clamp(-128, 127).to(torch.int8)


def to_int8_by_token(x: Tensor) -> tuple[Tensor, Tensor]:
    """The portable form: int8 values, and each row's scale."""
    x = x.float()
    scale = x.abs().amax(-1) / 127
    return to_int8(x / scale.unsqueeze(-1)), scale


def as_int8(rows: Tensor, where: Callable[[Tensor], Tensor]) -> Expected:
    return Expected(rows.clamp(-128, 127), where, rtol=0, atol=_STEPS)


def as_int8_by_token(rows: Tensor, where: Callable[[Tensor], Tensor]) -> tuple[Expected, Expected]:
    """The reference for `to_int8_by_token`, where `rows` are those that `where` takes from a matrix."""
    scale = rows.abs().max(-1, keepdim=True).values / 127
    return as_int8(rows / scale, where), Expected(scale, lambda output: where(output.reshape(-1, 1)), rtol=2**-6)


def _activations(x: TensorSpec, **vectors: TensorSpec) -> TensorSpec:
    """Checks x, and that each vector present has one element, or one for each channel. Returns x as int8."""
    expect(x, "x", None, *FLOATS)
    for name, vector in vectors.items():
        require(vector.absent or vector.numel in (1, x.shape[-1]), f"the {name} must have 1 or {x.shape[-1]} elements")
    return TensorSpec(x.shape, "int8")


def _channels(case: Case) -> TensorSpec:
    return TensorSpec(case.inputs[0].shape[-1:], case.inputs[0].dtype)


def _wide_gamma(case: Case, make: Maker) -> Tensor:
    """Spreads normalised values over int8 with a scale of 1, for which dividing and multiplying kernels agree."""
    return make.normal(_channels(case), mean=24, std=4)


class AscendQuantV2(Operator):
    kernel_type = "AscendQuantV2"
    ascend = Reference("torch_npu.npu_quantize", ("aclnnAscendQuant", "aclnnAscendQuantV3"))

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        x, scale, offset = slots(case, "x", "scale", "offset", optional=2)
        require(scale.absent or scale.dtype in (x.dtype, "fp32"), f"the scale must be {x.dtype} or fp32")
        require(offset.absent or offset == scale, "the offset must have the shape and dtype of the scale")
        require(not case.outputs or case.outputs[0].dtype == "int8", "the output must be int8")
        return [_activations(x, scale=scale)]

    def token_axes(self, case: Case) -> TokenAxes:
        return {0: 0}

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        x, scale, offset = slots(case, "x", "scale", "offset", optional=2)
        if scale.absent:
            scale = offset = _channels(case)
        scale = TensorSpec((scale.numel,), scale.dtype)
        return [make.normal(x), make.uniform(scale, 16, 32), None if offset.absent else make.integers(scale, -8, 8)]

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        x, scale, offset = tensors
        return lambda: to_int8(x.float() * scale if offset is None else torch.addcmul(offset, x.float(), scale))

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        # Without div_mode the scale multiplies, and the kernel is this one rather than Quantize.
        return lambda: torch_npu.npu_quantize(*tensors, torch.qint8, -1, False)

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        x, scale, offset = tensors
        return [as_int8(pick.rows(x) * exact(scale) + (0 if offset is None else exact(offset)), pick.rows)]


class DynamicQuant(Operator):
    kernel_type = "DynamicQuant"
    ascend = Reference("torch_npu.npu_dynamic_quant", ("aclnnDynamicQuant", "aclnnDynamicQuantV2"))

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        (x,) = slots(case, "x")
        expect(x, "x", None, "bf16", "fp16")
        require(len(x.shape) > 1, "x needs an axis of tokens and one of channels")
        require(not case.outputs or case.outputs[0].dtype == "int8", "the output must be int8")
        return [_activations(x), TensorSpec(x.shape[:-1], "fp32")]

    def token_axes(self, case: Case) -> TokenAxes:
        return {0: 0}

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        return lambda: to_int8_by_token(tensors[0])

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        return lambda: torch_npu.npu_dynamic_quant(tensors[0])

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        return as_int8_by_token(pick.rows(tensors[0]), pick.rows)


class RmsNormQuant(Operator):
    kernel_type = "RmsNormQuant"
    serves = ("tensor_cast.rms_norm_quant.default",)
    ascend = Reference("torch_npu.npu_rms_norm_quant", ("aclnnRmsNormQuant",))

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        x, gamma, beta, scale, offset = slots(case, "x", "gamma", "beta", "scale", "offset", optional=3)
        expect(x, "x", None, "bf16", "fp16")
        expect(gamma, "gamma", x.shape[-1:], x.dtype)
        require(x.shape[-1] >= 32, "the last axis must have at least 32 elements")
        return [_activations(x, beta=beta, scale=scale, offset=offset)]

    def token_axes(self, case: Case) -> TokenAxes:
        return {0: 0}

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        x = case.inputs[0]
        scale, offset = make.values(TensorSpec((1,), x.dtype), 1), make.values(TensorSpec((1,), "int8"), 3)
        return [make.normal(x, std=3), _wide_gamma(case, make), make.normal(_channels(case), std=4), scale, offset]

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        x, gamma, beta, scale, offset = tensors
        return lambda: to_int8((torch.rms_norm(x, gamma.shape, gamma, EPSILON).float() + beta) * scale + offset)

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        return lambda: torch_npu.npu_rms_norm_quant(*tensors, EPSILON)

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        x, gamma, beta, _, offset = tensors
        return [as_int8(rms_normalised(pick.rows(x), gamma) + exact(beta) + exact(offset), pick.rows)]


class RmsNormDynamicQuant(DynamicQuant):
    """Two launches, timed together: of a composite of the two, the simulator would count only one."""

    kernel_type = "RmsNormDynamicQuant"
    serves = (
        "tensor_cast.rms_norm_dynamic_quant_symmetric.default",
        "tensor_cast.rms_norm_dynamic_quant_asymmetric.default",
        "tensor_cast.rms_norm_dynamic_quant_mxfp4.default",
    )
    ascend = Reference("torch_npu.npu_rms_norm, torch_npu.npu_dynamic_quant", ("aclnnRmsNorm", "aclnnDynamicQuant"))

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        x, gamma = slots(case, "x", "gamma")
        expect(gamma, "gamma", x.shape[-1:], x.dtype)
        return super().outputs(Case.of(case.kernel_type, [x], case.outputs))

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        return [make.normal(case.inputs[0], std=3), make.normal(case.inputs[1], mean=1, std=0.2)]

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        x, gamma = tensors
        return lambda: to_int8_by_token(torch.rms_norm(x, gamma.shape, gamma, EPSILON))

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        x, gamma = tensors
        return lambda: torch_npu.npu_dynamic_quant(torch_npu.npu_rms_norm(x, gamma, EPSILON)[0])

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        return as_int8_by_token(rms_normalised(pick.rows(tensors[0]), tensors[1]), pick.rows)


class AddRmsNormQuant(Operator):
    """Outputs: the quantised norm of the sum, a second quantisation that is not used, and the sum."""

    kernel_type = "AddRmsNormQuant"
    serves: tuple[str, ...] = ("tensor_cast.add_rms_norm_quant.default", "tensor_cast.add_rms_norm_quant2.default")
    ascend = Reference("torch_npu.npu_add_rms_norm_quant", ("aclnnAddRmsNormQuant", "aclnnAddRmsNormQuantV2"))

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        names = ("x", "residual", "gamma", "scale", "second scale", "offset")
        x, residual, gamma, scale, second, offset = slots(case, *names, optional=3)
        require(second.absent, "a second quantisation is not covered")
        return [*[_activations(x, scale=scale, offset=offset)] * 2, _sum_of(x, residual, gamma)]

    def token_axes(self, case: Case) -> TokenAxes:
        return operand_axes(case)

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        x, channels = case.inputs[0], _channels(case)
        scale, offset = make.integers(channels, 1, 2), make.integers(channels, -8, 8)
        if x.dtype == "fp16":  # The kernel's other pairing of dtypes.
            scale, offset = scale.float(), offset.int()
        return [make.normal(x), make.normal(x, std=3), _wide_gamma(case, make), scale, offset]

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        x, residual, gamma, scale, offset = tensors

        def call() -> tuple[Tensor, None, Tensor]:
            total = x + residual
            return to_int8(torch.rms_norm(total, gamma.shape, gamma, EPSILON).float() / scale + offset), None, total

        return call

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        return lambda: torch_npu.npu_add_rms_norm_quant(*tensors, epsilon=EPSILON)

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected | None]:
        x, residual, gamma, _, offset = tensors
        total = pick.rows(x) + pick.rows(residual)
        return [as_int8(rms_normalised(total, gamma) + exact(offset), pick.rows), None, Expected(total, pick.rows)]

    def bytes_moved(self, case: Case) -> int:
        return 3 * case.inputs[0].nbytes + case.outputs[0].nbytes


class AddRmsNormDynamicQuant(AddRmsNormQuant):
    """As AddRmsNormQuant, followed by each token's scale for the two quantisations."""

    kernel_type = "AddRmsNormDynamicQuant"
    serves = (
        "tensor_cast.add_rms_norm_dynamic_quant_symmetric.default",
        "tensor_cast.add_rms_norm_dynamic_quant2_symmetric.default",
        "tensor_cast.add_rms_norm_dynamic_quant_asymmetric.default",
        "tensor_cast.add_rms_norm_dynamic_quant2_asymmetric.default",
        "tensor_cast.add_rms_norm_dynamic_quant_mxfp4.default",
        "tensor_cast.add_rms_norm_dynamic_quant2_mxfp4.default",
    )
    ascend = Reference("torch_npu.npu_add_rms_norm_dynamic_quant", ("aclnnAddRmsNormDynamicQuantV2",))

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        x, residual, gamma = slots(case, "x", "residual", "gamma")
        require(len(x.shape) > 1, "x needs an axis of tokens and one of channels")
        return [*[_activations(x)] * 2, _sum_of(x, residual, gamma), *[TensorSpec(x.shape[:-1], "fp32")] * 2]

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        return super().inputs(case, make)[:3]

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        x, residual, gamma = tensors

        def call() -> tuple[Tensor, None, Tensor, Tensor]:
            total = x + residual
            quantised, scale = to_int8_by_token(torch.rms_norm(total, gamma.shape, gamma, EPSILON))
            return quantised, None, total, scale

        return call

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        return lambda: torch_npu.npu_add_rms_norm_dynamic_quant(*tensors, epsilon=EPSILON, output_mask=[True, True])

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected | None]:
        x, residual, gamma = tensors
        total = pick.rows(x) + pick.rows(residual)
        quantised, scale = as_int8_by_token(rms_normalised(total, gamma), pick.rows)
        return [quantised, None, Expected(total, pick.rows), scale]


def _sum_of(x: TensorSpec, residual: TensorSpec, gamma: TensorSpec) -> TensorSpec:
    expect(x, "x", None, "bf16", "fp16")
    expect(residual, "the residual", x.shape, x.dtype)
    expect(gamma, "gamma", x.shape[-1:], x.dtype)
    return x
