"""The operators that the simulator cannot interpolate from their kernels' rows, and the spelling from which it can.

The reader rewrites a query's shapes to a kernel's, but its interpolator does not. That frees only the first axis of
the first input, or the output's size, and every other size must be equal.
"""

import math
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from opledger.core.case import Case
from opledger.core.tensors import TensorSpec, to_cells

# One expert can have as many more tokens than the next as there are ranks, and this bounds those.
_MOST_RANKS = 1024


@dataclass(frozen=True)
class Spelled:
    """A measured case in the simulator's shapes.

    `work` tells apart cases that differ in more than their token count. `seen` is the part of it that the simulator
    compares, so two cases with the same `seen` and different `work` would answer for each other.
    """

    case: Case
    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    work: Hashable = None
    seen: Hashable = None


@dataclass(frozen=True)
class Spelling:
    """A table of copies, for the simulator operators `ops`, of the rows of the kernels in `sources`."""

    name: str
    ops: tuple[str, ...]
    sources: tuple[str, ...]
    # What the mapping says of the copies.
    how: str
    spell: Callable[[Sequence[Case]], Iterator[Spelled]]
    # The keys that the operators' entries need.
    entry: Mapping[str, Any] = field(default_factory=dict)
    # A pattern that the `Input Shapes` of the copied rows contain.
    shapes: str = ""
    # Whether to interpolate along the output's size, and not along the first axis.
    by_output: bool = False
    # Whether the table follows the kernels as an alternate, and not in their place.
    alternate: bool = False
    # The kernel that the operators' entries name, if it is none of the sources.
    beside: str = ""
    # Whether the copies also answer the exact look-up, and not the interpolator alone.
    exact: bool = True
    # Whether they do so on a stack that answers ranges too.
    exact_for_ranges: bool = True
    # Whether a single row gets its copy too, because the kernel's own rows may never match the simulator's call.
    always: bool = False
    # Whether the copies are of use, given all of them.
    needed: Callable[[Sequence[Spelled]], bool] = bool
    # Whether it is written only for a stack that answers ranges.
    for_ranges: bool = False
    # Whether it is written only for a stack whose attention needs the simulator's interpolation anyway.
    with_attention: bool = False
    # Whether the interpolator goes by the size of all tensors, so that cases which it confuses do the same work.
    pooled: bool = False
    # Whether the copies join their only kernel's table, because the simulator picks a way to interpolate by that name.
    in_place: bool = False

    @property
    def table(self) -> str:
        return self.sources[0] if self.in_place else f"respelled_{self.name}"

    def spelled(self, cases: Mapping[str, Iterable[Case]]) -> list[Spelled]:
        """The copies, from each kernel's cases."""
        own = (case for kernel in self.sources for case in cases.get(kernel, ()) if case.inputs[0].shape)
        return list(self.spell([case for case in own if re.search(self.shapes, to_cells(case.inputs)[0])]))


def _first_input(cases: Sequence[Case]) -> Iterator[Spelled]:
    return (Spelled(case, case.inputs[:1], case.inputs[:1]) for case in cases)


