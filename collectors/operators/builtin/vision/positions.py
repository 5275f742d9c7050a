"""The arithmetic that places an image's patches on the grid of position embeddings."""

from collections.abc import Callable, Sequence
from typing import Any

from opledger.collectors.operators import Call, Case, Maker, Reference, Tensor, TensorSpec, expect, require, torch
from opledger.collectors.operators.builtin.movement import Movement
from opledger.collectors.operators.builtin.unary import Unary
from opledger.core.tensors import FLOATS


class ClipByValueV2(Unary):
    """The lesser of x and 1. A row does not record the bounds."""

    kernel_type = "ClipByValueV2"
    serves = ("aten.clamp.default",)
    ascend = Reference("torch.clamp", ("aclnnClamp",))
    dtypes = (*FLOATS, "int32", "int64")

    def function(self) -> Callable[[Tensor], Tensor]:
        return lambda x: torch.clamp(x, max=1)

    def formula(self, x: Tensor) -> Tensor:
        return (x + 1 - (x - 1).abs()) / 2


class Pack(Movement):
    """Equal tensors side by side along a new axis: the first, unless the output shows another."""

    kernel_type = "Pack"
    serves = ("aten.stack.default",)
    ascend = Reference("torch.stack", ("aclnnStack",))

    def axis(self, case: Case) -> int:
        shape, asked = case.inputs[0].shape, case.outputs[0].shape if case.outputs else ()
        stacked = ((*shape[:axis], len(case.inputs), *shape[axis:]) for axis in range(len(shape) + 1))
        return next((axis for axis, each in enumerate(stacked) if each == asked), 0)

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        require(case.inputs and case.inputs[0].shape, "takes the tensors to stack")
        first, axis = case.inputs[0], self.axis(case)
        for number, spec in enumerate(case.inputs):
            expect(spec, f"input {number}", first.shape, first.dtype)
        return [TensorSpec((*first.shape[:axis], len(case.inputs), *first.shape[axis:]), first.dtype)]

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        return [make.like(spec) for spec in case.inputs]

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        axis = self.axis(case)
        return lambda: torch.stack(tensors, axis)

    def source_of(self, case: Case, tensors: list[Any], index: list[int]) -> Any:
        part = index.pop(self.axis(case))
        return tensors[part][tuple(index)]
