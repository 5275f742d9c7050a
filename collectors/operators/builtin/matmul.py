"""Matrix products."""

import math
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
    require,
    slots,
    torch,
    torch_dtype,
    torch_npu,
)
from opledger.collectors.operators.tokens import TokenAxes
from opledger.core.tensors import FLOATS, NZ

# The standard deviation of uniform int8 values.
INT8_DEVIATION = 73


def product_width(x: TensorSpec, weight: TensorSpec) -> int:
    """N, whether the weight is stored as (..., N, K) or (..., K, N)."""
    depth = x.logical_shape[-1]
    *_, rows, columns = weight.logical_shape
    require(depth in (rows, columns), f"the weight has no axis of {depth}, the last axis of the first input")
    return rows if columns == depth else columns


def int8_operand(weight: Tensor) -> Tensor:
    """A (..., K, N) weight laid out column by column, which is the fast way for `int8_product`."""
    if weight.is_cuda and any(size % 8 for size in weight.shape[-2:]):
        raise NotImplementedError("torch's int8 product on CUDA needs K and N to be multiples of 8")
    return weight.mT.contiguous().mT


def int8_rows(x: Tensor) -> Tensor:
    """An (M, K) activation with enough rows for `int8_product`. On CUDA that is more than 16."""
    return torch.nn.functional.pad(x, (0, 0, 0, 17 - len(x))) if x.is_cuda and len(x) <= 16 else x


def int8_product(x: Tensor, weight: Tensor, rows: int) -> Tensor:
    """The first `rows` of (M, K) x (K, N) in int32, for operands that the two functions above have prepared."""
    return torch._int_mm(x, weight)[:rows]


def last_axes_limit(*specs: TensorSpec) -> str:
    return "last axes below 65,536" if any(spec.logical_shape[-1] >= 2**16 for spec in specs) else ""


def float_output(case: Case) -> str:
    """The dtype of a dequantised output: the one asked for, or bf16."""
    dtype = case.outputs[0].dtype if case.outputs else "bf16"
    require(dtype in ("bf16", "fp16"), f"the output must be bf16 or fp16, not {dtype}")
    return dtype


def sampled_product(x: Tensor, weight: Tensor, pick: Picker) -> Expected:
    """Sampled elements of x @ weight, for (..., M, K) and (..., K, N), as plain sums of products."""

    def batches(tensor: Tensor) -> Tensor:
        return pick.along(tensor, 0, 4) if tensor.ndim == 3 else tensor

    rows, columns = exact(batches(pick.along(x, -2, 16))), exact(batches(pick.along(weight, -1, 16)))
    return Expected(
        (rows.unsqueeze(-1) * columns.unsqueeze(-3)).sum(-2),
        lambda output: batches(pick.along(pick.along(output, -2, 16), -1, 16)),
    )


class MatMulV2(Operator):
    """x; weight. A bias comes last in a profiler's row, and first where the simulator asks for addmm."""

    kernel_type = "MatMulV2"
    serves = ("aten.addmm.default",)
    ascend = Reference("torch.mm", ("aclnnMm", "aclnnMatmulWeightNz"))
    axes: tuple[int, ...] = (2,)

    def operands(self, case: Case) -> tuple[TensorSpec, ...]:
        given = slots(case, "x", "weight", "bias", optional=1)
        return (*given[1:], given[0]) if len(given[0].shape) == 1 and not given[2].absent else given

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        x, weight, bias = self.operands(case)
        expect(x, "x", None, *FLOATS)
        require(len(x.logical_shape) in self.axes, f"x must have {' or '.join(map(str, self.axes))} axes")
        expect(weight, "the weight", (*x.logical_shape[:-2], None, None), x.dtype)
        width = product_width(x, weight)
        if not bias.absent:
            require(len(x.logical_shape) == 2, "a batched product takes no bias")
            expect(bias, "the bias", (width,), x.dtype, "fp32")
        return [TensorSpec((*x.logical_shape[:-1], width), x.dtype)]

    def token_axes(self, case: Case) -> TokenAxes:
        # For addmm, the bias comes before x.
        return {1: 0} if len(case.inputs[0].shape) == 1 else {0: 0}

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        x, weight, bias = self.operands(case)
        return [
            make.normal(x),
            make.weight(weight, std=x.logical_shape[-1] ** -0.5),
            None if bias.absent else make.normal(TensorSpec(bias.shape, x.dtype)),
        ]

    def right_operand(self, x: Tensor, weight: Tensor) -> Tensor:
        """The weight seen as (..., K, N). A square one is a linear layer's (N, K), unless it is batched."""
        depth = x.shape[-1]
        return weight.mT if weight.shape[-1] == depth and (x.ndim == 2 or weight.shape[-2] != depth) else weight

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        x, weight, bias = tensors[0], self.right_operand(*tensors[:2]), tensors[2]
        if bias is not None:
            return lambda: torch.addmm(bias, x, weight)
        product = torch.mm if x.ndim == 2 else torch.bmm
        return lambda: product(x, weight)

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        product, bias = sampled_product(tensors[0], self.right_operand(*tensors[:2]), pick), tensors[2]
        return [product if bias is None else Expected(product.values + exact(pick.along(bias, 0, 16)), product.where)]

    def flops(self, case: Case) -> int:
        return 2 * self.operands(case)[0].numel * case.outputs[0].shape[-1]


class MatMulV3(MatMulV2):
    """The same call: CANN chooses among MatMulV2, MatMulV3 and MatMulCommon by shape."""

    kernel_type = "MatMulV3"


