"""Deciding what a stack's database re-spells, and declaring it in the mapping."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from opledger.core.case import Case
from opledger.simulators.tensorcast.mapping.generate import kernels_of
from opledger.simulators.tensorcast.mapping.readers import reads_copies
from opledger.simulators.tensorcast.mapping.respelled import DECLARATION, MEASURED_AS
from opledger.simulators.tensorcast.mapping.rules.builtin import merged
from opledger.simulators.tensorcast.respelling import attention
from opledger.simulators.tensorcast.respelling.by_tokens import BY_TOKENS
from opledger.simulators.tensorcast.respelling.compressed import COMPRESSED
from opledger.simulators.tensorcast.respelling.operators import SPELLINGS, Spelling, confused

_ALL = (*SPELLINGS, *BY_TOKENS, *COMPRESSED)
# The kernels whose rows may be re-spelled, each with a pattern that those rows' input shapes contain.
COPIED_SHAPES = {attention.KERNEL: ""} | {
    kernel: "|".join(sorted({other.shapes for other in _ALL if kernel in other.sources}))
    for each in _ALL
    for kernel in each.sources
}

_ATTENTION_HOW = (
    "a row with `Measured Duration(us)` answers only through the rows marked `Respelled`, "
    "which interpolate between measured rows for each batch and each band of prompts"
)


@dataclass(frozen=True)
class Respelling:
    """What to re-spell. `mapping` is the one to publish, and `families` are those of attention that get copies."""

    mapping: dict[str, Any]
    spellings: list[Spelling]
    families: set[attention.Family]

    @property
    def answers_ranges(self) -> bool:
        return bool(self.mapping.get("answers_ranges"))


def copied_kernels(mapping: Mapping[str, Any]) -> set[str]:
    """The kernels whose cases decide what a stack with this mapping re-spells."""
    possible = (each for each in _ALL if mapping.get("answers_ranges") or not each.for_ranges)
    return {attention.KERNEL, *(kernel for each in possible for kernel in each.sources)}


def respelling_of(
    mapping: Mapping[str, Any], cases: Mapping[str, Sequence[Case]], foreign: Collection[str] = ()
) -> Respelling:
    """Decides from each kernel's cases. The `foreign` kernels have rows that opledger did not measure.

    A stack that does not answer ranges changes as little as it can. Unless attention has rivals, every row that
    answered the exact look-up still does, and an entry that names another writer's table is left alone.
    """
    ranges = bool(mapping.get("answers_ranges"))
    entries, spellings = dict(mapping["operator_mappings"]), []
    declared: dict[str, Any] = {}
    policies: dict[str, Any] = {}
    points = list(filter(None, map(attention.point_of, cases.get(attention.KERNEL, ()))))
    families = {point.family for point in points} if ranges else attention.rival_families(points)
    families = families if reads_copies(mapping, False) else set()
    readable = (s for s in _ALL if reads_copies(mapping, s.exact and (s.exact_for_ranges or not ranges), *s.sources))
    for _, choices in itertools.groupby(readable, lambda spelling: spelling.name):
        tried = ((each, each.spelled(cases)) for each in choices)
        spelling, spelled = min(tried, key=lambda pair: len({each.case for each in confused(pair[1])}))
        ops = [op for op in spelling.ops if _may_change(entries.get(op, {}), spelling, ranges)]
        asked = {kernel for op in ops for kernel in kernels_of(entries[op])}
        allowed = not spelling.for_ranges and (families or not spelling.with_attention) and asked.isdisjoint(foreign)
        harmless = allowed and (spelling.always or (len(spelled) > 1 and (spelling.pooled or not confused(spelled))))
        if not ops or not (ranges or harmless) or not spelling.needed(spelled):
            continue
        if ranges and not spelling.exact_for_ranges:
            spelling = replace(spelling, exact=False)
        spellings.append(spelling)
        entries |= {op: _redirected(entries[op], spelling) for op in ops}
        declared[spelling.table] = {"from": sorted({each.case.kernel_type for each in spelled}), "how": spelling.how}
        if spelling.by_output:
            policies[spelling.table] = {"generic_compute": {"axis": "output_numel"}}
        if spelling.in_place:
            policies[spelling.table] = {"max_interpolation_dim": 2}
    if families:
        declared[attention.KERNEL] = {"from": [attention.KERNEL], "how": _ATTENTION_HOW}
        policies[attention.KERNEL] = {"axis_transform": "linear"}
    published = dict(mapping) | {"operator_mappings": entries} | ({DECLARATION: declared} if declared else {})
    if policies:
        policy = mapping.get("interpolation_policy") or {}
        published["interpolation_policy"] = merged(policy, {"kernel_overrides": policies})
    return Respelling(published, spellings, families)


def _may_change(entry: Mapping[str, Any], spelling: Spelling, ranges: bool) -> bool:
    """Whether an entry is ours to change, and asks the kernels that the spelling copies."""
    theirs, entry = ("override", "plugin") if ranges else ("override", "plugin", "adopted"), _as_measured(entry)
    asks = not set(kernels_of(dict(entry))).isdisjoint((*spelling.sources, spelling.beside)) and not entry.get(
        "zero_cost"
    )
    return asks and entry.get("origin") not in theirs


def _redirected(entry: dict[str, Any], spelling: Spelling) -> dict[str, Any]:
    if spelling.alternate:
        changed = entry | {"alternate_kernel_types": [*entry.get("alternate_kernel_types", ()), spelling.table]}
    else:
        changed = {"kernel_type": spelling.table}
    return changed | dict(spelling.entry) | {MEASURED_AS: _as_measured(entry)}


def _as_measured(entry: Mapping[str, Any]) -> Mapping[str, Any]:
    """The entry before an earlier spelling of the same operator changed it."""
    earlier: Mapping[str, Any] = entry.get(MEASURED_AS, entry)
    return earlier
