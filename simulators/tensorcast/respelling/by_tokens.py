"""Copies that follow from a declaration's token axes: a kernel's first input alone, in the simulator's shapes.

The interpolator frees only the first axis of the first input. An operator whose other inputs have tokens too, or
whose call does not look like its kernel's row, is therefore matched by that input alone. On a stack that answers ranges
these copies serve only the interpolator, since the exact look-up pads every axis and would take 8 heads for 16.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache

from opledger.collectors.operators.catalogue import load_catalogue
from opledger.collectors.operators.tokens import sized
from opledger.core.case import Case
from opledger.core.errors import InvalidCase
from opledger.core.tensors import TensorSpec
from opledger.simulators.tensorcast.matching.padding import padded_sizes
from opledger.simulators.tensorcast.respelling.operators import Spelled, Spelling

# The kernels of one layer in each phase. The simulator's call is the same for both, so only its tokens tell them apart.
PHASED_LAYER = {"decode": "GatedDeltaNetDecode", "prefill": "GatedDeltaNetPrefill"}

_Shape = tuple[int, ...]
# From a kernel's first input, which starts with its tokens, to the shapes in which the simulator may pass it.
_Forms = Callable[[_Shape], Iterable[_Shape]]

_declarations = cache(load_catalogue)


def _one_batch(shape: _Shape) -> list[_Shape]:
    """The reader drops one leading 1, so a single token needs a copy with the batch before it and one without."""
    return [(1, *shape), shape] if shape[0] == 1 else [(1, *shape)]


def _a_batch_of_requests(shape: _Shape) -> list[_Shape]:
    return [(shape[0], 1, *shape[1:])]


def _either_batch(shape: _Shape) -> list[_Shape]:
    return [(1, *shape), *_a_batch_of_requests(shape)]


def _without_tokens(case: Case) -> tuple[TensorSpec, ...]:
    """The inputs with 0 for their tokens, which is what the cases of one curve share."""
    axes = _declarations()[case.kernel_type].token_axes(case)
    return tuple(sized(x, axes[slot], 0) if slot in axes and x.shape else x for slot, x in enumerate(case.inputs))


def declared(cases: Iterable[Case]) -> Iterator[tuple[Case, Case]]:
    """Each case that its declaration takes, and its completed form. Another writer's table may have other slots."""
    for case in cases:
        with suppress(InvalidCase):
            yield case, _declarations()[case.kernel_type].complete(case)


def _first_input(cases: Iterable[Case], forms: _Forms) -> Iterator[Spelled]:
    for case, whole in declared(cases):
        x, curve = whole.inputs[0], _without_tokens(whole)
        # A reduction's case has kept the simulator's batch.
        shapes = forms(x.shape) if curve[0].shape[0] == 0 else [x.shape]
        work = (curve, repr(sorted(whole.attrs.items())))
        for spec in (TensorSpec(shape, x.dtype) for shape in dict.fromkeys(shapes)):
            yield Spelled(case, [spec], [spec], work, curve[0])


def _either_phase(cases: Sequence[Case]) -> Iterator[Spelled]:
    """A decode's rows and a prefill's share one table, for as long as every decode has fewer tokens."""
    spelled = list(_first_input(cases, _one_batch))
    tokens: dict[Hashable, list[int]] = {}
    for each in spelled:
        tokens.setdefault((each.seen, each.case.kernel_type), []).append(each.case.inputs[0].shape[0])
    for each in spelled:
        decodes, prefills = (tokens.get((each.seen, kernel)) for kernel in PHASED_LAYER.values())
        overlap = decodes and prefills and max(decodes) >= min(prefills)
        yield replace(each, work=(each.work, each.case.kernel_type)) if overlap else each


def _updates(cases: Sequence[Case]) -> Iterator[Spelled]:
    """The simulator passes a cache write its new keys first, and their time does not follow the cache's size."""
    for case, _ in declared(cases):
        keys = case.inputs[2]
        spec = TensorSpec((1, keys.shape[0], math.prod(keys.shape[1:])), keys.dtype)
        yield Spelled(case, [spec], [spec])


def _channels_first(cases: Sequence[Case]) -> Iterator[Spelled]:
    for case, _ in declared(cases):
        x = TensorSpec((1, *case.inputs[0].shape[::-1]), case.inputs[0].dtype)
        yield Spelled(case, [x], [x])


def _elementwise(cases: Sequence[Case]) -> Iterator[Spelled]:
    """All operands. Each that has the output's axes may come with the batch of one, or without."""
    for case in (case for case in cases if case.outputs and case.outputs[0].shape):
        operands, output = [spec for spec in case.inputs if spec.shape], case.outputs[0]
        axes, seen = len(output.shape), TensorSpec((0, *output.shape[1:]), "")
        curve = tuple(sized(x, 0, 0) if len(x.shape) == axes else x for x in operands)
        for shapes in itertools.product(
            *(_one_batch(x.shape) if len(x.shape) == axes else [x.shape] for x in operands)
        ):
            inputs = [TensorSpec(shape, x.dtype) for shape, x in zip(shapes, operands, strict=True)]
            batch = (1,) * any(len(shape) > axes for shape in shapes)
            yield Spelled(case, inputs, [TensorSpec(batch + output.shape, output.dtype)], curve, seen)


