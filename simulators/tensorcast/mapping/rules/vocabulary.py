"""The readers that a mapping can be for, and the query modes and keys of theirs that opledger knows."""

from collections.abc import Collection, Iterator, Mapping
from functools import cache
from typing import Any

from opledger.simulators.tensorcast.mapping.rules.builtin import (
    NEWER,
    OLDER,
    Entry,
    Reader,
    shipped_entries,
    shipped_settings,
)

# The key under which a mapping names its reader, and the one that lists the top-level keys of an adopted mapping that
# opledger passes on without knowing them.
READER, PASSED_ON = "reader", "passed_on"
POLICIES = ("latency_policy", "query_selection_policy", "interpolation_policy")
# The origins of the entries that come from the built-in rules.
BUILT_IN_ORIGINS = ("inherited", "observed")
# The query modes whose matching opledger has a model of.
MODELLED_MODES = ("elementwise", "attention_special", "moe_fused", "mtp_projection")
# The known mode of a kernel that is named within an entry, and the known values of `compute_subcategory`.
_INNER_MODE, _SUBCATEGORIES = "mlapo_preprocess", ("compute_scale", "quantized_matmul")
# The modes that the newer reader adds. opledger knows their names, but not which row each takes for a query.
NEWER_MODES = (
    *("attention_lightning_indexer", "grouped_moe", "moe_distribute", "scatter_nd_update_mla", "v4_cache"),
    *("v4_grouped_moe", "v4_physical"),
)
# Keys of entries that only the newer reader reads.
_NEWER_KEYS = {
    "expected_input_dtypes", "fixed_capacity_first_dim", "ignore_batch_dims", "match_dtype", "match_split_sizes",
    "moe_distribute_projection", "physical_projection", "prefer_same_group", "restore_packed_int4", "skip_base_exact",
    "slot_tensor_inputs", "varlen_encoder_alternate_kernel_types", "varlen_encoder_kernel_type",
}  # fmt: skip
# An operator that only the newer simulator has, and that each of its mappings lists.
_NEWER_OP = "tensor_cast.mla_kv_projection.default"
# Keys, at any depth, that are known although no built-in rule file spells them out.
_OTHER_KEYS = {
    "accepted_miss", "alternate_kernel_types", "attention_kernel_type", "composite", "dtype", "flatten_leading_dims",
    "kernel_type", "measured_as", "notes", "optional", "origin", "prefill_fia_q_includes_rope",
    "prefill_fia_split_context", "quant_mode", "sub_kernels", "zero_cost",
}  # fmt: skip
_TOP_LEVEL = {
    "version", "device", "cann_version", "pytorch_version", "op_plugin_version", "collection_date", "grid_shape",
    "communication_data_ref", "communication_fallback", "operator_mappings", "torch_npu_reference", *POLICIES,
}  # fmt: skip


def is_generated(mapping: Mapping[str, Any]) -> bool:
    """Whether opledger wrote the mapping."""
    provenance = mapping.get("provenance")
    return isinstance(provenance, dict) and provenance.get("generator") == "opledger"


def reader_of(mapping: Mapping[str, Any]) -> Reader:
    """The reader that a mapping names. Another writer's is for the newer one if it uses what only that one has."""
    if mapping.get(READER) in (OLDER, NEWER) or is_generated(mapping):
        return NEWER if mapping.get(READER) == NEWER else OLDER
    entries = mapping["operator_mappings"]
    newer = (entry.get("query_mode") in NEWER_MODES or entry.keys() & _NEWER_KEYS for entry in entries.values())
    return NEWER if _NEWER_OP in entries or any(newer) else OLDER


def unmodelled_mode(entry: Entry) -> str:
    """The entry's query mode, if opledger has no model of it."""
    mode = entry.get("query_mode")
    return "" if not mode or mode in MODELLED_MODES else str(mode)


def unknown_matching(entry: Entry) -> Iterator[str]:
    """In words, each query mode and subcategory that opledger has no model of, at any depth of an entry."""
    for part in _parts(entry):
        if (mode := unmodelled_mode(part)) and (part is entry or mode != _INNER_MODE):
            yield f"the query mode {mode}"
        if (subcategory := part.get("compute_subcategory")) and subcategory not in _SUBCATEGORIES:
            yield f"the subcategory {subcategory}"


def _parts(value: Any) -> Iterator[Entry]:
    """The dictionaries in a value, itself among them, other than its notes."""
    for item in value if isinstance(value, list) else ():
        yield from _parts(item)
    if isinstance(value, dict):
        yield value
        yield from _parts([inner for key, inner in value.items() if key != "notes"])


def mentions(value: Any, kernels: Collection[str]) -> bool:
    """Whether one of the kernels is a key or a value at any depth, outside notes. Any key may name a table."""
    if isinstance(value, dict):
        return any(key in kernels or mentions(inner, kernels) for key, inner in value.items() if key != "notes")
    return any(mentions(item, kernels) for item in value) if isinstance(value, list) else value in kernels


def unknown_keys(value: Any, path: str = "") -> Iterator[str]:
    """The dotted path of each unknown key in an entry, or in a policy's rule for one kernel."""
    for item in value if isinstance(value, list) else ():
        yield from unknown_keys(item, path)
    for key, inner in value.items() if isinstance(value, dict) else ():
        # Numbers are the ranks under `kernel_types_by_input_rank`.
        if key not in known_keys() and not str(key).isdigit():
            yield f"{path}{key}"
        elif key != "notes":
            yield from unknown_keys(inner, f"{path}{key}.")


def unknown_top_level(mapping: Mapping[str, Any]) -> list[str]:
    if is_generated(mapping):
        return [key for key in mapping.get(PASSED_ON) or () if key in mapping]
    return [key for key in mapping if key not in _TOP_LEVEL and (key != READER or mapping[key] not in (OLDER, NEWER))]


@cache
def known_keys() -> frozenset[str]:
    """The keys that an entry or a policy's rule may have at any depth. Those of the built-in rules are among them."""
    policies = (settings.get(policy, {}) for settings in shipped_settings() for policy in POLICIES)
    rules = [rule for policy in policies for rule in policy.get("kernel_overrides", {}).values()]
    return frozenset({*_keys([*shipped_entries(), *rules]), *_NEWER_KEYS, *_OTHER_KEYS})


def _keys(value: Any) -> Iterator[str]:
    for item in value if isinstance(value, list) else ():
        yield from _keys(item)
    for key, inner in value.items() if isinstance(value, dict) else ():
        yield from (str(key), *_keys(inner))
