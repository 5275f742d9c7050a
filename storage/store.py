"""Where things are in a store, and what differs when machines share one."""

import re
import shutil
import time
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from opledger.core.errors import InputError, OpledgerError
from opledger.core.stack import Stack
from opledger.storage.files import locked

History = list[dict[str, str]]

_S3_URL = re.compile(r"s3://[\w.-]{3,255}(/(?!\.\.?(/|$))[\w.+=, -]+)*")


class StoreUnreachable(OpledgerError):
    """A shared store does not answer. A later try may work."""


class Overtaken(OpledgerError):
    """Another machine changed something in a shared store after this one had read it."""


def checked_location(location: str | Path) -> str:
    """An absolute directory or a URL, safe to log. A refused URL is not repeated, because it may hold a secret."""
    if not (text := str(location)):
        raise InputError("the store's location is empty; name a directory or s3://BUCKET/PREFIX")
    # pathlib turns s3://bucket into s3:/bucket, which must not become a directory.
    if "://" not in text and not text.lower().startswith("s3:"):
        return str(Path(text).expanduser().absolute())
    if re.search(r"[@?#]|://.*:", text):
        raise InputError(
            "a store's URL must not hold credentials, options or a server's address; "
            "set AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL instead"
        )
    if not _S3_URL.fullmatch(text.rstrip("/")):
        raise InputError("a store is a directory or s3://BUCKET/PREFIX, with letters, digits and _ . + - in its names")
    return text.rstrip("/")


def is_url(location: str) -> bool:
    """For what `checked_location` returned."""
    return location.startswith("s3://")


@dataclass(frozen=True)
class Store:
    """A store in a directory. For one in a bucket, `root` is this machine's working copy."""

    root: Path

    @staticmethod
    def at(location: str | Path) -> "Store":
        checked = checked_location(location)
        if is_url(checked):
            from opledger.storage.remote.shared_store import SharedStore

            return SharedStore(checked)
        root = Path(checked)
        if root.exists() and not root.is_dir():
            raise InputError(f"--store {location} is a file; name a directory")
        return Store(root)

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
        """Tells other machines which snapshot is current. Raises Overtaken if one did since `sole_writer` began."""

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
