"""Choosing and ordering a kernel's rows so that the simulator gets each row's own number back."""

from collections import defaultdict
from dataclasses import replace
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from opledger.core.case import CASE_COLUMNS, Case
from opledger.core.finding import Finding, Severity
from opledger.core.measurement import SOURCES
from opledger.simulators.tensorcast.database import verbatim
from opledger.simulators.tensorcast.mapping.readers import Reading
from opledger.simulators.tensorcast.matching.keys import (
    SHARED_WORK,
    Keys,
    Lookup,
    asked_spelling,
    attention_rivals,
    lacks_attributes,
    misaligned,
    readable,
    shadowed,
    transposed_first,
)
from opledger.simulators.tensorcast.matching.newer import keys_for
from opledger.simulators.tensorcast.respelling import attention
from opledger.storage.columns import Flags, Integers, codes, flags, mapped, run_starts, with_columns

# Of rows that differ only in a dtype that the simulator ignores, the lowest here is published.
_DTYPE_ORDER = {"DT_BF16": 0, "FLOAT16": 1, "FLOAT": 2}
# The columns in which two timings of one call agree.
_CALL = ("input_shapes", "input_dtypes", "attrs")


class Selection:
    """The rows to publish in the tables that the simulator searches as one, chosen from `candidates`, oldest first.

    `rows` are in file order. Besides the ledger's columns they have:

    table      the kernel whose CSV the row goes into
    average    the value for `Average Duration(us)`, or null
    profile    the position in `candidates` of the whole-model timing of the same call, or null
    written    the cells that replace ours, as JSON, or null

    With `ranges`, it is a fault if a measurement gives way to one of different work.
    """

    def __init__(self, candidates: pa.Table, lookup: Lookup, reading: Reading, ranges: bool = False) -> None:
        self.findings: list[Finding] = []
        self._lookup, self._reading, self._ranges = lookup, reading, ranges
        candidates = verbatim.unwrapped(candidates, reading)
        apart = verbatim.kept_apart(candidates, reading)
        self.candidates = self.rows = candidates.filter(~apart) if apart.any() else candidates
        if len(self.candidates):
            self._leave_out_unmatchable()
        if len(self.candidates):
            self._select()
        if apart.any():
            self._append_as_written(candidates.filter(apart))

    def _leave_out_unmatchable(self) -> None:
        candidates, lookup = self.candidates, self._lookup
        unusable = ~readable(candidates[f"{lookup.side}_shapes"]) | ~readable(candidates["input_shapes"])
        self._report(candidates, unusable, "unmatchable", "info", "have no shape for the simulator to match")
        unkeyed = lacks_attributes(candidates, lookup)
        self._report(candidates, unkeyed, "unmatchable", "info", "lack the sequence lengths that the simulator matches")
        backward = transposed_first(candidates, lookup)
        self._report(candidates, backward, "transposed", "info", "multiply a transposed first input, and are left out")
        if (left_out := unusable | unkeyed | backward).any():
            candidates = candidates.filter(~left_out)
        candidates = _compacted(candidates, misaligned(candidates, lookup) & flags(candidates["written"].is_null()))
        if self._reading.by_scale and len(candidates):
            message = (
                "have a scale for each token, and miss queries with one for the tensor, which is the simulator's "
                "default; override the entries without `compute_subcategory`"
            )
            self._report(candidates, flags(pc.equal(candidates["source"], "microbench")), "scale", "warning", message)
            candidates = verbatim.for_scale_lookup(candidates)
        self.candidates = self.rows = candidates

    def _append_as_written(self, rows: pa.Table) -> None:
        """Puts rows that cannot be compared after the selected ones, unless one of those is the very same call."""
        ours, place = self.rows, f"{self._lookup.kernels[0]}.csv"
        if len(ours):
            calls = (pc.binary_join_element_wise(*each.select(list(_CALL)).columns, "|") for each in (rows, ours))
            rows = rows.filter(pc.invert(pc.is_in(*calls)))
        if len(rows):
            theirs = verbatim.in_written_order(rows, len(self.candidates))
            self.candidates = pa.concat_tables([self.candidates, rows])
            self.rows = pa.concat_tables([ours, theirs]) if len(ours) else theirs
            if len(ours):
                message = (
                    f"{len(theirs)} rows follow {len(ours)} of opledger's as they were written. It has no model of "
                    f"{self._reading.unknown}, so it cannot tell which of them answers a query"
                )
                self.findings.append(Finding("unknown-key", "warning", message, place))

    def _select(self) -> None:
        rows, lookup = self.candidates, self._lookup
        keys = keys_for(rows, replace(lookup, by_batch=True), self._reading)
        source = codes(SOURCES.index, rows["source"])
        dtype = codes(lambda cell: _DTYPE_ORDER.get(cell.split(";")[0], 3), rows[f"{lookup.side}_dtypes"])
        # Of cases that the simulator cannot tell apart, the largest wins before the newest, so that the choice holds
        # from night to night.
        preference = (-np.arange(len(rows)), -rows["bytes_moved"].to_numpy(), dtype, source)
        order = np.lexsort((*preference, keys.kind, *(-keys.dims.T[::-1])))
        starts = run_starts(keys.whole[order])
        winner = np.empty(len(rows), np.int64)
        winner[order] = order[starts][np.cumsum(starts) - 1]

        own = winner == np.arange(len(rows))
        profiled = flags(pc.equal(rows["source"], "profile"))
        # The same measurement filed under a second kernel, or another source's timing of the same call.
        copy, same_call = own.copy(), own.copy()
        if not own.all():
            copy = _alike(rows, winner, "case_id", "source")
            same_call = _alike(rows, winner, *_CALL)
        profile = np.full(len(rows), -1)
        timings = order[(same_call & profiled)[order]][::-1]
        profile[winner[timings]] = timings
        self._report(rows, ~(copy | same_call), "same-key", "info", "are not told apart from a published row")
        if self._ranges:
            work = np.maximum(rows["bytes_moved"].to_numpy(), 1)
            unlike = np.maximum(work / work[winner], work[winner] / work) > SHARED_WORK
            message = "get the time of a row of different work; give their models a store each"
            self._report(rows, unlike & (source == SOURCES.index("microbench")), "shadowed", "warning", message)
        kept = copy & ~self._attention_losers(own)[winner]

        chosen = order[kept[order]]
        average = np.where(profiled, np.nan, rows["median_us"].to_numpy())
        table = rows["table"].take(chosen)
        if len(set(source)) > 1 or len(pc.unique(table)) > 1:
            # A row that was repeated, or given the preferred column, may now shadow a larger one in its turn.
            state = None
            while state != (state := (len(chosen), np.isnan(average).sum())):
                chosen, table = self._mend_shadows(keys, chosen, table.to_pylist(), average)
        self.rows = with_columns(
            rows.take(chosen),
            table=table,
            average=pa.array(average[chosen], from_pandas=True),
            profile=pa.array(profile[winner[chosen]], mask=profile[winner[chosen]] < 0),
        )
        dtypes = self.rows[f"{lookup.side}_dtypes"]
        respelled = flags(mapped(lambda cell: asked_spelling(cell) != cell, dtypes, kind=pa.bool_()))
        respelled &= flags(self.rows["written"].is_null())
        message = "were measured in float16 and are published as DT_BF16, the simulator's name for both"
        self._report(self.rows, respelled, "dtype-spelling", "warning", message)

    def _attention_losers(self, own: Flags) -> Flags:
        """Marks the attention rows to withhold.

        Two rows are rivals if the simulator takes each for the other's query, and then no order serves both. Rivals
        that can be re-spelled both stay. Otherwise the newer run's row does, and within one run the smaller batch.
        """
        losers = np.zeros(len(own), bool)
        if self._lookup.mode != "attention":
            return losers
        winners, keys = np.flatnonzero(own), keys_for(self.candidates, self._lookup, self._reading)
        cases = map(Case.from_json, self.candidates.select(list(CASE_COLUMNS)).take(winners).to_pylist())
        copied = self._lookup.kernels == (attention.KERNEL,) and not self._reading.newer
        copyable = [copied and bool(attention.point_of(case)) for case in cases]
        rivals: dict[int, list[int]] = defaultdict(list)
        for first, second in attention_rivals(keys.take(winners)):
            if not (copyable[first] and copyable[second]):
                rivals[winners[first]].append(winners[second])
                rivals[winners[second]].append(winners[first])
        measured = flags(pc.equal(self.candidates["source"], "microbench"))
        # Runs are ordered by the sequence of their newest row, since a run's id only says what the clock said.
        recorded = dict(zip(*(self.candidates[name].to_pylist() for name in ("run_id", "sequence")), strict=True))
        run = codes(lambda run_id: (recorded[run_id], run_id), self.candidates["run_id"])
        for row in sorted(rivals, key=lambda row: (not measured[row], -run[row], keys.dims[row, 0])):
            losers[rivals[row]] |= not losers[row]
        message = (
            "are withheld, and the simulator answers them from another token count at the same context length, "
            "because it pads 1 to 15 tokens to 16, 32 or 64 both ways; keep such batches in separate stores"
        )
        self._report(self.candidates, losers, "attention-padding", "warning", message)
        return losers

    def _mend_shadows(
        self, keys: Keys, chosen: Integers, tables: list[str], average: np.ndarray
    ) -> tuple[Integers, pa.Array]:
        """Repeats each row that a smaller one would shadow, in that row's file and under that row's duration column.

        Sorting cannot help there, because the simulator prefers an earlier file or column to an earlier line.
        """
        lookup, mean = self._lookup, self.candidates["mean_us"].to_numpy()
        file = np.array([lookup.kernels.index(table) for table in tables])
        by_position = lookup.mode != "inputs"
        precedence = (2 * file + np.isnan(average[chosen]) * (not by_position)) * len(chosen) + np.arange(len(chosen))
        ids = self.candidates["case_id"].take(chosen).to_pylist()
        placed = {filing: position for position, filing in enumerate(zip(ids, tables, strict=True))}
        for row, shadow in list(shadowed(keys.take(chosen), precedence)):
            placed.setdefault((ids[row], tables[shadow]), row)
            if np.isnan(average[chosen[row]]) and not np.isnan(average[chosen[shadow]]):
                average[chosen[row]] = mean[chosen[row]]
        ordered = sorted((position, table) for (_, table), position in placed.items())
        return chosen[[position for position, _ in ordered]], pa.array([table for _, table in ordered])

    def _report(self, rows: pa.Table, which: Flags, check: str, severity: Severity, predicate: str) -> None:
        if which.any():
            example = Case.from_json(rows.slice(int(which.argmax()), 1).to_pylist()[0])
            message = f"{which.sum()} measurements, such as {example}, {predicate}"
            self.findings.append(Finding(check, severity, message, f"{self._lookup.kernels[0]}.csv"))


def _alike(rows: pa.Table, other: Integers, *columns: str) -> Flags:
    return flags(reduce(pc.and_, (pc.equal(rows[column], rows[column].take(other)) for column in columns)))


def without_holes(shapes: str, cell: str) -> str:
    """A cell of shapes, dtypes or formats, without the slots that have no shape."""
    return ";".join(item for shape, item in zip(shapes.split(";"), cell.split(";"), strict=False) if shape)


def _compacted(rows: pa.Table, holed: Flags) -> pa.Table:
    if not holed.any():
        return rows
    names = ("input_shapes", "input_dtypes", "input_formats")
    mended = {
        name: pc.if_else(holed, mapped(without_holes, rows["input_shapes"], rows[name]), rows[name]) for name in names
    }
    return with_columns(rows, **mended)
