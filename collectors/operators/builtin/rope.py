"""Rotary position embedding."""

import importlib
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
    torch_npu,
)
from opledger.core.tensors import FLOATS


def cos_and_sin(spec: TensorSpec, make: Maker) -> list[Tensor]:
    """Tables for random positions. Both halves of a row hold the same angles, so a rotation keeps lengths."""
    half = spec.shape[-1] // 2
    positions = torch.randint(32768, (math.prod(spec.shape[:-1]), 1), generator=make.generator)
    angles = (positions * 10000.0 ** (-torch.arange(half) / half)).repeat(1, 2)
    return [make.values(spec, angles.cos()), make.values(spec, angles.sin())]


def rotate_half(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The float64 reference: each pair of channels is a complex number, turned by its angle."""
    half = x.shape[-1] // 2
    turn = torch.complex(exact(cos)[..., :half], exact(sin)[..., :half])
    turned = torch.complex(*exact(x).chunk(2, -1)) * turn
    return torch.cat((turned.real, turned.imag), -1)


class ApplyRotaryPosEmb(Operator):
    """Query and key as (batch, tokens, heads, dim). The tables may be left out of a suite."""

    kernel_type = "ApplyRotaryPosEmb"
    ascend = Reference("torch_npu.npu_apply_rotary_pos_emb", ("aclnnApplyRotaryPosEmb", "aclnnApplyRotaryPosEmbV2"))

    def layout(self, case: Case) -> Sequence[TensorSpec]:
        query, key, cos, sin = slots(case, "query", "key", "cos", "sin", optional=2)
        expect(query, "the query", (None,) * 4, *FLOATS)
        table = TensorSpec((*query.shape[:2], 1, query.shape[3]), query.dtype)
        return [query, key, *(table if spec.absent else spec for spec in (cos, sin))]

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        query, key, cos, sin = case.inputs
        batch, tokens, _, dim = query.shape
        require(dim % 2 == 0, "the head dimension must be even")
        expect(key, "the key", (batch, tokens, None, dim), query.dtype)
        for name, table in (("cos", cos), ("sin", sin)):
            expect(table, name, (batch, tokens, 1, dim), query.dtype)
        return [query, key]

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        return [make.normal(case.inputs[0]), make.normal(case.inputs[1]), *cos_and_sin(case.inputs[2], make)]

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        query, key, cos, sin = tensors
        return lambda: (rotate_half(query, cos, sin), rotate_half(key, cos, sin))

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        return lambda: torch_npu.npu_apply_rotary_pos_emb(*tensors)

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        def tokens(tensor: Tensor) -> Tensor:
            return pick.along(tensor.reshape(-1, *tensor.shape[-2:]), 0)

        query, key, cos, sin = map(tokens, tensors)
        return [Expected(rotated(x, cos, sin), tokens) for x in (query, key)]


class TritonRope(ApplyRotaryPosEmb):
    kernel_type = "_triton_rope"
    ascend = Reference("vllm_ascend.ops.triton.rope.rope_forward_triton")

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        importlib.import_module("vllm_ascend.ops.triton.triton_utils").init_device_properties_triton()
        kernel = importlib.import_module("vllm_ascend.ops.triton.rope").rope_forward_triton
        query, key, cos, sin = (tensor.flatten(0, 1) for tensor in tensors)
        return lambda: kernel(query, key, cos, sin, rope_dim=query.shape[-1], is_neox_style=True)
