"""A store in a bucket. Commands work on this machine's copy of it, so they can go on during an outage."""

import hashlib
import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

from opledger.core.errors import OpledgerError
from opledger.documents.paths import state_directory
from opledger.storage.files import writing
from opledger.storage.remote.bucket import Bucket
from opledger.storage.remote.head import BucketSnapshots, Head
from opledger.storage.remote.working_copy import WorkingCopy, is_capture
from opledger.storage.store import History, Store, StoreUnreachable

log = logging.getLogger(__name__)


class SharedStore(Store):
    """A store whose `root` is a local working copy that is synchronised with a bucket.

    The bucket's client is deliberately no dataclass field: Prefect records a parameter's fields, and the client holds
    credentials.
    """

    def __init__(self, url: str) -> None:
        self._bucket = Bucket(url)
        # Two servers may each have a bucket of this name.
        name = f"{url.split('/')[2]}-{hashlib.sha256(self._bucket.identity.encode()).hexdigest()[:10]}"
        super().__init__(state_directory() / name)
        self._copy, self._snapshots = WorkingCopy(self.root, self._bucket), BucketSnapshots(self._bucket)
        self._refreshed = self.root / ".refreshed"
        self._seen = Head()
        self._retry_at: float | None = None
        self.refresh()

    @property
    def location(self) -> str:
        return self._bucket.url

    def share(self, required: bool = False) -> bool:
        started = time.monotonic()
        if not required and self._retry_at and started < self._retry_at:
            return False
        try:
            with self._naming_unsent():
                self._send()
        except OpledgerError as error:
            # Not even expired credentials are a reason to stop measuring.
            if required:
                raise
            if not self._retry_at:
                log.warning("%s", error)
            # Devices idle while a server hangs. Backing off for nine times as long as this try took keeps that to a
            # tenth of their time.
            self._retry_at = started + 10 * (time.monotonic() - started)
            return False
        return True

    def require_usable(self) -> None:
        # An outage is no reason not to measure.
        with suppress(StoreUnreachable):
            self._bucket.require_conditional_writes()

    def refresh(self) -> None:
        try:
            with self.sole_writer():
                pass
        except StoreUnreachable as error:
            # An address that has never answered may be mistyped, and what was measured for it would never go up.
            if not self._refreshed.exists():
                raise
            when = datetime.fromtimestamp(self._refreshed.stat().st_mtime).astimezone()
            log.warning("%s; going on with this machine's copy of %s", error, f"{when:%Y-%m-%d %H:%M %Z}")

    def fetch(self, directory: Path) -> None:
        try:
            self._copy.fetch(directory)
        except StoreUnreachable:
            if not directory.exists():
                raise

    @contextmanager
    def sole_writer(self) -> Iterator[None]:
        with super().sole_writer(), self._naming_unsent():
            self._send()
            # A publisher shares its rows before it writes the head. Reading the head first therefore gives this
            # machine every row that the head's snapshot was made from, and a later head makes its own write fail.
            self._seen = self._snapshots.read_head()
            self._copy.receive()
            self._snapshots.follow(self._seen, self)
            with writing(self._refreshed):
                self._refreshed.touch()
            yield

    def announce(self, current: str, history: History) -> None:
        # Another command on this machine may have recorded rows that the draft has taken in.
        self._send()
        self._seen = self._snapshots.advance(self._seen, current, history, self)

    def prune_captures(self, older_than_s: float) -> None:
        super().prune_captures(older_than_s)
        runs: dict[str, dict[str, float]] = defaultdict(dict)
        for name, entry in self._bucket.list("runs/").items():
            if is_capture(name):
                runs[name.split("/")[1]][name] = entry.modified_at
        old = (files for files in runs.values() if time.time() - max(files.values()) > older_than_s)
        self._bucket.remove(name for files in old for name in files)

    def _send(self) -> None:
        self._copy.send()
        if self._retry_at:
            log.warning("%s answers again, and has everything from this machine", self.location)
        self._retry_at = None

    @contextmanager
    def _naming_unsent(self) -> Iterator[None]:
        """Adds to a StoreUnreachable error how many files still wait to be uploaded, and where they are."""
        try:
            yield
        except StoreUnreachable as error:
            if not (count := self._copy.unsent()):
                raise
            raise StoreUnreachable(
                f"{error}; {count} new files are safe in {self.root}, and go up with the next command on this machine"
            ) from None
