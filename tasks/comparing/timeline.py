"""A stack's timeline: the time that was published for each of its cases, after each run and each retraction.

It is made by replaying the ledger under the rules of a publication. It follows only the cases that have a time today,
and a case counts with its first time until it is measured. So a total over the timeline moves when a published time
does, and never because a run measured other cases than the run before.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone
from functools import cached_property
from pathlib import Path
from typing import cast

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from opledger.core.case import CASE_COLUMNS, Case
from opledger.core.measurement import SOURCES
from opledger.core.method import METHOD_COLUMNS
from opledger.core.stack import Stack
from opledger.storage import ledger, methods
from opledger.storage.columns import Flags, Integers, codes, distinct, flags
from opledger.storage.latest import good, newest
from opledger.storage.retractions import Retraction, is_retraction, standing, unretracted
from opledger.storage.store import Store

Floats = NDArray[np.float64]

# What may explain why a time moved. A `_Setup` holds these of a row, after the name of its stack.
_SETUP_COLUMNS = ("kernel_type", "source", "method", "cluster", "driver", "libraries", *METHOD_COLUMNS)
_COLUMNS = (
    *("case_id", "run_id", "grid", "attrs", "ranks", "sequence", "measured_at", "precedence"),
    *("status", "remark", "median_us", "mean_us", "spread", *_SETUP_COLUMNS),
)
# How many rows may be held before those that have been replaced are dropped. It bounds the memory.
_FOLD_ROWS = 500_000
# Why a move may be a change, in the order of precedence. An ordinary remeasurement has the empty basis.
#   confirmed    its run measured it again, and found it to differ from the case's history
#   accepted     it was held back, and a user accepted it
#   new stack    it is the case's first time on this stack, and replaces the time of the stack before
#   new method   it was taken in another way than the time before, as after an edit of a plugin
# A time that replaces another cluster's is neither confirmed nor of a new method: its run judged it by another history.
BASES = ("confirmed", "accepted", "new stack", "new method", "")

_Setup = tuple[str, ...]


@dataclass(frozen=True)
class Moment:
    """A run, an import, an acceptance or a retraction, by its id. `software` is what changed under the times it moved.

    A stack that follows another on its cluster begins with a moment that has the `earlier` stack's last times.
    """

    id: str
    software: list[str] = field(default_factory=list)
    retracted: Sequence[Retraction] = ()
    restored: Sequence[Retraction] = ()
    earlier: Stack | None = None

    @property
    def at(self) -> datetime:
        return started_at(self.id)


def started_at(run_id: str) -> datetime:
    return datetime.strptime(run_id[:15], "%Y%m%dT%H%M%S").replace(tzinfo=timezone.utc)


class Timeline:
    """`rows` are the ledger's rows that are published today, one for each case. A case goes by its position in them.

    `moves` has a line for each time that was published, in that order:

    moment, case           positions in `moments` and in `rows`
    before_us, after_us    the case's time before and after. The first is NaN if it had none
    noise                  the spreads of both, combined, as a fraction of the time
    basis                  one of BASES
    """

    def __init__(self, store: Store, stack: Stack) -> None:
        rows = methods.publishable(store, stack)
        self.rows, self.newest_run = _by_precedence(rows), rows["run_id"][-1].as_py() if len(rows) else None
        self.kernels = pd.Categorical(self.rows["kernel_type"].to_numpy())
        self.case_ids = pd.Index(self.rows["case_id"].to_numpy())
        self.today_us: Floats = self.rows["median_us"].to_numpy()
        replay = _Replay(store, stack, self.case_ids)
        self.moments, self.moves = replay.moments, replay.moves()
        self._retracted = [(each.run_id, set(each.case_ids)) for each in replay.retractions]

    def case(self, position: int) -> Case:
        return Case.from_json({name: self.rows[name][position].as_py() for name in CASE_COLUMNS})

    def shapes(self, position: int) -> str:
        """A case as text, without its kernel."""
        case = self.case(position)
        return str(case).removeprefix(f"{case.kernel_type} ")

    def position(self, case_id: str) -> int | None:
        return cast(int, self.case_ids.get_loc(case_id)) if case_id in self.case_ids else None

    def taken_back(self, run_id: str, case: int | None = None) -> bool:
        """Whether a retraction that stands takes back a run's time of a case, or else the whole run."""
        own = (ids for retracted, ids in self._retracted if retracted == run_id)
        return any(not ids or (case is not None and self.case_ids[case] in ids) for ids in own)

    def moments_of(self, cases: Flags) -> Integers:
        """The moments that gave one of some cases a time, or took it away."""
        moment, case, *_ = self._columns
        return np.flatnonzero(np.bincount(moment[cases[case]]))

    def total(self, weights: Floats, of: Callable[[Floats], Floats] = np.asarray) -> Floats:
        """After each moment, the sum over the cases of their weight times their time, or times a function `of` it."""
        moment, case, before, after = self._columns
        own = np.flatnonzero(weights[case])
        weight, before, after = weights[case[own]], of(before[own]), of(after[own])
        first = np.isnan(before)
        changes = np.bincount(moment[own], np.where(first, 0, weight * (after - before)), len(self.moments))
        return np.asarray(weight[first] @ after[first] + np.cumsum(changes))

    @cached_property
    def _columns(self) -> list[np.ndarray]:
        return [self.moves[name].to_numpy() for name in ("moment", "case", "before_us", "after_us")]


