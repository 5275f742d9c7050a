"""What a mapping says of how each table is read: by which reader, and whether opledger has a model of that."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from opledger.core.finding import Finding
from opledger.simulators.tensorcast.mapping.generate import kernels_of, queried_entries
from opledger.simulators.tensorcast.mapping.respelled import as_measured
from opledger.simulators.tensorcast.mapping.rules.builtin import NEWER, Entry
from opledger.simulators.tensorcast.mapping.rules.vocabulary import (
    BUILT_IN_ORIGINS,
    POLICIES,
    mentions,
    reader_of,
    unknown_keys,
    unknown_matching,
    unknown_top_level,
)


@dataclass(frozen=True)
class Reading:
    """How one table is read, beyond what the older reader does with it.

    `unknown` names the modes and keys that bear on the table and that opledger has no model of, and `unknown_mode`
    says whether a mode is among them. The last three are set only for the `newer` reader: it then compares a
    quantiser's outputs, a collective's dtype, or an all-to-all's split sizes.
    """

    newer: bool = False
    unknown: str = ""
    unknown_mode: bool = False
    by_scale: bool = False
    by_dtype: bool = False
    by_splits: bool = False

    @property
    def as_written(self) -> bool:
        """Whether adopted rows must keep their writer's spelling, since no reader that has run judges a mend."""
        return self.newer or bool(self.unknown)


def reading_of(mapping: Mapping[str, Any], *kernels: str) -> Reading:
    """`kernels` are the tables that the simulator searches as one."""
    entries = queried_entries(as_measured(mapping)).values()
    mentioning = [entry for entry in entries if mentions(entry, kernels)]
    naming = [entry for entry in mentioning if not set(kernels).isdisjoint(kernels_of(entry))]
    own = [entry for entry in naming if entry.get("kernel_type") in kernels]
    overrides = ((mapping.get(policy) or {}).get("kernel_overrides") or {} for policy in POLICIES)
    rules = [each[kernel] for each in overrides for kernel in kernels if kernel in each]
    unknown = {word for each in (*mentioning, *rules) for word in _unknown_in(each)}
    unknown |= {f"the key {key}" for key, _, value in _unknown_settings(mapping) if mentions(value, kernels)}
    newer = reader_of(mapping) == NEWER
    return Reading(
        newer,
        ", ".join(sorted(unknown)),
        any(word for entry in mentioning for word in unknown_matching(entry)),
        newer and any(entry.get("compute_subcategory") == "compute_scale" for entry in own),
        newer and any(entry.get("match_dtype") for entry in naming),
        newer and any(entry.get("match_split_sizes") for entry in naming),
    )


def reads_copies(mapping: Mapping[str, Any], exact: bool, *sources: str) -> bool:
    """Whether re-spelled copies of some kernels' rows can serve the mapping's reader.

    The newer interpolator no longer reads `Median Duration(us)`, so it sees only the copies that are `exact` too.
    """
    return reader_of(mapping) != NEWER or (exact and not reading_of(mapping, *sources).unknown_mode)


def unknown_findings(mapping: Mapping[str, Any], place: str) -> Iterator[Finding]:
    """One warning for all the modes and keys that are kept without being understood, other than in built-in rules."""
    users: dict[str, list[str]] = defaultdict(list)
    for op, entry in as_measured(mapping)["operator_mappings"].items():
        for word in _unknown_in(entry) if entry.get("origin") not in BUILT_IN_ORIGINS else ():
            users[word].append(op)
    for policy in POLICIES:
        for kernel, rule in ((mapping.get(policy) or {}).get("kernel_overrides") or {}).items():
            for word in _unknown_in(rule):
                users[word].append(f"{policy} for {kernel}")
    for key, where, _ in _unknown_settings(mapping):
        users[f"the key {key}"].append(where)
    if users:
        listed = (f"{word} ({own[0]}{', ...' * (len(own) > 1)})" for word, own in sorted(users.items()))
        message = f"opledger has no model of these, and keeps them as they are: {'; '.join(listed)}"
        yield Finding("unknown-key", "warning", message, place)


def _unknown_settings(mapping: Mapping[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """Each unknown key of a policy or of the mapping itself, with its place and its value."""
    for policy in POLICIES:
        content = mapping.get(policy) or {}
        yield from ((key, policy, value) for key, value in content.items() if key != "kernel_overrides")
    yield from ((key, "top level", mapping[key]) for key in unknown_top_level(mapping))


def _unknown_in(entry: Entry) -> Iterator[str]:
    yield from unknown_matching(entry)
    yield from (f"the key {key}" for key in unknown_keys(entry))
