"""The entries that the simulator's compile passes rely on."""

from opledger.simulators.tensorcast.mapping.rules.builtin import Entry
from opledger.simulators.tensorcast.mapping.rules.vocabulary import unmodelled_mode

_FUSED = "tensor_cast.matmul_all_reduce.default"
_FUSED_QUANTISED = tuple(
    f"tensor_cast.{linear}_all_reduce.default"
    for linear in ("static_quant_linear", "static_quant_linear_int4", "fp8_linear", "mxfp4_linear")
)
_CACHE_WRITE, _MLAPO = "tensor_cast.kv_rmsnorm_rope_cache.default", "tensor_cast.mlapo.default"
CACHE_KERNEL = "KvRmsNormRopeCache"
CONTRACT_OPS = (_FUSED, *_FUSED_QUANTISED, _CACHE_WRITE, _MLAPO)


def entry_faults(op: str, entry: Entry) -> list[str]:
    """How an entry breaks the contract. One with an unknown query mode is for a simulator with another contract."""
    if unmodelled_mode(entry):
        return []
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
        demands = {f"needs `kernel_type: {CACHE_KERNEL}`": entry.get("kernel_type") == CACHE_KERNEL}
    elif op == _MLAPO:
        named = CACHE_KERNEL in parts or (not parts and bool(entry.get("decomposer")))
        demands = composite | {f"needs {CACHE_KERNEL} in sub_kernels": named}
    return [message for message, met in demands.items() if not met]
