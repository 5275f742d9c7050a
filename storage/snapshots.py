"""Immutable generated databases, and the link that says which is current."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timezone
from pathlib import Path

from opledger.core.errors import InputError, OpledgerError
from opledger.storage.files import locked, replacing, sync, write_json
from opledger.storage.store import Store

MANIFEST = "manifest.json"


def checksums(directory: Path) -> dict[str, str]:
    files = sorted(path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def altered_files(snapshot: Path) -> list[str]:
    """The files that were changed, added or removed since the snapshot was made."""
    recorded = json.loads((snapshot / MANIFEST).read_bytes())["files"]
    return sorted({name for name, _ in recorded.items() ^ checksums(snapshot / "database").items()})


def current(store: Store) -> str | None:
    return store.database.readlink().parent.name if store.database.is_symlink() else None


def history(store: Store) -> list[dict[str, str]]:
    """`snapshot` and `published_at` of each snapshot, in the order in which they were last published."""
    path = store.snapshots / "history.json"
    return list(json.loads(path.read_bytes())) if path.exists() else []


@contextmanager
def drafting(store: Store) -> Iterator[Path]:
    """The single writer's empty directory. It is thrown away unless it is committed."""
    if store.database.exists() and not store.database.is_symlink():
        raise InputError(f"{store.database} must be opledger's own link; move that directory away, and import it")
    draft = store.snapshots / ".draft"
    with locked(store.snapshots / ".lock"):
        shutil.rmtree(draft, ignore_errors=True)
        (draft / "database").mkdir(parents=True)
        try:
            yield draft / "database"
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def commit(store: Store, database: Path) -> str:
    """Makes a draft current. A snapshot is named after its content, so equal drafts are one snapshot."""
    files = checksums(database)
    name = hashlib.sha256(json.dumps(files).encode()).hexdigest()[:12]
    target = store.snapshots / name
    write_json(database.parent / MANIFEST, {"format_version": 1, "snapshot": name, "files": files})
    if target.exists() and altered_files(target):
        # Someone edited it through the link. Their edits are set aside, not destroyed.
        target.rename(target.with_name(f"{name}.edited-{datetime.now(timezone.utc):%Y%m%dT%H%M%S%f}"))
    if not target.exists():
        for path in database.parent.rglob("*"):
            if path.is_file():
                path.chmod(0o444)
            sync(path)
        database.parent.rename(target)
    if current(store) != name:
        entry = {"snapshot": name, "published_at": datetime.now(timezone.utc).isoformat(timespec="seconds")}
        write_json(store.snapshots / "history.json", [*(e for e in history(store) if e["snapshot"] != name), entry])
        _switch(store, name)
    return name


def roll_back(store: Store, to: str | None = None) -> str:
    """Makes the named snapshot current, or the one published before the current one."""
    if not history(store):
        raise InputError(f"{store.root} has no snapshot; run `opledger run` or `opledger publish` first")
    with locked(store.snapshots / ".lock"):
        names = [entry["snapshot"] for entry in history(store) if (store.snapshots / entry["snapshot"]).exists()]
        if to is None:
            now = current(store)
            earlier = names[: names.index(now)] if now in names else names
            if not earlier:
                raise InputError(f"the current snapshot, {now}, is the oldest; there is nothing to go back to")
            to = earlier[-1]
        if to not in names:
            raise InputError(f"there is no snapshot {to!r}; the newest are {', '.join(reversed(names[-5:]))}")
        if altered := altered_files(store.snapshots / to):
            raise OpledgerError(
                f"snapshot {to} no longer matches its checksums ({altered[0]}); choose another with --to"
            )
        _switch(store, to)
        return to


def _switch(store: Store, name: str) -> None:
    with replacing(store.database) as link:
        link.symlink_to(Path(store.snapshots.name, name, "database"))


def prune(store: Store, keep: int) -> None:
    """Removes all but the newest `keep` snapshots and the current one."""
    with locked(store.snapshots / ".lock"):
        entries = history(store)
        old = [entry for entry in entries[:-keep] if entry["snapshot"] != current(store)]
        if old:
            write_json(store.snapshots / "history.json", [entry for entry in entries if entry not in old])
        for entry in old:
            shutil.rmtree(store.snapshots / entry["snapshot"], ignore_errors=True)
