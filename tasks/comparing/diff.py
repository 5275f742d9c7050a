"""Comparing two databases: their mappings, their rows, and what the differences do to a trace."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from opledger.simulators.tensorcast.lookup.rows import MEASURED_KEY, to_json
from opledger.simulators.tensorcast.lookup.table import Table
from opledger.simulators.tensorcast.lookup.tables import Tables
from opledger.simulators.tensorcast.pricing import Priced, RowKey, priced_calls
from opledger.simulators.tensorcast.traces import Trace

# The smallest change of a row that counts, as a fraction of its time, however small the spreads are.
MIN_CHANGE = 0.05
# Keys of a mapping entry that are not compared, because the simulator never reads them.
_REMARKS = ("notes", "origin")
# Top-level keys of the mapping that are compared, because they can change an answer.
_SETTINGS = ("latency_policy", "query_selection_policy", "interpolation_policy", "grid_shape", "dispatch_overhead_us")


@dataclass(frozen=True)
class MappingChange:
    """An operator's entry or a setting, named by `key`, that differs between two mappings. None means absent."""

    key: str
    old: Any
    new: Any

    def __str__(self) -> str:
        if self.old is None or self.new is None:
            return f"{'added' if self.old is None else 'removed'} {_text(self.new if self.old is None else self.old)}"
        if not isinstance(self.old, dict) or not isinstance(self.new, dict):
            return f"{_text(self.old)} -> {_text(self.new)}"
        differing = (name for name in self.old | self.new if self.old.get(name) != self.new.get(name))
        return "; ".join(f"{name}: {_text(self.old.get(name))} -> {_text(self.new.get(name))}" for name in differing)


@dataclass(frozen=True)
class RowChange:
    """A row whose time changed by more than noise explains.

    `change` is a fraction of the old time. So is `noise`, the largest change in that direction that would not count.
    `effect_us` is the time that the change adds to the traces, or None without traces.
    `position` is the row's place in the new table.
    """

    position: int
    case: str
    old_us: float
    new_us: float
    change: float
    noise: float
    effect_us: float | None

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "position"}


@dataclass(frozen=True)
class KernelDiff:
    """How one kernel's table differs between two databases.

    `changes` holds the rows that moved beyond their noise. `typical_change` is the geometric mean over the compared
    rows, as a fraction of the old time. It leaves out rows that are one and the same measurement in both.
    """

    kernel: str
    compared: int
    slower: int
    faster: int
    typical_change: float | None
    effect_us: float | None
    changes: list[RowChange]
    added: list[str]
    lost: list[str]


@dataclass(frozen=True)
class TraceEffect:
    """The traces' total time under each of two databases.

    Only the calls that both databases answer are counted, and they make up `share` of the traces.
    `change` leaves out the rows that moved within their noise. `lost_ops` were answered before and no longer are.
    """

    old_us: float
    new_us: float
    change: float
    share: float
    lost_ops: list[str]


@dataclass(frozen=True)
class Diff:
    """The comparison of two databases. Kernels and their changes are ordered by effect on the traces, then by size."""

    old: str
    new: str
    mapping: list[MappingChange] = field(default_factory=list)
    kernels: list[KernelDiff] = field(default_factory=list)
    trace: TraceEffect | None = None

    @property
    def totals(self) -> dict[str, int]:
        counted = {name: sum(getattr(each, name) for each in self.kernels) for name in ("compared", "slower", "faster")}
        return counted | {name: sum(len(getattr(each, name)) for each in self.kernels) for name in ("added", "lost")}

    @property
    def differing(self) -> list[KernelDiff]:
        return [each for each in self.kernels if each.changes or each.added or each.lost]

    def ranked(self, slower: bool) -> list[tuple[str, RowChange]]:
        """The slowdowns or the speed-ups, each after its kernel, by their effect on the traces and then by size."""
        changes = [(each.kernel, row) for each in self.kernels for row in each.changes if (row.change > 0) == slower]
        return sorted(changes, key=lambda pair: _weight(pair[1].effect_us, pair[1].change), reverse=True)

    def to_json(self) -> dict[str, Any]:
        return {
            "old": self.old,
            "new": self.new,
            **self.totals,
            "trace": self.trace and asdict(self.trace),
            "mapping": [asdict(change) for change in self.mapping],
            "kernels": [vars(each) | {"changes": [row.to_json() for row in each.changes]} for each in self.kernels],
        }


