"""Which kernels of a capture belong to which case. Markers decide, never shapes or positions."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from opledger.collectors.captures.kernels import COUNTERS
from opledger.collectors.worker.markers import read_marker
from opledger.core.collective import is_collective
from opledger.core.errors import InputError

_Row = dict[str, Any]


class Unattributable(Exception):
    """A case's kernels do not add up."""


@dataclass(frozen=True)
class KernelTimes:
    """A sample is how long one call's kernels ran. Core, state and counters are those of the longest kernel."""

    samples_us: list[float]
    launched_kernels: list[str]
    core_type: str
    op_state: str
    counters: dict[str, float]


class Attribution:
    def __init__(self, kernels: pa.Table) -> None:
        """`kernels` are one device's, in order of start."""
        if kernels["start_ns"].null_count:
            raise InputError("the capture has kernels without a start time, which cannot be placed between markers")
        self._calls: dict[int, list[list[_Row]]] = defaultdict(list)
        opened, inside = None, list[_Row]()
        for row in kernels.to_pylist():
            if (marker := read_marker(row["input_shapes"])) is None:
                inside += [] if row["duplicate"] else [row]
                continue
            serial, closing = marker
            # A call counts only between its own two markers. One that lost either is then missing from the count.
            if closing and opened == serial:
                self._calls[serial].append(inside)
            opened, inside = None if closing else serial, []

    def times(self, serial: int, kernel_type: str, expected_calls: int) -> KernelTimes:
        calls = self._calls[serial]
        if len(calls) != expected_calls:
            raise Unattributable(f"the capture holds {len(calls)} of its {expected_calls} marked calls")
        if is_collective(kernel_type):
            calls = [[row for row in call if is_collective(_name(row))] for call in calls]
        if not any(calls):
            raise Unattributable("the call launched no kernel on the device")
        launched = {tuple(sorted(map(_name, call))) for call in calls}
        if len(launched) > 1:
            counts = " or ".join(map(str, sorted({len(call) for call in calls})))
            raise Unattributable(f"its calls show different kernels ({counts} each): the profiler dropped rows")
        by_name: dict[str, list[_Row]] = defaultdict(list)
        for row in (row for call in calls for row in call):
            by_name[_name(row)].append(row)
        names = sorted(by_name, key=lambda name: -sum(row["duration_us"] for row in by_name[name]))
        longest = by_name[names[0]]
        return KernelTimes(
            samples_us=[_busy_us(call) for call in calls],
            launched_kernels=names,
            core_type=longest[0]["core_type"],
            op_state=longest[0]["op_state"],
            counters={name: statistics.fmean(values) for name in COUNTERS if (values := _known(longest, name))},
        )


def _busy_us(call: Sequence[_Row]) -> float:
    """The sum of the durations, in which an overlap counts once: a PyPTO launch runs on three streams at a time."""
    busy, end = 0.0, 0.0
    for row in call:
        start = (row["start_ns"] - call[0]["start_ns"]) / 1000
        busy += row["duration_us"] - min(row["duration_us"], max(0.0, end - start))
        end = max(end, start + row["duration_us"])
    return busy


def _name(row: _Row) -> str:
    return str(row["kernel_type"] or row["name"])


def _known(rows: Sequence[_Row], counter: str) -> list[float]:
    return [row[counter] for row in rows if row.get(counter) is not None]
