"""Where things are in a store, and what differs when machines share one."""

import shutil
import time
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from opledger.core.errors import OpledgerError
from opledger.core.stack import Stack
from opledger.storage.files import locked

# The `snapshot` name and `published_at` time of each kept snapshot, oldest first. One may be marked as held.
History = list[dict[str, str]]


class StoreUnreachable(OpledgerError):
    """A shared store does not answer. A later try may work."""


class WriteConflict(OpledgerError):
    """Another machine changed something in a shared store after this one had read it."""


@dataclass(frozen=True)
class Store:
    """A store in a local directory.

    The methods that exchange data with other machines do nothing here. SharedStore overrides them for a store in a
    bucket, and its `root` is this machine's working copy.
    """

    root: Path

    @property
    def location(self) -> str:
        """The directory or URL by which the user knows this store."""
        return str(self.root)

    def share(self, required: bool = False) -> bool:
        """Makes what was written here visible to other machines, and returns whether that succeeded.

        A failure is only logged, unless `required` is set.
        """
        return True

    def require_usable(self) -> None:
        """Raises InputError if nothing could ever be published here, which is worth knowing before measuring."""

    def refresh(self) -> None:
        """Takes in what other machines have shared."""

    def fetch(self, directory: Path) -> None:
        """Downloads a directory of another machine's run that `refresh` leaves out, such as its captures."""

    def sole_writer(self) -> AbstractContextManager[None]:
        """The lock under which snapshots may change. Taking it also brings a shared store's working copy up to date."""
        return locked(self.snapshots / ".lock")

    def announce(self, current: str, history: History) -> None:
        """Tells other machines which snapshot is current.

        Raises WriteConflict if another machine has announced one since this one entered `sole_writer`.
        """

    def prune_captures(self, older_than_s: float) -> None:
        for captures in self.runs.glob("*/captures"):
            if time.time() - captures.stat().st_mtime > older_than_s:
                shutil.rmtree(captures, ignore_errors=True)

    @property
    def measurements(self) -> Path:
        return self.root / "measurements"

    @property
    def runs(self) -> Path:
        return self.root / "runs"

    @property
    def nights(self) -> Path:
        return self.root / "nights"

    @property
    def snapshots(self) -> Path:
        return self.root / "snapshots"

    @property
    def database(self) -> Path:
        """A symbolic link to the current snapshot."""
        return self.root / "database"

    def rules(self, stack: Stack) -> Path:
        """The directory of the user's mapping rules for a stack."""
        return self.root / "rules" / str(stack)
