"""The tables of one stack's database, ours or not."""

from pathlib import Path
from typing import Any

from opledger.core.errors import InputError
from opledger.core.hardware import grid_of
from opledger.core.stack import DeviceKind, Stack
from opledger.documents.paths import user_path
from opledger.documents.strict_yaml import suggest
from opledger.simulators.tensorcast.database.reader import DatabaseDirectory
from opledger.simulators.tensorcast.lookup.table import NotMeasured, Table
from opledger.simulators.tensorcast.mapping.generate import FILE_NAME, for_json
from opledger.simulators.tensorcast.mapping.readers import reading_of
from opledger.simulators.tensorcast.mapping.respelled import as_measured
from opledger.simulators.tensorcast.matching.keys import Lookup, lookup_of


def stack_directories(path: Path) -> dict[str, Path]:
    """Each stack's directory by its name. `path` is a stack's directory, a directory above several, or a store."""
    if not path.is_dir():
        raise InputError(f"{path} is not a directory")
    root = (path / "database" if (path / "database").is_dir() else path).resolve()
    for depth in range(4):
        if found := sorted(root.glob("*/" * depth + FILE_NAME)):
            return {"/".join(file.parts[-4:-1]): file.parent for file in found}
    raise InputError(f"{path} holds no {FILE_NAME}, so it is not a database")


class Tables:
    """One stack's mapping before re-spelling, and its tables by kernel name. Each is read when first asked for."""

    def __init__(self, directory: Path) -> None:
        database = DatabaseDirectory.open(directory)
        self.directory, self.paths = directory, database.tables()
        self.mapping: dict[str, Any] = for_json(as_measured(database.mapping))
        self._database = database
        self._read: dict[str, Table] = {}

    @classmethod
    def at(cls, path: Path) -> "Tables":
        stacks = stack_directories(user_path(path))
        if len(stacks) > 1:
            raise InputError(f"{path} holds {len(stacks)} stacks; name one of {', '.join(stacks)}")
        return cls(*stacks.values())

    @property
    def kind(self) -> DeviceKind:
        """A database without our provenance comes from msmodeling's tools, which measure on Ascend alone."""
        provenance = self.mapping.get("provenance")
        stack = provenance.get("stack") if isinstance(provenance, dict) else None
        return "npu" if stack is None else Stack.parse(str(stack)).kind

    @property
    def grid(self) -> tuple[int, ...]:
        return grid_of(str(self.mapping.get("device")), self.mapping.get("grid_shape"))

    def lookup_of(self, kernel: str) -> Lookup:
        """How the kernel's rows are told apart, which re-spelling makes finer than `mapping` says."""
        return lookup_of(kernel, self._database.mapping)

    def __getitem__(self, kernel: str) -> Table:
        if kernel not in self._read:
            if kernel not in self.paths:
                remedy = suggest(kernel, self.paths) if self.paths else "it has no tables at all"
                raise NotMeasured(f"the database has no table of {kernel}; {remedy}")
            try:
                lookup, sheet = lookup_of(kernel, self.mapping), self._database.sheet(self.paths[kernel])
                self._read[kernel] = Table(sheet, lookup, reading_of(self.mapping, *lookup.kernels))
            except OSError as error:
                raise InputError(f"cannot read {self.paths[kernel]}: {error.strerror}") from error
        return self._read[kernel]