class MatMulCommon(MatMulV2):
    kernel_type = "MatMulCommon"

    def operands(self, case: Case) -> tuple[TensorSpec, ...]:
        # The profiler may list workspaces after the two matrices.
        extras = len(case.inputs) > 3
        return super().operands(Case.of(case.kernel_type, case.inputs[:2]) if extras else case)


class BatchMatMulV2(MatMulV2):
    kernel_type = "BatchMatMulV2"
    ascend = Reference("torch.bmm", ("aclnnBatchMatMul",))
    axes = (3, 2)

    def token_axes(self, case: Case) -> TokenAxes:
        return {0: 1}


class TransposeBatchMatMul(MatMulV2):
    """(B, M, K) x (B, K, N), written out as (M, B, N)."""

    kernel_type = "TransposeBatchMatMul"
    ascend = Reference("torch_npu.npu_transpose_batchmatmul", ("aclnnTransposeBatchMatMul",))
    axes = (3,)

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        batch, rows, width = super().outputs(case)[0].shape
        x, weight, _ = self.operands(case)
        require(NZ not in (x.format, weight.format), "takes no FRACTAL_NZ input")
        expect(weight, "the weight", (batch, x.shape[2], width))
        return [TensorSpec((rows, batch, width), x.dtype)]

    def token_axes(self, case: Case) -> TokenAxes:
        return {0: 1}

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        x, weight, _ = tensors
        return lambda: torch.bmm(x, weight).transpose(0, 1).contiguous()

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        x, weight, _ = tensors
        if any(size % 128 for size in weight.shape[1:]):
            raise NotImplementedError("on Ascend this kernel takes only a K and an N that are multiples of 128")
        return lambda: torch_npu.npu_transpose_batchmatmul(
            x, weight, perm_x1=[0, 1, 2], perm_x2=[0, 1, 2], perm_y=[1, 0, 2]
        )

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        product = sampled_product(tensors[0], tensors[1], pick)
        return [Expected(product.values, lambda output: product.where(output.transpose(0, 1)))]


class QuantBatchMatmulV3(Operator):
    """int8 x int8, scaled for each output channel. Further inputs: an int32 bias, a float scale for each token."""

    kernel_type = "QuantBatchMatmulV3"
    ascend = Reference("torch_npu.npu_quant_matmul", ("aclnnQuantMatmulV4", "aclnnQuantMatmulWeightNz"))
    version = 2

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        require(len(case.inputs) >= 3, "takes the inputs x; weight; scale; optional bias; optional token scale")
        x, weight, scale, *extras = case.inputs
        expect(x, "x", (None, None), "int8")
        expect(weight, "the weight", (None, None), "int8")
        rows, width = x.shape[0], product_width(x, weight)
        expect(scale, "the scale", (width,), "fp32", "bf16")
        kinds = [extra.dtype for extra in extras if not extra.absent]
        require(sorted(kinds) in ([], ["fp32"], ["int32"], ["fp32", "int32"]), "takes one bias and one token scale")
        for extra in extras:
            if not extra.absent:
                expect(extra, *(("the bias", (width,)) if extra.dtype == "int32" else ("the token scale", (rows,))))
        return [TensorSpec((rows, width), float_output(case))]

    def ascend_limit(self, case: Case) -> str:
        return last_axes_limit(*case.inputs[:2])

    def token_axes(self, case: Case) -> TokenAxes:
        # Slot 5 is the scale for each token.
        return {0: 0, 5: 0}

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        x, weight, scale, *extras = case.inputs
        unit = 1 / (INT8_DEVIATION**2 * math.sqrt(x.shape[1]))
        bias = next((make.integers(spec, -(2**14), 2**14) for spec in extras if spec.dtype == "int32"), None)
        token_scale = next((make.uniform(spec, 0.5, 2) for spec in extras if spec.dtype == "fp32"), None)
        stored = make.weight(weight)
        # vllm-ascend keeps FRACTAL_NZ weights as (K, N).
        as_is = stored.shape[0] == x.shape[1] and (weight.format == NZ or stored.shape[1] != x.shape[1])
        return [
            make.like(x),
            stored if as_is else stored.mT,
            make.uniform(scale, unit / 2, 2 * unit),
            bias,
            token_scale,
        ]

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        x, weight, scale, bias, token_scale = tensors
        dtype = torch_dtype(case.outputs[0].dtype)
        operands = int8_rows(x), int8_operand(weight), len(x)

        def call() -> Tensor:
            total = int8_product(*operands)
            scaled: Tensor = (total if bias is None else total + bias) * scale.float()
            return (scaled if token_scale is None else scaled.mul_(token_scale[:, None])).to(dtype)

        return call

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        x, weight, scale, bias, token_scale = tensors
        dtype = torch_dtype(case.outputs[0].dtype)
        return lambda: torch_npu.npu_quant_matmul(
            x, weight, scale, bias=bias, pertoken_scale=token_scale, output_dtype=dtype
        )

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        x, weight, scale, bias, token_scale = tensors
        product = sampled_product(x, weight, pick)
        values = product.values if bias is None else product.values + exact(pick.along(bias, 0, 16))
        values = values * exact(pick.along(scale, 0, 16))
        if token_scale is not None:
            values = values * exact(pick.along(token_scale, 0, 16))[:, None]
        return [Expected(values, product.where)]

    def flops(self, case: Case) -> int:
        return 2 * case.inputs[0].numel * case.outputs[0].shape[-1]