def _crossed(spelled: Sequence[Spelled]) -> bool:
    """Whether the exact look-up could take a row of one curve for a query on another, at the same tokens."""
    curves = {(each.seen, each.work) for each in spelled}
    seen = {spec for spec, _ in curves if isinstance(spec, TensorSpec)}
    padded = (
        replace(spec, shape=shape)
        for spec in seen
        for shape in itertools.product(*([size, *padded_sizes(size)] for size in spec.shape))
        if shape != spec.shape
    )
    return len(seen) < len(curves) or not seen.isdisjoint(padded)


def _by_first_input(op: str, kernel: str, forms: _Forms = _one_batch) -> Spelling:
    return Spelling(
        op.split(".")[1].removeprefix("linear_attn_"),
        (op if op.count(".") == 2 else f"{op}.default",),
        (kernel,),
        "with the first input alone, in the simulator's shapes",
        lambda cases: _first_input(cases, forms),
        {"tc_input_count": 1},
        exact_for_ranges=False,
        always=True,
    )


def _where_crossed(spelling: Spelling) -> Spelling:
    """For a kernel whose own rows answer well, until the table has curves that the exact look-up mixes up."""
    return replace(spelling, always=False, for_ranges=True, needed=_crossed)


BY_TOKENS = (
    _by_first_input("tensor_cast.linear_attn_causal_conv_update", "CausalConv1dUpdate", lambda shape: [(*shape, 1)]),
    _by_first_input("tensor_cast.linear_attn_fused_gdn_gating", "FusedGdnGating", _either_batch),
    _by_first_input("tensor_cast.linear_attn_chunk_gated_delta_rule", "ChunkGatedDeltaRule"),
    _by_first_input(
        "tensor_cast.linear_attn_recurrent_gated_delta_rule", "RecurrentGatedDeltaRule", _a_batch_of_requests
    ),
    _by_first_input("tensor_cast.linear_attn_gated_rmsnorm", "GatedRmsNorm", _either_batch),
    replace(
        _by_first_input("tensor_cast.linear_attn_causal_conv", "CausalConv1dPrefill"),
        how="with the channels before the tokens, matched as an elementwise operator",
        spell=_channels_first,
        entry={"query_mode": "elementwise"},
        pooled=True,
    ),
    replace(
        _by_first_input("tensor_cast.linear_attention", PHASED_LAYER["decode"]),
        sources=tuple(PHASED_LAYER.values()),
        spell=_either_phase,
    ),
    *(
        _by_first_input(f"tensor_cast.{name}", kernel)
        for name, kernel in {
            "apply_rope_inplace": "InplacePartialRotaryMul",
            "hc_post": "HcPost",
            "hc_pre_sinkhorn": "HcPreSinkhorn",
            "v4_clamped_swiglu": "ClampedSwiGlu",
        }.items()
    ),
    _by_first_input("aten.slice_scatter", "SliceScatter"),
    # The gate's rows with a table of experts have three inputs or four, and the others fewer.
    replace(_by_first_input("tensor_cast.moe_gating_top_k", "MoeGatingTopKHash"), shapes=r"^[\d,]+(;[\d,]*)?;*$"),
    replace(_by_first_input("tensor_cast.moe_gating_top_k_hash", "MoeGatingTopKHash"), shapes=r";\d[\d,]*;\d"),
    replace(
        _by_first_input("tensor_cast.scatter_nd_update_mla", "ScatterNdUpdateV2"),
        how="with the new keys alone, whatever the size of the cache",
        spell=_updates,
    ),
    replace(
        _by_first_input("tensor_cast.dynamic_quantize_symmetric", "DynamicQuantFp8"),
        entry={},
        alternate=True,
        beside="DynamicQuant",
    ),
    replace(
        _by_first_input("aten.convolution", "Conv3D"),
        how="as they are, for an operator whose entry names Conv2D",
        spell=lambda cases: (Spelled(case, case.inputs, case.outputs) for case, _ in declared(cases)),
        entry={},
        alternate=True,
        beside="Conv2D",
        pooled=True,
    ),
    *(
        _where_crossed(_by_first_input(op, kernel))
        for op, kernel in {
            "tensor_cast.rms_norm": "RmsNorm",
            "aten.pow.Tensor_Scalar": "Pow",
            "aten.mean.dim": "ReduceMean",
            "aten.rsqrt": "Rsqrt",
        }.items()
    ),
    *(
        replace(
            _where_crossed(_by_first_input(op, kernel)),
            how="with the batch of one, each dtype and each way of broadcasting apart",
            spell=_elementwise,
            entry={"query_mode": "elementwise"},
            pooled=True,
        )
        for op, kernel in {"aten.add.Tensor": "Add", "aten.mul.Tensor": "Mul", "aten.neg": "Neg"}.items()
    ),
)
