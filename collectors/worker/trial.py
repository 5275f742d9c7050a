"""Making one operator case ready to time: its inputs, its call, and the check of its output."""

from collections.abc import Callable

from opledger.collectors.operators import Call, Maker, Operator, Picker, Tensor, TensorSpec
from opledger.collectors.operators.reference import mismatch
from opledger.core.case import Case


class WrongResult(Exception):
    """A kernel's output differs from the reference."""


def checked_call(operator: Operator, case: Case, place: Callable[[Tensor, TensorSpec], Tensor], npu: bool) -> Call:
    """The case's call, after one launch whose output matched the reference."""
    seed = int(case.id[:15], 16)
    tensors = operator.inputs(case, Maker(seed, place))
    call = (operator.npu if npu else operator.portable)(case, tensors)
    # Before the launch, because some kernels write into their inputs.
    expected = operator.reference(case, tensors, Picker(seed))
    if fault := mismatch(call(), expected):
        raise WrongResult(fault)
    return call
