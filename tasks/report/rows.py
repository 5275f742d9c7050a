"""Finding the ledger's case behind each row of a stack's published tables, which name only its run."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from opledger.core.collective import is_collective
from opledger.simulators.tensorcast.lookup.rows import spelled
from opledger.simulators.tensorcast.lookup.table import Table
from opledger.storage.columns import Integers
from opledger.tasks.comparing.timeline import Timeline


def cases_behind(tables: Iterable[Table], timeline: Timeline) -> dict[str, Integers]:
    """For each table, the position of each row's case in the timeline.

    It is -1 for a row that is not among the stack's newest: a collective of another stack, or a row that a rollback
    holds.
    """
    kernels, runs, shapes = (timeline.rows[name].to_pylist() for name in ("kernel_type", "run_id", "input_shapes"))
    alike: dict[tuple[str, object], list[int]] = defaultdict(list)
    for case, (kernel, run_id, sizes) in enumerate(zip(kernels, runs, shapes, strict=True)):
        key = timeline.case(case).attrs.get("message_bytes") if is_collective(kernel) else _without_holes(sizes)
        alike[run_id, key].append(case)

    def found(table: Table) -> Iterator[int]:
        for position, key in enumerate(zip(table.rows["run_id"].tolist(), _sizes(table), strict=True)):
            candidates = alike.get(key, [-1])
            # A row is also filed under the kernel that really ran.
            own = [case for case in candidates if case < 0 or kernels[case] == table.kernel]
            own = own or ([-1] if is_collective(table.kernel) else candidates)
            yield max(own, key=lambda case: _likeness(table, position, timeline, case)) if own[1:] else own[0]

    return {table.kernel: np.fromiter(found(table), np.int64) for table in tables}


def _sizes(table: Table) -> list[object]:
    if is_collective(table.kernel):
        return [attrs["message_bytes"] for attrs in table.attrs]
    return list(map(_without_holes, table.written_cells()["input_shapes"].to_pylist()))


def _without_holes(shapes: str) -> str:
    return ";".join(filter(None, shapes.split(";")))


def _likeness(table: Table, position: int, timeline: Timeline, candidate: int) -> tuple[float, ...]:
    """Tells apart the cases of one run that have the same sizes. A table's time may include an overhead."""
    case = timeline.case(candidate)
    attrs = {"dtype": case.inputs[0].dtype, **case.attrs}
    return (
        spelled(case.inputs) == table.inputs[position],
        spelled(case.outputs) == table.outputs[position],
        sum(str(attrs.get(name)) == str(value) for name, value in table.attrs[position].items()),
        -abs(timeline.today_us[candidate] - table.latency_us[position]),
    )
