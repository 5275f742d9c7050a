"""Embedding an image's patches."""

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
    TensorSpec,
    exact,
    expect,
    slots,
    torch,
)
from opledger.collectors.operators.builtin.matmul import sampled_product
from opledger.collectors.operators.tokens import TokenAxes
from opledger.core.tensors import FLOATS


class Conv3D(Operator):
    """A convolution whose filter is one whole patch.

    Inputs: the patches (T, channels, frames, height, width); the weight (N, the same four); an optional bias (N).
    """

    kernel_type = "Conv3D"
    ascend = Reference("torch.nn.functional.conv3d", ("aclnnConvolution",))

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        x, weight, bias = slots(case, "patches", "weight", "bias", optional=1)
        expect(x, "the patches", (None,) * 5, *FLOATS)
        expect(weight, "the weight, which covers one patch,", (None, *x.shape[1:]), x.dtype)
        if not bias.absent:
            expect(bias, "the bias", weight.shape[:1], x.dtype)
        return [TensorSpec((x.shape[0], weight.shape[0], 1, 1, 1), x.dtype)]

    def token_axes(self, case: Case) -> TokenAxes:
        return {0: 0}

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        x, weight, bias = slots(case, "patches", "weight", "bias", optional=1)
        return [make.normal(x), make.weight(weight, std=math.prod(x.shape[1:]) ** -0.5), make.like(bias)]

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        x, weight, bias = tensors
        return lambda: torch.conv3d(x, weight, bias, stride=x.shape[2:])

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        x, weight, bias = tensors
        product = sampled_product(x.flatten(1), weight.flatten(1).T, pick)
        values = product.values + (0 if bias is None else exact(pick.along(bias, 0, 16)))
        return [Expected(values, lambda output: product.where(output.flatten(1)))]

    def flops(self, case: Case) -> int:
        return 2 * case.inputs[0].numel * case.inputs[1].shape[0]
