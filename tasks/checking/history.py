"""Each case's history on a stack: its usual time, its noise from run to run, and how it was last measured.

A case's log time is taken to scatter around a constant level, until a confirmed or accepted change begins a new one.
Only microbenchmarks count. docs/history.md describes the checks that use this.
"""

import hashlib
import itertools
import json
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from opledger.core.method import METHOD_COLUMNS, Method
from opledger.core.stack import Stack
from opledger.storage import ledger
from opledger.storage.columns import codes, mapped, with_columns
from opledger.storage.index import read_index, write_index
from opledger.storage.retractions import standing, unretracted
from opledger.storage.store import Store

# The highest noise that a case is ever credited with, as a standard deviation of log time. However erratic a case has
# been, twice its usual time is then still noticed.
MOST_NOISE = 0.15
# How many of a case's newest good rows by one method make up its history, and how many of its newest other rows.
_WINDOW = 8
# How many differences between consecutive runs it takes to estimate the usual noise of a stack.
_STEPS_FOR_A_STACK = 20
# The same for a kernel, which otherwise gets its stack's estimate.
_STEPS_FOR_A_KERNEL = 100
# A handful of values say little about their scatter, so a case keeps its own only if it is this many times the usual.
_CLEARLY_NOISIER = 1.7
# How many rows may be read before those outside the windows are dropped. It bounds the memory.
_FOLD_ROWS = 500_000
# A history with fewer rows is read quickly enough without an index.
_INDEXED_ROWS = 10_000

_COPIED = ("run_id", "case_id", "kernel_type", "cluster", "status", "remark", "median_us", "device_seconds", "sequence")
_DERIVED_FROM = ("source", "accepted_from", "measured_at", "driver", "libraries", "rank_median_us")
_COLUMNS = (*_COPIED, "method", *METHOD_COLUMNS, *_DERIVED_FROM)


@dataclass(frozen=True)
class CaseHistory:
    """What the recent runs say of a case that has had a good time, by the method of the newest such time."""

    # The newest good time.
    published_us: float
    # The geometric mean of the good times since the last change, and how many they are.
    level_us: float
    runs: int
    # The standard deviation of log time from run to run, or None if there is too little history to tell.
    noise: float | None
    # Whether the newest try gave no good time.
    in_doubt: bool
    # The rest describes the newest good row. `software` is its `software_digest`.
    run_id: str
    sequence: int
    measured_at_ns: int
    device_seconds: float
    method: Method
    software: str
    # Its slowest rank's median over its own, which leaves the waiting out. It is 1 for a single device.
    waiting: float
    # The histories by the other methods that have measured the case.
    others: tuple["CaseHistory", ...] = ()

    def by(self, method: Method) -> "CaseHistory | None":
        """The history to compare a time by that method with, if there is one."""
        return next((each for each in (self, *self.others) if each.method == method), None)


class HeldRow(NamedTuple):
    """Where the ledger has a time that is held back as suspect."""

    case_id: str
    cluster: str
    run_id: str


class _Row(NamedTuple):
    run_id: str
    case_id: str
    kernel_type: str
    cluster: str
    status: str
    remark: str
    median_us: float
    device_seconds: float
    sequence: int
    measured_at_ns: int
    # The run that took the time, which for an accepted one is not the run that recorded it.
    measured_in: str
    software: str
    slowest_rank_us: float
    method: Method

    @property
    def begins_level(self) -> bool:
        return self.remark in ("changed", "accepted")


@lru_cache
def software_digest(driver: str, libraries: str) -> str:
    """A short name for the versions of the driver and of the libraries, which are given as JSON."""
    return hashlib.sha256(json.dumps([driver, json.loads(libraries)], sort_keys=True).encode()).hexdigest()[:8]