def _by_precedence(rows: pa.Table) -> pa.Table:
    """Of a case's rows from several sources, the one that a database publishes."""
    if len(pc.unique(rows["source"])) <= 1:
        return rows
    order = np.argsort(codes(SOURCES.index, rows["source"]), kind="stable")
    return rows.take(np.sort(order[~pd.Index(rows["case_id"].to_numpy()[order]).duplicated()]))


class _Replay:
    """Goes through a stack's ledger run by run, and notes each time that would have been published."""

    def __init__(self, store: Store, stack: Stack, case_ids: pd.Index) -> None:
        self.moments: list[Moment] = []
        # The retractions that stand at the last moment so far.
        self.retractions: list[Retraction] = []
        self._stack, self._choices, self._case_ids = stack, methods.user_choices(store, stack), case_ids
        self._moves: list[pd.DataFrame] = []
        # What each case has now. `setup` is a position in `_setups`, or -1 if the case has no time.
        self._now = np.zeros(len(case_ids), [("us", float), ("spread", float), ("sequence", int), ("setup", int)])
        self._now["setup"] = -1
        self._setups: dict[_Setup, int] = {}
        # The good rows so far, and the ways in which those that are published were taken.
        self._candidates: list[pa.Table] = []
        self._ways: set[tuple[str, ...]] = set()
        runs = _parts_by_run(ledger.parts(store, stack))
        if found := _predecessor(store, stack, runs):
            earlier, parts = found
            rows = methods.chosen_from(_newest_of(parts), earlier, methods.user_choices(store, earlier))
            self._publish(rows.filter(pc.field("source") == "microbench"), earlier)
            self.moments.append(Moment(ledger.run_of(parts[-1]), earlier=earlier))
        self._go_through(runs)

    def moves(self) -> pd.DataFrame:
        """A case whose times were all taken back counts with its next one from then on."""
        if not self._moves:
            self._note(np.zeros(0, int), self._now[:0], np.zeros(0, int))
        moves = pd.concat(self._moves, ignore_index=True)
        moves["after_us"] = moves.groupby("case")["after_us"].bfill()
        return moves.assign(
            before_us=moves.groupby("case")["after_us"].shift(),
            basis=pd.Categorical.from_codes(moves["basis"].to_numpy(), pd.Index(BASES)),
        )

    def _go_through(self, runs: dict[str, list[Path]]) -> None:
        seen: list[Path] = []
        for run_id, parts in runs.items():
            seen += parts
            if not is_retraction(parts[0].name):
                self.moments.append(Moment(run_id, self._add(_good_rows(parts, self.retractions))))
                continue
            before, self.retractions = self.retractions, standing(seen)
            self._candidates = [_newest_of(seen)]
            self._choose(retracting=True)
            retracted, restored = (
                [each for each in some if each not in others]
                for some, others in ((self.retractions, before), (before, self.retractions))
            )
            self.moments.append(Moment(run_id, [], retracted, restored))

    def _add(self, rows: pa.Table) -> list[str]:
        """Takes in a run's good rows, and returns what changed in the software."""
        if not len(rows):
            return []
        self._candidates.append(rows)
        if sum(map(len, self._candidates[1:])) > _FOLD_ROWS:
            self._candidates = [newest(self._candidates)]
        if not (len(self._now) and _ways_of(rows) <= self._ways):
            return self._choose()
        # Rows that are taken in a published way just replace their cases' times, unless a run beside theirs was later.
        cases = self._case_ids.get_indexer(pd.Index(rows["case_id"].to_numpy()))
        return self._publish(rows.filter((cases >= 0) & (rows["sequence"].to_numpy() >= self._now["sequence"][cases])))

    def _choose(self, retracting: bool = False) -> list[str]:
        """Chooses among all rows so far, as a publication does, and returns what changed in the software."""
        self._candidates = [newest(self._candidates)]
        rows = _by_precedence(methods.chosen_from(self._candidates[0], self._stack, self._choices))
        measured = rows.filter(pc.field("source") == "microbench")
        kernels = [kernel for kernel, _ in distinct(measured["kernel_type"], measured["method"])[0]]
        self._ways = {way for way in _ways_of(measured) if kernels.count(way[0]) == 1}
        if retracting:
            kept = self._case_ids.isin(rows["case_id"].to_numpy())
            gone = np.flatnonzero((self._now["setup"] >= 0) & ~kept)
            blank = np.full(len(gone), np.array((np.nan, 0, 0, -1), self._now.dtype))
            self._note(gone, blank, np.full(len(gone), BASES.index("")))
        return self._publish(rows, retracting=retracting)

    def _publish(self, rows: pa.Table, earlier: Stack | None = None, retracting: bool = False) -> list[str]:
        """Gives the cases these rows' times, and returns how their software differs from that of the times before."""
        if not len(rows):
            return []
        own, which = distinct(*(rows[name].cast(pa.string()).fill_null("") for name in _SETUP_COLUMNS))
        numbers = [self._setups.setdefault((str(earlier or self._stack), *each), len(self._setups)) for each in own]
        new = np.zeros(len(rows), self._now.dtype)
        new["us"], new["spread"] = rows["median_us"].to_numpy(), rows["spread"].fill_null(0).to_numpy()
        new["sequence"], new["setup"] = rows["sequence"].to_numpy() * (earlier is None), np.array(numbers)[which]
        cases = self._case_ids.get_indexer(pd.Index(rows["case_id"].to_numpy()))
        moved = cases >= 0
        moved[moved] = new[moved] != self._now[cases[moved]]
        cases, new, remarks = cases[moved], new[moved], rows["remark"].filter(moved)
        old = self._now["setup"][cases]
        # An older time that comes back is no news, whatever its own run said of it.
        replacing = (old >= 0) & (not retracting)
        setups = list(self._setups)
        stack, _, source, method, cluster = (np.array([each[at] for each in setups]) for at in range(5))
        # A row that names no cluster matches any.
        own_cluster = (cluster[old] == cluster[new["setup"]]) | (cluster[old] == "") | (cluster[new["setup"]] == "")
        measured = (source[old] == "microbench") & (source[new["setup"]] == "microbench")
        fresh = new["sequence"] >= self._now["sequence"][cases]
        reasons = (
            own_cluster & fresh & flags(pc.equal(remarks, "changed")),
            fresh & flags(pc.equal(remarks, "accepted")),
            measured & (stack[old] != stack[new["setup"]]),
            own_cluster & measured & (method[old] != method[new["setup"]]),
        )
        self._note(cases, new, np.select([replacing & each for each in reasons], range(4), BASES.index("")))
        pairs = set(zip(*(each[replacing & measured].tolist() for each in (old, new["setup"])), strict=True))
        return sorted({text for before, after in pairs for text in _differences(setups[before], setups[after])})

    def _note(self, cases: np.ndarray, new: np.ndarray, bases: np.ndarray) -> None:
        noise = np.hypot(self._now["spread"][cases], new["spread"])
        moves = {"moment": len(self.moments), "case": cases, "after_us": new["us"], "noise": noise, "basis": bases}
        self._moves.append(pd.DataFrame(moves))
        self._now[cases] = new


