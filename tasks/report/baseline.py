"""Choosing the database with which the report compares a stack's published one."""

import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from posixpath import normpath

from opledger.simulators.tensorcast.lookup.tables import Tables
from opledger.storage import snapshots
from opledger.storage.store import Store
from opledger.tasks.comparing.diff_sides import Side, snapshot_names

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Baseline:
    """The database with which a stack is compared: an earlier snapshot's, or one that the user chose.

    `replaced_at` is when the snapshot after it was published, and None if the user chose it.
    """

    name: str
    directory: Path
    replaced_at: datetime | None = None


def baseline_of(store: Store, stack: str, published: Tables, against: Side | None) -> Baseline | None:
    if against is None:
        return _previous_version(store, stack, published)
    name = next(iter(against.stacks)) if against.one_stack else stack
    if against.stacks.get(name, published.directory) == published.directory:
        return None
    # A directory's path means nothing to those who are sent the page.
    origin = against.origin if against.origin.startswith("snapshot ") else "another database"
    return Baseline(origin if name == stack else name, against.stacks[name])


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
            return Baseline(f"snapshot {name} of {published[name]:%Y-%m-%d}", directory, published[names[position + 1]])
    return None
