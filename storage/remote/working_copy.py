"""Keeping a directory's measurements, runs, nights and rules in step with a bucket's."""

import filecmp
import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timezone
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from opledger.core.errors import InputError
from opledger.storage.files import locked, replacing, write_json, writing
from opledger.storage.remote.bucket import Bucket, Entry, in_parallel
from opledger.storage.runs import ELSEWHERE, RunDirectory
from opledger.storage.store import WriteConflict

log = logging.getLogger(__name__)

# Sent in this order and listed in the reverse, so whoever sees a finished run also sees its rows and their rules.
_AREAS = ("rules/", "measurements/", "runs/", "nights/")
_PLANS = ("plan.json", "reserve.json")


class _Synced(NamedTuple):
    """A file's state when it was last synchronised: its ETag in the bucket, and its local size and mtime."""

    etag: str
    stamp: str | None


class WorkingCopy:
    """A local directory that is synchronised with a bucket in both directions.

    In a conflict the bucket's version wins, and the local file moves to `set-aside/`. The only local files that are
    ever deleted are captures that were pruned from the bucket.
    """

    def __init__(self, root: Path, bucket: Bucket) -> None:
        self._root, self._bucket = root, bucket
        self._synced: dict[str, _Synced] = {}

    def send(self) -> None:
        with self._syncing():
            for names in self._waiting():
                in_parallel(self._send, names)

    def receive(self) -> None:
        with self._syncing():
            listings = {area: self._bucket.list(area) for area in reversed(_AREAS)}
            for area in _AREAS:
                self._drop([name for name in self._synced if name.startswith(area) and name not in listings[area]])
                self._take({name: entry for name, entry in listings[area].items() if not _is_bulky(name)})

    def fetch(self, directory: Path) -> None:
        with self._syncing():
            listed = self._bucket.list(f"{directory.relative_to(self._root).as_posix()}/")
            self._take({name: entry for name, entry in listed.items() if not (self._root / name).exists()})

    def unsent(self) -> int:
        with self._syncing():
            return sum(map(len, self._waiting()))

    @contextmanager
    def _syncing(self) -> Iterator[None]:
        """Locks the working copy, loads the record of synchronised files, and saves it afterwards.

        The record is read each time, because every command on this machine uses the same working copy.
        """
        path = self._root / ".synced.json"
        with locked(self._root / ".sync.lock"):
            try:
                recorded = json.loads(path.read_bytes()) if path.exists() else {}
                before = {name: _Synced(*values) for name, values in recorded.items()}
            except (ValueError, TypeError, AttributeError) as error:
                raise InputError(f"{path} is damaged ({error}); delete it, and every file is compared again") from None
            self._synced = dict(before)
            try:
                yield
            finally:
                if self._synced != before:
                    write_json(path, self._synced)

    def _waiting(self) -> list[list[str]]:
        """The names of the files to upload, in batches that must be sent in order."""
        state = cache(self._state)
        rules, runs, nights = (list(filter(self._changed, self._walk(area))) for area in ("rules/", "runs/", "nights/"))
        # A run writes its ledger parts before it updates its manifest, so listing the parts second misses none that a
        # listed manifest counts. Parts are immutable: one that changed here is damaged, and is not sent again.
        parts = [name for name in self._walk("measurements/") if name not in self._synced]
        # A journal grows with every case, and a capture may be half written, so they wait for the run's end.
        runs = [name for name in runs if not _is_bulky(name) or state(_run_of(name)) not in (None, "running")]
        manifests = [name for name in runs if name == f"{_run_of(name)}/manifest.json"]
        records = [name for name in runs if not _is_bulky(name) and name not in manifests]
        return [rules, parts, records, manifests, nights, list(filter(_is_bulky, runs))]

    def _state(self, run: str) -> str | None:
        with suppress(InputError):
            return str(RunDirectory(self._root / run).read("manifest")["state"])
        return None

    def _walk(self, area: str) -> Iterator[str]:
        for parent, directories, files in os.walk(self._root / area):
            directories[:] = [name for name in directories if not name.startswith(".")]
            prefix = Path(parent).relative_to(self._root).as_posix()
            yield from (f"{prefix}/{name}" for name in files if not name.startswith("."))

    def _stamp(self, name: str) -> str | None:
        with suppress(FileNotFoundError):
            status = (self._root / name).stat()
            return f"{status.st_size}:{status.st_mtime_ns}"
        return None

    def _changed(self, name: str) -> bool:
        stamp = self._stamp(name)
        return stamp is not None and (name not in self._synced or stamp != self._synced[name].stamp)

    def _send(self, name: str) -> None:
        path, stamp, known = self._root / name, self._stamp(name), self._synced.get(name)
        if _is_bulky(name):
            with suppress(FileNotFoundError):  # Pruned meanwhile.
                self._bucket.upload(path, name)
                self._synced[name] = _Synced("", stamp)
        elif name.startswith("runs/") and not (self._root / _run_of(name) / ELSEWHERE).exists():
            self._synced[name] = _Synced(self._bucket.write(name, path.read_bytes()), stamp)
        else:
            try:
                self._synced[name] = _Synced(self._bucket.swap(name, path.read_bytes(), known and known.etag), stamp)
            except WriteConflict:
                self._synced.pop(name, None)
                if theirs := self._bucket.list(name).get(name):
                    self._download({name: theirs}, name)
                elif known:
                    self._send(name)
                else:
                    raise

    def _take(self, listed: dict[str, Entry]) -> None:
        """Downloads the listed objects that are missing or stale here, and marks new runs as another machine's."""
        wanted = [name for name, entry in listed.items() if self._is_behind(name, entry)]
        for run in {self._root / _run_of(name) for name in wanted if name.startswith("runs/")}:
            if not run.exists() or not any(run.iterdir()):
                with replacing(run / ELSEWHERE) as scratch:
                    scratch.touch()
        # Readers find a run by its manifest, so that comes last.
        for last in (False, True):
            batch = (name for name in wanted if name.endswith("/manifest.json") == last)
            in_parallel(partial(self._download, listed), batch)

    def _is_behind(self, name: str, entry: Entry) -> bool:
        if self._changed(name):
            return name.startswith("measurements/")
        return self._stamp(name) is None or self._synced[name].etag != entry.etag

    def _download(self, listed: dict[str, Entry], name: str) -> None:
        path = self._root / name
        with replacing(path) as scratch:
            if _is_bulky(name):
                self._bucket.download(name, scratch)
            else:
                scratch.write_bytes(self._bucket.read(name))
            # A part never changes, so if two versions of one differ, either may be the good one.
            precious = self._changed(name) or (name.startswith("measurements/") and path.exists())
            if precious and not filecmp.cmp(path, scratch, shallow=False):
                kept = self._set_aside([name]) / name
                log.warning("%s/%s differs from this machine's, which is now %s", self._bucket.url, name, kept)
        self._synced[name] = _Synced(listed[name].etag, self._stamp(name))

    def _drop(self, gone: list[str]) -> None:
        """Handles the files that were removed from the bucket: captures are deleted here, and others are set aside."""
        present = [name for name in gone if (self._root / name).exists()]
        for name in filter(is_capture, present):
            (self._root / name).unlink(missing_ok=True)
        if others := [name for name in present if not is_capture(name)]:
            message = "%s no longer has %s (%d files in all); this machine's copies are now in %s"
            log.warning(message, self._bucket.url, others[0], len(others), self._set_aside(others))
        for name in gone:
            del self._synced[name]

    def _set_aside(self, names: list[str]) -> Path:
        directory = self._root / "set-aside" / f"{datetime.now(timezone.utc):%Y%m%dT%H%M%S%f}"
        with writing(directory):
            for name in names:
                (directory / name).parent.mkdir(parents=True, exist_ok=True)
                (self._root / name).rename(directory / name)
        return directory


def is_capture(name: str) -> bool:
    return name.startswith("runs/") and name.startswith(f"{_run_of(name)}/captures/")


def _run_of(name: str) -> str:
    return "/".join(name.split("/")[:2])


def _is_bulky(name: str) -> bool:
    """Whether a file is a run's plan, journal, log or capture, which other machines fetch only on demand."""
    area, *path = name.split("/")
    return area == "runs" and not (len(path) == 2 and name.endswith(".json") and path[1] not in _PLANS)