def read_histories(store: Store, stack: Stack, cluster: str = "") -> dict[str, CaseHistory]:
    """The histories by case id, from one cluster's rows and those that name none. Without a cluster, from all rows."""
    table = _recent(store, stack)
    if cluster:
        table = table.filter(pc.is_in(table["cluster"], pa.array(["", cluster])))
    histories: dict[str, CaseHistory] = {}
    kernels: dict[str, str] = {}
    steps: dict[str, list[float]] = defaultdict(list)
    for case_id, rows in _by_case(_windows(table, ["case_id", "method"])):
        # The newest method comes first.
        if methods := dict.fromkeys(row.method for row in reversed(rows) if row.status == "ok"):
            (history, own_steps), *others = (_summary(rows, method) for method in methods)
            histories[case_id] = replace(history, others=tuple(each for each, _ in others)) if others else history
            kernels[case_id] = rows[0].kernel_type
            steps[kernels[case_id]] += own_steps
    usual = _usual_noise(steps)
    return {case_id: _with_usual(history, usual[kernels[case_id]]) for case_id, history in histories.items()}


def held_rows(store: Store, stack: Stack) -> list[HeldRow]:
    """The suspect times that no other good or suspect time of the same case and cluster has followed."""
    table = _recent(store, stack)
    table = table.filter(pc.is_in(table["status"], pa.array(["ok", "suspect"])))
    doubted = table["case_id"].filter(pc.equal(table["status"], "suspect"))
    table = table.filter(pc.is_in(table["case_id"], doubted.combine_chunks()))
    return [
        HeldRow(row.case_id, row.cluster, row.run_id)
        for _, rows in _by_case(table)
        for at, row in enumerate(rows, 1)
        if row.status == "suspect" and not any(same_cluster(row.cluster, later.cluster) for later in rows[at:])
    ]


def same_cluster(one: str, other: str) -> bool:
    """A row of ledger format 1 names no cluster, and matches any."""
    return not one or not other or one == other


def format_us(time_us: float) -> str:
    return f"{time_us:.0f} us" if time_us >= 1000 else f"{time_us:.4g} us"


def _by_case(table: pa.Table) -> Iterator[tuple[str, list[_Row]]]:
    plain, described = (
        zip(*(table[name].to_numpy().tolist() for name in names), strict=True)
        for names in (_Row._fields[:-1], METHOD_COLUMNS)
    )
    methods = itertools.starmap(lru_cache(Method), described)
    rows = (_Row._make((*cells, method)) for cells, method in zip(plain, methods, strict=True))
    return ((case_id, list(own)) for case_id, own in itertools.groupby(rows, lambda row: row.case_id))


def _summary(rows: Sequence[_Row], method: Method) -> tuple[CaseHistory, list[float]]:
    """A case's history, with its own scatter as the noise, and the differences in log time between its runs."""
    alike = [row for row in rows if row.status in ("ok", "suspect") and row.method == method]
    good = [row for row in alike if row.status == "ok"]
    last = good[-1]
    start = max((index for index, row in enumerate(good) if row.begins_level), default=0)
    level = [math.log(row.median_us) for row in good[start:]]
    # One change or suspect time is an event. Several are how this case behaves, and so belong to its noise.
    window = list(itertools.dropwhile(lambda row: row.measured_in != good[0].measured_in, alike))
    erratic = len({row.measured_in for row in window if row.begins_level or row.status != "ok"}) > 1
    scattered = [math.log(row.median_us) for row in window] if erratic else level
    mean = sum(scattered) / len(scattered)
    noise = math.sqrt(sum((each - mean) ** 2 for each in scattered) / (len(scattered) - 1)) if scattered[2:] else None
    history = CaseHistory(
        published_us=last.median_us,
        level_us=math.exp(sum(level) / len(level)),
        runs=len(level),
        noise=noise,
        in_doubt=rows[-1] is not last,
        run_id=last.run_id,
        sequence=last.sequence,
        measured_at_ns=last.measured_at_ns,
        device_seconds=last.device_seconds,
        method=last.method,
        software=last.software,
        waiting=max(1.0, last.slowest_rank_us / last.median_us),
    )
    return history, [abs(after - before) for before, after in itertools.pairwise(scattered)]


