"""The searches that the simulator makes for one call, following its entry in the mapping."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from opledger.core.case import Case
from opledger.core.collective import OPS, TABLE_DTYPES, Collective, is_collective
from opledger.core.tensors import DTYPES, FLOATS, TensorSpec, dtype_name
from opledger.core.topology import tier_of
from opledger.simulators.tensorcast.mapping.generate import kernels_of
from opledger.simulators.tensorcast.traces.calls import Call, Query, Unanswerable, Unreadable, tensors_in, without_batch
from opledger.simulators.tensorcast.traces.families import translated
from opledger.simulators.tensorcast.traces.latent import DECOMPOSERS, attention_query
from opledger.simulators.tensorcast.traces.recorded import recorded_search

Entry = Mapping[str, Any]
Search = Query | Collective


def searches_of(call: Call, entry: Entry, grid: Sequence[int]) -> list[Search]:
    """Tries the entry's keys in the simulator's order. An operator that is mapped as free has no searches."""
    mode = entry.get("query_mode")
    special = entry.get("composite") or entry.get("category") == "communication" or mode
    if not special and (entry.get("zero_cost") or entry.get("accepted_miss")):
        return []
    if call.asked:
        return [recorded_search(call.asked, entry)]
    if entry.get("composite"):
        return list(DECOMPOSERS[call.name](call, entry)) if call.name in DECOMPOSERS else _composite(call, entry, grid)
    if not entry.get("kernel_type"):
        raise Unanswerable("its entry in the mapping names no kernel")
    kernels = tuple(kernels_of(dict(entry)))
    # What the profiler saw comes first in an observed entry, before the kernel that is measured.
    if query := translated(call, kernels if entry.get("origin") == "observed" else kernels[:1]):
        return [query]
    if entry.get("category") == "communication":
        x = call.arg(0, TensorSpec)
        parts = len(call.arg(-1, tuple)) if call.name == "reduce_scatter" else 1
        return [_collective(kernels[0], x.dtype, x.nbytes // max(parts, 1), call, grid)]
    if mode == "attention_special":
        return [_attention(call, kernels)]
    if mode == "moe_fused":
        return _fused_experts(call, entry, grid)
    if mode == "elementwise":
        return [Query(kernels[:1], call.inputs, call.outputs, mode="elementwise")]
    inputs = _sharded(call, entry.get("tp_linear_projection"))
    axes = len(inputs[0].shape) if inputs else 0
    by_axes = entry.get("kernel_types_by_input_rank", {})
    kernels = tuple(dict.fromkeys([*by_axes.get(axes, by_axes.get(str(axes), ())), *kernels]))
    outputs = call.outputs if inputs == call.inputs else ()
    attrs = _scalars(call)
    if kernels[0] == "FusedMoE":
        if not call.routing:
            raise Unanswerable("the trace does not show how many experts there are, and how many each token has")
        # That kernel is the whole layer, and its output is not this call's.
        attrs, outputs = attrs | dict(zip(("pool", "top_k"), call.routing, strict=True)), ()
    return [Query(kernels, inputs, outputs, entry.get("tc_input_count"), attrs=attrs)]


def under_sequence_parallelism(case: Case, entry: Entry) -> list[Case]:
    """The collective that the simulator looks up in place of `case` with that setting, which a trace does not show."""
    variant = entry.get("runtime_comm_variants", {}).get("sequence_parallel", {})
    source, target = variant.get("source_kernel_type"), variant.get("kernel_type")
    if case.kernel_type != source or source not in OPS or target not in OPS:
        return []
    whole = Collective.from_case(case)
    parts = whole.num_devices if variant.get("message_bytes_mode") == "per_rank_output" else 1
    if whole.count % parts or whole.count // parts < whole.num_devices:
        return []
    return [replace(whole, op=OPS[target], message_bytes=whole.message_bytes // parts).case]


def _scalars(call: Call) -> dict[str, Any]:
    """What shapes alone leave open."""
    if call.name.startswith("grouped_matmul"):
        return {"experts": len(call.arg(0, tuple))}
    if call.name in ("sum", "amax", "mean"):
        if [type(axis) for axis in call.arg(1, tuple)] != [int]:
            raise Unanswerable("only a reduction along one axis can be measured")
        return {"axis": call.args[1][0]}
    if call.name == "argmax" and call.args[1:2] not in ((-1,), (len(call.arg(0, TensorSpec).shape) - 1,)):
        raise Unanswerable("only an argmax along the last axis can be measured")
    if call.name == "cat":
        return {"axis": call.arg(1, int) if len(call.args) > 1 else 0}
    if call.name == "index":
        indices = call.arg(1, tuple)
        skipped = call.arg(0, TensorSpec).shape[: len(indices) - 1]
        if len(tensors_in(indices)) != 1 or any(size != 1 for size in skipped):
            raise Unanswerable("only indexing along the first axis, with one index, can be measured")
    return {}


def _sharded(call: Call, rule: Entry | None) -> tuple[TensorSpec, ...]:
    """The inputs after `tp_linear_projection`, which divides a listed size by the tensor-parallel size."""
    if not rule:
        return call.inputs
    (rows, depth), (_, width) = call.shape(0, 2), call.shape(1, 2)
    splits_input = rule.get("shard_axis") == "input"
    size, ranks = depth if splits_input else width, call.tensor_parallel
    if size not in rule.get("logical_global_dims", ()):
        return call.inputs
    if not ranks or size % ranks:
        raise Unanswerable(f"tp_linear_projection needs one tensor-parallel size that divides {size}")
    depth, width = (depth // ranks, width) if splits_input else (depth, width // ranks)
    x, weight, *rest = call.inputs
    return (replace(x, shape=(rows, depth)), replace(weight, shape=(depth, width)), *rest)


def _collective(kernel: str, dtype: str, message_bytes: int, call: Call, grid: Sequence[int]) -> Collective:
    group = call.arg(-1, tuple)
    if kernel not in OPS:
        raise Unanswerable(f"{kernel} is not one of the collectives {', '.join(OPS)}")
    if not group or not all(type(rank) is int for rank in group):
        raise Unanswerable("its last argument is not a group of ranks")
    if dtype not in DTYPES:
        raise Unanswerable(f"the simulator's size for {dtype} is unknown")
    try:
        tier = tier_of(group, grid)
    except ValueError as error:
        raise Unanswerable(f"its group of {len(group)} ranks is wider than the device: {error}") from None
    # The simulator matches bytes and ignores the dtype.
    if dtype not in TABLE_DTYPES:
        dtype = "int8" if message_bytes % 4 else "fp32"
    return Collective(OPS[kernel], dtype, message_bytes, len(group), tier)


def _composite(call: Call, entry: Entry, grid: Sequence[int]) -> list[Search]:
    """One of the compute kernels, and every collective over the product's output."""
    parts = entry.get("sub_kernels", ())
    kernels = tuple(kernel for kernel in parts if not is_collective(kernel))
    if not kernels:
        raise Unanswerable("it is a composite without a compute kernel among its sub_kernels")
    searches: list[Search] = [Query(kernels, call.inputs, call.outputs, entry.get("tc_input_count"))]
    for kernel in filter(is_collective, parts):
        dtype = call.arg(0, TensorSpec).dtype
        output = TensorSpec((call.shape(0, 2)[0], call.shape(1, 2)[1]), "fp32" if dtype == "fp32" else "bf16")
        searches.append(_collective(kernel, output.dtype, output.nbytes, call, grid))
    return searches


