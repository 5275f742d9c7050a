"""The row of one kernel's table that answers a query: the simulator's tensors, in the kernel's own slots.

A kernel is named here only where the simulator's call differs from the kernel's inputs, in their order, layout or
number. Any other kernel takes the call's tensors as they are, without the batch of one.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace

from opledger.collectors.operators import Operator, require
from opledger.core.case import Case
from opledger.core.stack import DeviceKind
from opledger.core.tensors import HOLE, TensorSpec, profiler_dtype
from opledger.simulators.tensorcast.matching.keys import ASKED_DTYPES
from opledger.simulators.tensorcast.traces.calls import Query, without_batch

Slots = list[TensorSpec]


def row_for(query: Query, operator: Operator, kind: DeviceKind) -> Case:
    """The completed case. Raises InvalidCase if the kernel cannot do that work, or its row would not be matched."""
    kernel = operator.kernel_type
    for spec in query.inputs[: query.compared]:
        require(profiler_dtype(spec.dtype) in ASKED_DTYPES, f"the simulator never matches {spec.dtype} inputs")
    if query.mode == "attention":
        return operator.complete(_attention(query, kernel))
    outputs = [without_batch(spec) for spec in query.outputs]
    if query.mode == "row":
        return operator.complete(Case.of(kernel, query.inputs, query.outputs, query.attrs))
    if query.mode == "elementwise":
        return operator.complete(Case.of(kernel, _elementwise(query), outputs))
    require(query.inputs, "the call has no tensor for the simulator to match")
    if kernel in ("GroupedMatmul", "_triton_rope", "ApplyRotaryPosEmb"):
        # The simulator's fused product returns half the columns, and its RoPE returns the key first.
        outputs = []
    inputs = _SLOTS.get(kernel, _as_asked)(query, kind)
    if kernel in ("ConcatD", "ReduceSum", "ReduceMax", "ReduceMean"):
        # The axis that the simulator passes counts its batch of one, so the batch stays.
        inputs, outputs = list(query.inputs), list(query.outputs)
    # A kernel that declares no attributes gets none.
    attrs = query.attrs if type(operator).attributes is not Operator.attributes else {}
    case = operator.complete(Case.of(kernel, inputs, outputs, attrs))
    _check_count(query, case)
    return case


def _check_count(query: Query, case: Case) -> None:
    asked = len(query.inputs[: query.compared])
    listed = len([spec for spec in case.inputs if spec.shape][: query.compared])
    # For these two kernels, the simulator rewrites a query of so many inputs to match a row of so many.
    rewritten = {"SwiGlu": (2, 1), "ReshapeAndCacheNdKernel": (4, 5)}.get(case.kernel_type)
    require(
        asked == listed or (asked, listed) == rewritten,
        f"the simulator compares {asked} inputs with the {listed} of a {case.kernel_type} row, which never match; "
        "set tc_input_count in the mapping",
    )


def _as_asked(query: Query, kind: DeviceKind) -> Slots:
    return [without_batch(spec) for spec in query.inputs]


def _elementwise(query: Query) -> Slots:
    """Only the output is matched. Operands of another dtype are converted by a kernel of their own."""
    require(query.inputs and query.outputs, "the simulator matches no row for scalars")
    output, axes = query.outputs[0], max(len(spec.shape) for spec in query.inputs)
    stripped = len(without_batch(output).shape) < axes
    inputs = (without_batch(spec) if stripped and len(spec.shape) == axes else spec for spec in query.inputs)
    return [replace(spec, dtype=output.dtype) for spec in inputs]


def _transposed(weight: TensorSpec) -> TensorSpec:
    require(len(weight.shape) == 2, f"the weight {weight} is not a matrix")
    return replace(weight, shape=weight.shape[::-1])


def _as_linear(x: TensorSpec, weight: TensorSpec) -> TensorSpec:
    """The weight as a linear layer stores it: (N, K)."""
    return _transposed(weight) if weight.shape[0] == x.shape[-1] else weight


def _matmul(query: Query, kind: DeviceKind) -> Slots:
    inputs = _as_asked(query, kind)
    at = 2 if len(inputs[0].shape) == 1 else 1
    require(len(inputs) > at, "a product needs two matrices")
    inputs[at] = _as_linear(inputs[at - 1], inputs[at])
    return inputs


def _quant_matmul(query: Query, kind: DeviceKind) -> Slots:
    x, weight, *scales = _matmul(query, kind)
    scale = TensorSpec(weight.shape[:1], "fp32")
    tiled = _transposed(weight).tiled() if weight.dtype == "int8" else weight
    slots = [x, tiled if kind == "npu" and tiled.format != "ND" else weight, scale]
    if any(spec.shape == (x.shape[0], 1) for spec in scales):
        slots += [HOLE, HOLE, TensorSpec(x.shape[:1], "fp32")]
    return slots


def _grouped(query: Query, kind: DeviceKind) -> Slots:
    experts = query.attrs.get("experts", 1)
    weights = range(experts, 2 * experts) if kind == "npu" else ()
    return [spec.tiled() if at in weights and spec.dtype == "int8" else spec for at, spec in enumerate(query.inputs)]


def _swiglu(query: Query, kind: DeviceKind) -> Slots:
    gate, *up = _as_asked(query, kind)
    require(up in ([], [gate]), "gate and up differ")
    return [replace(gate, shape=(*gate.shape[:-1], gate.shape[-1] * (1 + len(up))))]


def _rope(query: Query, kind: DeviceKind) -> Slots:
    """The simulator has (batch, heads, tokens, dim), with the key first."""
    pair = query.inputs[:2]
    require(len(pair) == 2 and all(len(spec.shape) == 4 for spec in pair), "it rotates a query and a key together")
    require(all(spec.shape[-1] == pair[0].shape[3] for spec in query.inputs), "it rotates whole heads")
    return [
        TensorSpec((b, tokens, heads, dim), spec.dtype) for spec in pair[::-1] for b, heads, tokens, dim in [spec.shape]
    ]


def _single_rope(query: Query, kind: DeviceKind) -> Slots:
    require(len(query.outputs) < 2, "it rotates one tensor")
    return [query.inputs[0]]


def _cache_write(query: Query, kind: DeviceKind) -> Slots:
    require(len(query.inputs) in (2, 4), "it takes a key, a value, a cache and slots")
    key, value, *rest = query.inputs
    require(len(key.shape) == len(value.shape) == 2, "the key and the value must be (tokens, width)")
    cache, positions = rest or (
        TensorSpec((-(-key.shape[0] // 128), 128, 1), key.dtype),
        TensorSpec(key.shape[:1], "int64"),
    )
    if len(cache.shape) == 3:  # Latent attention keeps both parts in one cache.
        caches = [TensorSpec((*cache.shape[:2], 1, part.shape[1]), cache.dtype) for part in (key, value)]
        return [key, value, *caches, positions]
    half = TensorSpec(cache.shape[1:], cache.dtype)
    return [
        *(TensorSpec((part.shape[0], 1, part.shape[1]), part.dtype) for part in (key, value)),
        half,
        half,
        positions,
    ]


def _gather(query: Query, kind: DeviceKind) -> Slots:
    source = without_batch(query.inputs[0])
    if len(query.inputs) > 1:
        index = query.inputs[1]
        return [source, TensorSpec(index.shape[1:], index.dtype) if index.shape[:-1] == (1,) else index]
    require(query.outputs and source.numel, "neither the index nor the output is known")
    return [source, TensorSpec((query.outputs[0].numel * source.shape[0] // source.numel,), "int64")]


def _unpermute(query: Query, kind: DeviceKind) -> Slots:
    require(query.compared == 1 or len(query.inputs) == 1, "only its first input can match; set tc_input_count to 1")
    copies = without_batch(query.inputs[0])
    return [copies, TensorSpec(copies.shape[:1], "int32")]


def _quantise(query: Query, kind: DeviceKind) -> Slots:
    """Adds vllm-ascend's scale and offset where the query allows, so that the row also answers MLA's searches."""
    x, *rest = _as_asked(query, kind)
    return [x, *[TensorSpec(x.shape[-1:], x.dtype)] * 2] if query.compared in (1, 3) else [x, *rest]


def _compared_only(query: Query, kind: DeviceKind) -> Slots:
    """For fused norms, whose scales may be left out, and for copies that also take indices."""
    return _as_asked(query, kind)[: query.compared]


_SLOTS: dict[str, Callable[[Query, DeviceKind], Slots]] = {
    **dict.fromkeys(["MatMulV2", "MatMulV3", "MatMulCommon"], _matmul),
    **dict.fromkeys(["BatchMatMulV2", "TransposeBatchMatMul"], lambda query, kind: list(query.inputs)),
    **dict.fromkeys(["GroupedMatmul", "GroupedMatmulSwigluQuant"], _grouped),
    **dict.fromkeys(["_triton_rope", "ApplyRotaryPosEmb"], _rope),
    **dict.fromkeys(["GatherV2", "GatherV3", "Index"], _gather),
    "AddRmsNormDynamicQuant": _compared_only,
    "AscendQuantV2": _quantise,
    "InterleaveRope": _single_rope,
    "MoeTokenUnpermute": _unpermute,
    "QuantBatchMatmulV3": _quant_matmul,
    "ReshapeAndCacheNdKernel": _cache_write,
    "SwiGlu": _swiglu,
    "TensorMove": _compared_only,
}


def _attention(query: Query, kernel: str) -> Case:
    """The cache is just large enough: the simulator does not match its size, and equal work then makes one case."""
    x, given = query.inputs[0], query.attrs
    (tokens, heads, dim), kv_lengths, size = x.shape, given["kv_lengths"], given["block_size"]
    blocks, kv_heads, rope = sum(math.ceil(n / size) for n in kv_lengths), given.get("kv_heads", 1), given.get("rope")
    attrs = {
        "actual_seq_lengths_values": list(itertools.accumulate(given["query_lengths"])),
        "actual_seq_lengths_kv_values": kv_lengths,
    }
    shapes: list[tuple[int, ...]]
    if given.get("topk"):
        shapes, attrs["topk"] = [x.shape, (blocks, size, 1, dim)], given["topk"]
    elif given.get("latent"):
        shapes = [(tokens, heads, 1, dim), *[(blocks, 1, size, dim)] * 2]
    elif rope:
        # A latent prefill attends to keys that it has just expanded, and not to the cache.
        shapes, attrs["kv_cache_mode"] = [x.shape, *[(sum(kv_lengths), kv_heads, dim)] * 2], "contiguous"
    else:
        # A first prefill too: the simulator passes a block table, and its later releases match only paged rows to that.
        shapes = [x.shape, *[(blocks, size, kv_heads * dim)] * 2]
    if rope and not given.get("topk"):
        shapes += [(*shape[:-1], rope) for shape in shapes[:2]]
    return Case.of(kernel, [TensorSpec(shape, x.dtype) for shape in shapes], (), attrs)
