"""Writing a simulator's files: into a user's directory, and into each snapshot."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from opledger.core.errors import InputError, OpledgerError
from opledger.core.finding import Finding
from opledger.core.stack import Stack, pick_stack
from opledger.simulators.common.interface import EXPORT_RECORD, Export, Simulator
from opledger.simulators.common.measured import is_measured_for
from opledger.simulators.registry import DATABASE, SIMULATORS
from opledger.storage import ledger, snapshots
from opledger.storage.files import replacing
from opledger.storage.store import Store


def only_stack(store: Store, named: str | None) -> Stack:
    """The named stack of the ledger, which need not be named if it is the only one."""
    stacks = ledger.stacks(store)
    if not stacks:
        raise InputError(f"{store.location} holds no measurements; `opledger run` or `opledger import` adds some")
    if named is None and len(stacks) > 1:
        raise InputError(f"{store.location} has several stacks; give --stack with one of {', '.join(map(str, stacks))}")
    return stacks[0] if named is None else Stack.parse(pick_stack(named, stacks, store.location))


def export_to(directory: Path, store: Store, stack: Stack, simulator: Simulator) -> Export:
    """Writes the export, in place of an earlier one. Other files in the directory stay, and none is written over."""
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory} is a file; name a directory")
    if any(snapshots.NAME.fullmatch(each.parent.name) and each.name == "database" for each in _up(directory)):
        raise InputError(f"{directory} lies in a published snapshot, which never changes; name another directory")
    earlier, export = _files_of_earlier(directory, stack, simulator), _recorded(store, stack, simulator)
    for name in sorted({*earlier, *export.files} - {EXPORT_RECORD}):
        path = directory / name
        if path.exists() and _checksum(path.read_bytes()) not in (earlier.get(name), _checksum(export.files.get(name))):
            raise InputError(f"{path} is not as an export wrote it, and would be lost; move it away, and export again")
    # The record comes last. Until then each file is the earlier export's or this one's, so a cut-short one is repeated.
    for name in earlier.keys() - export.files.keys():
        (directory / name).unlink(missing_ok=True)
    _write(export, directory)
    if held := snapshots.held(snapshots.history(store)):
        message = f"the rollback to snapshot {held} does not hold for this export; `opledger pull` gives that one's"
        export.findings.append(Finding("rollback", "warning", message))
    return export


def add_to_snapshot(store: Store, stack: Stack, directory: Path) -> Iterator[Finding]:
    """Gives a stack's directory a folder for each further simulator that a workload was measured for.

    A workload that lacks rows costs the others nothing. An export that is refused as a whole is left out, so that no
    snapshot has rows that were taken back.
    """
    for name, simulator in SIMULATORS.items():
        if simulator is not DATABASE and is_measured_for(store, stack, name):
            try:
                export = _recorded(store, stack, simulator, in_part=True)
            except OpledgerError as error:
                yield Finding("export", "warning", f"is left out: {error}", name)
            else:
                _write(export, directory / name)
                yield from (replace(each, place=f"{name}/{each.place}") for each in export.findings)


def _recorded(store: Store, stack: Stack, simulator: Simulator, in_part: bool = False) -> Export:
    export = simulator.export(store, stack, in_part)
    checksums = {name: _checksum(content) for name, content in export.files.items()}
    record = {"simulator": simulator.name, "stack": str(stack), **export.facts, "files": checksums}
    return replace(export, files=export.files | {EXPORT_RECORD: f"{json.dumps(record, indent=1)}\n".encode()})


def _files_of_earlier(directory: Path, stack: Stack, simulator: Simulator) -> dict[str, str]:
    if not (path := directory / EXPORT_RECORD).exists():
        return {}
    try:
        record = json.loads(path.read_bytes())
        whose, files = (record["simulator"], record["stack"]), dict(record["files"])
        if any({"", ".."} & set(name.split("/")) for name in files):
            raise ValueError("it names a file elsewhere")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged ({error}); export to a new directory") from None
    if whose != (simulator.name, str(stack)):
        raise InputError(f"{directory} holds the export of {whose[1]} for {whose[0]}; give each one its own directory")
    return files


def _write(export: Export, directory: Path) -> None:
    for name, content in export.files.items():
        with replacing(directory / name) as scratch:
            scratch.write_bytes(content)


def _up(directory: Path) -> list[Path]:
    return [directory.resolve(), *directory.resolve().parents]


def _checksum(content: bytes | None) -> str:
    return "" if content is None else hashlib.sha256(content).hexdigest()
