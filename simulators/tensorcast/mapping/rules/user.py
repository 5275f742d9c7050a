"""A store's own rules for a stack: entries adopted from an existing database, then the user's overrides."""

import difflib
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import AfterValidator, ConfigDict, PositiveInt

from opledger.core.finding import Finding
from opledger.core.stack import is_safe_name
from opledger.documents.strict_yaml import Document, Schema, suggest
from opledger.simulators.tensorcast.mapping.rules.builtin import OLDER, Overheads, Reader, Rules, apply_builtin, merged
from opledger.simulators.tensorcast.mapping.rules.vocabulary import (
    MODELLED_MODES,
    NEWER_MODES,
    PASSED_ON,
    POLICIES,
    known_keys,
    unknown_keys,
)
from opledger.storage.files import replacing

ADOPTED, OVERRIDES, PLUGINS = "adopted.yaml", "overrides.yaml", "plugins.yaml"
# This file's presence says that the stack answers ranges, so that the built-in rules of that name apply.
RANGES = "ranges.yaml"
# How alike an unknown word must be to a known one to count as its misspelling.
_MISSPELT = 0.85


def _table_name(name: str) -> str:
    if not is_safe_name(name):
        raise ValueError(f"{name!r} cannot name a table; use letters, digits and _")
    return name


_Kernel = Annotated[str, AfterValidator(_table_name)]


class _Open(Schema):
    """The simulator knows more keys than opledger reads, so others are let through."""

    model_config = ConfigDict(extra="allow", strict=True)


class Policy(_Open):
    kernel_overrides: dict[str, dict[str, Any]] = {}


class MappingEntry(_Open):
    kernel_type: _Kernel | None = None
    alternate_kernel_types: list[_Kernel] = []
    sub_kernels: list[_Kernel] = []
    tc_input_count: PositiveInt | None = None
    query_mode: str | None = None
    composite: bool = False
    zero_cost: bool = False
    accepted_miss: str | bool = False
    category: str | None = None
    measured_as: "MappingEntry | None" = None


class _UserRules(Schema):
    operator_mappings: dict[str, MappingEntry | None] = {}
    torch_npu_reference: dict[str, dict[str, Any]] = {}
    notes: dict[str, Any] = {}
    latency_policy: Policy = Policy()
    query_selection_policy: Policy = Policy()
    interpolation_policy: Policy = Policy()
    dispatch_overhead_us: Overheads | None = None
    adopted_from: str | None = None
    engine_overhead: dict[str, Any] | None = None
    reader: Reader | None = None
    # Top-level keys of the mapping that opledger does not know.
    passed_on: dict[str, Any] = {}


def chosen_reader(directory: Path, adopted: Reader | None = None) -> Reader:
    """The reader that the user names, or else the one that the adopted database is for, or else the older one."""

    def named_in(name: str) -> Reader | None:
        return Document.read(directory / name).validate(_UserRules).reader if (directory / name).exists() else None

    return named_in(OVERRIDES) or adopted or named_in(ADOPTED) or OLDER


def apply_user_rules(
    rules: Rules, directory: Path, measured: Collection[str], ranges: bool = False, engine_rules: Sequence[str] = ()
) -> None:
    """An entry replaces the whole entry beneath it, and `null` removes one.

    A plugin's entry replaces one only once its kernel is among the `measured`: a failure must not cost a good answer.
    """
    for name, origin in ((ADOPTED, "adopted"), (PLUGINS, "plugin"), (OVERRIDES, "override")):
        # The rules for ranges and engines amend an adopted database's entries too, and yield to plugins and the user.
        if name == PLUGINS:
            for layer in [*["ranges"] * (ranges or (directory / RANGES).exists()), *engine_rules]:
                apply_builtin(rules, layer)
        if not (directory / name).exists():
            continue
        document = Document.read(directory / name)
        file = document.validate(_UserRules)
        rules.sources.append(name)
        for op, entry in file.operator_mappings.items():
            if name == OVERRIDES:
                _check_override(document, op, entry, rules)
            if entry is None:
                rules.entries.pop(op, None)
            elif name != PLUGINS or op not in rules.entries or entry.kernel_type in measured:
                rules.entries[op] = document.data["operator_mappings"][op] | {"origin": origin}
        if name == OVERRIDES:
            _check_policies(document)
        for op in file.notes.keys() & rules.entries.keys():
            rules.entries[op]["notes"] = file.notes[op]
        copied = {*POLICIES, "torch_npu_reference", "adopted_from", "engine_overhead"}
        settings = file.model_dump(include=copied, exclude_unset=True)
        # An adopted database keeps its own policies whole: mixing in ours could change its answers.
        rules.settings = rules.settings | settings if name == ADOPTED else merged(rules.settings, settings)
        if file.passed_on:
            keys = [*rules.settings.get(PASSED_ON, ()), *file.passed_on]
            rules.settings |= file.passed_on | {PASSED_ON: list(dict.fromkeys(keys))}
        if file.dispatch_overhead_us is not None:
            rules.dispatch_overhead_us = file.dispatch_overhead_us


