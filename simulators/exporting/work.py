"""Work: what a simulator's table has one row for, and the case that measures it.

The cases are spelled as TensorCast's are, so that the same work is one case whoever asks for it.
"""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Literal

from opledger.collectors.operators.catalogue import load_catalogue
from opledger.core.case import Case
from opledger.core.collective import KERNEL_TYPES, OPS, Collective, is_collective
from opledger.core.errors import InvalidCase
from opledger.core.stack import Stack
from opledger.core.tensors import TensorSpec
from opledger.core.topology import tier_of

# The `shape` of each kind of work, and its `size` where that is not the tokens:
#   product            N and K
#   normed_projection  width, heads, KV heads, head size
#   rope               heads, KV heads, head size
#   cache_write        KV heads, head size
#   decode             heads, KV heads, head size; the length of each request with its new token
#   prefill            heads, KV heads, head size; the length of each prompt
#   add_norm           width
#   swiglu             the output's width
#   experts            width, an expert's inner width, the experts on the device, those of one token
#   a collective       ranks; the elements of one rank's part, or of the whole array for an all-reduce
Kind = Literal[
    "product", "normed_projection", "rope", "cache_write", "decode", "prefill", "add_norm", "swiglu", "experts",
    "all_reduce", "all_gather", "reduce_scatter",
]  # fmt: skip
Shape = tuple[int, ...]
Curve = tuple[Kind, Shape]

ATTENTION = ("decode", "prefill")
_BLOCK_SIZE = 128
_built_in = cache(load_catalogue)


@dataclass(frozen=True, order=True)
class Work:
    """One launch on one rank, in bf16. Only attention has a `batch`."""

    kind: Kind
    shape: Shape
    size: int
    batch: int = 1

    @property
    def curve(self) -> Curve:
        return self.kind, self.shape

    def __str__(self) -> str:
        return f"{describe(self.curve)} at size {self.size}" + f" and batch {self.batch}" * (self.kind in ATTENTION)


def describe(curve: Curve) -> str:
    kind, shape = curve
    return f"{kind.replace('_', ' ')}{' attention' * (kind in ATTENTION)} {'x'.join(map(str, shape))}"


def case_of(work: Work, stack: Stack, grid: Shape) -> Case:
    """The completed case. A collective is among the grid's first ranks, where a simulator puts a model's."""
    if work.kind in KERNEL_TYPES:
        (ranks,) = work.shape
        if ranks > math.prod(grid):
            raise InvalidCase(f"{ranks} ranks are more than the grid {list(grid)} has")
        return Collective(work.kind, "bf16", 2 * work.size, ranks, tier_of(range(ranks), grid)).case
    case = _CASES[work.kind](work, *work.shape)
    # These two are vllm-ascend's own kernels, which its earlier releases and a bare torch_npu lack.
    release = tuple(map(int, re.findall(r"\d+", stack.versions.get("vllm", ""))[:2]))
    if stack.kind == "npu" and release < (0, 15):
        plain = {"AddRmsNormBias": "AddRmsNorm", "_triton_rope": "ApplyRotaryPosEmb"}
        case = Case.of(plain.get(case.kernel_type, case.kernel_type), case.inputs, (), case.attrs)
    return _built_in()[case.kernel_type].complete(case)


def work_of(case: Case, stack: Stack, grid: Shape) -> Work | None:
    """The work that the case does, if it is exactly the case that would be measured for that."""
    with suppress(InvalidCase, IndexError, KeyError, ValueError, ZeroDivisionError, TypeError):
        work = _collective(case) if is_collective(case.kernel_type) else _WORKS[case.kernel_type](case)
        return work if case_of(work, stack, grid) == case else None
    return None


def _case(kernel: str, *shapes: Shape, **attrs: int) -> Case:
    return Case.of(kernel, [TensorSpec(shape, "bf16") for shape in shapes], (), attrs)


def _attention(work: Work, heads: int, kv_heads: int, dim: int) -> Case:
    new = work.size if work.kind == "prefill" else 1
    cache = (work.batch * math.ceil(work.size / _BLOCK_SIZE), _BLOCK_SIZE, kv_heads * dim)
    query = (work.batch * new, heads, dim)
    return _case("FusedInferAttentionScore", query, cache, cache, batch_size=work.batch, avg_seq_len=work.size)


