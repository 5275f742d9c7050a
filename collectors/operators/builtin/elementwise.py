"""Arithmetic on each element."""

import itertools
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
    requested,
    require,
    slots,
    torch,
    torch_dtype,
    torch_npu,
)
from opledger.collectors.operators.tokens import TokenAxes, operand_axes
from opledger.core.tensors import FLOATS

_SCALAR = 1.5


def broadcast(a: TensorSpec, b: TensorSpec) -> tuple[int, ...]:
    pairs = list(itertools.zip_longest(reversed(a.shape), reversed(b.shape), fillvalue=1))
    require(pairs and all(1 in pair or pair[0] == pair[1] for pair in pairs), "the shapes do not broadcast")
    return tuple(max(pair) for pair in reversed(pairs))


class Binary(Operator):
    """Two inputs that broadcast. Without a second, the other operand is a Python number."""

    function: str
    dtypes: tuple[str, ...] = (*FLOATS, "int32", "int64")

    def formula(self, a: Tensor, b: Tensor) -> Tensor:
        raise NotImplementedError

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        a, b = slots(case, "a", "b", optional=1)
        require(a.dtype in self.dtypes, f"a must be {' or '.join(self.dtypes)}, not {a.dtype}")
        require(b.absent or b.dtype == a.dtype, f"b must be {a.dtype} as a is, not {b.dtype}")
        return [TensorSpec(broadcast(a, b), a.dtype)]

    def token_axes(self, case: Case) -> TokenAxes:
        return operand_axes(case)

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        a, b = slots(case, "a", "b", optional=1)
        return [make.like(a), (_SCALAR if a.dtype in FLOATS else 2) if b.absent else make.like(b)]

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        function, (a, b) = getattr(torch, self.function), tensors
        return lambda: function(a, b)

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        a, b = (pick.rows(torch.as_tensor(operand).expand(case.outputs[0].shape)) for operand in tensors)
        return [Expected(self.formula(a, b), pick.rows)]

    def flops(self, case: Case) -> int:
        return case.outputs[0].numel


class Add(Binary):
    kernel_type = "Add"
    ascend = Reference("torch.add", ("aclnnAdd",))
    function = "add"

    def formula(self, a: Tensor, b: Tensor) -> Tensor:
        return a + b


class Mul(Binary):
    kernel_type = "Mul"
    ascend = Reference("torch.mul", ("aclnnMul",))
    function = "mul"

    def formula(self, a: Tensor, b: Tensor) -> Tensor:
        return a * b


class Sub(Binary):
    kernel_type = "Sub"
    ascend = Reference("torch.sub", ("aclnnSub",))
    function = "sub"

    def formula(self, a: Tensor, b: Tensor) -> Tensor:
        return a - b


class Div(Binary):
    kernel_type = "Div"
    ascend = Reference("torch.div", ("aclnnDiv",))
    function = "div"
    dtypes = FLOATS

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        a, b = slots(case, "a", "b", optional=1)
        return [make.like(a), _SCALAR if b.absent else make.uniform(b, 0.5, 2)]

    def formula(self, a: Tensor, b: Tensor) -> Tensor:
        return a / b


class RealDiv(Div):
    """The same call, under the name that some CANN releases report."""

    kernel_type = "RealDiv"


class Cast(Operator):
    kernel_type = "Cast"
    ascend = Reference("torch.Tensor.to", ("aclnnCast",))

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        (x,) = slots(case, "x")
        expect(x, "x", None)
        dtype = requested(case, "the dtype to convert to").dtype
        require(dtype != x.dtype, f"x is {dtype} already, so nothing would run")
        return [TensorSpec(x.shape, dtype)]

    def token_axes(self, case: Case) -> TokenAxes:
        return {0: 0}

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        # Whole numbers that every dtype holds exactly, so that no rounding mode matters.
        return [make.integers(case.inputs[0], 0, 2 if "bool" in (case.inputs[0].dtype, case.outputs[0].dtype) else 128)]

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        x, dtype = tensors[0], torch_dtype(case.outputs[0].dtype)
        return lambda: x.to(dtype)

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        return [Expected(pick.rows(tensors[0]), pick.rows, rtol=0)]


class MaskedFill(Operator):
    kernel_type = "MaskedFill"
    ascend = Reference("torch.Tensor.masked_fill_", ("aclnnInplaceMaskedFillScalar",))

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        x, mask, value = slots(case, "x", "mask", "value", optional=1)
        expect(x, "x", None)
        expect(mask, "the mask", None, "bool")
        require(broadcast(x, mask) == x.shape, "the mask must broadcast to x")
        require(value.numel <= 1, "the value must be a scalar")
        return [x]

    def token_axes(self, case: Case) -> TokenAxes:
        return {}

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        x, mask = tensors[:2]
        return lambda: x.masked_fill_(mask, 0)

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        x, mask = tensors[:2]
        return [Expected(pick.rows(x) * (1 - pick.rows(mask.expand(x.shape))), pick.rows, rtol=0)]

    def bytes_moved(self, case: Case) -> int:
        # In place, an element that is not masked need not be touched.
        return case.inputs[1].nbytes


def gated(rows: Tensor) -> Tensor:
    """The float64 reference of SwiGLU: the first half of each row gates the second."""
    gate, up = exact(rows).chunk(2, -1)
    return gate / (1 + (-gate).exp()) * up


class SwiGlu(Operator):
    kernel_type = "SwiGlu"
    serves = ("tensor_cast.swiglu.default",)
    ascend = Reference("torch_npu.npu_swiglu", ("aclnnSwiGlu",))

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        (x,) = slots(case, "gate and up, side by side")
        expect(x, "x", None, *FLOATS)
        require(x.shape[-1] % 2 == 0, "the last axis holds gate and up, so it must be even")
        return [TensorSpec((*x.shape[:-1], x.shape[-1] // 2), x.dtype)]

    def token_axes(self, case: Case) -> TokenAxes:
        return {0: 0}

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        gate, up = tensors[0].chunk(2, -1)
        silu = torch.nn.functional.silu
        return lambda: silu(gate) * up

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        return lambda: torch_npu.npu_swiglu(tensors[0], dim=-1)

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        return [Expected(gated(pick.rows(tensors[0])), pick.rows)]
