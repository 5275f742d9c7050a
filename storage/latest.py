"""The newest good measurement of each case: the part of the ledger that a database is made from."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from opledger.core.case import CASE_COLUMNS
from opledger.core.errors import OpledgerError
from opledger.core.stack import Stack
from opledger.storage import ledger
from opledger.storage.files import replacing
from opledger.storage.store import Store

COLUMNS = (
    *("run_id", "case_id", *CASE_COLUMNS, "source", "status", "measured_at", "operator_version", "bytes_moved"),
    *("sample_count", "median_us", "mean_us", "std_us", "spread", "flops", "timing", "cache", "ranks"),
    *("launched_kernels", "core_type", "op_state", "counters"),
    *("device_name", "driver", "libraries", "grid", "opledger_version"),
)
_COVERED = b"opledger.covered_parts"
_FOLD_ROWS = 200_000


def latest(store: Store, stack: Stack) -> pa.Table:
    """One row for each case and source, oldest first.

    Once the ledger is mostly history, the result is kept under STORE/index with the names of the parts that it
    covers, so that the next call reads only newer parts. That file is a cache: deleting it changes nothing.
    """
    parts = {path.name: path for path in ledger.parts(store, stack)}
    index = store.root / "index" / f"{stack}.parquet"
    table, covered = _read_index(index, set(parts))
    pending: list[pa.Table] = []
    seen = len(table)
    for batch in ledger.batches([path for name, path in parts.items() if name not in covered], COLUMNS):
        pending.append(batch.filter(pc.equal(batch["status"], "ok")))
        seen += len(batch)
        if sum(map(len, pending)) > max(_FOLD_ROWS, 2 * len(table)):
            table, pending = _newest([table, *pending]), []
    table = _newest([table, *pending])
    if covered != parts.keys() and seen > len(table) * 1.5 and seen > 10_000:
        # A reader may have no right to write here, or no room.
        with suppress(OSError, OpledgerError), replacing(index) as scratch:
            described = table.replace_schema_metadata({_COVERED: json.dumps(sorted(parts))})
            pq.write_table(described, scratch, write_page_checksum=True)
    return table


def _read_index(index: Path, parts: set[str]) -> tuple[pa.Table, set[str]]:
    """Its rows and the parts that they cover. Nothing, if it is absent, damaged or covers a part that is gone."""
    with suppress(OSError, ValueError, KeyError), pq.ParquetFile(index, page_checksum_verification=True) as file:
        covered = set(json.loads((file.schema_arrow.metadata or {})[_COVERED]))
        if covered <= parts and file.schema_arrow.names == list(COLUMNS):
            return file.read().replace_schema_metadata(), covered
    return ledger.read([], COLUMNS), set()


def _newest(tables: Iterable[pa.Table]) -> pa.Table:
    table = pa.concat_tables(tables)
    order = pc.sort_indices(table, [("measured_at", "ascending"), ("run_id", "ascending")]).to_numpy()
    keys = table.select(["case_id", "source"]).take(order).append_column("position", pa.array(np.arange(len(table))))
    last = keys.group_by(["case_id", "source"], use_threads=False).aggregate([("position", "max")])["position_max"]
    return table.take(order[np.sort(last.to_numpy())]).combine_chunks()
