"""Retractions: records that keep a run's rows out of publications and histories, while the rows stay in the ledger.

Each is a part of the ledger without rows, so it travels wherever the rows do. An undoing names the retractions that it
lifts, so the outcome depends on neither clocks nor the order in which stores are merged.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from opledger.core.errors import InputError
from opledger.core.measurement import new_run_id, timestamp
from opledger.core.stack import Stack
from opledger.storage import ledger
from opledger.storage.files import replacing
from opledger.storage.schema import SCHEMA
from opledger.storage.store import Store

_KEY = b"opledger.retraction"
# A row that repeats another run's time, by an acceptance or a second import, falls with that run.
_RUN_COLUMNS = ("run_id", "accepted_from", "counted_in")
COLUMNS = ("case_id", *_RUN_COLUMNS)


@dataclass(frozen=True)
class Retraction:
    """Takes back some cases of a run, or all of them if `case_ids` is empty. One that `lifts` others is an undoing."""

    run_id: str
    reason: str
    case_ids: Sequence[str] = ()
    lifts: Sequence[str] = ()
    id: str = field(default_factory=new_run_id)
    recorded_at: str = field(default_factory=timestamp)

    def covers(self, rows: pa.Table) -> pa.ChunkedArray:
        """Whether it takes back each of some rows, which have the COLUMNS."""
        covered = pc.equal(rows["run_id"], self.run_id)
        for name in _RUN_COLUMNS[1:]:
            covered = pc.or_(covered, pc.equal(rows[name], self.run_id))
        return pc.and_(covered, pc.is_in(rows["case_id"], pa.array(self.case_ids))) if self.case_ids else covered


def append(store: Store, stack: Stack, retraction: Retraction) -> None:
    name = f"{retraction.id}.retraction.{retraction.run_id}.{ledger.next_sequence(store, stack):013d}.parquet"
    table = SCHEMA.empty_table().replace_schema_metadata(SCHEMA.metadata | {_KEY: json.dumps(asdict(retraction))})
    with replacing(store.measurements / str(stack) / name) as scratch:
        pq.write_table(table, scratch)


def is_retraction(part_name: str) -> bool:
    return ".retraction." in part_name


def standing(parts: Sequence[Path]) -> list[Retraction]:
    """The retractions among a stack's parts that nothing has lifted."""
    records = [_read(path) for path in parts if is_retraction(path.name)]
    lifted = {name for each in records for name in each.lifts}
    return [each for each in records if not each.lifts and each.id not in lifted]


def unretracted(paths: Sequence[Path], columns: Sequence[str], retractions: Sequence[Retraction]) -> Iterator[pa.Table]:
    """Like `ledger.batches`, without the rows that are taken back."""
    for batch in ledger.batches(paths, list(dict.fromkeys([*columns, *COLUMNS])) if retractions else columns):
        for retraction in retractions:
            batch = batch.filter(pc.invert(taken)) if pc.any(taken := retraction.covers(batch)).as_py() else batch
        yield batch.select(list(columns))


def _read(path: Path) -> Retraction:
    try:
        with ledger.opened(path) as file:
            # Parquet keeps the record twice, as text and inside the Arrow schema, and has a checksum for neither.
            if (record := file.schema_arrow.metadata[_KEY]) != file.metadata.metadata[_KEY]:
                raise ValueError("its two copies of the retraction differ")
            return Retraction(**json.loads(record))
    except InputError as error:
        raise InputError(f"{error}; without it, run {path.name.split('.')[2]} must be retracted again") from error
