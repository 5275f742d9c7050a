"""Kernels that only move elements. Further input slots are the profiler's record of sizes and axes."""

import itertools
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
    TensorSpec,
    exact,
    expect,
    integer_attributes,
    requested,
    require,
    slots,
    torch,
    torch_npu,
)
from opledger.collectors.operators.tokens import TokenAxes


def _source(case: Case) -> TensorSpec:
    require(case.inputs and not case.inputs[0].absent, "takes the input x")
    expect(case.inputs[0], "x", None)
    return case.inputs[0]


def axis_attribute(case: Case, spec: TensorSpec, default: int) -> dict[str, int]:
    """`axis`, counted from the front. Unless it is given, it is the first on which the output differs from `spec`."""
    sizes = itertools.zip_longest(spec.shape, case.outputs[0].shape) if case.outputs else ()
    axis = integer_attributes(case, axis=next((axis for axis, (a, b) in enumerate(sizes) if a != b), default))["axis"]
    require(-len(spec.shape) <= axis < len(spec.shape), f"{spec} has no axis {axis}")
    return {"axis": axis % len(spec.shape)}


class Movement(Operator):
    """The reference looks up sampled elements of the output one by one."""

    def token_axes(self, case: Case) -> TokenAxes:
        return {}

    def source_of(self, case: Case, tensors: list[Any], index: list[int]) -> Any:
        """The input element that belongs at `index` of the output."""
        raise NotImplementedError

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        return [make.like(case.inputs[0])]

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        shape = case.outputs[0].shape
        checked = pick.indices(math.prod(shape), 256).tolist()
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        indices = ([flat // stride % size for stride, size in zip(strides, shape, strict=True)] for flat in checked)
        values = torch.stack([exact(torch.as_tensor(self.source_of(case, tensors, index))) for index in indices])
        return [Expected(values, lambda output: output.reshape(-1)[checked], rtol=0)]

    def bytes_moved(self, case: Case) -> int:
        return 2 * case.outputs[0].nbytes


class TensorMove(Movement):
    kernel_type = "TensorMove"
    serves = ("aten.clone.default", "tensor_cast.shift_and_update_input_ids.default")
    ascend = Reference("torch.Tensor.copy_", ("aclnnInplaceCopy",))

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        x, other = slots(case, "x", "destination", optional=1)
        expect(x, "x", None)
        if not other.absent:
            expect(other, "the destination", x.shape, x.dtype)
        return [x]

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        x, destination = tensors[0], torch.zeros_like(tensors[0])
        return lambda: destination.copy_(x)

    def source_of(self, case: Case, tensors: list[Any], index: list[int]) -> Any:
        return tensors[0][tuple(index)]


class Slice(Movement):
    """The leading corner of x, of the output's size."""

    kernel_type = "Slice"
    ascend = Reference("torch_npu.npu_slice")

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        x, shape = _source(case), requested(case, "the sizes").shape
        fits = len(shape) == len(x.shape) and all(0 < new <= old for new, old in zip(shape, x.shape, strict=True))
        require(fits, "the output must have the axes of x, and none longer")
        return [TensorSpec(shape, x.dtype)]

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        corner = tensors[0][tuple(map(slice, case.outputs[0].shape))]
        # contiguous() would do nothing for a slice of the first axis.
        return lambda: corner.clone(memory_format=torch.contiguous_format)

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        sizes = list(case.outputs[0].shape)
        offsets = [0] * len(sizes)
        return lambda: torch_npu.npu_slice(tensors[0], offsets, sizes)

    def source_of(self, case: Case, tensors: list[Any], index: list[int]) -> Any:
        return tensors[0][tuple(index)]


class PadV3(Movement):
    """Zeros after the end of each axis, up to the output's size."""

    kernel_type = "PadV3"
    ascend = Reference("torch.nn.functional.pad", ("aclnnConstantPadNd",))

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        x, shape = _source(case), requested(case, "the padding").shape
        fits = len(shape) == len(x.shape) and all(new >= old for new, old in zip(shape, x.shape, strict=True))
        require(fits, "the output must have the axes of x, and none shorter")
        return [TensorSpec(shape, x.dtype)]

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        x = tensors[0]
        growth = [new - old for new, old in zip(case.outputs[0].shape, x.shape, strict=True)]
        padding = [amount for after in reversed(growth) for amount in (0, after)]
        return lambda: torch.constant_pad_nd(x, padding)

    def source_of(self, case: Case, tensors: list[Any], index: list[int]) -> Any:
        inside = all(position < size for position, size in zip(index, tensors[0].shape, strict=True))
        return tensors[0][tuple(index)] if inside else 0

    def bytes_moved(self, case: Case) -> int:
        return case.inputs[0].nbytes + case.outputs[0].nbytes


class Transpose(Movement):
    """Reorders the axes to the output's shape. Without an output, the first two change places."""

    kernel_type = "Transpose"
    ascend = Reference("torch.Tensor.permute", ("aclnnInplaceCopy",))

    def order(self, case: Case) -> tuple[int, ...]:
        shape = _source(case).shape
        require(2 <= len(shape) <= 8, "x must have 2 to 8 axes")
        swapped = (1, 0, *range(2, len(shape)))
        wanted = case.outputs[0].shape if case.outputs else tuple(shape[axis] for axis in swapped)
        require(sorted(wanted) == sorted(shape), "the output must have the sizes of x, in another order")
        orders = itertools.chain([swapped], itertools.islice(itertools.permutations(range(len(shape))), 1, None))
        order = next((order for order in orders if tuple(shape[axis] for axis in order) == wanted), ())
        require(order, "the output has the shape of x, so no axes move")
        return order

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        x = _source(case)
        return [TensorSpec(tuple(x.shape[axis] for axis in self.order(case)), x.dtype)]

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        view = tensors[0].permute(self.order(case))
        return lambda: view.clone(memory_format=torch.contiguous_format)

    def source_of(self, case: Case, tensors: list[Any], index: list[int]) -> Any:
        return tensors[0][tuple(position for _, position in sorted(zip(self.order(case), index, strict=True)))]


class ConcatD(Movement):
    kernel_type = "ConcatD"
    ascend = Reference("torch.cat", ("aclnnCat",))
    takes_empty_inputs = True

    def attributes(self, case: Case) -> Mapping[str, Any]:
        return axis_attribute(case, _source(case), 0)

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        first, axis = case.inputs[0], case.attrs["axis"]
        before, after = first.shape[:axis], first.shape[axis + 1 :]
        for number, spec in enumerate(case.inputs):
            expect(spec, f"input {number}", (*before, None, *after), first.dtype)
        output = TensorSpec((*before, sum(spec.shape[axis] for spec in case.inputs), *after), first.dtype)
        require(output.numel, "the output has no elements")
        return [output]

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        return [make.like(spec) for spec in case.inputs]

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        axis = case.attrs["axis"]
        return lambda: torch.cat(tensors, axis)

    def source_of(self, case: Case, tensors: list[Any], index: list[int]) -> Any:
        axis, part = case.attrs["axis"], 0
        while index[axis] >= tensors[part].shape[axis]:
            index[axis] -= tensors[part].shape[axis]
            part += 1
        return tensors[part][tuple(index)]
