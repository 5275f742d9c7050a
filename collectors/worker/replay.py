"""Running a trace's kernels back to back, as a model would, and timing the whole and each kernel's part in it."""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from time import perf_counter, perf_counter_ns
from typing import Any

import torch

from opledger.collectors.devices.base import EventTimedDevice, Step
from opledger.collectors.operators import Maker
from opledger.collectors.worker.collectives import checked_collective
from opledger.collectors.worker.measuring import Measurer
from opledger.core.case import Case
from opledger.core.collective import Collective, is_collective

# Untimed passes through the trace before the first timed one.
_WARM_UP_PASSES = 2
# Timed passes that are made even if they outlast the requested duration.
_MIN_ROUNDS = 3


class Replayer(Measurer):
    """A Measurer whose cases are whole traces.

    A result's samples are the times of whole passes. Its `counters` give, by case id, the microseconds that each
    kernel takes in one pass.
    """

    def _measure(self, serial: int, case: Case) -> dict[str, Any]:
        cases, order = [Case.from_json(record) for record in case.attrs["cases"]], case.attrs["order"]
        launches = [self._launches(each) for each in cases]
        steps = [next(launches[position]) for position in order]

        def whole_pass() -> None:
            for step in steps:
                step()

        # Ranks would have to capture a collective together.
        graphed = self._launching.launch == "graph" and self._group.size == 1
        timed_pass = self._device.captured(whole_pass) if graphed else whole_pass

        def line_up() -> None:
            self._group.barrier()
            if isinstance(self._device, EventTimedDevice):
                self._device.hold_stream(len(steps))

        self._device.time(timed_pass, _WARM_UP_PASSES, line_up)
        totals: list[float] = []
        parts: list[list[float]] = []
        start, elapsed = perf_counter(), 0.0
        # Totals and parts come from separate passes, because reading the time between kernels slows a pass.
        while len(totals) < _MIN_ROUNDS or elapsed < case.attrs["seconds"]:
            totals += self._device.time(timed_pass, 1, line_up)
            line_up()
            parts.append([0.0] * len(cases))
            for position, microseconds in zip(order, self._marked_pass(steps), strict=True):
                parts[-1][position] += microseconds
            elapsed = max(self._group.exchange(perf_counter() - start))
        ranks = self._group.exchange(list(map(statistics.median, zip(*parts, strict=True))))
        return {
            "status": "ok",
            "timing": self._device.timing,
            "rank_samples_us": self._group.exchange(totals),
            "counters": {each.id: statistics.fmean(own) for each, *own in zip(cases, *ranks, strict=True)},
        }

    def _launches(self, case: Case) -> Iterator[Step]:
        """The calls of one case, layer after layer. They share the first input, which is the activation.

        The other inputs are weights and caches, of which each layer has a copy of its own.
        """
        if is_collective(case.kernel_type):
            # Its buffer starts as zeros, which stay zeros, so nothing needs to be reset between calls.
            call, _, _ = checked_collective(Collective.from_case(case), self._device, self._group.rank)
            yield from itertools.repeat(call)
        operator = self._catalogue[case.kernel_type]
        tensors = operator.inputs(case, Maker(int(case.id[:15], 16), self._device.place))
        while True:
            yield (operator.npu if self._device.kind == "npu" else operator.portable)(case, tensors)
            # Two slots that hold one tensor must still share one after copying.
            copies = {id(tensor): tensor.clone() for tensor in tensors[1:] if isinstance(tensor, torch.Tensor)}
            tensors = [tensors[0], *(copies.get(id(tensor), tensor) for tensor in tensors[1:])]

    def _marked_pass(self, steps: Sequence[Step]) -> list[float]:
        """Runs one pass, reading the time between steps. Returns each step's microseconds."""
        if not isinstance(self._device, EventTimedDevice):
            marks = [perf_counter_ns()]
            for step in steps:
                step()
                marks.append(perf_counter_ns())
            return [(end - start) / 1000 for start, end in itertools.pairwise(marks)]
        events = [self._device.module.Event(enable_timing=True) for _ in range(len(steps) + 1)]
        events[0].record()
        for step, event in zip(steps, events[1:], strict=True):
            step()
            event.record()
        self._device.synchronize()
        return [start.elapsed_time(end) * 1000 for start, end in itertools.pairwise(events)]
