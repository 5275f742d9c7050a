"""Finding the rows that answer a trace's cases, for `validate`, `diff --trace` and the report."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import pyarrow as pa

from opledger.core.case import CASE_COLUMNS, Case
from opledger.core.collective import is_collective
from opledger.core.errors import InputError
from opledger.simulators.tensorcast.database.collective_tables import SPLIT_COLUMNS, compared_dtype
from opledger.simulators.tensorcast.database.reader import COLLECTIVE_KEY
from opledger.simulators.tensorcast.lookup.rows import spelled
from opledger.simulators.tensorcast.lookup.table import Blend, NotMeasured, Table
from opledger.simulators.tensorcast.lookup.tables import Tables
from opledger.simulators.tensorcast.matching.keys import Lookup, lookup_of, readable
from opledger.simulators.tensorcast.matching.newer import keys_for


@dataclass(frozen=True)
class Match:
    """The row of `table` that answers a case, or the two rows between which the answer is interpolated."""

    table: Table
    blend: Blend

    @property
    def latency_us(self) -> float:
        return sum(weight * self.table.latency_us[position] for position, weight in self.blend)


def find_rows(tables: Tables, cases: Iterable[Case], *, interpolate: bool = False) -> dict[Case, Match]:
    """The match of each case that has one.

    A case's own row is the first that has the same simulator's key, so a smaller row that pads to it does not count.
    With `interpolate`, a case without such a row is answered as `opledger query` would answer it.
    """
    by_kernel: dict[str, list[Case]] = defaultdict(list)
    for case in dict.fromkeys(cases):
        by_kernel[case.kernel_type].append(case)
    found: dict[Case, Match] = {}
    for kernel, own in by_kernel.items():
        lookup = lookup_of(kernel, tables.mapping)
        searched = [tables[name] for name in lookup.kernels if name in tables.paths]
        if any(table.reading.unknown for table in searched):
            # Without a model of the simulator's key, only a row of the very same tensors is known to be the case's.
            found |= {case: match for case in own if (match := _queried(searched, case))}
            continue
        found.update(_own_rows(searched, own, lookup))
        # Rows that share the simulator's key were told apart by re-spelling, so each answers its own case.
        finer = replace(tables.lookup_of(kernel), by_batch=lookup.mode == "attention")
        if finer != lookup:
            found.update(_own_rows(searched, own, finer))
        if interpolate:
            # Neighbours in the case's own table are closer to it than those of an alternate kernel.
            searched.sort(key=lambda table: table.kernel != kernel)
            found |= {case: match for case in own if case not in found and (match := _queried(searched, case))}
    return found


def _own_rows(tables: Sequence[Table], cases: Sequence[Case], lookup: Lookup) -> Iterator[tuple[Case, Match]]:
    rows = [(table, position) for table in tables for position in range(len(table.rows))]
    if not rows:
        return
    keys = _simulator_keys(tables, cases, lookup)
    first: dict[Hashable, tuple[Table, int]] = {}
    for key, row in zip(keys[len(cases) :], rows, strict=True):
        first.setdefault(key, row)
    for case, key in zip(cases, keys, strict=False):
        if key is not None and key in first:
            table, position = first[key]
            yield case, Match(table, ((position, 1.0),))


def _simulator_keys(tables: Sequence[Table], cases: Sequence[Case], lookup: Lookup) -> list[Hashable]:
    """The keys of the cases, followed by those of the tables' rows. Shapes that the simulator cannot read give None.

    They are made together, because `keys_for` numbers the dtypes and attributes anew on each call.
    """
    reading = tables[0].reading
    if is_collective(lookup.kernels[0]):
        asked = ({**case.attrs, "dtype": case.inputs[0].dtype} for case in cases)
        every = [*asked, *(attrs for table in tables for attrs in table.attrs)]
        return [
            (
                *map(attrs.get, COLLECTIVE_KEY),
                reading.by_dtype and compared_dtype(attrs.get("dtype", "")),
                reading.by_splits and attrs.get(SPLIT_COLUMNS[0]),
            )
            for attrs in every
        ]
    parts = [pa.Table.from_pylist([case.to_json() for case in cases]), *(table.written_cells() for table in tables)]
    cells = pa.concat_tables(part.select(list(CASE_COLUMNS[1:])) for part in parts)
    usable = readable(cells[f"{lookup.side}_shapes"])
    keys = iter(keys_for(cells.filter(usable), lookup, reading).whole if usable.any() else ())
    return [next(keys).tobytes() if is_usable else None for is_usable in usable]


def _queried(tables: Sequence[Table], case: Case) -> Match | None:
    """Asks each table for all of the case's inputs, and then for only those that the simulator compares."""
    for table in tables:
        collective = is_collective(table.kernel)
        names = case.attrs if collective or table.reading.unknown else table.lookup.attributes
        attrs = {name: case.attrs[name] for name in names if name in case.attrs and name in table.attr_names}
        inputs = [] if collective else [spec for spec in case.inputs if not spec.absent]
        for question in dict.fromkeys([spelled(inputs), spelled(inputs[: table.compared])]):
            with suppress(NotMeasured, InputError):
                return Match(table, table.find(question, "", attrs))
    return None
