"""What a mapping must hold before it is published, and what its users should know about it."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from opledger.core.finding import Finding
from opledger.simulators.tensorcast.mapping.generate import kernels_of, queried_entries
from opledger.simulators.tensorcast.mapping.readers import unknown_findings
from opledger.simulators.tensorcast.mapping.rules.builtin import NEWER, OLDER, common_ops, views
from opledger.simulators.tensorcast.mapping.rules.contract import CACHE_KERNEL, CONTRACT_OPS, entry_faults
from opledger.simulators.tensorcast.mapping.rules.vocabulary import is_generated, reader_of


def contract_findings(mapping: Mapping[str, Any], place: str) -> Iterator[Finding]:
    """A generated mapping must hold the whole contract. Another is judged on the entries that it has."""
    entries = mapping["operator_mappings"]
    generated = is_generated(mapping)
    for op in CONTRACT_OPS:
        for fault in entry_faults(op, entries[op]) if op in entries else ["is missing"] * generated:
            yield Finding("mapping-contract", "error", f"{op} {fault}", place)
    if generated:
        reference = (mapping.get("torch_npu_reference") or {}).get(CACHE_KERNEL, {})
        api, aclnn = "torch_npu.npu_kv_rmsnorm_rope_cache", [f"aclnn{CACHE_KERNEL}", f"aclnn{CACHE_KERNEL}V2"]
        if reference.get("microbench_api") != api or not set(aclnn) <= set(reference.get("aclnn") or ()):
            message = f"torch_npu_reference.{CACHE_KERNEL} needs microbench_api {api} and aclnn {aclnn}"
            yield Finding("mapping-contract", "error", message, place)


def coverage_findings(mapping: Mapping[str, Any], tables: Collection[str], place: str) -> Iterator[Finding]:
    """`tables` names the kernels that have rows."""
    yield from unknown_findings(mapping, place)
    if mapping.get("answers_ranges") and reader_of(mapping) == NEWER:
        message = (
            f"is for TensorCast {NEWER}, which cannot read the copies that answer attention, RoPE and experts between "
            "measured sizes, nor at any size those of delta-rule attention, of DeepSeek-V4, and of norms and "
            f"arithmetic whose shapes it would mix up; `reader: {OLDER}` in the stack's overrides.yaml publishes them "
            "for the older one"
        )
        yield Finding("reader", "warning", message, place)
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
