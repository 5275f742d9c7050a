"""RoPE on the last channels of each head, whose neighbours form the pairs."""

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
)
from opledger.collectors.operators.tokens import TokenAxes
from opledger.collectors.operators.vllm_ascend import custom_operator
from opledger.core.tensors import FLOATS

ROPE_DIM = 64


def interleaved_tables(spec: TensorSpec, make: Maker) -> list[Tensor]:
    """Cosines and sines of random angles. Both channels of a pair hold the same angle."""
    angles = (2 * math.pi * torch.rand(spec.numel // 2, generator=make.generator)).repeat_interleave(2)
    return [make.values(spec, angles.cos()), make.values(spec, angles.sin())]


def rotate_tail_(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotates as many of x's last channels as the tables have, in place."""
    tail = x[..., -cos.shape[-1] :]
    tail.copy_(tail * cos + torch.stack((-tail[..., 1::2], tail[..., 0::2]), -1).flatten(-2) * sin)
    return x


def tail_rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The float64 reference: each pair of channels is a complex number, turned by its angle."""
    kept, tail = exact(x).tensor_split([x.shape[-1] - cos.shape[-1]], -1)
    turned = torch.complex(tail[..., 0::2], tail[..., 1::2]) * torch.complex(exact(cos), exact(sin))[..., 0::2]
    return torch.cat((kept, torch.view_as_real(turned).flatten(-2)), -1)


class InplacePartialRotaryMul(Operator):
    """x has tokens first and a head's channels last. Tables that a suite leaves out rotate 64 channels."""

    kernel_type = "InplacePartialRotaryMul"
    ascend = Reference("torch.ops._C_ascend.inplace_partial_rotary_mul", ("aclnnInplacePartialRotaryMul",))

    def layout(self, case: Case) -> Sequence[TensorSpec]:
        x, cos, sin = slots(case, "x", "cos", "sin", optional=2)
        expect(x, "x", None, *FLOATS)
        require(2 <= len(x.shape) <= 4, "x must have 2 to 4 axes")
        require(cos == sin, "cos and sin must be alike")
        table = TensorSpec((x.shape[0], 1, 1, ROPE_DIM), "fp32") if cos.absent else cos
        expect(table, "cos", (x.shape[0], 1, 1, None), *dict.fromkeys(("fp32", x.dtype)))
        width = table.shape[3]
        require(width % 2 == 0 and width <= x.shape[-1], f"cannot rotate {width} of {x.shape[-1]} channels in pairs")
        return [x, table, table]

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        return case.inputs[:1]

    def token_axes(self, case: Case) -> TokenAxes:
        return {0: 0, 1: 0, 2: 0}

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        x = make.normal(case.inputs[0])
        return [x.view(len(x), 1, -1, x.shape[-1]), *interleaved_tables(case.inputs[1], make)]

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        return lambda: rotate_tail_(*tensors)

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        kernel, (x, cos, sin) = custom_operator("inplace_partial_rotary_mul"), tensors
        channels = [x.shape[-1] - cos.shape[-1], x.shape[-1]]

        def call() -> Any:
            kernel(x, cos, sin, rotary_mode="interleave", partial_slice=channels)
            return x

        return call

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        def some(tensor: Tensor) -> Tensor:
            return pick.along(tensor, 0, 8)

        return [Expected(tail_rotated(*map(some, tensors)), some)]

    def bytes_moved(self, case: Case) -> int:
        x, cos, sin = case.inputs
        return 2 * x.nbytes // x.shape[-1] * cos.shape[-1] + cos.nbytes + sin.nbytes
