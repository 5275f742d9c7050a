"""Taking another store's ledger, runs and rules into this one. Nothing that this one has is changed."""

import filecmp
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opledger.core.errors import InputError
from opledger.core.finding import Finding
from opledger.storage import ledger, retractions, snapshots
from opledger.storage.files import replacing
from opledger.storage.runs import ELSEWHERE, manifests
from opledger.storage.schema import SCHEMA
from opledger.storage.store import Store
from opledger.tasks.importing.record import importing

# A part's sequence this far ahead of the clock, in milliseconds, is no matter of time zones.
_AHEAD_MS = 86400_000


@dataclass
class Merge:
    """What a merge added: the runs, the ledger's parts with their rows, and the files of rules."""

    runs: list[str] = field(default_factory=list)
    parts: int = 0
    rows: int = 0
    rules: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)


def merge(store: Store, other: Store) -> Merge:
    """Adds what `store` lacks. If a part of the other's ledger is damaged, nothing is added."""
    if not (stacks := ledger.stacks(other)):
        raise InputError(f"{other.location} holds no measurements, so it is no store to merge")
    if other.root.resolve() == store.root.resolve():
        raise InputError(f"{other.location} is the store itself; name the one that it goes into with --store")
    result, parts = Merge(), [part for stack in stacks for part in ledger.parts(other, stack)]
    with importing(store):
        new = [part for part in parts if _is_new(part, _twin(part, other, store))]
        result.parts, result.rows = len(new), sum(map(len, ledger.batches(new, SCHEMA.names)))
        retractions.standing(new)
        _copy_rules(store, other, result)
        _copy_runs(store, other, result)
        # Retractions go first, so that a publication in between never shows a row that was taken back.
        for part in sorted(new, key=lambda part: not retractions.is_retraction(part.name)):
            _copy(part, _twin(part, other, store))
    if max(map(ledger.sequence_of, new), default=0) > time.time_ns() // 10**6 + _AHEAD_MS:
        message = "its clock was ahead of this machine's, so its rows count as newer than all that this store has"
        result.findings.append(Finding("date", "warning", message, other.location))
    if held := snapshots.held(snapshots.history(other)):
        message = f"is rolled back to {held}, which does not carry over; `opledger retract` the runs that were at fault"
        result.findings.append(Finding("rollback", "warning", message, other.location))
    return result


def _twin(path: Path, other: Store, store: Store) -> Path:
    return store.root / path.relative_to(other.root)


def _is_new(theirs: Path, ours: Path) -> bool:
    if ours.exists() and not filecmp.cmp(theirs, ours, shallow=False):
        raise InputError(f"{theirs} and {ours} differ, though a part never changes; move the damaged one away")
    return not ours.exists()


def _files(directory: Path) -> Iterator[Path]:
    for path in sorted(directory.rglob("*")):
        hidden = any(name.startswith(".") for name in path.relative_to(directory).parts)
        if path.is_file() and not path.is_symlink() and not hidden:
            yield path


def _copy(theirs: Path, ours: Path) -> None:
    with replacing(ours) as scratch:
        shutil.copyfile(theirs, scratch)


def _copy_rules(store: Store, other: Store, result: Merge) -> None:
    for theirs in _files(other.root / "rules"):
        if not (ours := _twin(theirs, other, store)).exists():
            _copy(theirs, ours)
            result.rules.append(str(ours))
        elif not filecmp.cmp(theirs, ours, shallow=False):
            result.findings.append(Finding("rules", "warning", f"stays as it is, and differs from {theirs}", str(ours)))


def _copy_runs(store: Store, other: Store, result: Merge) -> None:
    ours = {directory.id: manifest for directory, manifest in manifests(store)}
    imported = {mark: run_id for run_id, manifest in ours.items() for mark in _marks(manifest)}
    for directory, manifest in manifests(other):
        target, state = store.runs / directory.id, ours.get(directory.id, {}).get("state")
        if manifest["state"] == "running":
            message = f"has not ended; `opledger publish --store {other.location}` records what it has measured"
            result.findings.append(Finding("run", "warning", message, directory.id))
        # A run that had not ended at an earlier merge may have by now.
        if state and not (state == "running" != manifest["state"] and (target / ELSEWHERE).exists()):
            continue
        with replacing(target / ELSEWHERE) as scratch:
            scratch.touch()
        # Readers find a run by its manifest, so that comes last.
        for theirs in sorted(_files(directory.path), key=lambda path: path == directory.path / "manifest.json"):
            _copy(theirs, _twin(theirs, other, store))
        result.runs.append(directory.id)
        for twin in {imported[mark] for mark in _marks(manifest) if mark in imported}:
            message = f"imported the same data as run {twin}; to take that data back, retract both"
            result.findings.append(Finding("duplicate", "warning", message, directory.id))


def _marks(manifest: dict[str, Any]) -> list[str]:
    """What an import is recognised by."""
    marks = [
        *(each["identity"] for each in manifest.get("captures", ())),
        *manifest.get("logs", ()),
        manifest.get("content"),
    ]
    return [f"{manifest['stack']} {mark}" for mark in marks if mark]
