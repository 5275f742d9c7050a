"""Snapshots: immutable generated databases, named after their content, and the link to the current one."""

import hashlib
import json
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime, timezone
from pathlib import Path
from typing import Protocol

from opledger.core.errors import InputError, OpledgerError
from opledger.core.measurement import timestamp
from opledger.storage.files import replacing, sync, write_json, writing
from opledger.storage.store import History, Store, WriteConflict

MANIFEST = "manifest.json"
NAME = re.compile(r"[0-9a-f]{12}")
# In an entry of the history, the time at which it was rolled back to.
_HELD = "held_since"


class DamagedSnapshot(OpledgerError):
    def __init__(self, snapshot: str, file: str) -> None:
        super().__init__(
            f"snapshot {snapshot} is damaged: {file} is missing or does not match its checksum; "
            "`opledger publish` writes the database again, and `opledger pull` a pulled copy"
        )


class Source(Protocol):
    """Somewhere that snapshots can be read from."""

    def head(self) -> tuple[str | None, History]:
        """Returns the current snapshot's name and the history."""

    def read(self, snapshot: str, file: str) -> bytes | None:
        """Returns the content of one of a snapshot's files, or None if there is no such file."""


def checksums(directory: Path) -> dict[str, str]:
    files = sorted(path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def altered_files(snapshot: Path, folder: Path = Path()) -> list[str]:
    """The files that were changed, added or removed since the snapshot was made, in one folder of its database."""
    present = {(folder / name).as_posix(): sha for name, sha in checksums(snapshot / "database" / folder).items()}
    try:
        listed = json.loads((snapshot / MANIFEST).read_bytes())["files"].items()
        recorded = {(name, sha) for name, sha in listed if Path(name).is_relative_to(folder)}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return [MANIFEST]
    return sorted({name for name, _ in recorded ^ present.items()})


def require_intact(directory: Path) -> None:
    """Raises DamagedSnapshot if a directory lies in a store's or a pulled snapshot, and is not as it was published."""
    directory = directory.resolve()
    for database in directory.parents:
        if database.name == "database" and NAME.fullmatch(database.parent.name):
            for file in altered_files(database.parent, directory.relative_to(database)):
                raise DamagedSnapshot(database.parent.name, file)


def listed_files(source: Source, snapshot: str) -> dict[str, str]:
    """Reads each file's checksum from a snapshot's manifest.

    The snapshot's name is a checksum of that list, so a damaged manifest is detected and raises DamagedSnapshot.
    """
    try:
        files = dict(json.loads(source.read(snapshot, MANIFEST) or b"")["files"])
    except (ValueError, KeyError, TypeError):
        raise DamagedSnapshot(snapshot, MANIFEST) from None
    if _name_of(files) != snapshot or any({"", ".."} & set(file.split("/")) for file in files):
        raise DamagedSnapshot(snapshot, MANIFEST)
    return files


def copy_verified(source: Source, snapshot: str, file: str, checksum: str, database: Path) -> None:
    content = source.read(snapshot, f"database/{file}")
    if content is None or hashlib.sha256(content).hexdigest() != checksum:
        raise DamagedSnapshot(snapshot, file)
    (database / file).parent.mkdir(parents=True, exist_ok=True)
    (database / file).write_bytes(content)


def current(store: Store) -> str | None:
    """A copy of a store may have lost its link. A rollback holds there too."""
    return store.database.readlink().parent.name if store.database.is_symlink() else held(history(store))


def held(entries: History) -> str | None:
    """The snapshot that was rolled back to, until that is lifted."""
    return next((entry["snapshot"] for entry in entries if _HELD in entry), None)


def history(store: Store) -> History:
    """`snapshot` and `published_at` of each snapshot, in the order in which they were last published."""
    path = store.snapshots / "history.json"
    try:
        entries: History = json.loads(path.read_bytes()) if path.exists() else []
        if not isinstance(entries, list) or not all(
            NAME.fullmatch(entry["snapshot"]) and datetime.fromisoformat(entry["published_at"]) for entry in entries
        ):
            raise ValueError("it is no list of snapshots")
        return entries
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} is damaged ({error}); restore it, or remove it to start a new history, without a rollback"
        ) from error


@contextmanager
def scratch_in(parent: Path) -> Iterator[Path]:
    """Yields an empty directory in which to build a database. It is deleted afterwards unless `seal` has moved it.

    The caller must hold the lock on `parent`, because every draft there has the same path.
    """
    draft = parent / ".draft"
    shutil.rmtree(draft, ignore_errors=True)
    try:
        with writing(parent):
            (draft / "database").mkdir(parents=True)
            yield draft / "database"
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def seal(database: Path, name: str, files: Mapping[str, str], target: Path) -> None:
    """Moves a scratch database into place, read-only and safely on disk."""
    write_json(database.parent / MANIFEST, {"format_version": 1, "snapshot": name, "files": files})
    for path in database.parent.rglob("*"):
        if path.is_file():
            path.chmod(0o444)
        sync(path)
    database.parent.rename(target)
    sync(target.parent)


