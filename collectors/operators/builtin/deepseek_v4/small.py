"""The small torch operators that the simulator's DeepSeek-V4 calls between its kernels."""

import functools
from collections.abc import Callable, Mapping, Sequence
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
    expect,
    requested,
    require,
    slots,
    torch,
    torch_npu,
)
from opledger.collectors.operators.builtin.movement import Movement
from opledger.collectors.operators.builtin.unary import Unary
from opledger.collectors.operators.tokens import TokenAxes

# The largest value of fp8 with four bits of exponent.
_FP8_MAX = 448


class Log1p(Unary):
    """The logarithm of 1 + x, which is part of the router's softplus."""

    kernel_type = "Log1p"
    serves = ("aten.log1p.default",)
    ascend = Reference("torch.log1p", ("aclnnLog1p",))

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        return [make.uniform(case.inputs[0], 0.25, 16)]

    def function(self) -> Callable[[Tensor], Tensor]:
        return torch.log1p

    def formula(self, x: Tensor) -> Tensor:
        return (1 + x).log()


class Sqrt(Unary):
    """The square root."""

    kernel_type = "Sqrt"
    serves = ("aten.sqrt.default",)
    ascend = Reference("torch.sqrt", ("aclnnSqrt",))

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        return [make.uniform(case.inputs[0], 0.25, 16)]

    def function(self) -> Callable[[Tensor], Tensor]:
        return torch.sqrt

    def formula(self, x: Tensor) -> Tensor:
        return (x.log() / 2).exp()


class Greater(Unary):
    """Whether x is above a number, which a row does not record."""

    kernel_type = "Greater"
    serves = ("aten.gt.Scalar",)
    ascend = Reference("torch.gt", ("aclnnGtScalar",))

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        return [TensorSpec(spec.shape, "bool") for spec in super().outputs(case)]

    def function(self) -> Callable[[Tensor], Tensor]:
        return functools.partial(torch.gt, other=0)

    def formula(self, x: Tensor) -> Tensor:
        return x.sign().clamp(min=0)


class Tile(Movement):
    """x, repeated along each axis as often as the attribute `repeats` says, or else the output's shape."""

    kernel_type = "Tile"
    serves = ("aten.repeat.default",)
    ascend = Reference("torch.Tensor.repeat", ("aclnnRepeat",))

    def attributes(self, case: Case) -> Mapping[str, Any]:
        x, _ = slots(case, "x", "repeats", optional=1)
        expect(x, "x", None)
        require(set(case.attrs) <= {"repeats"}, "takes no attribute but repeats")
        repeats = case.attrs.get("repeats")
        if repeats is None:
            shape = requested(case, "the repeats").shape
            require(len(shape) == len(x.shape), "the output must have as many axes as x")
            repeats = [whole // size for whole, size in zip(shape, x.shape, strict=True)]
        # A table's cell does not tell a list of one from a number.
        repeats = [repeats] if type(repeats) is int else repeats
        counts = isinstance(repeats, list) and all(type(count) is int and count > 0 for count in repeats)
        require(counts and len(repeats) == len(x.shape), "repeats must be a positive whole number for each axis of x")
        return {"repeats": repeats}

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        x = case.inputs[0]
        return [TensorSpec(tuple(size * n for size, n in zip(x.shape, case.attrs["repeats"], strict=True)), x.dtype)]

    def token_axes(self, case: Case) -> TokenAxes:
        return {0: 0}

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        x, repeats = tensors[0], case.attrs["repeats"]
        return lambda: x.repeat(repeats)

    def source_of(self, case: Case, tensors: list[Any], index: list[int]) -> Any:
        return tensors[0][tuple(at % size for at, size in zip(index, tensors[0].shape, strict=True))]

    def bytes_moved(self, case: Case) -> int:
        return case.inputs[0].nbytes + case.outputs[0].nbytes


class SliceScatter(Movement):
    """A copy of x that starts with `part`, which is shorter along at most one axis. A row does not record the start."""

    kernel_type = "SliceScatter"
    serves = ("aten.slice_scatter.default",)
    ascend = Reference("torch.slice_scatter")

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        x, part = slots(case, "x", "part")
        expect(x, "x", None)
        expect(part, "the part", (None,) * len(x.shape), x.dtype)
        require(x.format == part.format == "ND", "takes no tiled input")
        spare = sorted(whole - size for whole, size in zip(x.shape, part.shape, strict=True))
        require(
            spare[0] >= 0 and not any(spare[:-1]), "the part may differ from x only by being shorter along one axis"
        )
        return [x]

    def token_axes(self, case: Case) -> TokenAxes:
        return {0: 0, 1: 0} if case.inputs[0].shape[0] == case.inputs[1].shape[0] else {}

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        return list(map(make.like, case.inputs[:2]))

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        x, part = tensors
        axis = next((axis for axis, size in enumerate(part.shape) if size != x.shape[axis]), 0)
        return lambda: torch.slice_scatter(x, part, axis, 0, part.shape[axis])

    def source_of(self, case: Case, tensors: list[Any], index: list[int]) -> Any:
        x, part = tensors
        return (part if all(at < size for at, size in zip(index, part.shape, strict=True)) else x)[tuple(index)]


class DynamicQuantFp8(Operator):
    """Scales each token to the range of fp8. The output holds the bits of fp8, as uint8.

    Before the A5, Ascend has no fp8, and vllm-ascend keeps these keys as they are.
    """

    kernel_type = "DynamicQuantFp8"
    ascend = Reference("torch_npu.npu_dynamic_quant", ("aclnnDynamicQuantV2",))
    built_for = "A5"

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        (x,) = slots(case, "x")
        expect(x, "x", None, "bf16", "fp16")
        require(len(x.shape) > 1, "x needs an axis of tokens and one of channels")
        require(not case.outputs or case.outputs[0].dtype in ("uint8", "float8_e4m3fn"), "the output must be fp8")
        return [TensorSpec(x.shape, "uint8"), TensorSpec(x.shape[:-1], "fp32")]

    def token_axes(self, case: Case) -> TokenAxes:
        return {0: 0}

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        def call() -> tuple[Tensor, Tensor]:
            scale = tensors[0].abs().amax(-1).float() / _FP8_MAX
            return (tensors[0] / scale[..., None]).to(torch.float8_e4m3fn).view(torch.uint8), scale

        return call

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        def call() -> tuple[Tensor, Tensor]:
            quantised, scale = torch_npu.npu_dynamic_quant(tensors[0], dst_type=torch.float8_e4m3fn)
            return quantised.view(torch.uint8), scale

        return call

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        def decoded(output: Tensor) -> Tensor:
            """A sign, four bits of exponent with a bias of 7, and three of fraction."""
            bits = pick.rows(output)
            exponent, fraction = bits % 128 // 8, bits % 8 / 8
            return (1 - bits // 128 * 2) * (fraction + exponent.sign()) * (exponent.clamp(min=1) - 7).exp2()

        rows = pick.rows(tensors[0])
        scales = rows.square().amax(1, keepdim=True).sqrt() / _FP8_MAX
        return [Expected(rows / scales, decoded, 2**-4), Expected(scales, lambda output: pick.rows(output[..., None]))]
