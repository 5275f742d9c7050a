"""Where things are in a store."""

from dataclasses import dataclass
from pathlib import Path

from opledger.core.errors import InputError
from opledger.core.stack import Stack


@dataclass(frozen=True)
class Store:
    root: Path

    @classmethod
    def at(cls, location: str | Path) -> "Store":
        if "://" in str(location):
            raise InputError(f"--store {location}: a store must be a directory")
        root = Path(location).expanduser().absolute()
        if root.exists() and not root.is_dir():
            raise InputError(f"--store {location} is a file; name a directory")
        return cls(root)

    def share(self) -> None:
        """Makes what was written here visible to the store's other users. A directory needs nothing for that."""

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
