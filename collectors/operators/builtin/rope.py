"""Rotary position embedding."""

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
    integer_attributes,
    require,
    slots,
    torch,
    torch_npu,
)
from opledger.collectors.operators.builtin.norm import EPSILON, rms_normalised
from opledger.collectors.operators.tokens import TokenAxes
from opledger.collectors.operators.vllm_ascend import bound, triton_module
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


def deinterleaved(x: Tensor) -> Tensor:
    """Even channels, then odd ones: DeepSeek's pairs in the order that `rotate_half` takes."""
    return torch.cat((x[..., 0::2], x[..., 1::2]), -1)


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

    def token_axes(self, case: Case) -> TokenAxes:
        # The query, the key and both tables.
        return dict.fromkeys(range(4), 1)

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
        kernel = triton_module("rope").rope_forward_triton
        query, key, cos, sin = (tensor.flatten(0, 1) for tensor in tensors)
        return lambda: kernel(query, key, cos, sin, rope_dim=query.shape[-1], is_neox_style=True)


class InterleaveRope(Operator):
    """x as (batch, heads, tokens, dim), whose neighbouring channels are the pairs."""

    kernel_type = "InterleaveRope"
    ascend = Reference("torch_npu.npu_interleave_rope", ("aclnnInterleaveRope",))

    def layout(self, case: Case) -> Sequence[TensorSpec]:
        x, cos, sin = slots(case, "x", "cos", "sin", optional=2)
        expect(x, "x", (None, None, None, 64), "bf16", "fp16")
        table = TensorSpec((x.shape[0], 1, *x.shape[2:]), x.dtype)
        return [x, *(table if spec.absent else spec for spec in (cos, sin))]

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        x, cos, sin = case.inputs
        expect(cos, "cos", (x.shape[0], 1, None, 64), x.dtype)
        require(cos.shape[2] in (1, x.shape[2]), f"cos must cover 1 or {x.shape[2]} tokens")
        expect(sin, "sin", cos.shape, x.dtype)
        return [x]

    def token_axes(self, case: Case) -> TokenAxes:
        return {}

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        return [make.normal(case.inputs[0]), *cos_and_sin(case.inputs[1], make)]

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        x, cos, sin = tensors
        return lambda: rotate_half(deinterleaved(x), cos, sin)

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        return lambda: torch_npu.npu_interleave_rope(*tensors)

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        x, cos, sin = (pick.rows(tensor.expand(tensors[0].shape)) for tensor in tensors)
        return [Expected(rotated(deinterleaved(x), cos, sin), pick.rows)]


class SplitQkvRmsNormRope(Operator):
    """Splits a fused projection, then normalises and rotates each head of the query and the key.

    A row of the table is the cosines and then the sines of one position, and is as long as a head.
    """

    kernel_type = "split_qkv_rmsnorm_rope_kernel"
    ascend = Reference("torch.ops.vllm.qkv_rmsnorm_rope")

    def attributes(self, case: Case) -> Mapping[str, Any]:
        asked = case.outputs[1].shape if len(case.outputs) > 1 else ()
        return integer_attributes(case, kv_hidden_size=asked[-1] if asked else None)

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        qkv, table, positions = slots(case, "qkv", "cos and sin table", "positions", optional=1)
        expect(qkv, "qkv", (None, None), "bf16")
        expect(table, "the table", (None, None), qkv.dtype)
        if not positions.absent:
            expect(positions, "the positions", qkv.shape[:1], "int64")
        dim, kv = table.shape[1], case.attrs["kv_hidden_size"]
        query = qkv.shape[1] - 2 * kv
        require(dim > 1 and dim.bit_count() == 1, "the head dimension, the table's width, must be a power of two")
        require(kv > 0 and kv % dim == 0, f"kv_hidden_size must be a multiple of the head dimension, {dim}")
        require(query > 0 and query % kv == 0, "the query's width must be a multiple of kv_hidden_size")
        return [TensorSpec((qkv.shape[0], width), qkv.dtype) for width in (query, kv, kv)]

    def token_axes(self, case: Case) -> TokenAxes:
        return {}

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        qkv, table = case.inputs[:2]
        half = table.shape[1] // 2
        cos, sin = cos_and_sin(table, make)
        return [
            make.normal(qkv, std=3),
            torch.cat((cos[:, :half], sin[:, :half]), -1),
            make.integers(TensorSpec(qkv.shape[:1], "int64"), 0, table.shape[0]),
            *(make.normal(TensorSpec(table.shape[1:], qkv.dtype), mean=1, std=0.2) for _ in range(2)),
        ]

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        qkv, table, positions, *gammas = tensors
        widths, dim = [spec.shape[1] for spec in case.outputs], table.shape[1]

        def call() -> tuple[Tensor, ...]:
            *parts, value = qkv.split(widths, -1)
            cos, sin = (half.repeat(1, 1, 2) for half in table[positions, None].chunk(2, -1))
            query, key = (
                rotate_half(torch.rms_norm(part.unflatten(1, (-1, dim)), [dim], gamma, EPSILON), cos, sin).flatten(1)
                for part, gamma in zip(parts, gammas, strict=True)
            )
            return query, key, value.contiguous()

        return call

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        triton_module("linearnorm.split_qkv_rmsnorm_rope")  # Importing it registers the operator.
        kernel = torch.ops.vllm.qkv_rmsnorm_rope
        names = ("input", "cos_sin_cache", "positions", "q_weight", "k_weight")
        arguments = dict(zip(names, tensors, strict=True)) | {
            "q_hidden_size": case.outputs[0].shape[1],
            "kv_hidden_size": case.outputs[1].shape[1],
            "head_dim": case.inputs[1].shape[1],
            "eps": EPSILON,
        }
        keywords = bound(kernel, arguments, {})
        return lambda: kernel(**keywords)

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        qkv, table, positions, *gammas = tensors
        *parts, value = pick.rows(qkv).split([spec.shape[1] for spec in case.outputs], -1)
        cos, sin = exact(table[pick.along(positions, 0, 64)])[:, None].chunk(2, -1)
        heads = (
            rms_normalised(part.unflatten(1, (-1, table.shape[1])), gamma)
            for part, gamma in zip(parts, gammas, strict=True)
        )
        return [Expected(rows, pick.rows) for rows in (*(rotated(x, cos, sin).flatten(1) for x in heads), value)]

    def bytes_moved(self, case: Case) -> int:
        return 2 * case.inputs[0].nbytes
