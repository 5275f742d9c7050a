"""The newest good measurement of each identity: the part of the ledger that a database is made from.

A row's identity is its case, source, method and cluster, and a collective's grid. The newest row is the one that was
recorded last, except that profiler captures go by their own dates, since an old capture may be imported at any time.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from opledger.core.case import CASE_COLUMNS
from opledger.core.gate import LONGEST_US, SHORTEST_US
from opledger.core.method import CAPTURED, METHOD_COLUMNS
from opledger.core.stack import Stack
from opledger.storage import ledger
from opledger.storage.columns import Integers, flags, with_columns
from opledger.storage.grids import are_collectives
from opledger.storage.index import read_index, write_index
from opledger.storage.retractions import Retraction, standing, unretracted
from opledger.storage.store import Store

_IDENTITY = ["case_id", "source", "method", "cluster", "grid"]
COLUMNS = (
    *(*_IDENTITY, "run_id", *CASE_COLUMNS, *METHOD_COLUMNS, "status", "sequence", "measured_at", "precedence"),
    *("sample_count", "median_us", "mean_us", "std_us", "spread", "flops", "bytes_moved", "ranks"),
    *("launched_kernels", "core_type", "op_state", "counters"),
    *("device_name", "driver", "libraries", "opledger_version"),
)
# How many rows may be read before those that have been replaced are dropped. It bounds the memory.
_FOLD_ROWS = 200_000
# A ledger with fewer rows is read quickly enough without an index.
_INDEXED_ROWS = 10_000
# So is one that has fewer than this many rows for each one that is the newest.
_INDEXED_HISTORY = 1.5
# Added to a sequence, this lifts it above every time in nanoseconds until the year 2255.
_AFTER_ANY_DATE = 9 * 10**18


def latest(store: Store, stack: Stack) -> pa.Table:
    """One good row for each identity, oldest first.

    Once the ledger is mostly history, the result is kept under STORE/index with the names of the parts that it
    covers, so that the next call reads only newer parts. That file is a cache: deleting it changes nothing.
    """
    parts = {path.name: path for path in ledger.parts(store, stack)}
    index = store.root / "index" / f"{stack}.parquet"
    table, covered = read_index(index, parts, ledger.read([], COLUMNS))
    pending: list[pa.Table] = []
    retractions = standing(list(parts.values()))
    contenders, unread = _contenders([path for name, path in parts.items() if name not in covered], retractions)
    seen = len(table) + unread
    for batch in unretracted(contenders, COLUMNS, retractions):
        pending.append(good(batch))
        if sum(map(len, pending)) > max(_FOLD_ROWS, 2 * len(table)):
            table, pending = newest([table, *pending]), []
    table = newest([table, *pending])
    if covered != parts.keys() and seen > len(table) * _INDEXED_HISTORY and seen > _INDEXED_ROWS:
        write_index(index, table, parts)
    return table


def newest(tables: Iterable[pa.Table]) -> pa.Table:
    """Of some good rows, the newest of each identity, oldest first."""
    rows = pa.concat_tables(tables)
    kept = _last_of_each(_identities(rows), _oldest_first(rows))
    if len(kept) < len(rows) and _captured(rows).any():
        # A capture's place depends on the other captures, so rows that are gone must have no say in it.
        rows = rows.take(kept)
        kept = _oldest_first(rows)
    return rows.take(kept).combine_chunks()


def one_for_each_case(rows: pa.Table) -> pa.Table:
    """Of rows from `newest` that share a case and a source, the one that was recorded last. The order is kept."""
    as_recorded = np.argsort(rows["sequence"].to_numpy(), kind="stable")
    kept = _last_of_each(rows.select(["case_id", "source"]), as_recorded)
    return rows if len(kept) == len(rows) else rows.take(np.sort(kept))


def good(rows: pa.Table) -> pa.Table:
    """The rows that may be published. Earlier releases took any positive time, so the gate's bounds apply here too."""
    within = pc.and_(pc.greater_equal(rows["median_us"], SHORTEST_US), pc.less_equal(rows["mean_us"], LONGEST_US))
    return rows.filter(pc.and_(pc.equal(rows["status"], "ok"), within))


