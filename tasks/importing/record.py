"""Recording an import once: a manifest that says what it was, and its rows."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from opledger.core.errors import InputError
from opledger.core.finding import Finding
from opledger.core.stack import Stack
from opledger.storage import ledger
from opledger.storage.files import locked, write_json
from opledger.storage.store import Store


@dataclass
class ImportResult:
    """What any import came to. `run_id` is None if the stack had all of it already."""

    stack: str
    run_id: str | None = None
    # The number of ledger rows with each status.
    cases: Counter[str] = field(default_factory=Counter)
    # How much cannot be published, for each reason.
    unpublishable: Counter[str] = field(default_factory=Counter)
    findings: list[Finding] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "findings": [finding.to_json() for finding in self.findings]}


@contextmanager
def importing(store: Store) -> Iterator[None]:
    """Holds the lock for an import. Imports go one at a time, so that each sees the others' manifests."""
    with locked(store.root / "import.lock"):
        yield
    store.share()


def earlier_imports(store: Store, stack: Stack) -> Iterator[dict[str, Any]]:
    """The manifests of the stack's imports whose rows are in the ledger, in the order in which they were recorded."""
    for run_id in dict.fromkeys(map(ledger.run_of, ledger.parts(store, stack))):
        path = store.runs / run_id / "manifest.json"
        try:
            manifest = dict(json.loads(path.read_bytes())) if path.exists() else {}
        except (ValueError, TypeError) as error:
            raise InputError(f"{path} is damaged ({error}); restore it, or an import may be counted twice") from error
        if manifest.get("kind") == "import":
            yield manifest


def record_import(store: Store, stack: Stack, run_id: str, manifest: dict[str, Any], rows: pa.Table) -> None:
    """Writes an import's manifest and rows.

    The manifest goes first and counts only once the rows exist, so a crash neither loses nor repeats an import.
    """
    path = store.runs / run_id / "manifest.json"
    write_json(path, manifest | {"kind": "import", "state": "recording"})
    ledger.append(store, stack, run_id, rows)
    write_json(path, manifest | {"kind": "import", "state": "finished"})
