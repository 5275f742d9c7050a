"""What a stack's published database is compared with."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from posixpath import normpath

from opledger.simulators.tensorcast.lookup.tables import Tables
from opledger.storage import snapshots
from opledger.storage.store import Store
from opledger.tasks.comparing.diff_sides import Side, snapshot_names


@dataclass(frozen=True)
class Baseline:
    """`replaced_at` is when the next version was published, and None for a baseline that the user chose."""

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
    """The newest earlier snapshot in which this stack differs. Other stacks' runs make snapshots too."""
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
        if checksums(name) != own and directory.is_dir():
            return Baseline(f"snapshot {name} of {published[name]:%Y-%m-%d}", directory, published[names[position + 1]])
    return None
