"""Sums, maxima, softmax and ordering along one axis."""

import math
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
    exact,
    expect,
    integer_attributes,
    require,
    slots,
    torch,
)
from opledger.collectors.operators.builtin.movement import axis_attribute
from opledger.collectors.operators.tokens import TokenAxes
from opledger.core.tensors import FLOATS


def _source(case: Case) -> TensorSpec:
    x, parameter = slots(case, "x", "axis or count", optional=1)
    expect(x, "x", None, *FLOATS)
    require(parameter.numel <= 1, "works along one axis")
    return x


def softmax(scores: Tensor) -> Tensor:
    """The float64 reference, along the last axis."""
    powers = (scores - scores.amax(-1, keepdim=True)).exp()
    return powers / powers.sum(-1, keepdim=True)


def largest(rows: Tensor, count: int, where: Callable[[Tensor], Tensor], rtol: float | None = 0) -> list[Expected]:
    """The `count` largest of each row in descending order, and their indices.

    Equal values may come in any order, so an index is judged by the value that it points to.
    """
    values = torch.tensor([sorted(row, reverse=True)[:count] for row in rows.tolist()], dtype=torch.float64)

    def pointed_to(output: Tensor) -> Tensor:
        indices = where(output).long()
        inside = indices.clamp(0, rows.shape[1] - 1)
        return rows.gather(1, inside).masked_fill(inside != indices, math.nan)

    return [Expected(values, where, rtol), Expected(values, pointed_to, rtol)]


def few_rows(pick: Picker) -> Callable[[Tensor], Tensor]:
    """Like `pick.rows`, for a reference that sorts each row in Python."""
    return lambda tensor: exact(pick.along(tensor.reshape(-1, tensor.shape[-1]), 0, 8))


def count_attribute(case: Case) -> dict[str, int]:
    """`k`, which the output's last axis gives unless the case does."""
    asked = case.outputs[0].shape if case.outputs else ()
    attrs, size = integer_attributes(case, k=asked[-1] if asked else None), _last_size(case)
    require(0 < attrs["k"] <= size, f"k must be from 1 to {size}")
    return attrs


def _last_size(case: Case) -> int:
    require(case.inputs and case.inputs[0].shape, "takes the input x")
    return case.inputs[0].shape[-1]


class Reduction(Operator):
    function: str

    def formula(self, rows: Tensor) -> Tensor:
        raise NotImplementedError

    def attributes(self, case: Case) -> Mapping[str, Any]:
        return axis_attribute(case, _source(case), -1)

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        x, axis = _source(case), case.attrs["axis"]
        return [TensorSpec((*x.shape[:axis], 1, *x.shape[axis + 1 :]), x.dtype)]

    def token_axes(self, case: Case) -> TokenAxes:
        # A case keeps a leading batch of one, because `axis` counts it.
        shape = case.inputs[0].shape
        return {0: 1 if len(shape) > 2 and shape[0] == 1 else 0}

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        function, x, axis = getattr(torch, self.function), tensors[0], case.attrs["axis"]
        return lambda: function(x, axis, keepdim=True)

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        def rows(tensor: Tensor) -> Tensor:
            return pick.rows(tensor.movedim(case.attrs["axis"], -1))

        return [Expected(self.formula(rows(tensors[0])), rows)]


class ReduceSum(Reduction):
    kernel_type = "ReduceSum"
    ascend = Reference("torch.sum", ("aclnnReduceSum",))
    function = "sum"

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        # Positive, because a lone sum that cancels has no scale to judge its error by.
        return [make.uniform(case.inputs[0], 0, 8 / math.sqrt(case.inputs[0].shape[case.attrs["axis"]]))]

    def formula(self, rows: Tensor) -> Tensor:
        return rows.cumsum(-1)[:, -1:]


class ReduceMean(ReduceSum):
    kernel_type = "ReduceMean"
    serves = ("aten.mean.dim",)
    ascend = Reference("torch.mean", ("aclnnMean",))
    function = "mean"

    def formula(self, rows: Tensor) -> Tensor:
        return super().formula(rows) / rows.shape[-1]


class ReduceMax(Reduction):
    kernel_type = "ReduceMax"
    serves = ("aten.amax.default",)
    ascend = Reference("torch.amax", ("aclnnAmax",))
    function = "amax"

    def formula(self, rows: Tensor) -> Tensor:
        return rows.cummax(-1).values[:, -1:]


class SoftmaxV2(Operator):
    kernel_type = "SoftmaxV2"
    ascend = Reference("torch.softmax", ("aclnnSoftmax",))

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        return [_source(case)]

    def token_axes(self, case: Case) -> TokenAxes:
        return {0: 0}

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        return lambda: torch.softmax(tensors[0], -1)

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        # Over a vocabulary, probabilities fall among fp16's subnormal numbers.
        return [Expected(softmax(pick.rows(tensors[0])), pick.rows, atol=2**-24)]


class ArgMaxV2(Operator):
    kernel_type = "ArgMaxV2"
    serves = ("aten.argmax.default",)
    ascend = Reference("torch.argmax", ("aclnnArgMax",))

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        return [TensorSpec(_source(case).shape[:-1] or (1,), "int64")]

    def token_axes(self, case: Case) -> TokenAxes:
        return {}

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        return lambda: torch.argmax(tensors[0], -1)

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        rows = few_rows(pick)
        return largest(rows(tensors[0]), 1, lambda output: rows(output.reshape(-1, 1)))[1:]


class Sort(Operator):
    kernel_type = "Sort"
    ascend = Reference("torch.sort", ("aclnnSort",))

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        x = _source(case)
        return [x, TensorSpec(x.shape, "int64")]

    def token_axes(self, case: Case) -> TokenAxes:
        return {}

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        return lambda: torch.sort(tensors[0], dim=-1, descending=True)

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        rows = few_rows(pick)
        return largest(rows(tensors[0]), case.outputs[0].shape[-1], rows)


class TopKV2(Sort):
    kernel_type = "TopKV2"
    ascend = Reference("torch.topk", ("aclnnTopk",))

    def attributes(self, case: Case) -> Mapping[str, Any]:
        return count_attribute(case)

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        x = _source(case)
        return [TensorSpec((*x.shape[:-1], case.attrs["k"]), dtype) for dtype in (x.dtype, "int64")]

    def token_axes(self, case: Case) -> TokenAxes:
        return {0: 0}

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        x, count = tensors[0], case.attrs["k"]
        return lambda: torch.topk(x, count)