def _gate_and_up(cases: Sequence[Case]) -> Iterator[Spelled]:
    for case in cases:
        x = case.inputs[0]
        half = TensorSpec((*x.shape[:-1], x.shape[-1] // 2), x.dtype)
        yield Spelled(case, (half, half), (half,))


def _paged_key(cases: Sequence[Case]) -> Iterator[Spelled]:
    for case in cases:
        key = case.inputs[0]
        if len(key.shape) == 3:
            flat = [TensorSpec((key.shape[0], math.prod(key.shape[1:])), key.dtype)]
            yield Spelled(case, flat, flat)


def _latent_key(cases: Sequence[Case]) -> Iterator[Spelled]:
    return _first_input([case for case in cases if len(case.inputs[0].shape) == 2])


def _heads_first(cases: Sequence[Case]) -> Iterator[Spelled]:
    """The simulator's RoPE takes the key and then the query, heads first, and returns them tokens first."""
    for case in cases:
        if [len(spec.shape) for spec in case.inputs[:2]] == [4, 4]:
            query, key = case.inputs[:2]
            batch, tokens, heads, dim = query.shape
            table = TensorSpec((batch, tokens, dim), key.dtype)
            pair = (TensorSpec((batch, spec.shape[2], tokens, dim), key.dtype) for spec in (key, query))
            yield Spelled(case, (*pair, table, table), (key, query), (heads, key.shape[2:]), key.shape[2:])


def _source_and_index(cases: Sequence[Case]) -> Iterator[Spelled]:
    return (Spelled(case, (case.inputs[0], case.inputs[-1]), case.outputs) for case in cases if len(case.inputs) > 1)


def _routed_tokens(cases: Sequence[Case]) -> Iterator[Spelled]:
    return (Spelled(case, case.inputs[:2], case.outputs[:1]) for case in cases)


def _with_bias(cases: Sequence[Case]) -> Iterator[Spelled]:
    for case in cases:
        bias, x, _ = case.inputs
        weight = TensorSpec((x.shape[-1], bias.numel), x.dtype)
        yield Spelled(case, (bias, x, weight), case.outputs, weight, (bias.numel, x.dtype))


def _bias_first(cases: Sequence[Case]) -> Iterator[Spelled]:
    """A vision tower has products of one width and two depths, which the interpolator would take for one curve."""
    for case in cases:
        x, _, bias = case.inputs
        yield Spelled(case, (bias, x, TensorSpec((x.shape[-1], bias.numel), x.dtype)), ())


def _weights(cases: Sequence[Case]) -> dict[Case, tuple[int, ...]]:
    """The (K, N) of each grouped product that is written as the simulator's lists."""
    counted = (case for case in cases if type(case.attrs.get("experts")) is int and case.outputs)
    listed = (case for case in counted if 0 < case.attrs["experts"] < len(case.inputs) and case.outputs[0].shape)
    weights = {case: case.inputs[case.attrs["experts"]].logical_shape for case in listed}
    return {case: weight for case, weight in weights.items() if len(weight) == 2}


def _expert_product(case: Case, weight: tuple[int, ...], width: int) -> Spelled:
    output = TensorSpec((case.outputs[0].shape[0], width), case.outputs[0].dtype)
    seen = (len(case.inputs), case.inputs[0].dtype, width)
    return Spelled(case, case.inputs, [output], (seen, weight), seen)


def _gated_experts(cases: Sequence[Case]) -> Iterator[Spelled]:
    """The products by gate and up, whose output the simulator halves.

    GroupedMatmul's rows hold both of an expert's products. A row by (K, N) is the second if there is one by (N, 2K).
    """
    weights = _weights(cases)
    known = set(weights.values())
    for case, (depth, width) in weights.items():
        first = (width // 2, depth) in known or (width, 2 * depth) not in known
        if case.kernel_type != "GroupedMatmul" or (first and case.inputs[0].dtype != "int8"):
            yield _expert_product(case, (depth, width), width // 2)


def _fused_experts(cases: Sequence[Case]) -> Iterator[Spelled]:
    """The simulator's output is the first product's, for every routed token and after SwiGLU."""
    for case, weight in _weights(cases).items():
        routed = sum(spec.shape[0] for spec in case.inputs[: case.attrs["experts"]] if spec.shape)
        output = TensorSpec((routed, weight[1] // 2), case.outputs[0].dtype)
        seen = (len(case.inputs), output.dtype, weight[1])
        yield Spelled(
            case, case.inputs, [output], (seen, weight, case.attrs.get("pool"), case.attrs.get("top_k")), seen
        )


def _plain_experts(cases: Sequence[Case]) -> Iterator[Spelled]:
    weights = _weights(cases)
    known = set(weights.values())
    for case, (depth, width) in weights.items():
        if case.inputs[0].dtype == "int8" or (width, 2 * depth) in known or (width // 2, depth) not in known:
            yield _expert_product(case, (depth, width), width)


def _experts_by_depth(cases: Sequence[Case]) -> Iterator[Spelled]:
    """The simulator takes the first two experts' tokens for a product's matrices, and so sees K but not N.

    It interpolates along both of their counts. Each time is written at the least and the most that the first can be,
    so that the second decides.
    """
    products = [each.case for each in _plain_experts(cases)]
    most = 2 * max((case.inputs[0].shape[0] for case in products), default=0) + _MOST_RANKS
    for case, weight in _weights(products).items():
        first, seen = case.inputs[0], (len(case.inputs), case.inputs[0].dtype, weight[0])
        for tokens in (1, most):
            inputs = (TensorSpec((tokens, weight[0]), first.dtype), *case.inputs[1:])
            yield Spelled(case, inputs, case.outputs, (seen, weight), seen)


def _ops(*names: str) -> tuple[str, ...]:
    return tuple(f"tensor_cast.{name}.default" for name in names)


_FIRST_ONLY = {"tc_input_count": 1}
_WITHOUT_RESIDUAL = "without the residual, whose tokens the interpolator would hold fixed"

# Of the spellings with one name, the first under which the fewest cases are confused is taken.
SPELLINGS = (
    Spelling(
        "add_rms_norm",
        _ops("add_rms_norm", "add_rms_norm2"),
        ("AddRmsNormBias", "AddRmsNorm"),
        _WITHOUT_RESIDUAL,
        _first_input,
        _FIRST_ONLY,
    ),
    Spelling(
        "add_rms_norm_quant",
        _ops("add_rms_norm_quant", "add_rms_norm_quant2"),
        ("AddRmsNormQuant",),
        _WITHOUT_RESIDUAL,
        _first_input,
        _FIRST_ONLY,
    ),
    Spelling(
        "add_rms_norm_dynamic_quant",
        _ops(*(f"add_rms_norm_dynamic_{quant}_{kind}symmetric" for quant in ("quant", "quant2") for kind in ("", "a"))),
        ("AddRmsNormDynamicQuant",),
        _WITHOUT_RESIDUAL,
        _first_input,
        _FIRST_ONLY,
    ),
    Spelling(
        "swiglu",
        _ops("swiglu"),
        ("SwiGlu",),
        "with gate and up apart",
        _gate_and_up,
        by_output=True,
        alternate=True,
        exact=False,
    ),
    Spelling(
        "reshape_and_cache",
        _ops("reshape_and_cache"),
        ("ReshapeAndCacheNdKernel",),
        "with the key alone, as (tokens, width), whatever the size of the cache",
        _paged_key,
        _FIRST_ONLY,
    ),
    Spelling(
        "concat_and_cache_mla",
        _ops("concat_and_cache_mla"),
        ("ReshapeAndCacheNdKernel",),
        "with the latent key alone",
        _latent_key,
        _FIRST_ONLY,
    ),
    Spelling(
        "apply_rope",
        _ops("apply_rope"),
        ("_triton_rope", "ApplyRotaryPosEmb"),
        "with the key first and heads before tokens, matched as an elementwise operator",
        _heads_first,
        {"query_mode": "elementwise"},
        # The exact look-up of an elementwise operator would compare the key alone, and ignore the query's heads.
        exact=False,
        with_attention=True,
        pooled=True,
    ),
    Spelling(
        "index",
        ("aten.index.Tensor",),
        ("Index",),
        "with the index, whose length the kernel's own entry ignores",
        _source_and_index,
        {"tc_input_count": 2},
        by_output=True,
    ),
    Spelling(
        "init_routing",
        _ops("init_routing_v2"),
        ("MoeTokenPermute",),
        "with the copied tokens as the only output",
        _routed_tokens,
        by_output=True,
        alternate=True,
        exact=False,
    ),
    Spelling(
        "addmm",
        ("aten.addmm.default",),
        ("MatMulV2",),
        "by the output's size, since the interpolator of products takes the bias for a matrix",
        _with_bias,
        shapes=r"^\d+;[\d,]+;[\d,]+$",
        by_output=True,
    ),
    Spelling(
        "tower_addmm",
        ("aten.addmm.default",),
        ("MatMulV2",),
        "with the bias first, and without the output, so that they answer their own sizes alone",
        _bias_first,
        shapes=r"^[\d,]+;[\d,]+;\d+$",
        alternate=True,
        for_ranges=True,
        by_output=True,
    ),
    Spelling(
        "fused_experts",
        _ops("grouped_matmul_swiglu"),
        ("FusedMoE",),
        "by the tokens of all experts together, with the first product's output",
        _fused_experts,
        by_output=True,
        exact=False,
        for_ranges=True,
    ),
    Spelling(
        "gated_experts",
        _ops("grouped_matmul_swiglu", "grouped_matmul_quant_swiglu"),
        ("GroupedMatmul", "GroupedMatmulSwigluQuant"),
        "by the tokens of all experts together, with the output after SwiGLU",
        _gated_experts,
        by_output=True,
        exact=False,
        for_ranges=True,
    ),
    Spelling(
        "experts",
        _ops("grouped_matmul", "grouped_matmul_quant"),
        ("GroupedMatmul",),
        "by the tokens of all experts together",
        _plain_experts,
        by_output=True,
        exact=False,
        for_ranges=True,
    ),
    Spelling(
        "experts",
        _ops("grouped_matmul", "grouped_matmul_quant"),
        ("GroupedMatmul",),
        "by K and the second expert's tokens, in the rows marked `Respelled`, since outputs of one width differ in K",
        _experts_by_depth,
        exact=False,
        for_ranges=True,
        in_place=True,
    ),
)


def confused(spelled: Sequence[Spelled]) -> list[Spelled]:
    """Those of a table's copies that the simulator cannot tell from a copy of different work."""
    works: dict[Hashable, set[Hashable]] = {}
    for each in spelled:
        works.setdefault(each.seen, set()).add(each.work)
    return [each for each in spelled if len(works[each.seen]) > 1]
