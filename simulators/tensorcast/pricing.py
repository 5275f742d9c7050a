"""What a database says that a simulator trace takes, and which rows say it."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from opledger.collectors.operators.catalogue import load_catalogue
from opledger.core.case import Case
from opledger.core.collective import is_collective
from opledger.core.errors import InputError
from opledger.core.hardware import hardware_named
from opledger.core.stack import Stack
from opledger.simulators.tensorcast.lookup.rows import spelled
from opledger.simulators.tensorcast.lookup.table import Blend, NotMeasured, Table
from opledger.simulators.tensorcast.lookup.tables import Tables
from opledger.simulators.tensorcast.matching.keys import lookup_of
from opledger.simulators.tensorcast.traces import Trace, Unanswerable, cases_of

# A kernel and a position in its table.
RowKey = tuple[str, int]


@dataclass(frozen=True)
class Priced:
    """One distinct call. `launches` counts how often each row is used, and is None if the database has no answer."""

    op: str
    share: float
    launches: dict[RowKey, float] | None
    total_us: float


def priced_calls(tables: Tables, traces: Sequence[Trace]) -> list[Priced]:
    """`share` is of the traces' own estimates of their time."""
    mapping, catalogue = tables.mapping, load_catalogue()
    device = str(mapping.get("device"))
    provenance = mapping.get("provenance")
    # Other writers measure on Ascend alone.
    kind = Stack.parse(provenance["stack"]).kind if isinstance(provenance, dict) and "stack" in provenance else "npu"
    known = hardware_named(device)
    grid = known.grid if known else mapping.get("grid_shape") or ()
    priced = []
    for trace in traces:
        weights = trace.times_us if any(trace.times_us) else trace.counts
        whole = sum(weights) * len(traces)
        for call, count, weight in zip(trace.calls, trace.counts, weights, strict=True):
            launches: dict[RowKey, float] = defaultdict(float)
            try:
                for case in cases_of(call, mapping, catalogue, kind, grid):
                    table, blend = _answer(tables, case)
                    for position, part in blend:
                        launches[table.kernel, position] += count * part
            except (Unanswerable, NotMeasured):
                priced.append(Priced(call.op, weight / whole, None, 0.0))
                continue
            total_us = sum(times * tables[kernel].latency_us[at] for (kernel, at), times in launches.items())
            priced.append(Priced(call.op, weight / whole, launches, total_us))
    return priced


def _answer(tables: Tables, case: Case) -> tuple[Table, Blend]:
    """Tries the whole case, and then only as much of it as the simulator compares."""
    kernels = dict.fromkeys([case.kernel_type, *lookup_of(case.kernel_type, tables.mapping).kernels])
    for table in (tables[kernel] for kernel in kernels if kernel in tables.paths):
        collective = is_collective(table.kernel)
        keys = case.attrs if collective else table.lookup.attributes
        attrs = {name: case.attrs[name] for name in keys if name in case.attrs and name in table.attr_names}
        inputs = [] if collective else [spec for spec in case.inputs if not spec.absent]
        for question in dict.fromkeys([spelled(inputs), spelled(inputs[: table.compared])]):
            with suppress(NotMeasured, InputError):
                return table, table.find(question, "", attrs)
    raise NotMeasured(str(case))
