"""Recording an import once: a manifest that says what it was, and its rows."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from opledger.core.errors import InputError
from opledger.core.finding import Finding
from opledger.core.measurement import Measurement
from opledger.core.stack import Stack
from opledger.simulators.tensorcast.database.writer import cases_to_publish
from opledger.storage import ledger
from opledger.storage.files import locked, write_json
from opledger.storage.retractions import standing
from opledger.storage.runs import RunDirectory
from opledger.storage.store import Store


@dataclass
class ImportResult:
    """What any import came to. `run_id` is None if the stack had all of it already.

    `published` counts its cases that the next publication will hold. It is None if the stack cannot be published.
    """

    stack: str
    run_id: str | None = None
    # The number of ledger rows with each status.
    cases: Counter[str] = field(default_factory=Counter)
    # How much cannot be published, for each reason.
    unpublishable: Counter[str] = field(default_factory=Counter)
    findings: list[Finding] = field(default_factory=list)
    published: int | None = None

    def count(self, measurements: Sequence[Measurement]) -> None:
        self.cases.update(each.status for each in measurements)
        self.unpublishable.update(each.reason for each in measurements if each.status != "ok")

    def summary(self) -> Iterator[str]:
        raise NotImplementedError

    @property
    def outlook(self) -> str:
        count = self.cases["ok"] if self.published is None else self.published
        behind = f"; {self.cases['ok'] - count:,} more are sound, but repeat a case or give way to another row"
        return f"{count:,} can be published{behind * (self.cases['ok'] > count)} (run {self.run_id})"

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "findings": [finding.to_json() for finding in self.findings]}


def content_digest(measurements: Sequence[Measurement], described: object) -> str:
    """A fingerprint of some rows and of their description, which stays the same when a spreadsheet saves the files."""
    digest = hashlib.sha256(repr(described).encode())
    for each in measurements:
        times = f"{each.statistics.median_us:.7g} {each.statistics.mean_us:.7g}" if each.statistics else ""
        digest.update(f"{each.case.id} {each.source} {each.status} {times}".encode())
    return digest.hexdigest()


@contextmanager
def importing(store: Store) -> Iterator[None]:
    """Holds the lock for an import. Imports go one at a time, so that each sees the others' manifests."""
    with locked(store.root / "import.lock"):
        yield
    store.share()


def earlier_imports(store: Store, stack: Stack) -> Iterator[dict[str, Any]]:
    """The manifests of the stack's imports whose rows are in the ledger, in the order in which they were recorded.

    One that was retracted whole gains `retracted`, with the reason.
    """
    parts = ledger.parts(store, stack)
    retracted = {each.run_id: {"retracted": each.reason} for each in standing(parts) if not each.case_ids}
    for run_id in dict.fromkeys(map(ledger.run_of, parts)):
        directory = RunDirectory(store.runs / run_id)
        try:
            manifest = directory.read("manifest") if (directory.path / "manifest.json").exists() else {}
        except InputError as error:
            raise InputError(f"{error}; without it, an import may be counted twice") from None
        if manifest.get("kind") == "import":
            yield manifest | retracted.get(run_id, {})


def still_retracted(manifests: Iterable[dict[str, Any]], place: str) -> Iterator[Finding]:
    """Says why data that those imports had is not recorded again, if they were all retracted."""
    manifests = list(manifests)
    for each in manifests[-1:] if all("retracted" in each for each in manifests) else ():
        message = f"is retracted ({each['retracted']}); `opledger retract {each['run_id']} --undo` puts it back"
        yield Finding("retracted", "warning", message, place)


def record_import(store: Store, stack: Stack, result: ImportResult, receipts: dict[str, Any], rows: pa.Table) -> None:
    """Writes an import's manifest and rows, and counts those that will be published.

    The manifest goes first and counts only once the rows exist, so a crash neither loses nor repeats an import.
    """
    assert result.run_id
    path = store.runs / result.run_id / "manifest.json"
    write_json(path, result.to_json() | receipts | {"kind": "import", "state": "recording"})
    ledger.append(store, stack, result.run_id, rows)
    try:
        result.published = cases_to_publish(store, stack, result.run_id)
    except InputError as error:
        result.findings.append(Finding("stack", "warning", f"cannot be published: {error}", str(stack)))
    write_json(path, result.to_json() | receipts | {"kind": "import", "state": "finished"})
