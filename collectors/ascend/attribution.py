"""Assigning a capture's kernels to the cases that launched them.

The worker launches a marker kernel before and after each timed call, whose input shape encodes the case's serial
number. The kernels between two such markers belong to that call, whatever their shapes.
"""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa

from opledger.collectors.captures.kernels import COUNTERS
from opledger.collectors.worker.markers import read_marker
from opledger.core.collective import is_collective
from opledger.core.errors import InputError

_Row = dict[str, Any]


class Unattributable(Exception):
    """The capture does not give a complete and consistent set of kernels for a case."""


@dataclass(frozen=True)
class KernelTimes:
    """What a capture shows of one case.

    Each sample is the time for which one call's kernels kept the device busy. `launched_kernels` lists their types by
    total time, longest first. The core type, state and counters are those of the first.
    """

    samples_us: list[float]
    launched_kernels: list[str]
    core_type: str
    op_state: str
    counters: dict[str, float]


class Attribution:
    def __init__(self, kernels: pa.Table) -> None:
        """`kernels` holds one device's kernels, in order of start time."""
        if kernels["start_ns"].null_count:
            raise InputError("the capture has kernels without a start time, which cannot be placed between markers")
        self._kernels = kernels

    @cached_property
    def _calls(self) -> dict[int, list[list[_Row]]]:
        """The kernels of each marked call, by its case's serial number."""
        calls: dict[int, list[list[_Row]]] = defaultdict(list)
        opened, inside = None, list[_Row]()
        for row in self._kernels.to_pylist():
            if (marker := read_marker(row["input_shapes"])) is None:
                inside += [] if row["duplicate"] else [row]
                continue
            serial, closing = marker
            # A call counts only between its own two markers. One that lost either is then missing from the count.
            if closing and opened == serial:
                calls[serial].append(inside)
            opened, inside = None if closing else serial, []
        return calls

    def times(self, serial: int, kernel_type: str, expected_calls: int) -> KernelTimes:
        calls = self._calls[serial]
        if len(calls) != expected_calls:
            raise Unattributable(f"the capture holds {len(calls)} of its {expected_calls} marked calls")
        if is_collective(kernel_type):
            calls = [[row for row in call if is_collective(_name(row))] for call in calls]
            if others := {_name(row) for call in calls for row in call if not _name(row).startswith(kernel_type)}:
                raise Unattributable(f"the call launched {min(others)}, which is another collective")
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
    """The time during which any of a call's kernels ran. They can overlap: a PyPTO launch uses three streams."""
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
