"""A bucket's snapshots, and its head: the object that names the current one.

The head changes only by compare-and-swap, so of two publishers that race, one fails and learns of the other.
"""

import hashlib
import json
import logging
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from uuid import uuid4

from opledger.core.errors import InputError, OpledgerError
from opledger.storage import snapshots
from opledger.storage.remote.bucket import Bucket, in_parallel
from opledger.storage.store import History, Store, WriteConflict

log = logging.getLogger(__name__)

_HEAD = "snapshots/head.json"
# Files of a snapshot that the head does not list are deleted only at this age, since a publisher may be uploading it.
_ABANDONED_AFTER_S = 86400


@dataclass(frozen=True)
class Head:
    """The content of head.json, and the ETag with which it was read.

    `revision` is random and new in every write, so an ETag never recurs and a swap cannot miss a change that was
    undone.
    """

    current: str | None = None
    history: History = field(default_factory=list)
    revision: str = ""
    etag: str | None = None


class BucketSnapshots:
    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket

    def read_head(self) -> Head:
        # The ETag is taken first. If the head changes in between, a swap fails, which is safe.
        if not (entry := self._bucket.list(_HEAD).get(_HEAD)):
            return Head()
        with suppress(ValueError, KeyError, TypeError):
            record = json.loads(self._bucket.read(_HEAD))
            head = Head(record["current"], record["history"], record["revision"], entry.etag)
            names = snapshots.names(head.history)
            if record["format_version"] == 1 and head.current in names and all(map(snapshots.NAME.fullmatch, names)):
                return head
        raise InputError(
            f"{self._bucket.url}/{_HEAD} is damaged, or from a newer opledger; upgrade, or remove it and publish again"
        )

    def head(self) -> tuple[str | None, History]:
        head = self.read_head()
        return head.current, head.history

    def read(self, snapshot: str, file: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return self._bucket.read(f"snapshots/{snapshot}/{file}")
        return None

    def follow(self, head: Head, store: Store) -> None:
        """Makes a working copy's snapshots match `head`, downloading those that it lacks.

        A damaged snapshot is skipped. If that is the current one, the `database` link is left dangling.
        """
        for name in snapshots.names(head.history):
            try:
                if not (store.snapshots / name).exists():
                    self._download(name, store)
            except snapshots.DamagedSnapshot as error:
                if name == head.current:
                    log.warning("%s", error)
        if head.current:
            snapshots.install(store, head.current, head.history)
            snapshots.sweep(store)
        else:
            store.database.unlink(missing_ok=True)
            (store.snapshots / "history.json").unlink(missing_ok=True)

    def advance(self, seen: Head, current: str, history: History, store: Store) -> Head:
        """Uploads the snapshot `current` and makes the head name it. Returns the new head.

        Raises WriteConflict if the head is no longer `seen`.
        """
        self._bucket.require_conditional_writes()
        # Publishing overwrites database/. If the store has never had a snapshot, the files there are someone else's.
        if not seen.current and self._bucket.list("database/") and not self._bucket.list("snapshots/"):
            raise InputError(f"{self._bucket.url}/database must be opledger's own; move it away, and import it")
        self._upload(current, store)
        revision = uuid4().hex
        record = {"format_version": 1, "current": current, "history": history, "revision": revision}
        try:
            head = Head(current, history, revision, self._bucket.swap(_HEAD, json.dumps(record).encode(), seen.etag))
        except WriteConflict:
            # A write whose response was lost is retried, and then conflicts with its own first try. That is a success.
            if (head := self.read_head()).revision != revision:
                raise
        try:
            self._remove_pruned(seen, head)
            self._mirror_current(store)
        except (OpledgerError, FileNotFoundError) as error:
            log.warning("snapshot %s is current, but the copy of it under database/ may lag: %s", current, error)
        return head

    def _download(self, name: str, store: Store) -> None:
        files = snapshots.listed_files(self, name)
        with snapshots.scratch_in(store.snapshots) as database:
            in_parallel(lambda file: snapshots.copy_verified(self, name, file, files[file], database), files)
            snapshots.seal(database, name, files, store.snapshots / name)

    def _upload(self, name: str, store: Store) -> None:
        """Uploads a snapshot's files that are missing or different in the bucket, if the local copy is intact."""
        directory, listed = store.snapshots / name, self._bucket.list(f"snapshots/{name}/")

        def send(path: Path) -> None:
            key, content = path.relative_to(store.root).as_posix(), path.read_bytes()
            # Where an ETag is not an MD5, as with some kinds of encryption, the file is merely sent again.
            if key not in listed or listed[key].etag != hashlib.md5(content, usedforsecurity=False).hexdigest():
                self._bucket.write(key, content)

        if not snapshots.altered_files(directory):
            in_parallel(send, filter(Path.is_file, directory.rglob("*")))

    def _remove_pruned(self, seen: Head, head: Head) -> None:
        kept = set(snapshots.names(head.history))
        if pruned := set(snapshots.names(seen.history)) - kept:
            self._bucket.remove(
                key
                for key, entry in self._bucket.list("snapshots/").items()
                if snapshots.NAME.fullmatch(name := key.split("/")[1]) and name not in kept
                if name in pruned or time.time() - entry.modified_at > _ABANDONED_AFTER_S
            )

    def _mirror_current(self, store: Store) -> None:
        """Makes database/ a copy of the current snapshot.

        It repeats until the head has not changed during a copy, so the last of several publishers leaves the right
        files.
        """
        done = Head()
        while (head := self.read_head()).current and head.revision != done.revision:
            # One machine may have pruned this snapshot just as another published it again.
            self._upload(str(head.current), store)
            self._mirror(f"snapshots/{head.current}/")
            done = head

    def _mirror(self, snapshot: str) -> None:
        wanted = {key.removeprefix(snapshot): entry for key, entry in self._bucket.list(f"{snapshot}database/").items()}
        present = self._bucket.list("database/")
        stale = [key for key in wanted if key not in present or present[key].etag != wanted[key].etag]
        in_parallel(lambda key: self._bucket.copy(snapshot + key, key), stale)
        self._bucket.remove(present.keys() - wanted.keys())
