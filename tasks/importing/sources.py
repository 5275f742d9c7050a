"""Telling what a path holds, and importing it as that."""

from collections.abc import Sequence
from pathlib import Path

from opledger.collectors.captures.layout import find_captures
from opledger.collectors.vendor_tests.tables import Hints, op_named
from opledger.core.errors import InputError
from opledger.core.hardware import Peak
from opledger.core.stack import Stack
from opledger.simulators.tensorcast.mapping.generate import FILE_NAME
from opledger.storage.store import Store
from opledger.tasks.importing.capture import import_capture
from opledger.tasks.importing.database import import_database
from opledger.tasks.importing.record import ImportResult
from opledger.tasks.importing.vendor_tests import find_logs, import_logs


def import_path(
    store: Store,
    stack: Stack,
    path: Path,
    grid: Sequence[int] | None,
    world_size: int | None,
    operator: str | None,
    peak: Peak | None,
) -> ImportResult:
    """`peak` goes before the one that is known for the stack's device."""
    if operator and not op_named(operator):
        raise InputError(f"--operator {operator}: name a collective, such as all_reduce")
    # A stack's own directory, its mapping, or the root of a tree of databases.
    for directory in (path.parent if path.name == FILE_NAME else path, path / str(stack)):
        if (directory / FILE_NAME).is_file():
            return import_database(store, stack, directory, grid, peak)
        for misnamed in (each for each in (directory, *directory.glob("*")) if _is_misnamed_mapping(each)):
            raise InputError(f"{misnamed} is not read, by the simulator either; rename it to {FILE_NAME}")
    if (path / "measurements").is_dir() and (path / "runs").is_dir():
        raise InputError(f"{path} is a store; `opledger merge {path}` takes in its runs")
    if (path.is_file() or not find_captures(path)) and (logs := find_logs(path)):
        return import_logs(store, stack, logs, Hints(operator and op_named(operator), world_size), grid, peak)
    return import_capture(store, stack, path, grid, world_size, peak)


def _is_misnamed_mapping(path: Path) -> bool:
    name = path.name.lower().replace("-", "_")
    return path.is_file() and name.startswith(("op_mapping.y", "op_mappings.y", "opmapping.y"))