def compare(
    old: Tables | None,
    new: Tables | None,
    names: tuple[str, str],
    traces: Sequence[Trace] = (),
    min_change: float = MIN_CHANGE,
) -> Diff:
    """Compares two stacks' databases. None stands for a database that does not exist, and so has no rows."""
    calls = (
        list(zip(priced_calls(old, traces), priced_calls(new, traces), strict=True)) if old and new and traces else []
    )
    both = [(before, after) for before, after in calls if before.launches is not None and after.launches is not None]
    launches: dict[RowKey, float] = defaultdict(float)
    for _, after in both:
        for row, times in (after.launches or {}).items():
            launches[row] += times
    kernels, noise_us = [], 0.0
    for kernel in sorted({name for side in (old, new) if side for name in side.paths}):
        first, second = (side[kernel] if side and kernel in side.paths else None for side in (old, new))
        used = {position: times for (name, position), times in launches.items() if name == kernel} if calls else None
        difference, within_noise_us = _kernel_diff(kernel, first, second, used, min_change)
        kernels.append(difference)
        noise_us += within_noise_us
    kernels.sort(key=lambda each: (bool(each.changes), *_weight(each.effect_us, each.typical_change)), reverse=True)
    mapping = list(_mapping_changes(old.mapping, new.mapping)) if old and new else []
    return Diff(*names, mapping, kernels, _trace_effect(calls, both, noise_us) if calls else None)


def failures(diff: Diff, fail_above: float | None, fail_on_lost: bool) -> Iterator[str]:
    """Why a CI job should fail. With traces, only what they use counts."""
    totals, trace = diff.totals, diff.trace
    if fail_on_lost and trace and trace.lost_ops:
        yield f"the traces' calls of {', '.join(trace.lost_ops)} are no longer answered"
    elif fail_on_lost and not trace and totals["lost"]:
        yield f"rows lost: {totals['lost']}"
    if fail_above is None:
        return
    if trace and not trace.old_us:
        yield "no call of the traces has a time in both databases, so the threshold cannot be checked"
    elif trace and trace.change > fail_above:
        yield f"the traces are {trace.change:.1%} slower, above the threshold of {fail_above:.1%}"
    elif not trace and totals["lost"] and not totals["compared"]:
        yield "the databases have no row in common, so the threshold cannot be checked"
    elif not trace and (count := sum(row.change > fail_above for each in diff.kernels for row in each.changes)):
        yield f"rows more than {fail_above:.1%} slower: {count}"


def matched_rows(old: Table, new: Table) -> pd.DataFrame:
    """Pairs the rows of two tables by their measured key.

    The result has `position`, `latency_us`, `spread` and `run_id`, each with the suffixes `_old` and `_new`. Writers
    record different attributes, and some no outputs, so only the parts of the key that both tables have are compared.
    """
    shared = old.attr_names & new.attr_names | {*old.needed, *new.needed}
    keys = [name for name in MEASURED_KEY if name != "outputs" or (any(old.outputs) and any(new.outputs))]

    def keyed(table: Table) -> pd.DataFrame:
        rows = table.rows.assign(position=np.arange(len(table.rows)))
        if table.attr_names != shared:
            rows["attrs"] = [to_json({name: attrs.get(name) for name in shared & set(attrs)}) for attrs in table.attrs]
        return rows.drop_duplicates(keys)[[*keys, "position", "latency_us", "spread", "run_id"]]

    return keyed(old).merge(keyed(new), on=keys, suffixes=("_old", "_new"))


