"""Making one operator case ready to time: its inputs, its call, and the check of its output."""

from collections.abc import Callable
from typing import Any

from opledger.collectors.operators import Call, Maker, Operator, Picker, Tensor, TensorSpec, require
from opledger.collectors.operators.reference import WrongResult, mismatch
from opledger.core.case import Case

__all__ = ["WrongResult", "checked_call", "dry_run"]


def checked_call(
    operator: Operator,
    case: Case,
    place: Callable[[Tensor, TensorSpec], Tensor],
    npu: bool,
    files: dict[str, str] | None = None,
) -> Call:
    """The case's call, after one launch whose output matched the reference. Adds its listings to `files`."""
    tensors = operator.inputs(case, Maker(_seed(case), place))
    if files is not None:
        files |= operator.listings(case, tensors)
    call = (operator.npu if npu else operator.portable)(case, tensors)
    require(callable(call), f"its call is a {type(call).__name__}; return a function that launches the kernel")
    # Before the launch, because some kernels write into their inputs.
    expected = operator.reference(case, tensors, Picker(_seed(case)))
    _check(call(), expected)
    return (lambda: _check(call(), expected)) if npu and operator.checks_every_launch else call


def dry_run(operator: Operator, case: Case, files: dict[str, str]) -> str:
    """Checks a kernel as far as is possible without its device. Returns a description of what was checked."""
    tensors = operator.inputs(case, Maker(_seed(case), lambda tensor, _: tensor))
    files |= operator.listings(case, tensors)
    expected = operator.reference(case, tensors, Picker(_seed(case)))
    done = operator.dry_run(case, tensors)
    files |= done.files
    if done.outputs is not None:
        _check(done.outputs, expected)
    return done.reason


def _seed(case: Case) -> int:
    return int(case.id[:15], 16)


def _check(outputs: Any, expected: Any) -> Any:
    if fault := mismatch(outputs, expected):
        raise WrongResult(fault)
    return outputs