def _check_override(document: Document, op: str, entry: MappingEntry | None, rules: Rules) -> None:
    """Refuses the slips that the simulator would pass over in silence."""
    key = ["operator_mappings", op]
    if op not in rules.entries and (entry is None or (op.count(".") != 2 and not op.startswith("profiling."))):
        overloads = [name for name in rules.entries if name.startswith(f"{op}.")]
        close = overloads[:1] or difflib.get_close_matches(op, rules.entries, n=1)
        fault = "is not mapped, so it cannot be removed" if entry is None else "is not namespace.operator.overload"
        raise document.error(key, fault + "".join(f"; did you mean {name}?" for name in close))
    if entry is None:
        return
    _check_keys(document, key, document.data["operator_mappings"][op])
    modes = (*MODELLED_MODES, *NEWER_MODES)
    if entry.query_mode and entry.query_mode not in modes and _misspelt(entry.query_mode, modes):
        raise document.error([*key, "query_mode"], f"unknown mode; {suggest(entry.query_mode, modes)}")
    if not (entry.kernel_type or entry.composite or entry.zero_cost or entry.accepted_miss):
        needs = "kernel_type, composite, zero_cost or accepted_miss"
        raise document.error(key, f"replaces the whole entry, so it needs {needs}")


def _check_policies(document: Document) -> None:
    _require_plain(document, [PASSED_ON], document.data.get(PASSED_ON))
    for name, policy in ((name, document.data.get(name, {})) for name in POLICIES):
        for key in policy.keys() - Policy.model_fields.keys():
            _require_plain(document, [name, key], policy[key])
            if _misspelt(key, Policy.model_fields):
                raise document.error([name, key], f"unknown key; {suggest(key, Policy.model_fields)}")
        for kernel, rule in policy.get("kernel_overrides", {}).items():
            _check_keys(document, [name, "kernel_overrides", kernel], rule)


def _check_keys(document: Document, key: list[str], content: Mapping[str, Any]) -> None:
    """Refuses a key that is nearly a known one. Any other may be a newer simulator's, and is only warned of."""
    _require_plain(document, key, content)
    for path in (dotted.split(".") for dotted in unknown_keys(content)):
        if _misspelt(path[-1], known_keys()):
            raise document.error([*key, *path], f"unknown key; {suggest(path[-1], known_keys())}")


def _require_plain(document: Document, key: list[str], content: Any) -> None:
    try:
        json.dumps(content, allow_nan=False)
    except (TypeError, ValueError):
        raise document.error(key, "may hold only text, finite numbers, lists and keys; put a date in quotes") from None


def _misspelt(word: str, known: Collection[str]) -> bool:
    """A known word with another appended, as in `elementwise_v2`, is how the simulator names something new."""
    extends = any(word.startswith(f"{each}_") for each in known)
    return not extends and bool(difflib.get_close_matches(word.lower(), known, cutoff=_MISSPELT))


def stray_files(rules: Path, others: Sequence[str]) -> Iterator[Finding]:
    """Warns of the files in a store's rules that nothing reads. `others` are names that other modules read there."""
    known = (ADOPTED, OVERRIDES, PLUGINS, RANGES, *others)
    for path in sorted(rules.rglob("[!.]*")):
        place = path.relative_to(rules)
        close = difflib.get_close_matches(path.name.lower(), known, n=1)
        if not path.is_file() or not (close or path.suffix.lower() in (".yaml", ".yml")):
            continue
        if len(place.parts) != 4:
            yield Finding("rules", "warning", f"{path} is not read; it belongs in rules/DEVICE/framework/version")
        elif path.name not in known and not (close and path.with_name(close[0]).exists() and path.suffix != ".yml"):
            yield Finding("rules", "warning", f"is not read; {suggest(path.name, known)}", place.as_posix())


def overridden_ops(directory: Path) -> set[str]:
    """The operators whose entries the user's overrides replace or remove."""
    path = directory / OVERRIDES
    return set(Document.read(path).validate(_UserRules).operator_mappings) if path.exists() else set()


def save_served(directory: Path, served: Mapping[str, str]) -> None:
    """Remembers which simulator operators plugins answer, so that publishing need not load the plugins."""
    if served:
        entries = Document.read(directory / PLUGINS).data["operator_mappings"] if (directory / PLUGINS).exists() else {}
        save_rules(
            directory / PLUGINS, {"operator_mappings": entries | {op: {"kernel_type": k} for op, k in served.items()}}
        )


def save_answers_ranges(directory: Path) -> None:
    """Remembers that the stack's database must answer every size within the ranges that were measured."""
    if not (directory / RANGES).exists():
        save_rules(directory / RANGES, {"answers_ranges": True})


def save_rules(path: Path, content: Mapping[str, Any]) -> None:
    with replacing(path) as scratch:
        text = yaml.safe_dump(content, sort_keys=False, default_flow_style=None, width=120, allow_unicode=True)
        scratch.write_text(f"# Written by opledger. Your own changes belong in {OVERRIDES}.\n{text}", encoding="utf-8")
