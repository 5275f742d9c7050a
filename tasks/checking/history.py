"""What a stack's recent microbenchmarks say of each case: its level, its noise, and how it was last measured."""

import hashlib
import itertools
import json
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from opledger.core.stack import Stack
from opledger.storage import ledger
from opledger.storage.index import read_index, write_index
from opledger.storage.store import Store

# A good measurement whose reason starts with one of these begins a new level.
CHANGED, ACCEPTED = "changed", "accepted"
# A deferred case whose reason ends in this stays in doubt.
CANARY_MOVED = ", and a canary near it has moved"

_WINDOW = 8
_PLAIN = (
    "run_id",
    "case_id",
    "kernel_type",
    "status",
    "median_us",
    "device_seconds",
    "operator_version",
    "timing",
    "cache",
)
_SOFTWARE = ("driver", "libraries", "environment")
_COLUMNS = (*_PLAIN, *_SOFTWARE, "measured_at", "source", "reason")
_FOLD_ROWS, _INDEXED_ROWS = 500_000, 10_000
# Variables that differ from job to job and do not bear on a time.
_INCIDENTAL = re.compile(r"VISIBLE|PORT|RANK|LOG|DEBUG|PATH|DIR|HOME")
_ENOUGH_STEPS = 20
# However erratic a case has been, twice the time is still noticed.
MOST_NOISE = 0.15


@dataclass(frozen=True)
class CaseHistory:
    """`level_us` averages the `runs` good values since the last change. `noise` is the standard deviation of log time
    from run to run, where history tells. `in_doubt` means that the newest try gave no good value."""

    published_us: float
    level_us: float
    runs: int
    noise: float | None
    in_doubt: bool
    run_id: str
    measured_at_ns: int
    device_seconds: float
    operator_version: int
    timing: str
    cache: str
    software: str


class _Row(NamedTuple):
    run_id: str
    case_id: str
    kernel_type: str
    status: str
    median_us: float
    device_seconds: float
    operator_version: int
    timing: str
    cache: str
    software: str
    measured_at_ns: int
    new_level: bool


@lru_cache
def software_digest(driver: str, libraries: str, environment: str) -> str:
    """Of a provenance as the ledger spells it."""
    bearing = {name: value for name, value in json.loads(environment).items() if not _INCIDENTAL.search(name)}
    return hashlib.sha256(json.dumps([driver, json.loads(libraries), bearing], sort_keys=True).encode()).hexdigest()[:8]


def read_histories(store: Store, stack: Stack) -> dict[str, CaseHistory]:
    """By case id, for each case that has had a good value."""
    columns = (column.to_numpy().tolist() for column in _recent(store, stack).columns)
    histories: dict[str, CaseHistory] = {}
    kernels: dict[str, str] = {}
    steps: dict[str, list[float]] = defaultdict(list)
    for case_id, group in itertools.groupby(map(_Row._make, zip(*columns, strict=True)), lambda row: row.case_id):
        rows = list(group)
        if any(row.status == "ok" for row in rows):
            kernels[case_id] = rows[0].kernel_type
            histories[case_id], own_steps = _summary(rows)
            steps[kernels[case_id]] += own_steps
    usual = _usual_noise(steps)
    return {case_id: _with_usual(history, usual[kernels[case_id]]) for case_id, history in histories.items()}


def suspect_runs(store: Store, stack: Stack) -> dict[str, str]:
    """For each case whose newest time was held back, the run that measured it."""
    rows = _recent(store, stack)
    rows = rows.filter(pc.is_in(rows["status"], pa.array(["ok", "suspect"])))
    ids, statuses, runs = (rows[name].to_pylist() for name in ("case_id", "status", "run_id"))
    newest = {case_id: index for index, case_id in enumerate(ids)}
    return {case_id: runs[index] for case_id, index in newest.items() if statuses[index] == "suspect"}


def format_us(time_us: float) -> str:
    return f"{time_us:.0f} us" if time_us >= 1000 else f"{time_us:.4g} us"


