"""Giving a simulator's host one stack's database and exports, without the ledger."""

import json
import logging
import posixpath
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from opledger.core.errors import InputError
from opledger.core.stack import Stack, pick_stack
from opledger.documents.paths import user_path
from opledger.simulators.registry import DATABASE, simulator_named
from opledger.storage import snapshots
from opledger.storage.files import locked, replacing
from opledger.storage.location import checked_location, is_url, store_at
from opledger.storage.store import History, Store

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pulled:
    """The result of a pull.

    `database` is the path to give the simulator. `changed` is false if it already held this snapshot, unedited.
    """

    stack: str
    snapshot: str
    database: Path
    files: int
    changed: bool


def pull(store: str, named: str, directory: Path, snapshot: str | None = None, simulator: str | None = None) -> Pulled:
    """Makes `directory` a link to a verified copy, which lies in a hidden directory beside it."""
    reader, directory = simulator_named(simulator or DATABASE.name), user_path(directory).absolute()
    location = checked_location(store)
    source = _source(location)
    current, history = source.head()
    if current is None:
        raise InputError(f"{location} has no snapshot; run `opledger run` or `opledger publish` first")
    if snapshot is not None:
        snapshots.require_among(snapshots.names(history), snapshot)
    name = snapshot or current
    listed = snapshots.listed_files(source, name)
    stacks = [posixpath.dirname(file) for file in listed if posixpath.basename(file) == DATABASE.marker]
    stack = Stack.parse(pick_stack(named, stacks, f"snapshot {name}"))
    folder = str(stack) if reader is DATABASE else f"{stack}/{reader.name}"
    copies = directory.parent / f".{directory.name}.opledger"
    _require_ours(directory, copies, stack)
    if not any(file.startswith(f"{folder}/") for file in listed):
        raise InputError(
            f"snapshot {name} has no export of {stack} for {reader.title}; "
            f"`opledger run --model DIR --simulator {reader.name}` measures for it, and publishes one"
        )

    with locked(copies / ".lock"):
        _require_ours(directory, copies, stack)
        target, previous = copies / name, directory.readlink().parent.name if directory.is_symlink() else None
        # An earlier release pulled no export.
        changed = previous != name or bool(snapshots.altered_files(target)) or not (directory / folder).is_dir()
        if changed:
            with snapshots.scratch_in(copies) as database:
                files = _copy(source, name, listed, stack, database)
                _retire(target)
                snapshots.seal(database, name, files, target)
            if directory.is_dir() and not directory.is_symlink():
                directory.rmdir()
            with replacing(directory) as link:
                link.symlink_to(Path(copies.name, name, "database"))
            # A simulator that began before the switch may still be reading the previous copy.
            for path in copies.iterdir():
                if snapshots.NAME.fullmatch(path.name) and path.name not in (name, previous):
                    _retire(path)
        count = len(json.loads((target / snapshots.MANIFEST).read_bytes())["files"])
    return Pulled(str(stack), name, directory / folder, count, changed)


class _Directory:
    """A store in a local directory, as a `snapshots.Source`."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def head(self) -> tuple[str | None, History]:
        return snapshots.current(self._store), snapshots.history(self._store)

    def read(self, snapshot: str, file: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return (self._store.snapshots / snapshot / file).read_bytes()
        return None


def _source(location: str) -> snapshots.Source:
    if not is_url(location):
        return _Directory(store_at(location))
    from opledger.storage.remote.bucket import Bucket
    from opledger.storage.remote.head import BucketSnapshots

    return BucketSnapshots(Bucket(location))


def _require_ours(directory: Path, copies: Path, stack: Stack) -> None:
    """Refuses a directory that a pull must not replace. It must be new, empty, or an earlier pull of this stack."""
    if directory.is_symlink() and directory.readlink().parts[:1] == (copies.name,):
        held = [path.parent.relative_to(directory).as_posix() for path in directory.glob(f"*/*/*/{DATABASE.marker}")]
        if held and str(stack) not in held:
            raise InputError(f"{directory} holds {held[0]}; give each stack a directory of its own")
    elif directory.is_symlink() or directory.is_file() or (directory.is_dir() and any(directory.iterdir())):
        raise InputError(f"{directory} was not made by `opledger pull`, which would replace it; name a new directory")
    elif directory.is_dir() and (directory.is_mount() or directory.samefile(".")):
        raise InputError(f"{directory} is in use and cannot be replaced; name a new directory inside it")


def _copy(source: snapshots.Source, name: str, listed: dict[str, str], stack: Stack, database: Path) -> dict[str, str]:
    """Copies the stack's files and the communication tables that its mapping names. Returns their checksums."""

    def copy_folder(folder: str) -> dict[str, str]:
        files = {file: checksum for file, checksum in listed.items() if file.startswith(f"{folder}/")}
        for file, checksum in files.items():
            snapshots.copy_verified(source, name, file, checksum, database)
        return files

    own = copy_folder(str(stack))
    return own | copy_folder(posixpath.normpath(f"{stack}/{DATABASE.shared_folder(database / str(stack))}"))


def _retire(copy: Path) -> None:
    """Deletes a pulled copy, or sets it aside if someone has edited it."""
    if kept := snapshots.set_aside_if_edited(copy):
        log.warning("a pulled database had been edited; that copy is now %s", kept)
    elif copy.exists():
        snapshots.discard(copy)
