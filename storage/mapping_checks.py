"""What a mapping must hold before it is published, and what its users should know about it."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from opledger.core.finding import Finding
from opledger.storage.mapping import kernels_of, queried_entries
from opledger.storage.rules.builtin import Entry, common_ops, views

_FUSED = "tensor_cast.matmul_all_reduce.default"
_FUSED_QUANTISED = tuple(
    f"tensor_cast.{linear}_all_reduce.default"
    for linear in ("static_quant_linear", "static_quant_linear_int4", "fp8_linear", "mxfp4_linear")
)
_CACHE_WRITE, _MLAPO = "tensor_cast.kv_rmsnorm_rope_cache.default", "tensor_cast.mlapo.default"
_CACHE_KERNEL = "KvRmsNormRopeCache"
CONTRACT_OPS = (_FUSED, *_FUSED_QUANTISED, _CACHE_WRITE, _MLAPO)


def entry_faults(op: str, entry: Entry) -> list[str]:
    """How an entry breaks what the simulator's compile passes rely on."""
    parts = entry.get("sub_kernels", [])
    composite = {"needs `composite: true`": bool(entry.get("composite"))}
    reduces = {"needs hcom_allReduce_ in sub_kernels": "hcom_allReduce_" in parts}
    demands: dict[str, bool] = {}
    if op == _FUSED:
        demands = composite | reduces
        demands["needs a MatMul kernel in sub_kernels"] = any(part.startswith("MatMul") for part in parts)
        demands["must not set tc_input_count"] = "tc_input_count" not in entry
    elif op in _FUSED_QUANTISED:
        demands = composite | reduces
        demands["needs QuantBatchMatmulV3 in sub_kernels"] = "QuantBatchMatmulV3" in parts
        demands["needs `tc_input_count: 2`"] = entry.get("tc_input_count") == 2
    elif op == _CACHE_WRITE:
        demands = {f"needs `kernel_type: {_CACHE_KERNEL}`": entry.get("kernel_type") == _CACHE_KERNEL}
    elif op == _MLAPO:
        named = _CACHE_KERNEL in parts or (not parts and bool(entry.get("decomposer")))
        demands = composite | {f"needs {_CACHE_KERNEL} in sub_kernels": named}
    return [message for message, met in demands.items() if not met]


def contract_findings(mapping: Mapping[str, Any], place: str) -> Iterator[Finding]:
    """A generated mapping must hold the whole contract. Another is judged on the entries that it has."""
    entries = mapping["operator_mappings"]
    provenance = mapping.get("provenance")
    generated = isinstance(provenance, dict) and provenance.get("generator") == "opledger"
    for op in CONTRACT_OPS:
        for fault in entry_faults(op, entries[op]) if op in entries else ["is missing"] * generated:
            yield Finding("mapping-contract", "error", f"{op} {fault}", place)
    if generated:
        reference = (mapping.get("torch_npu_reference") or {}).get(_CACHE_KERNEL, {})
        api, aclnn = "torch_npu.npu_kv_rmsnorm_rope_cache", [f"aclnn{_CACHE_KERNEL}", f"aclnn{_CACHE_KERNEL}V2"]
        if reference.get("microbench_api") != api or not set(aclnn) <= set(reference.get("aclnn") or ()):
            message = f"torch_npu_reference.{_CACHE_KERNEL} needs microbench_api {api} and aclnn {aclnn}"
            yield Finding("mapping-contract", "error", message, place)


def coverage_findings(mapping: Mapping[str, Any], tables: Collection[str], place: str) -> Iterator[Finding]:
    """`tables` names the kernels that have rows."""
    named = (kernels_of(entry) for entry in queried_entries(mapping).values())
    empty = sorted({kernels[0] for kernels in named if kernels and not any(kernel in tables for kernel in kernels)})
    if empty:
        message = f"{len(empty)} mapped kernels have no data, so the simulator estimates them: {', '.join(empty)}"
        yield Finding("no-data", "info", message, place)
    if absent := sorted(common_ops() - mapping["operator_mappings"].keys()):
        message = f"{len(absent)} operators have no entry, so the simulator estimates them: {', '.join(absent)}"
        yield Finding("unmapped", "info", message, place)
    free = (
        op for op, entry in mapping["operator_mappings"].items() if entry.get("zero_cost") or entry.get("accepted_miss")
    )
    if working := sorted(op for op in set(free) - views() if not op.startswith("profiling.")):
        message = f"{len(working)} operators do real work but count as 0 us: {', '.join(working)}"
        yield Finding("zero-cost", "info", message, place)