def _cache_write(work: Work, kv_heads: int, dim: int) -> Case:
    new, cache = (work.size, 1, kv_heads * dim), (math.ceil(work.size / _BLOCK_SIZE), _BLOCK_SIZE, kv_heads, dim)
    case = _case("ReshapeAndCacheNdKernel", new, new, cache, cache)
    return Case.of(case.kernel_type, [*case.inputs, TensorSpec((work.size,), "int64")])


def _experts(work: Work, width: int, inner: int, pool: int, top_k: int) -> Case:
    routed = work.size * top_k
    count = min(routed, pool)
    tokens = [(routed // count + (expert < routed % count), width) for expert in range(count)]
    return _case("FusedMoE", *tokens, *[(width, 2 * inner)] * count, experts=count, pool=pool, top_k=top_k)


def _normed_projection(work: Work, width: int, heads: int, kv_heads: int, dim: int) -> Case:
    weight = ((heads + 2 * kv_heads) * dim, width)
    return _case("QkvProjectionNorm", (work.size, width), weight, (dim,), (dim,), num_key_value_heads=kv_heads)


_CASES: dict[str, Callable[..., Case]] = {
    "product": lambda work, n, k: _case("MatMulV2", (work.size, k), (n, k)),
    "normed_projection": _normed_projection,
    "rope": lambda work, heads, kv, dim: _case("_triton_rope", (1, work.size, heads, dim), (1, work.size, kv, dim)),
    "cache_write": _cache_write,
    "decode": _attention,
    "prefill": _attention,
    "add_norm": lambda work, width: _case("AddRmsNormBias", (work.size, width), (work.size, width), (width,)),
    "swiglu": lambda work, inner: _case("SwiGlu", (work.size, 2 * inner)),
    "experts": _experts,
}


def _collective(case: Case) -> Work:
    kind: Kind = OPS[case.kernel_type]  # type: ignore[assignment]
    return Work(kind, (case.attrs["num_devices"],), case.attrs["message_bytes"] // 2)


def _attention_work(case: Case) -> Work:
    (tokens, heads, dim), batch = case.inputs[0].shape, case.attrs["batch_size"]
    shape = (heads, case.attrs["num_key_value_heads"], dim)
    return Work("decode" if tokens == batch else "prefill", shape, case.attrs["avg_seq_len"], batch)


def _experts_work(case: Case) -> Work:
    width, both = case.inputs[-1].shape
    return Work("experts", (width, both // 2, case.attrs["pool"], case.attrs["top_k"]), case.outputs[0].shape[0])


def _projection_work(case: Case) -> Work:
    (tokens, width), (rows, _), (dim,) = (spec.shape for spec in case.inputs[:3])
    kv_heads = case.attrs["num_key_value_heads"]
    return Work("normed_projection", (width, rows // dim - 2 * kv_heads, kv_heads, dim), tokens)


def _rope_work(case: Case) -> Work:
    _, tokens, heads, dim = case.inputs[0].shape
    return Work("rope", (heads, case.inputs[1].shape[2], dim), tokens)


_WORKS: dict[str, Callable[[Case], Work]] = {
    "MatMulV2": lambda case: Work("product", case.inputs[1].shape[:2], case.inputs[0].shape[0]),
    "QkvProjectionNorm": _projection_work,
    **dict.fromkeys(("_triton_rope", "ApplyRotaryPosEmb"), _rope_work),
    "ReshapeAndCacheNdKernel": lambda case: Work("cache_write", case.inputs[2].shape[2:], case.inputs[0].shape[0]),
    "FusedInferAttentionScore": _attention_work,
    **dict.fromkeys(
        ("AddRmsNormBias", "AddRmsNorm"), lambda case: Work("add_norm", case.inputs[2].shape, case.inputs[0].shape[0])
    ),
    "SwiGlu": lambda case: Work("swiglu", case.outputs[0].shape[1:], case.inputs[0].shape[0]),
    "FusedMoE": _experts_work,
}
KERNELS = (*_WORKS, *OPS)