def _usual_noise(steps: Mapping[str, list[float]]) -> dict[str, float | None]:
    """Each kernel's noise, from its cases' differences between runs. With too few, it is the whole stack's."""

    def of(sample: list[float]) -> float | None:
        # The median size of the difference of two normal values is 0.954 of their standard deviation.
        return statistics.median(sample) / 0.954 if len(sample) >= _STEPS_FOR_A_STACK else None

    overall = of(list(itertools.chain.from_iterable(steps.values())))
    return {kernel: of(sample) if len(sample) >= _STEPS_FOR_A_KERNEL else overall for kernel, sample in steps.items()}


def _with_usual(history: CaseHistory, usual: float | None) -> CaseHistory:
    own = history.noise is not None and (usual is None or history.noise > _CLEARLY_NOISIER * usual)
    noise = history.noise if own else usual
    others = tuple(_with_usual(each, usual) for each in history.others)
    return replace(history, noise=noise and min(noise, MOST_NOISE), others=others)


def _recent(store: Store, stack: Stack) -> pa.Table:
    """The window of each case, cluster and method, through an index that spares reading old parts again."""
    parts = {path.name: path for path in ledger.parts(store, stack)}
    index, key = store.root / "index" / f"{stack}.history.parquet", ["case_id", "cluster", "method"]
    cached, covered = read_index(index, parts, _narrowed(ledger.read([], _COLUMNS)))
    tables = [cached]
    unread = [path for name, path in parts.items() if name not in covered]
    for batch in unretracted(unread, _COLUMNS, standing(list(parts.values()))):
        tables.append(_narrowed(batch))
        if sum(map(len, tables[1:])) > _FOLD_ROWS:
            tables = [_windows(pa.concat_tables(tables), key)]
    table = _windows(pa.concat_tables(tables), key)
    if covered != parts.keys() and len(table) > _INDEXED_ROWS:
        write_index(index, table, parts)
    return table


def _narrowed(rows: pa.Table) -> pa.Table:
    """The microbenchmarks that were tried, or left in doubt, with the columns of a `_Row`."""
    untried = pc.and_(pc.is_in(rows["status"], pa.array(["deferred", "skipped"])), pc.equal(rows["remark"], ""))
    rows = rows.filter(pc.and_not(pc.equal(rows["source"], "microbench"), untried))
    medians, slowest = rows["rank_median_us"].combine_chunks(), np.zeros(len(rows))
    np.maximum.at(slowest, pc.list_parent_indices(medians).to_numpy(), medians.flatten().to_numpy())
    return with_columns(
        rows.select([*_COPIED, "method", *METHOD_COLUMNS]),
        measured_at_ns=rows["measured_at"].cast(pa.int64()),
        measured_in=pc.if_else(pc.equal(rows["accepted_from"], ""), rows["run_id"], rows["accepted_from"]),
        software=mapped(software_digest, rows["driver"], rows["libraries"]),
        slowest_rank_us=slowest,
    )


def _windows(table: pa.Table, key: Sequence[str]) -> pa.Table:
    """For each value of the `key` columns, the newest good rows and the newest others: by case, then oldest first."""
    if not len(table):
        return table
    good = pc.equal(table["status"], "ok").to_numpy()
    # In format 1, an accepted row has the time of the suspect one that it repeats, and comes after it.
    recorded = (codes(str, table["run_id"]), good, table["measured_at_ns"].to_numpy(), table["sequence"].to_numpy())
    groups = 2 * codes(lambda *cells: cells, *(table[name] for name in key)) + good
    order = np.lexsort((*recorded, groups))
    kept = order[np.searchsorted(groups[order], groups[order], "right") - np.arange(len(order)) <= _WINDOW]
    return table.take(kept[np.lexsort([column[kept] for column in (*recorded, codes(str, table["case_id"]))])])
