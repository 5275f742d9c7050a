"""Curves: the cases of a kernel that differ only in one size, along which the simulator interpolates.

That size is a collective's bytes, the tokens of each expert, or else the token count. Most kernels declare their token
axes. Those named here need more, because the simulator's call grows in a way that a declaration does not describe.
"""

import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from opledger.collectors.operators import Operator
from opledger.collectors.operators.catalogue import Catalogue
from opledger.collectors.operators.tokens import grown, sized, token_count
from opledger.core.case import Case
from opledger.core.collective import Collective, is_collective
from opledger.core.errors import InvalidCase
from opledger.core.tensors import FLOATS
from opledger.simulators.tensorcast.traces.padding import token_axes_of

# The size of the case that stands for a curve. Every kernel and collective accepts it.
_NAMING_SIZE = 4096
# The rows of the tensor that Index reads from. The simulator ignores them, so all models share one curve.
_INDEXED_ROWS = 4096

# The kernels that the simulator interpolates by their tensors' total size, whichever axis holds the tokens.
ELEMENTWISE = ("Add", "Mul", "Div", "Neg")

_Resize = Callable[[int], Case]


@dataclass(frozen=True)
class Place:
    """Where a case lies. `curve` is the case that stands for its curve, and `at` gives the case of any other size."""

    curve: Case
    size: float
    at: _Resize


def place_of(case: Case, catalogue: Catalogue, tokens: int | None = None) -> Place | None:
    """None for a case that has no size to vary. `tokens` are those of the step that launched it, where known."""
    if is_collective(case.kernel_type):
        collective = Collective.from_case(case)
        size: float = collective.message_bytes

        def at(message_bytes: int) -> Case:
            return replace(collective, message_bytes=message_bytes).case

        resize: _Resize = at
    elif case.kernel_type in ELEMENTWISE and _has_heads_first(case, tokens):
        axes = {slot: 1 for slot, spec in enumerate(case.inputs) if len(spec.shape) == 3}
        size, resize = _along(case, catalogue[case.kernel_type], axes)
    else:
        size, resize = _RULES.get(case.kernel_type, _along_tokens)(case, catalogue[case.kernel_type])
    try:
        return Place(resize(_NAMING_SIZE), size, resize) if size else None
    except InvalidCase:
        return None


def pieces(case: Case) -> int:
    """How many experts' tokens a grouped product or a concatenation lists, or 0 for any other case."""
    joined = case.kernel_type == "ConcatD" and case.attrs["axis"] == 0 and len(case.inputs[0].shape) == 2
    return len(case.inputs) if joined else int(case.attrs.get("experts", 0))


def with_pieces(case: Case, count: int, operator: Operator) -> Case:
    """The case with `count` pieces like its last, as when only some of the experts have tokens."""
    before = pieces(case)
    inputs = [spec for spec in case.inputs[before - 1 :: before] for _ in range(count)]
    attrs = {**case.attrs, "experts": count} if "experts" in case.attrs else case.attrs
    return operator.complete(Case.of(case.kernel_type, inputs, (), attrs))


def _has_heads_first(case: Case, tokens: int | None) -> bool:
    """A RoPE that is not fused works on (heads, tokens, dim)."""
    shape = case.inputs[0].shape
    return len(shape) == 3 and shape[0] != shape[1] == tokens


def _along(case: Case, operator: Operator, axes: Mapping[int, int]) -> tuple[float, _Resize]:
    return token_count(case, axes), lambda size: grown(case, axes, size, operator.complete)


def _along_tokens(case: Case, operator: Operator) -> tuple[float, _Resize]:
    return token_count(case, token_axes_of(case, operator)), lambda size: operator.with_tokens(case, size)


def _first_axis(case: Case, operator: Operator) -> tuple[float, _Resize]:
    """A list of token ids is (1, tokens). Any other tensor starts with its tokens."""
    x = case.inputs[0]
    return _along(case, operator, {0: int(x.shape[:-1] == (1,) and x.dtype not in FLOATS)})


def _batched_product(case: Case, operator: Operator) -> tuple[float, _Resize]:
    """A product of depth 1 multiplies RoPE's frequencies by the tokens' positions."""
    return _along(case, operator, {1: 2}) if case.inputs[0].shape[-1] == 1 else _along_tokens(case, operator)


def _remade(case: Case, operator: Operator, sizes: Mapping[int, int], axis: int = 0) -> Case:
    """The case with the given size along one axis of each of some slots."""
    inputs = [sized(spec, axis, sizes[slot]) if slot in sizes else spec for slot, spec in enumerate(case.inputs)]
    return operator.complete(Case.of(case.kernel_type, inputs, (), case.attrs))


def _index(case: Case, operator: Operator) -> tuple[float, _Resize]:
    last = len(case.inputs) - 1
    return case.inputs[last].shape[0], lambda size: _remade(case, operator, {0: _INDEXED_ROWS, last: size})


def _cache_write(tokens: tuple[int, ...], caches: tuple[int, ...]) -> Callable[[Case, Operator], tuple[float, _Resize]]:
    """For a kernel with those slots of tokens and of caches. The caches get as many blocks as the tokens need."""

    def rule(case: Case, operator: Operator) -> tuple[float, _Resize]:
        _, *block, _ = case.inputs[caches[0]].shape

        def at(size: int) -> Case:
            blocks = math.ceil(size / math.prod(block[:1]))
            return _remade(case, operator, dict.fromkeys(tokens, size) | dict.fromkeys(caches, blocks))

        return case.inputs[tokens[0]].shape[0], at

    return rule


def _listed(case: Case, operator: Operator) -> tuple[float, _Resize]:
    """Every piece gets the same size. The simulator's differ by a token or so, and count as their mean."""
    first, slots = case.inputs[0], range(pieces(case) or len(case.inputs))
    axis = int(len(first.shape) > 2 and first.shape[0] == 1)
    mean = statistics.fmean(case.inputs[slot].shape[axis] for slot in slots)
    return mean, lambda size: _remade(case, operator, dict.fromkeys(slots, size), axis)


def _padding(case: Case, operator: Operator) -> tuple[float, _Resize]:
    """A model adds fewer rows than it has ranks, so one row stands for any number."""
    x, padded = case.inputs[0], case.outputs[0]

    def at(size: int) -> Case:
        output = sized(padded, 0, size + (padded.shape[0] > x.shape[0]))
        return operator.complete(Case.of(case.kernel_type, [sized(x, 0, size)], [output]))

    return x.shape[0], at


_RULES: dict[str, Callable[[Case, Operator], tuple[float, _Resize]]] = {
    **dict.fromkeys(["GroupedMatmul", "GroupedMatmulSwigluQuant", "FusedMoE", "ConcatD"], _listed),
    **dict.fromkeys(["ArgMaxV2", "TensorMove", "Neg", "BitwiseNot"], _first_axis),
    "BatchMatMulV2": _batched_product,
    "Index": _index,
    "KvRmsNormRopeCache": _cache_write(tokens=(0, 2, 3, 4), caches=(5, 6)),
    "PadV3": _padding,
    "ReshapeAndCacheNdKernel": _cache_write(tokens=(0, 1, 4), caches=(2, 3)),
    "ScatterNdUpdate": _cache_write(tokens=(1, 2), caches=(0,)),
    "ScatterNdUpdateV2": _cache_write(tokens=(1, 2), caches=(0,)),
}