def _attention(call: Call, kernels: tuple[str, ...]) -> Query:
    if len(call.args) < 8 or call.args[6] is None:
        raise Unreadable("it takes only attention that has sequence lengths")
    query, key = call.arg(0, TensorSpec), call.arg(1, TensorSpec)
    if key.dtype != query.dtype or query.dtype not in FLOATS:
        raise Unanswerable(
            f"no kernel of the catalogue attends with a {query.dtype} query to a {key.dtype} paged cache"
        )
    _, block_size, kv_heads, dim = call.shape(1, 4)
    tokens, requests = call.shape(0, 3 if len(query.shape) == 3 else 2)[0], call.shape(4, 2)[0]
    shape = (tokens, query.numel // tokens // dim, dim)
    lengths = call.lengths(7, requests), call.lengths(6, requests)
    return attention_query(kernels, TensorSpec(shape, query.dtype), *lengths, kv_heads=kv_heads, block_size=block_size)


def _fused_experts(call: Call, entry: Entry, grid: Sequence[int]) -> list[Search]:
    x, choices = (without_batch(call.arg(index, TensorSpec)) for index in (0, 1))
    weights = (tensors_in(call.arg(index, tuple)) for index in (2, 4 if call.name == "dispatch_ffn_combine" else 7))
    stacked = [TensorSpec((len(each), *each[0].shape), each[0].dtype) for each in weights if each]
    attrs = {"ep_size": len(call.arg(-1, tuple))}
    inputs = (x, *stacked, TensorSpec(choices.shape, "int32"))
    searches: list[Search] = [Query((entry["kernel_type"],), inputs, mode="row", attrs=attrs)]
    embedded = entry.get("embedded_compute") or []
    for part in embedded if isinstance(embedded, list) else [embedded]:
        kernels, projection = (part.get("kernel_type", ""),), part.get("input_projection")
        if projection == "routing_weight_cast":
            shape, dtype = call.args[1].shape, dtype_name(part.get("output_dtype", ""))
            searches.append(Query(kernels, (TensorSpec(shape, x.dtype),), (TensorSpec(shape, dtype),), mode="row"))
        elif projection == "residual_norm_from_activation" and (x == call.args[0] or part.get("flatten_leading_dims")):
            weight = TensorSpec(x.shape[-1:], x.dtype)
            searches.append(Query(kernels, (x, x, weight, weight), compared=4))
    if exchange := entry.get("embedded_communication"):
        routed = x.nbytes * sum(choices.shape[1:][-1:] or [1])
        searches.append(_collective(exchange.get("kernel_type", ""), x.dtype, routed, call, grid))
    return searches