def _identities(rows: pa.Table) -> pa.Table:
    """In format 1, a microbenchmark replaced the earlier ones of its case whatever their method. That stands."""
    format_1 = pc.and_(pc.equal(rows["sequence"], 0), pc.equal(rows["source"], "microbench"))
    grid = pc.if_else(are_collectives(rows), rows["grid"], "")
    return with_columns(rows.select(_IDENTITY), method=pc.if_else(format_1, "", rows["method"]), grid=grid)


def _oldest_first(rows: pa.Table) -> Integers:
    """The rows' positions, in the order of recording. A capture never comes before one with an earlier date."""
    place, captures = rows["sequence"].to_numpy().copy(), np.flatnonzero(_captured(rows))
    by_date = captures[np.lexsort((place[captures], _nanoseconds(rows)[captures]))]
    place[by_date] = np.maximum.accumulate(place[by_date])
    keys = with_columns(rows.select(["measured_at", "sequence", "run_id", "precedence"]), place=place)
    ascending = [(name, "ascending") for name in ("place", "measured_at", "sequence", "run_id")]
    return np.asarray(pc.sort_indices(keys, [*ascending, ("precedence", "descending")]), np.int64)


def _last_of_each(keys: pa.Table, order: Integers) -> Integers:
    """Of the positions in `order`, those that are the last with their key."""
    turns = np.empty(len(order), np.int64)
    turns[order] = np.arange(len(order))
    groups = keys.append_column("turn", pa.array(turns)).group_by(keys.column_names, use_threads=False)
    return order[np.sort(np.asarray(groups.aggregate([("turn", "max")])["turn_max"], np.int64))]


def _contenders(paths: Sequence[Path], retractions: Sequence[Retraction]) -> tuple[list[Path], int]:
    """The parts that may hold an identity's newest good row, and the number of rows in all. It reads few columns."""
    columns = [*_IDENTITY, "kernel_type", "sequence", "measured_at", "status", "median_us", "mean_us"]
    tables = [_with_recency(ledger.read([], columns))]
    spans: list[tuple[Path, int, int]] = []
    count = pending = 0
    for path in paths:
        for batch in unretracted([path], columns, retractions):
            count, pending = count + len(batch), pending + len(batch)
            tables.append(_with_recency(good(batch)))
            if len(times := tables[-1]["when"].to_numpy()):
                spans.append((path, times.min(), times.max()))
            if pending > max(4 * _FOLD_ROWS, 2 * len(tables[0])):
                tables, pending = [_newest_times(tables)], 0
    winning = np.sort(_newest_times(tables)["when"].to_numpy())
    held = (path for path, first, last in spans if winning.searchsorted(first) < winning.searchsorted(last, "right"))
    return list(dict.fromkeys(held)), count


def _with_recency(rows: pa.Table) -> pa.Table:
    """Each row's identity, and `when`: one number that is highest for the newest row of that identity."""
    sequence = rows["sequence"].to_numpy()
    when = np.where(_captured(rows) | (sequence == 0), _nanoseconds(rows), _AFTER_ANY_DATE + sequence)
    return with_columns(_identities(rows), when=when)


def _newest_times(tables: Iterable[pa.Table]) -> pa.Table:
    times = pa.concat_tables(tables).group_by(_IDENTITY, use_threads=False).aggregate([("when", "max")])
    return times.select([*_IDENTITY, "when_max"]).rename_columns([*_IDENTITY, "when"])


def _captured(rows: pa.Table) -> np.ndarray:
    return flags(pc.equal(rows["method"], CAPTURED))


def _nanoseconds(rows: pa.Table) -> Integers:
    return np.asarray(rows["measured_at"].cast(pa.int64()), np.int64)
