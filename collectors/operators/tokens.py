"""Token axes: the axes of a kernel's inputs whose size is the number of tokens in the batch."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

from opledger.core.case import Case
from opledger.core.errors import InvalidCase
from opledger.core.tensors import TensorSpec

# For each input slot that has an axis of tokens, that axis.
TokenAxes = Mapping[int, int]
# A declaration's `complete`.
Complete = Callable[[Case], Case]

# A guess is tried at the next multiple of this many tokens, which suits kernels that need whole tiles.
_TRIAL_MULTIPLE = 64


def sized(spec: TensorSpec, axis: int, size: int) -> TensorSpec:
    shape = list(spec.shape)
    shape[axis] = size
    return replace(spec, shape=tuple(shape))


def token_count(case: Case, axes: TokenAxes) -> int:
    """The longest of the token axes, or 0 if the case has none. Absent inputs and scalars are passed over."""
    return max((case.inputs[slot].shape[axis] for slot, axis in _present(case, axes).items()), default=0)


def operand_axes(case: Case) -> TokenAxes:
    """The token axes of two operands that broadcast. An operand with fewer axes than the other has none."""
    ranks = [len(spec.shape) for spec in case.inputs[:2]]
    return {slot: 0 for slot, rank in enumerate(ranks) if rank == max(ranks)}


def grown(case: Case, axes: TokenAxes, tokens: int, complete: Complete) -> Case:
    """The completed case with `tokens` along `axes`. A shorter axis, which broadcasts, keeps its size."""
    before, inputs, outputs = token_count(case, axes), list(case.inputs), []
    for slot, axis in _present(case, axes).items():
        shape = inputs[slot].shape
        if shape[axis] == before:
            inputs[slot] = sized(inputs[slot], axis, tokens)
            if case.outputs and case.outputs[0].shape == shape:
                outputs = [sized(case.outputs[0], axis, tokens)]
    # An output that has an input's shape grows with it, because a kernel such as a cast reads its dtype from there.
    if outputs:
        with suppress(InvalidCase):
            return complete(Case.of(case.kernel_type, inputs, outputs, case.attrs))
    return complete(Case.of(case.kernel_type, inputs, (), case.attrs))


def guessed_axes(case: Case, complete: Complete) -> TokenAxes:
    """The first axis of the activation, and of the inputs that have to grow with it.

    The activation is the first input with two axes or more. Another input that is as long may be a residual, or a
    weight that has this size by chance. So each choice is tried at a larger size, the likeliest first. It is taken if
    the declaration accepts it and no output grows along two axes, as a product's would if its weight had grown.
    """
    shapes = {slot: spec.shape for slot, spec in enumerate(case.inputs) if spec.shape}
    if not shapes:
        return {}
    first = next((slot for slot, shape in shapes.items() if len(shape) > 1), min(shapes))
    x, tokens = shapes[first], shapes[first][0]
    as_long = [slot for slot, shape in shapes.items() if shape[0] == tokens]
    # A length of 1, or of the activation's width, is also that of a scale or a weight.
    likely = [slot for slot in as_long if tokens not in (1, x[-1]) or _broadcasts(shapes[slot], x)]
    trial = (tokens // _TRIAL_MULTIPLE + 1) * _TRIAL_MULTIPLE
    for slots in (likely, as_long, [first]):
        axes = dict.fromkeys(slots, 0)
        with suppress(InvalidCase):
            outputs = zip(case.outputs, grown(case, axes, trial, complete).outputs, strict=False)
            if all(sum(a != b for a, b in zip(old.shape, new.shape, strict=False)) < 2 for old, new in outputs):
                return axes
    return dict.fromkeys(likely, 0)


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    return len(shape) == len(to) and all(size in (1, whole) for size, whole in zip(shape, to, strict=True))


def _present(case: Case, axes: TokenAxes) -> TokenAxes:
    return {slot: axis for slot, axis in axes.items() if slot < len(case.inputs) and case.inputs[slot].shape}
