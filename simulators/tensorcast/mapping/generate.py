"""Generating a stack's op_mapping.yaml from its rules and from what the profiler saw."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from opledger.core.collective import KERNEL_TYPES, is_collective
from opledger.core.hardware import grid_of
from opledger.core.stack import Stack
from opledger.simulators.tensorcast.mapping.rules.builtin import OLDER, Entry, Rules, builtin_rules, kernel_keys
from opledger.simulators.tensorcast.mapping.rules.contract import entry_faults
from opledger.simulators.tensorcast.mapping.rules.user import apply_user_rules, chosen_reader
from opledger.simulators.tensorcast.mapping.rules.vocabulary import READER

FILE_NAME = "op_mapping.yaml"
# The built-in rule files for a stack that is measured through an engine, each with the kernel that it needs from it.
ENGINE_RULES = {"engine": "FusedInferAttentionScore", "engine-experts": "FusedMoE"}
# Kernels that a profiler names alike for a prompt and for a decode, so that their tables cannot take either's rows.
_OF_BOTH_PHASES = {"CausalConv1d"}

# For each kernel type, its entry under `torch_npu_reference`.
References = Mapping[str, dict[str, Any]]


@dataclass(frozen=True)
class ObservedKernels:
    """What the ledger says about a stack. `kernels` have good values, and `launched` counts what each really ran as."""

    grid: tuple[int, ...] = ()
    communication_library: str = ""
    collection_date: str | None = None
    kernels: frozenset[str] = frozenset()
    launched: Mapping[str, Counter[str]] = field(default_factory=dict)
    provenance: Mapping[str, Any] = field(default_factory=dict)
    # The kernels whose rows were measured through an engine.
    by_engine: frozenset[str] = frozenset()


def reference(api: str, aclnn: tuple[str, ...] = ()) -> dict[str, Any]:
    return {"apis": [{"name": api}], "aclnn": list(aclnn), "microbench_api": api}


def mapping_for(
    stack: Stack,
    user_rules: Path | None = None,
    references: References | None = None,
    evidence: ObservedKernels | None = None,
    ranges: bool = False,
) -> dict[str, Any]:
    """With `ranges`, the stack's rules count as those of one that answers ranges, whatever its files say."""
    evidence = evidence or ObservedKernels()
    reader = chosen_reader(user_rules) if user_rules else OLDER
    rules = builtin_rules(stack, reader)
    _follow_evidence(rules, evidence.launched)
    if user_rules:
        engine_rules = [name for name, kernel in ENGINE_RULES.items() if kernel in evidence.by_engine]
        apply_user_rules(rules, user_rules, evidence.kernels, ranges, engine_rules)
    library = evidence.communication_library or stack.communication_library
    if evidence.by_engine or "engine_overhead" in rules.settings:
        # An engine has a communicator of its own, whose times no other stack may share.
        library += f"+{stack.version}"
    if rules.dispatch_overhead_us:
        # Stacks with one communication library share its tables, so calibrated ones need a directory of their own.
        library += _calibrated(stack)
    collectives = {kernel: reference(f"torch.distributed.{op}") for op, kernel in KERNEL_TYPES.items()}
    versions = stack.versions
    header = {
        "version": versions.get("vllm", stack.version),
        "device": stack.device,
        "cann_version": versions.get("cann"),
        "pytorch_version": versions.get("torch"),
        "op_plugin_version": rules.settings.pop("op_plugin_version", None),
        "collection_date": evidence.collection_date,
        "grid_shape": list(grid_of(stack.device, evidence.grid)),
        "communication_data_ref": f"../../{library}/",
        READER: reader,
    }
    provenance = {"generator": "opledger", "stack": str(stack), "rules": rules.sources, **evidence.provenance}
    if stack.kind != "npu":
        provenance["kernel_names"] = "Ascend's, because the simulator's matching rules are keyed on them"
    calibration = {"dispatch_overhead_us": rules.dispatch_overhead_us} if rules.dispatch_overhead_us else {}
    known = rules.settings.pop("torch_npu_reference", {})
    body = {
        "provenance": provenance,
        "operator_mappings": dict(sorted(rules.entries.items())),
        "torch_npu_reference": dict(sorted((collectives | known | dict(references or {})).items())),
    }
    # A key that is passed on must not replace one of the header's.
    return header | rules.settings | header | calibration | body


def _calibrated(stack: Stack) -> str:
    return f"+{stack.framework}_{stack.version}"


def library_of(stack: Stack, mapping: Mapping[str, Any]) -> str:
    """The name of a stack's communication library. Stacks of one device that have the same share their collectives."""
    directory = re.sub(r"\+(grid|cluster|kept|matched)_.*", "", mapping["communication_data_ref"])
    return directory.rstrip("/").removesuffix(_calibrated(stack))


def render(mapping: Mapping[str, Any]) -> str:
    stack = Stack.parse(mapping["provenance"]["stack"])
    lines = [f"Generated by opledger for {stack}.", f"To change it, write STORE/rules/{stack}/overrides.yaml."]
    if stack.kind != "npu":
        lines.append(f"The kernel names are Ascend's, which the simulator needs. The times are {stack.device}'s own.")
    text = yaml.dump(mapping, Dumper=_Dumper, sort_keys=False, default_flow_style=None, width=120, allow_unicode=True)
    return "".join(f"# {line}\n" for line in lines) + text


def for_json(value: Any) -> Any:
    """A mapping with text in place of what JSON lacks, such as a date or an infinity under an adopted key."""
    if isinstance(value, dict):
        return {for_json(key): for_json(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(for_json, value))
    finite = isinstance(value, float) and math.isfinite(value)
    return value if finite or isinstance(value, str | int | None) else str(value)


class _Dumper(yaml.CSafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def kernels_of(entry: Entry) -> list[str]:
    """The tables that an entry names, in the order in which the simulator tries them."""
    named = [entry.get("kernel_type"), *entry.get("alternate_kernel_types", ()), *entry.get("sub_kernels", ())]
    return [kernel for kernel in named if kernel]


def queried_entries(mapping: Mapping[str, Any]) -> dict[str, Entry]:
    """The entries for which the simulator opens a table."""
    entries = mapping["operator_mappings"].items()
    return {op: entry for op, entry in entries if not op.startswith("profiling.") and not entry.get("zero_cost")}


def _follow_evidence(rules: Rules, launched: Mapping[str, Counter[str]]) -> None:
    """Puts the kernels that really ran first, most frequent first. The inherited ones stay behind them."""
    queried = queried_entries({"operator_mappings": rules.entries})
    taken = _OF_BOTH_PHASES | {kernel for entry in queried.values() for kernel in kernels_of(entry)}
    for entry in rules.entries.values():
        entry["origin"] = "inherited"
    for op, entry in queried.items():
        inherited = kernels_of(entry)
        if not inherited or is_collective(inherited[0]) or inherited[0] not in launched:
            continue
        counts = launched[inherited[0]]
        # A kernel that answers other operators cannot take these rows: a product lowered to Mul is no Mul row.
        usable = [kernel for kernel in counts if kernel in inherited or kernel not in taken]
        observed = sorted(usable, key=lambda kernel: (-counts[kernel], kernel))
        kernels = list(dict.fromkeys([*observed, *inherited]))
        if entry_faults(op, entry | kernel_keys(kernels)):
            # The contract fixes this entry's first kernel, so a new name can only follow it.
            kernels = list(dict.fromkeys([*inherited, *observed]))
        entry |= {"sub_kernels": kernels} if entry.get("composite") else kernel_keys(kernels)
        entry["origin"] = "observed" if observed else "inherited"
