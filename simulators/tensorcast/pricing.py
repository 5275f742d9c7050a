"""Pricing a simulator trace: the time of each of its calls according to a database, and the rows behind that time."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from opledger.collectors.operators.catalogue import load_catalogue
from opledger.core.case import Case
from opledger.core.hardware import grid_of
from opledger.simulators.tensorcast.lookup.search import find_rows
from opledger.simulators.tensorcast.lookup.tables import Tables
from opledger.simulators.tensorcast.traces import Trace, Unanswerable, cases_of

# A kernel and a position in its table.
RowKey = tuple[str, int]


@dataclass(frozen=True)
class Priced:
    """One distinct call of a trace, with the total time of all its repetitions.

    `share` is its part of the time that the traces themselves estimate, each trace counting equally.
    `launches` counts how often each row is used, in fractions for an interpolated answer. It is None if the database
    has no answer.
    """

    op: str
    share: float
    launches: dict[RowKey, float] | None
    total_us: float


def priced_calls(tables: Tables, traces: Sequence[Trace]) -> list[Priced]:
    """Prices every distinct call under the database's own mapping, from exact or interpolated rows."""
    mapping, catalogue = tables.mapping, load_catalogue()
    grid = grid_of(str(mapping.get("device")), mapping.get("grid_shape"), default=())
    priced = []
    for trace in traces:
        needs: dict[int, list[Case]] = {}
        for position, call in enumerate(trace.calls):
            with suppress(Unanswerable):
                needs[position] = cases_of(call, mapping, catalogue, tables.kind, grid)
        matches = find_rows(tables, (case for cases in needs.values() for case in cases), interpolate=True)
        for position, (call, count, share) in enumerate(
            zip(trace.calls, trace.counts, trace.shares(len(traces)), strict=True)
        ):
            if position not in needs or not all(case in matches for case in needs[position]):
                priced.append(Priced(call.op, share, None, 0.0))
                continue
            launches: dict[RowKey, float] = defaultdict(float)
            for match in (matches[case] for case in needs[position]):
                for row, part in match.blend:
                    launches[match.table.kernel, row] += count * part
            total_us = sum(times * tables[kernel].latency_us[row] for (kernel, row), times in launches.items())
            priced.append(Priced(call.op, share, launches, total_us))
    return priced
