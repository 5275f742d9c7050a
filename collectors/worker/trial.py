"""Making one operator case ready to time: its inputs, its call, and the check of its output."""

from collections.abc import Callable
from typing import Any

from opledger.collectors.operators import Call, Maker, Operator, Picker, Tensor, TensorSpec, require, torch
from opledger.collectors.operators.inputs import Weights
from opledger.collectors.operators.reference import WrongResult, mismatch
from opledger.collectors.worker.messages import OUT_OF_MEMORY
from opledger.core.case import Case
from opledger.core.tensors import NZ

__all__ = ["NotCaptured", "WrongResult", "checked", "checked_call", "dry_run", "made_inputs"]


class NotCaptured(Exception):
    """A call does something that a graph cannot hold, such as reading a tensor on the host."""


def made_inputs(
    operator: Operator, case: Case, place: Callable[[Tensor, TensorSpec], Tensor], weights: Weights | None = None
) -> list[Any]:
    return operator.inputs(case, Maker(_seed(case), place, weights))


def checked_call(
    operator: Operator,
    case: Case,
    place: Callable[[Tensor, TensorSpec], Tensor],
    npu: bool,
    files: dict[str, str] | None = None,
    capture: Callable[[Call], Call] | None = None,
    weights: Weights | None = None,
) -> Call:
    """The declaration's own call, after `checked`. Adds its listings to `files`."""
    tensors = made_inputs(operator, case, place, weights)
    if files is not None:
        files |= operator.listings(case, tensors)
    call = (operator.npu if npu else operator.portable)(case, tensors)
    require(callable(call), f"its call is a {type(call).__name__}; return a function that launches the kernel")
    return checked(operator, case, tensors, call, capture, every_launch=npu and operator.checks_every_launch)


def checked(
    operator: Operator,
    case: Case,
    tensors: list[Any],
    call: Call,
    capture: Callable[[Call], Call] | None,
    outputs: Callable[[Any], Any] = lambda result: result,
    every_launch: bool = False,
) -> Call:
    """The call to time, after one launch whose `outputs` matched the reference. `capture` makes it a graph's."""
    # Before the launch, because some kernels write into their inputs.
    expected = operator.reference(case, tensors, Picker(_seed(case), _tiled(case, tensors)))
    if capture:
        call = _graph_of(call, tensors, capture)
    _check(outputs(call()), expected)
    return (lambda: _check(outputs(call()), expected)) if every_launch else call


def _graph_of(call: Call, tensors: list[Any], capture: Callable[[Call], Call]) -> Call:
    """Capturing launches the kernel, so the inputs are put back afterwards."""
    kept = [(tensor, tensor.clone()) for tensor in tensors if torch.is_tensor(tensor)]
    try:
        replay = capture(call)
    except RuntimeError as error:
        if OUT_OF_MEMORY.search(str(error)):
            raise
        raise NotCaptured(f"cannot be captured in a graph: {str(error).strip().splitlines()[0]}") from None
    for tensor, values in kept:
        tensor.copy_(values)
    return replay


def dry_run(operator: Operator, case: Case, files: dict[str, str]) -> str:
    """Checks a kernel as far as is possible without its device. Returns a description of what was checked."""
    tensors = made_inputs(operator, case, lambda tensor, _: tensor)
    files |= operator.listings(case, tensors)
    expected = operator.reference(case, tensors, Picker(_seed(case)))
    done = operator.dry_run(case, tensors)
    files |= done.files
    if done.outputs is not None:
        _check(done.outputs, expected)
    return done.reason


def _tiled(case: Case, tensors: list[Any]) -> list[Tensor]:
    """The tensors that may be in FRACTAL_NZ. A declaration can reorder its slots, so they are known by their size."""
    sizes = {spec.numel for spec in case.inputs if spec.format == NZ}
    return [tensor for tensor in tensors if torch.is_tensor(tensor) and tensor.numel() in sizes]


def _seed(case: Case) -> int:
    return int(case.id[:15], 16)


def _check(outputs: Any, expected: Any) -> Any:
    if fault := mismatch(outputs, expected):
        raise WrongResult(fault)
    return outputs
