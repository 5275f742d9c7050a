"""Comparing a stack's published database with its previous version, or with one that the user chose."""

import json
import logging
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from posixpath import normpath

import numpy as np

from opledger.simulators.tensorcast.lookup.tables import Tables
from opledger.storage import snapshots
from opledger.storage.columns import Integers
from opledger.storage.store import Store
from opledger.tasks.comparing.changes import KernelChange, PricedStep, ranked, with_effect
from opledger.tasks.comparing.diff import compare, matched_rows
from opledger.tasks.comparing.diff_sides import Side, snapshot_names
from opledger.tasks.comparing.timeline import Floats, Timeline

log = logging.getLogger(__name__)

# The name and the side of a directory outside the store, whose path means nothing to those who are sent the page.
_ELSEWHERE = ("another database", "DIRECTORY")
# Why a mapping's entry differs, by the first of these origins that it has on either side.
_REASONS = {
    "override": "an overrides.yaml",
    "plugin": "a plugin",
    "adopted": "an adopted mapping",
    "observed": "the kernels that were seen to run",
    "inherited": "opledger's built-in rules",
}


@dataclass(frozen=True)
class Baseline:
    """The database with which a stack is compared: an earlier snapshot's, or one that the user chose.

    `side` names it for `opledger diff`. `replaced_at` is when the snapshot after it was published, and None if the user
    chose it.
    """

    name: str
    side: str
    directory: Path
    replaced_at: datetime | None = None

    @property
    def chosen(self) -> bool:
        return self.replaced_at is None


class Comparison:
    """How a stack's tables differ from the baseline's. `behind` has the timeline's case of each of their rows."""

    def __init__(
        self,
        baseline: Baseline,
        stack: str,
        tables: Tables,
        timeline: Timeline,
        behind: Mapping[str, Integers],
        steps: Sequence[PricedStep],
    ) -> None:
        old = Tables(baseline.directory)
        self.baseline, self.diff = baseline, compare(old, tables, (baseline.name, stack))
        self.command = shlex.join(["opledger", "diff", baseline.side, stack, "--json"])
        # For each table, every row's time in the baseline, or NaN.
        self.old_us: dict[str, Floats] = {}
        before_us = timeline.today_us.copy()
        for kernel in tables.paths.keys() & old.paths.keys():
            matched = matched_rows(old[kernel], tables[kernel])
            self.old_us[kernel] = np.full(len(tables[kernel].rows), np.nan)
            self.old_us[kernel][matched["position_new"]] = matched["latency_us_old"]
            cases = behind[kernel][matched["position_new"]]
            added_us = (matched["latency_us_new"] - matched["latency_us_old"]).to_numpy()[cases >= 0]
            before_us[cases[cases >= 0]] = timeline.today_us[cases[cases >= 0]] - added_us
        priced = [(step, float(step.launches @ before_us)) for step in steps if step.us.any()]
        self.steps = [step.change(us, step.us[-1]) for step, us in priced]
        changes = []
        for each in self.diff.kernels:
            for row in each.changes:
                case = int(behind[each.kernel][row.position])
                case_id = timeline.case_ids[case] if case >= 0 else ""
                change = KernelChange("", case_id, each.kernel, row.case, row.old_us, row.new_us, "")
                changes.append(with_effect(change, case, priced if case >= 0 else ()))
        self.changes = ranked(changes)
        self.lost = [(each.kernel, case) for each in self.diff.kernels for case in each.lost]
        self.mapping = [(each, _reason(each.key, old, tables)) for each in self.diff.mapping]


def _reason(key: str, *sides: Tables) -> str:
    entries = [side.mapping["operator_mappings"].get(key) for side in sides]
    origins = {entry.get("origin") for entry in entries if entry is not None}
    if not origins:
        return "the mapping's settings"
    known = (reason for origin, reason in _REASONS.items() if origin in origins)
    return "another writer's mapping" if None in origins else next(known, "the mapping's rules")


def baseline_of(store: Store, stack: str, published: Tables, against: Side | None) -> Baseline | None:
    if against is None:
        return _previous_version(store, stack, published)
    name = next(iter(against.stacks)) if against.one_stack else stack
    if against.stacks.get(name, published.directory) == published.directory:
        return None
    snapshot = against.origin.removeprefix("snapshot ")
    origin, side = (against.origin, f"{snapshot}:{name}") if snapshot in snapshot_names(store) else _ELSEWHERE
    return Baseline(origin if name == stack else name, side, against.stacks[name])


def _previous_version(store: Store, stack: str, tables: Tables) -> Baseline | None:
    """Finds the newest earlier snapshot in which this stack's files differ from the current ones.

    That need not be the previous snapshot, because other stacks' runs make snapshots too.
    """
    names, now = snapshot_names(store), snapshots.current(store)
    if now not in names:
        return None
    shared = normpath(f"{stack}/{tables.mapping.get('communication_data_ref') or '.'}")
    published = {entry["snapshot"]: datetime.fromisoformat(entry["published_at"]) for entry in snapshots.history(store)}

    def checksums(name: str) -> Mapping[str, str]:
        files = json.loads((store.snapshots / name / snapshots.MANIFEST).read_bytes())["files"]
        return {path: checksum for path, checksum in files.items() if path.rpartition("/")[0] in (stack, shared)}

    own = checksums(now)
    for position in reversed(range(names.index(now))):
        name, directory = names[position], store.snapshots / names[position] / "database" / stack
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            if checksums(name) == own:
                continue
        if altered := snapshots.altered_files(store.snapshots / name):
            log.warning("the report passes over snapshot %s, whose %s does not match its checksum", name, altered[0])
        elif directory.is_dir():
            described = f"snapshot {name} of {published[name]:%Y-%m-%d}"
            return Baseline(described, f"{name}:{stack}", directory, published[names[position + 1]])
    return None
