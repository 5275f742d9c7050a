"""The newest good measurement of each case: the part of the ledger that a database is made from."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from opledger.core.case import CASE_COLUMNS
from opledger.core.stack import Stack
from opledger.storage import ledger
from opledger.storage.columns import Integers
from opledger.storage.index import read_index, write_index
from opledger.storage.store import Store

COLUMNS = (
    *("run_id", "case_id", *CASE_COLUMNS, "source", "status", "measured_at", "operator_version", "bytes_moved"),
    *("sample_count", "median_us", "mean_us", "std_us", "spread", "flops", "timing", "cache", "ranks"),
    *("launched_kernels", "core_type", "op_state", "counters"),
    *("device_name", "driver", "libraries", "grid", "opledger_version"),
)
_KEY = ["case_id", "source"]
_FOLD_ROWS = 200_000


def latest(store: Store, stack: Stack) -> pa.Table:
    """One row for each case and source, oldest first.

    Once the ledger is mostly history, the result is kept under STORE/index with the names of the parts that it
    covers, so that the next call reads only newer parts. That file is a cache: deleting it changes nothing.
    """
    parts = {path.name: path for path in ledger.parts(store, stack)}
    index = store.root / "index" / f"{stack}.parquet"
    table, covered = read_index(index, parts, ledger.read([], COLUMNS))
    pending: list[pa.Table] = []
    contenders, unread = _contenders([path for name, path in parts.items() if name not in covered])
    seen = len(table) + unread
    for batch in ledger.batches(contenders, COLUMNS):
        pending.append(batch.filter(pc.equal(batch["status"], "ok")))
        if sum(map(len, pending)) > max(_FOLD_ROWS, 2 * len(table)):
            table, pending = _newest([table, *pending]), []
    table = _newest([table, *pending])
    if covered != parts.keys() and seen > len(table) * 1.5 and seen > 10_000:
        write_index(index, table, parts)
    return table


def _contenders(paths: Sequence[Path]) -> tuple[list[Path], int]:
    """The parts that may hold a case's newest good row, and the rows of all. It reads four narrow columns."""
    tables = [ledger.read([], [*_KEY, "measured_at"])]
    spans: list[tuple[Path, int, int]] = []
    count = pending = 0
    for path in paths:
        for batch in ledger.batches([path], [*_KEY, "measured_at", "status"]):
            count, pending = count + len(batch), pending + len(batch)
            tables.append(batch.drop_columns("status").filter(pc.equal(batch["status"], "ok")))
            if len(times := _nanoseconds(tables[-1])):
                spans.append((path, times.min(), times.max()))
            if pending > max(4 * _FOLD_ROWS, 2 * len(tables[0])):
                tables, pending = [_newest_times(tables)], 0
    newest = np.sort(_nanoseconds(_newest_times(tables)))
    held = (path for path, first, last in spans if newest.searchsorted(first) < newest.searchsorted(last, "right"))
    return list(dict.fromkeys(held)), count


def _newest_times(tables: Iterable[pa.Table]) -> pa.Table:
    newest = pa.concat_tables(tables).group_by(_KEY, use_threads=False).aggregate([("measured_at", "max")])
    return newest.select([*_KEY, "measured_at_max"]).rename_columns([*_KEY, "measured_at"])


def _nanoseconds(table: pa.Table) -> Integers:
    return np.asarray(table["measured_at"].cast(pa.int64()))


def _newest(tables: Iterable[pa.Table]) -> pa.Table:
    table = pa.concat_tables(tables)
    order = pc.sort_indices(table, [("measured_at", "ascending"), ("run_id", "ascending")]).to_numpy()
    keys = table.select(_KEY).take(order).append_column("position", pa.array(np.arange(len(table))))
    last = keys.group_by(_KEY, use_threads=False).aggregate([("position", "max")])["position_max"]
    return table.take(order[np.sort(last.to_numpy())]).combine_chunks()