def _kernel_diff(
    kernel: str, old: Table | None, new: Table | None, launches: Mapping[int, float] | None, min_change: float
) -> tuple[KernelDiff, float]:
    """Returns the kernel's differences, and the microseconds that rows moving within their noise add to the traces."""
    if old is None or new is None:
        return KernelDiff(kernel, 0, 0, 0, None, None, [], _others(new, []), _others(old, [])), 0.0
    rows = matched_rows(old, new)
    before, after, positions = (rows[name].to_numpy() for name in ("latency_us_old", "latency_us_new", "position_new"))
    noise = np.maximum(
        min_change, np.hypot(*(rows[name].fillna(0).to_numpy() for name in ("spread_old", "spread_new")))
    )
    steps = np.log(after / before)
    significant = np.abs(steps) > np.log1p(noise)
    effects = (after - before) * np.array([(launches or {}).get(position, 0) for position in positions.tolist()])
    order = np.lexsort((-np.abs(steps), -np.abs(effects)))
    chosen = order[significant[order]]
    limits = np.where(steps > 0, noise, noise / (1 + noise))
    columns = (column[chosen].tolist() for column in (positions, before, after, limits, effects))
    changes = [
        RowChange(at, new.label(at), old_us, new_us, new_us / old_us - 1, limit, None if launches is None else effect)
        for at, old_us, new_us, limit, effect in zip(*columns, strict=True)
    ]
    slower = int((steps[significant] > 0).sum())
    # A row that was not measured again says nothing of a change.
    again = steps[((rows["run_id_old"] != rows["run_id_new"]) | (rows["run_id_new"] == "")).to_numpy() | (steps != 0)]
    difference = KernelDiff(
        kernel=kernel,
        compared=len(rows),
        slower=slower,
        faster=len(changes) - slower,
        typical_change=math.expm1(again.sum() / max(len(again), 1)) if len(rows) else None,
        effect_us=None if launches is None else float(effects[significant].sum()),
        changes=changes,
        added=_others(new, positions),
        lost=_others(old, rows["position_old"]),
    )
    return difference, float(effects[~significant].sum())


def _others(table: Table | None, positions: Any) -> list[str]:
    """The labels of the table's rows that are not at `positions`."""
    if table is None:
        return []
    return [table.label(position) for position in np.setdiff1d(np.arange(len(table.rows)), positions).tolist()]


def _weight(effect_us: float | None, change: float | None) -> tuple[float, float]:
    return abs(effect_us or 0), abs(math.log1p(change or 0))


def _trace_effect(
    calls: Sequence[tuple[Priced, Priced]], both: Sequence[tuple[Priced, Priced]], noise_us: float
) -> TraceEffect:
    old_us, new_us = (math.fsum(pair[side].total_us for pair in both) for side in (0, 1))
    lost = {before.op for before, after in calls if before.launches is not None and after.launches is None}
    change = round((new_us - old_us - noise_us) / old_us, 9) if old_us else 0.0
    return TraceEffect(old_us, new_us, change, math.fsum(before.share for before, _ in both), sorted(lost))


def _mapping_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[MappingChange]:
    def parts(mapping: Mapping[str, Any]) -> dict[str, Any]:
        entries = {
            op: {key: value for key, value in entry.items() if key not in _REMARKS}
            for op, entry in mapping["operator_mappings"].items()
        }
        # YAML has dates and keys that are numbers, which JSON output does not.
        return dict(json.loads(_text(entries | {name: mapping.get(name) for name in _SETTINGS})))

    before, after = parts(old), parts(new)
    for key in sorted(before | after):
        if before.get(key) != after.get(key):
            yield MappingChange(key, before.get(key), after.get(key))


def _text(value: Any) -> str:
    return json.dumps(value, default=str, ensure_ascii=False)
