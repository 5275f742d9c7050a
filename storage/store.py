"""Where things are in a store, and what differs when machines share one."""

import shutil
import time
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from opledger.core.errors import OpledgerError
from opledger.core.stack import Stack
from opledger.storage.files import locked

History = list[dict[str, str]]


class StoreUnreachable(OpledgerError):
    """A shared store does not answer. A later try may work."""


class WriteConflict(OpledgerError):
    """Another machine changed something in a shared store after this one had read it."""


@dataclass(frozen=True)
class Store:
    """A store in a directory. For one in a bucket, `root` is this machine's working copy."""

    root: Path

    @property
    def location(self) -> str:
        """What the user calls this store."""
        return str(self.root)

    def share(self, required: bool = False) -> bool:
        """Makes what was written here visible to other machines. Failing is only a warning, unless `required`."""
        return True

    def refresh(self) -> None:
        """Takes in what other machines have shared."""

    def fetch(self, directory: Path) -> None:
        """Brings a part of another machine's run that `refresh` leaves behind, such as its captures."""

    def sole_writer(self) -> AbstractContextManager[None]:
        """Snapshots change only inside this, which starts from everything that has been shared."""
        return locked(self.snapshots / ".lock")

    def announce(self, current: str, history: History) -> None:
        """Tells other machines which snapshot is current. Raises WriteConflict if one did since `sole_writer` began."""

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
    def snapshots(self) -> Path:
        return self.root / "snapshots"

    @property
    def database(self) -> Path:
        """A symbolic link to the current snapshot."""
        return self.root / "database"

    def rules(self, stack: Stack) -> Path:
        """The directory of the user's mapping rules for a stack."""
        return self.root / "rules" / str(stack)
