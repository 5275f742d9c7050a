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
from opledger.core.tensors import FLOATS, NZ


def product_width(case: Case) -> int:
    """N, whether the weight is stored as (..., N, K) or (..., K, N)."""
    depth = case.inputs[0].logical_shape[-1]
    *_, rows, columns = case.inputs[1].logical_shape
    require(depth in (rows, columns), f"the weight has no axis of {depth}, the last axis of the first input")
    return rows if columns == depth else columns


def product_flops(case: Case) -> int:
    return 2 * case.inputs[0].numel * case.outputs[0].shape[-1]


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
    kernel_type = "MatMulV2"
    ascend = Reference("torch.mm", ("aclnnMm", "aclnnMatmulWeightNz"))
    ranks: tuple[int, ...] = (2,)

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        x, weight = slots(case, "x", "weight")
        expect(x, "x", None, *FLOATS)
        require(len(x.logical_shape) in self.ranks, f"x must have {' or '.join(map(str, self.ranks))} axes")
        expect(weight, "the weight", (*x.logical_shape[:-2], None, None), x.dtype)
        return [TensorSpec((*x.logical_shape[:-1], product_width(case)), x.dtype)]

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        x, weight = case.inputs[:2]
        return [make.normal(x), make.normal(weight, std=x.logical_shape[-1] ** -0.5)]

    def right_operand(self, case: Case, weight: Tensor) -> Tensor:
        """The weight seen as (..., K, N). A square one is taken as a linear layer's (N, K)."""
        return weight.mT if weight.shape[-1] == case.inputs[0].logical_shape[-1] else weight

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        x, weight = tensors[0], self.right_operand(case, tensors[1])
        product = torch.mm if x.ndim == 2 else torch.bmm
        return lambda: product(x, weight)

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        return [sampled_product(tensors[0], self.right_operand(case, tensors[1]), pick)]

    def flops(self, case: Case) -> int:
        return product_flops(case)


class BatchMatMulV2(MatMulV2):
    kernel_type = "BatchMatMulV2"
    ascend = Reference("torch.bmm", ("aclnnBatchMatMul",))
    ranks = (3, 2)


class QuantBatchMatmulV3(Operator):
    """int8 x int8, scaled for each output channel. Further inputs: an int32 bias, a float scale for each token."""

    kernel_type = "QuantBatchMatmulV3"
    ascend = Reference("torch_npu.npu_quant_matmul", ("aclnnQuantMatmulV4", "aclnnQuantMatmulWeightNz"))

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        require(len(case.inputs) >= 3, "takes the inputs x; weight; scale; optional bias; optional token scale")
        x, weight, scale, *extras = case.inputs
        expect(x, "x", (None, None), "int8")
        expect(weight, "the weight", (None, None), "int8")
        rows, width = x.shape[0], product_width(case)
        expect(scale, "the scale", (width,), "fp32", "bf16")
        kinds = [extra.dtype for extra in extras if not extra.absent]
        require(sorted(kinds) in ([], ["fp32"], ["int32"], ["fp32", "int32"]), "takes one bias and one token scale")
        for extra in extras:
            if not extra.absent:
                expect(extra, *(("the bias", (width,)) if extra.dtype == "int32" else ("the token scale", (rows,))))
        return [TensorSpec((rows, width), "bf16")]

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        x, weight, scale, *extras = case.inputs
        unit = 1 / (73 * 73 * math.sqrt(x.shape[1]))  # 73 is the deviation of uniform int8 values.
        bias = next((make.integers(spec, -(2**14), 2**14) for spec in extras if spec.dtype == "int32"), None)
        token_scale = next((make.uniform(spec, 0.5, 2) for spec in extras if spec.dtype == "fp32"), None)
        stored = make.like(weight)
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
        rows, dtype = len(x), torch_dtype(case.outputs[0].dtype)
        if x.is_cuda:
            if any(size % 8 for size in weight.shape):
                raise NotImplementedError("torch's int8 product on CUDA needs K and N to be multiples of 8")
            x = torch.nn.functional.pad(x, (0, 0, 0, max(0, 17 - rows)))  # It also needs more than 16 rows.

        def call() -> Tensor:
            total = torch._int_mm(x, weight)[:rows]
            scaled = (total if bias is None else total + bias) * scale.float()
            return (scaled if token_scale is None else scaled * token_scale[:, None]).to(dtype)

        return call

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        x, weight, scale, bias, token_scale = tensors
        return lambda: torch_npu.npu_quant_matmul(
            x, weight, scale, bias=bias, pertoken_scale=token_scale, output_dtype=torch.bfloat16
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
        return product_flops(case)
