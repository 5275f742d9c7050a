"""The larger sizes that a row would answer through the simulator's padding rule, and so need rows of their own."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from opledger.collectors.operators import Operator
from opledger.collectors.operators.faults import explained
from opledger.collectors.operators.tokens import TokenAxes, token_count
from opledger.core.case import Case
from opledger.core.errors import InputError, InvalidCase
from opledger.simulators.tensorcast.matching.padding import padded_sizes


def padded_cases(case: Case, operator: Operator) -> list[Case]:
    larger = []
    for size in padded_sizes(token_count(case, token_axes_of(case, operator))):
        # A size that the kernel refuses, such as more tokens than the cache has slots, is never asked for.
        with suppress(InvalidCase), _blamed(operator, "with_tokens"):
            larger.append(operator.with_tokens(case, size))
    return larger


def token_axes_of(case: Case, operator: Operator) -> TokenAxes:
    """The declaration's token axes. A slip in a plugin's is reported as an InputError."""
    with _blamed(operator, "token_axes"):
        axes = operator.token_axes(case)
    if not isinstance(axes, Mapping) or not all(type(each) is int and each >= 0 for each in (*axes, *axes.values())):
        raise InputError(f"{operator.kernel_type}.token_axes must give an axis for each slot, such as {{0: 0, 1: 0}}")
    for slot, spec in enumerate(case.inputs):
        if spec.shape and axes.get(slot, 0) >= len(spec.shape):
            raise InputError(f"{operator.kernel_type}.token_axes names axis {axes[slot]}, which {spec} lacks")
    return axes


@contextmanager
def _blamed(operator: Operator, member: str) -> Iterator[None]:
    try:
        yield
    except InvalidCase:
        raise
    except Exception as error:  # A user's code can raise anything.
        fault = explained(error, type(operator).__module__)
        raise InputError(f"{operator.kernel_type}.{member} failed: {fault}") from error