def _parts_by_run(parts: Sequence[Path]) -> dict[str, list[Path]]:
    """The parts of each run or retraction, in the order in which their last parts were recorded."""
    runs: dict[str, list[Path]] = defaultdict(list)
    for part in parts:
        runs[ledger.run_of(part)] = [*runs.pop(ledger.run_of(part), []), part]
    return runs


def _good_rows(parts: Sequence[Path], retractions: Sequence[Retraction]) -> pa.Table:
    return good(pa.concat_tables([ledger.read([], _COLUMNS), *unretracted(parts, _COLUMNS, retractions)]))


def _newest_of(parts: Sequence[Path]) -> pa.Table:
    """What `latest` gave when the ledger had only these parts."""
    tables, retractions = [ledger.read([], _COLUMNS)], standing(parts)
    for batch in unretracted(parts, _COLUMNS, retractions):
        tables.append(good(batch))
        if sum(map(len, tables[1:])) > _FOLD_ROWS:
            tables = [newest(tables)]
    return newest(tables)


def _ways_of(rows: pa.Table) -> set[tuple[str, ...]]:
    return set(distinct(*(rows[name] for name in ("kernel_type", "source", "method", "cluster", "grid")))[0])


def _predecessor(store: Store, stack: Stack, runs: dict[str, list[Path]]) -> tuple[Stack, list[Path]] | None:
    """The stack that this one followed on its cluster, as after an upgrade, and the parts that it had by then."""

    def clusters(part: Path) -> set[str]:
        rows = ledger.read([part], ["source", "cluster"]).filter(pc.field("source") == "microbench")
        return set(pc.unique(rows["cluster"]).to_pylist())

    def order(part: Path) -> tuple[int, str]:
        return ledger.sequence_of(part), part.name

    if not runs:
        return None
    first = min((parts[0] for parts in runs.values()), key=order)
    found = []
    for other in ledger.stacks(store):
        if other != stack and (other.device, other.framework) == (stack.device, stack.framework):
            parts = [part for part in ledger.parts(store, other) if order(part) < order(first)]
            last = next(filter(None, map(clusters, reversed(parts))), set[str]())
            # A row of ledger format 1 names no cluster, and matches any.
            if (own := clusters(first)) and (own & last or "" in last):
                found.append((other, parts))
    return max(found, key=lambda pair: order(pair[1][-1]), default=None)


def _differences(before: _Setup, after: _Setup) -> Iterator[str]:
    """Says how two rows' software and methods differ. An environment variable is only named, as in a database."""
    old, new = (dict(zip(("stack", *_SETUP_COLUMNS), each, strict=True)) for each in (before, after))
    settings = [json.loads(each.pop("settings") or "{}") for each in (old, new)]
    clusters = old.pop("cluster"), new.pop("cluster")
    between = f", from the cluster {clusters[0]} to {clusters[1]}" * (all(clusters) and len(set(clusters)) > 1)
    yield from (f"{name} changed{between}" for name, _ in settings[0].items() ^ settings[1].items())
    for each in (old, new):
        each |= json.loads(each.pop("libraries") or "{}")
        each["stack"] = each["stack"].rpartition("/")[2]
        each[f"{each['kernel_type']}'s source or version"] = each.pop("operator_version")
    for name in (old.keys() | new.keys()) - {"method"}:
        if old.get(name) != new.get(name):
            yield f"{name} {old.get(name) or 'none'} -> {new.get(name) or 'none'}{between}"
