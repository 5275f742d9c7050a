"""Keeping what is particular to an adopted op_mapping.yaml as rules of the store."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from opledger.core.finding import Finding
from opledger.core.stack import Stack
from opledger.documents.strict_yaml import Document
from opledger.simulators.tensorcast.mapping.respelled import as_measured
from opledger.simulators.tensorcast.mapping.rules.builtin import NEWER, OLDER, builtin_rules
from opledger.simulators.tensorcast.mapping.rules.contract import entry_faults
from opledger.simulators.tensorcast.mapping.rules.user import ADOPTED, chosen_reader, save_answers_ranges, save_rules
from opledger.simulators.tensorcast.mapping.rules.vocabulary import (
    BUILT_IN_ORIGINS,
    PASSED_ON,
    POLICIES,
    READER,
    is_generated,
    reader_of,
    unknown_top_level,
)


def adopt_rules(directory: Path, stack: Stack, mapping: Mapping[str, Any], place: str) -> Iterator[Finding]:
    """An entry that agrees with ours is not frozen: it keeps its notes, and goes on following the evidence."""
    earlier = Document.read(directory / ADOPTED).data if (directory / ADOPTED).exists() else {}
    mapping = as_measured(mapping)
    # Entries of an earlier import stay, and with them the newer reader that they may need.
    reader = NEWER if earlier.get(READER) == NEWER else reader_of(mapping)
    chosen, theirs = chosen_reader(directory, reader), mapping["operator_mappings"]
    # Our rules change with the reader, which the user may yet choose anew, and an adopted entry must outlast that.
    by_reader = {each: builtin_rules(stack, each).entries for each in {chosen, reader, OLDER}}
    ours = by_reader[chosen]
    entries, notes, references = (
        {name: value for name, value in earlier.get(section, {}).items() if name not in theirs}
        for section in ("operator_mappings", "notes", "torch_npu_reference")
    )
    for op, written in theirs.items():
        entry = {key: value for key, value in written.items() if key not in ("origin", "notes")}
        if faults := entry_faults(op, entry):
            yield Finding("mapping-contract", "warning", f"{op} {' and '.join(faults)}, so ours replaces it", place)
            continue
        built_in = is_generated(mapping) and written.get("origin") in BUILT_IN_ORIGINS
        if any(entry != rules.get(op) for rules in ([ours] if built_in else by_reader.values())):
            entries[op] = entry
        if "notes" in written:
            notes[op] = written["notes"]
    if gaps := sorted(op for op in ours.keys() - theirs.keys() - entries.keys() if not op.startswith("profiling.")):
        message = f"{len(gaps)} operators that it leaves unmapped take our entries: {', '.join(gaps)}"
        yield Finding("unmapped", "info", message, place)
    content = {
        "operator_mappings": entries,
        "notes": notes,
        "torch_npu_reference": references | (mapping.get("torch_npu_reference") or {}),
        **{policy: mapping.get(policy) or {} for policy in POLICIES},
        **{key: mapping[key] for key in ("dispatch_overhead_us", "engine_overhead") if mapping.get(key)},
        # Rows that opledger measured can be re-spelled again. Another writer's are published as they came.
        **({"adopted_from": "opledger"} if is_generated(mapping) else {}),
    }
    if reader == NEWER:
        content[READER] = NEWER
        message = (
            f"is for TensorCast {NEWER} or later, and so is the stack's database unless its overrides say otherwise"
        )
        yield Finding("reader", "info", message, place)
    if passed_on := {key: mapping[key] for key in unknown_top_level(mapping)}:
        content[PASSED_ON] = passed_on
    if mapping.get("answers_ranges"):
        save_answers_ranges(directory)
    save_rules(directory / ADOPTED, content)