def _summary(rows: Sequence[_Row]) -> tuple[CaseHistory, list[float]]:
    """A case's past with its own scatter as the noise, and the steps in log time between its runs at one level."""
    last = next(row for row in reversed(rows) if row.status == "ok")
    method = last.operator_version, last.timing, last.cache
    alike = [
        row
        for row in rows
        if row.status in ("ok", "suspect") and (row.operator_version, row.timing, row.cache) == method
    ]
    good = [row for row in alike if row.status == "ok"]
    start = max((index for index, row in enumerate(good) if row.new_level), default=0)
    level = [math.log(row.median_us) for row in good[start:]]
    # One surprise is an event. Several are how this case behaves, and so belong to its noise.
    surprises = [row for row in alike if row.measured_at_ns >= good[0].measured_at_ns]
    erratic = len({row.measured_at_ns for row in surprises if row.new_level or row.status != "ok"}) > 1
    scattered = [math.log(row.median_us) for row in surprises] if erratic else level
    mean = sum(scattered) / len(scattered)
    noise = math.sqrt(sum((each - mean) ** 2 for each in scattered) / (len(scattered) - 1)) if scattered[2:] else None
    history = CaseHistory(
        published_us=last.median_us,
        level_us=math.exp(sum(level) / len(level)),
        runs=len(level),
        noise=noise,
        in_doubt=rows[-1] is not last,
        run_id=last.run_id,
        measured_at_ns=last.measured_at_ns,
        device_seconds=last.device_seconds,
        operator_version=last.operator_version,
        timing=last.timing,
        cache=last.cache,
        software=last.software,
    )
    return history, [abs(after - before) for before, after in itertools.pairwise(scattered)]


def _usual_noise(steps: Mapping[str, list[float]]) -> dict[str, float | None]:
    """Each kernel's, or the stack's where the kernel has too little history."""

    def of(sample: list[float]) -> float | None:
        # The median size of the difference of two normal values is 0.954 of their deviation.
        return statistics.median(sample) / 0.954 if len(sample) >= _ENOUGH_STEPS else None

    overall = of(list(itertools.chain.from_iterable(steps.values())))
    return {kernel: of(sample) if len(sample) >= 5 * _ENOUGH_STEPS else overall for kernel, sample in steps.items()}


def _with_usual(history: CaseHistory, usual: float | None) -> CaseHistory:
    """A handful of values say little about their scatter, so it counts only where it is clearly above the usual."""
    own = history.noise is not None and (usual is None or history.noise > 1.7 * usual)
    noise = history.noise if own else usual
    return replace(history, noise=noise and min(noise, MOST_NOISE))


def _recent(store: Store, stack: Stack) -> pa.Table:
    """Each case's last few good rows and last few others, by case and then by time."""
    parts = {path.name: path for path in ledger.parts(store, stack)}
    index = store.root / "index" / f"{stack}.history.parquet"
    cached, covered = read_index(index, parts, _narrowed(ledger.read([], _COLUMNS)))
    tables = [cached]
    for batch in ledger.batches([path for name, path in parts.items() if name not in covered], _COLUMNS):
        tables.append(_narrowed(batch))
        if sum(map(len, tables[1:])) > _FOLD_ROWS:
            tables = [_windows(pa.concat_tables(tables))]
    table = _windows(pa.concat_tables(tables))
    if covered != parts.keys() and len(table) > _INDEXED_ROWS:
        write_index(index, table, parts)
    return table


def _narrowed(rows: pa.Table) -> pa.Table:
    untried = pc.is_in(rows["status"], pa.array(["deferred", "skipped"]))
    untried = pc.and_not(untried, pc.ends_with(rows["reason"], CANARY_MOVED))
    rows = rows.filter(pc.and_not(pc.equal(rows["source"], "microbench"), untried))
    spelt = pc.binary_join_element_wise(*(rows[name] for name in _SOFTWARE), "\0").combine_chunks().dictionary_encode()
    digests = pa.array([software_digest(*text.split("\0")) for text in spelt.dictionary.to_pylist()], pa.string())
    derived = (
        digests.take(spelt.indices),
        rows["measured_at"].cast(pa.int64()),
        pc.match_substring_regex(rows["reason"], f"^({CHANGED}|{ACCEPTED})"),
    )
    return pa.table([*rows.select(list(_PLAIN)).columns, *derived], list(_Row._fields))


def _windows(table: pa.Table) -> pa.Table:
    if not len(table):
        return table
    case = table["case_id"].combine_chunks().dictionary_encode().indices.to_numpy().astype(np.int64)
    good, at = pc.equal(table["status"], "ok").to_numpy(), table["measured_at_ns"].to_numpy()
    order = np.lexsort((at, 2 * case + good))
    group = (2 * case + good)[order]
    kept = order[np.searchsorted(group, group, "right") - np.arange(len(group)) <= _WINDOW]
    # An accepted value has the time of the suspect row that it repeats, and comes after it.
    return table.take(kept[np.lexsort((good[kept], at[kept], case[kept]))])