def set_aside_if_edited(snapshot: Path) -> Path | None:
    """Renames a snapshot whose files no longer match its manifest, so that someone's edits to it are kept.

    Returns the new path, or None if the snapshot is intact or absent.
    """
    if not snapshot.exists() or not altered_files(snapshot):
        return None
    return snapshot.rename(f"{snapshot}.edited-{datetime.now(timezone.utc):%Y%m%dT%H%M%S%f}")


def discard(snapshot: Path) -> None:
    """Deletes a snapshot. It is renamed first, so that a kill never leaves part of one under its name."""
    doomed = snapshot.with_name(".discarded")
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(snapshot.rename(doomed), ignore_errors=True)


@contextmanager
def drafting(store: Store) -> Iterator[Path]:
    """Takes the store's write lock and yields an empty directory, which is deleted unless it is passed to `commit`."""
    with store.sole_writer(), scratch_in(store.snapshots) as database:
        _restore_link(store)
        yield database


def _restore_link(store: Store) -> None:
    """Mends a copy of a store in which the `database` link has become a directory, or is gone under a hold."""
    entries = history(store)
    name = held(entries)
    if store.database.exists() and not store.database.is_symlink():
        copied = _name_of(checksums(store.database))
        if copied not in names(entries) or altered_files(store.snapshots / copied):
            raise InputError(f"{store.database} must be opledger's own link; move that directory away, and import it")
        discard(store.database)
        name = name or copied
    if name:
        install(store, name, entries)


def commit(store: Store, database: Path) -> str:
    """Makes a draft current. A snapshot is named after its content, so equal drafts are one snapshot."""
    files, entries = checksums(database), history(store)
    name = _name_of(files)
    set_aside_if_edited(store.snapshots / name)
    if not (store.snapshots / name).exists():
        seal(database, name, files, store.snapshots / name)
    if current(store) != name or name not in names(entries):
        entry = {"snapshot": name, "published_at": timestamp()}
        entries = [*(each for each in entries if each["snapshot"] != name), entry]
    store.announce(name, entries)
    install(store, name, entries)
    return name


def roll_back(store: Store, to: str | None = None) -> str:
    """Makes the named snapshot current, or the one published before the current one.

    It stays so until `lift`. Naming the newest snapshot undoes a rollback, and holds nothing.
    """
    if not history(store):
        raise InputError(f"{store.location} has no snapshot; run `opledger run` or `opledger publish` first")
    with store.sole_writer():
        _restore_link(store)
        known = names(history(store))
        now = current(store) or known[-1]
        if to is None:
            earlier = known[: known.index(now)] if now in known else known
            if not earlier:
                raise InputError(f"the current snapshot, {now}, is the oldest; there is nothing to go back to")
            to = earlier[-1]
        require_among(known, to)
        if altered := altered_files(store.snapshots / to):
            raise OpledgerError(
                f"snapshot {to} no longer matches its checksums ({altered[0]}); choose another with --to"
            )
        hold = {} if to == known[-1] else {_HELD: timestamp()}
        entries = [entry | (hold if entry["snapshot"] == to else {}) for entry in _without_hold(history(store))]
        try:
            store.announce(to, entries)
        except WriteConflict:
            raise WriteConflict(
                "nothing was rolled back: another machine published meanwhile; see `opledger rollback --list`"
            ) from None
        install(store, to, entries)
        return to


def lift(store: Store) -> str | None:
    """Ends a rollback's hold, and returns the snapshot that was held. That stays current until the next publication."""
    with store.sole_writer():
        _restore_link(store)
        if name := held(history(store)):
            entries = _without_hold(history(store))
            store.announce(name, entries)
            install(store, name, entries)
        return name


def _without_hold(entries: History) -> History:
    return [{key: value for key, value in entry.items() if key != _HELD} for entry in entries]


def prune(store: Store, keep: int) -> None:
    """Removes all but the newest `keep` snapshots and the current one."""
    if len(history(store)) <= keep:
        return
    with store.sole_writer():
        entries, now = history(store), current(store)
        kept = [entry for entry in entries if entry in entries[-keep:] or entry["snapshot"] == now]
        if now and kept != entries:
            store.announce(now, kept)
            install(store, now, kept)
            sweep(store)


def install(store: Store, name: str, entries: History) -> None:
    """Writes the history, and points the store's `database` link at the snapshot `name`."""
    if entries != history(store):
        write_json(store.snapshots / "history.json", entries)
    if name != current(store) or not store.database.is_symlink():
        with replacing(store.database) as link:
            link.symlink_to(Path(store.snapshots.name, name, "database"))


def sweep(store: Store) -> None:
    """Removes the snapshots that the history does not name: pruned ones, and those of publications cut short."""
    kept = names(history(store))
    for path in store.snapshots.iterdir():
        if NAME.fullmatch(path.name) and path.name not in kept:
            discard(path)


def names(entries: History) -> list[str]:
    return [entry["snapshot"] for entry in entries]


def require_among(known: list[str], name: str) -> None:
    if name not in known:
        raise InputError(f"there is no snapshot {name!r}; the newest are {', '.join(reversed(known[-5:]))}")


def _name_of(files: Mapping[str, str]) -> str:
    return hashlib.sha256(json.dumps(files, sort_keys=True).encode()).hexdigest()[:12]
