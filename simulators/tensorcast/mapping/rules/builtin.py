"""The rules that ship with opledger, expanded for one stack."""

import copy
import re
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal

from pydantic import ConfigDict, NonNegativeFloat

from opledger.collectors.operators.catalogue import served_by_built_ins
from opledger.core.stack import Stack
from opledger.documents.strict_yaml import Document, OneOrMore, Schema

Entry = dict[str, Any]
# TensorCast's readers, by their commits in msmodeling. opledger runs the older one, and has only read the newer.
Reader = Literal["84fec85", "04861ff"]
OLDER: Reader = "84fec85"
NEWER: Reader = "04861ff"
Overheads = dict[Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all"], dict[int, NonNegativeFloat]]


class _Rule(Schema):
    model_config = ConfigDict(extra="allow")

    ops: OneOrMore[str]
    kernels: OneOrMore[str] = []
    parts: list[str] = []


class _RuleFile(Schema):
    written_for: str = ""
    extends: str = "base"
    settings: dict[str, Any] = {}
    dispatch_overhead_us: Overheads = {}
    views: list[str] = []
    unmapped: list[str] = []
    rules: list[_Rule] = []
    profiled: list[OneOrMore[str]] = []
    amended: dict[str, Entry] = {}
    alternates: dict[str, list[str]] = {}


@dataclass
class Rules:
    """`sources` names the layers, in the order in which they were applied."""

    sources: list[str] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    entries: dict[str, Entry] = field(default_factory=dict)
    dispatch_overhead_us: Overheads = field(default_factory=dict)


def builtin_rules(stack: Stack, reader: Reader = OLDER) -> Rules:
    """What the built-in declarations serve, then the base rules, then an Ascend stack's nearest overlay.

    For the newer reader, each of those files' `-newer` companion follows, where it has one.
    """
    names = [_nearest(stack)] if stack.kind == "npu" else ["base"]
    while names[0] != "base":
        names.insert(0, _files()[names[0]].extends)
    rules = Rules(entries={op: kernel_keys([kernel]) for op, kernel in _declared().items()})
    for name in names:
        apply_builtin(rules, name)
        if _files()[name].written_for == str(stack):
            rules.dispatch_overhead_us = copy.deepcopy(_files()[name].dispatch_overhead_us)
    if stack.kind == "npu" and _files()[names[-1]].written_for != str(stack):
        del rules.settings["op_plugin_version"]
    for name in (f"{name}-newer" for name in names):
        if reader == NEWER and name in _files():
            apply_builtin(rules, name)
    return rules


def apply_builtin(rules: Rules, name: str) -> None:
    """Lays one of the built-in rule files over `rules`."""
    file = copy.deepcopy(_files()[name])
    rules.sources.append(name)
    rules.settings = merged(rules.settings, file.settings)
    rules.entries |= {_overload(op): {"zero_cost": True} for op in file.views}
    rules.entries |= {f"profiling.{kernels[0]}": kernel_keys(kernels) for kernels in file.profiled}
    for rule in file.rules:
        composite = {"composite": True, "sub_kernels": rule.parts} if rule.parts else {}
        entry = kernel_keys(rule.kernels) | composite | (rule.model_extra or {})
        rules.entries |= {_overload(op): copy.deepcopy(entry) for op in rule.ops}
    for op, changes in ((_overload(op), changes) for op, changes in file.amended.items()):
        if op in rules.entries:
            rules.entries[op] = {
                key: value for key, value in (rules.entries[op] | changes).items() if value is not None
            }
    for op, kernels in file.alternates.items():
        rules.entries[_overload(op)].setdefault("alternate_kernel_types", []).extend(kernels)
    for op in file.unmapped:
        del rules.entries[_overload(op)]


def views() -> set[str]:
    """The operators that really cost nothing."""
    return {_overload(op) for op in _files()["base"].views}


def common_ops() -> set[str]:
    """The operators that every stack's rules map."""
    dropped = {_overload(op) for file in _files().values() for op in file.unmapped}
    ruled = {_overload(op) for rule in _files()["base"].rules for op in rule.ops}
    return views() | ((ruled | _declared().keys()) - dropped)


def shipped_entries() -> list[Entry]:
    """What every built-in rule and amendment sets, other than its kernels."""
    ruled = [rule.model_extra or {} for file in _files().values() for rule in file.rules]
    return ruled + [changes for file in _files().values() for changes in file.amended.values()]


def shipped_settings() -> list[dict[str, Any]]:
    return [file.settings for file in _files().values()]


def kernel_keys(kernels: list[str]) -> Entry:
    keys = {"kernel_type": kernels[0] if kernels else None, "alternate_kernel_types": kernels[1:]}
    return {key: value for key, value in keys.items() if value}


def merged(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    nested = (key for key in over if isinstance(over[key], dict) and isinstance(under.get(key), dict))
    return under | over | {key: merged(under[key], over[key]) for key in nested}


def _declared() -> dict[str, str]:
    return {_overload(op): kernel for op, kernel in served_by_built_ins().items()}


@cache
def _files() -> dict[str, _RuleFile]:
    return {path.stem: Document.read(path).validate(_RuleFile) for path in sorted(Path(__file__).parent.glob("*.yaml"))}


def _overload(op: str) -> str:
    return op if op.count(".") == 2 or op.startswith("profiling.") else f"{op}.default"


def _nearest(stack: Stack) -> str:
    """The overlay nearest to the stack in vLLM's version, then in CANN's. Of two equally near, the newer."""

    def number(version: str) -> int:
        major, minor, *_ = [*map(int, re.findall(r"\d+", version)), 0]
        return major * 1000 + minor

    def distance(name: str) -> list[int]:
        theirs = Stack.parse(_files()[name].written_for).versions
        shared = [component for component in ("vllm", "cann") if component in stack.versions]
        return [*(abs(number(stack.versions[part]) - number(theirs[part])) for part in shared), -number(theirs["vllm"])]

    return min((name for name, file in _files().items() if file.written_for), key=distance)
