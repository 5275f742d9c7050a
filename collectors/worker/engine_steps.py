"""Timing the steps of a real engine that serves a whole model, for `validate --model`."""

import itertools
import statistics
from collections.abc import Iterator
from time import perf_counter
from typing import Any

from opledger.collectors.engines.steps import SPARE_TOKENS, Spans, layer_methods, step_parts
from opledger.collectors.engines.vllm_api import Capacity, Vllm
from opledger.collectors.worker.measuring import Measurer
from opledger.core.case import Case
from opledger.core.workload import Point

# Steps that are timed even if they outlast the requested duration.
_MIN_STEPS = 3
# The part of that duration for which steps are then profiled.
_PROFILED = 0.3


class StepTimer(Measurer):
    """A Measurer whose cases are steps of one model in one layout.

    A result's samples are the times of whole steps. Its `counters` come from further steps, and give the microseconds
    in each kind of layer and outside them. A captured graph hides its layers, so it has none.
    """

    def _start_engine(self, cases: list[Case]) -> None:
        points, model = [Point(**case.attrs["point"]) for case in cases], cases[0].attrs
        length = max(point.context for point in points) + SPARE_TOKENS
        tokens = max(point.batch * point.context for point in points)
        capacity = Capacity(max(point.batch for point in points), tokens, length, model["kv_bytes"])
        self._eager = self._launching.launch == "eager"
        options = {
            "enforce_eager": self._eager,
            "enable_expert_parallel": model["expert_parallel"],
            "dtype": "bfloat16",
        }
        self._served = Vllm(model["config"], capacity, self._place, **options)

    def _measure(self, serial: int, case: Case) -> dict[str, Any]:
        point, seconds = Point(**case.attrs["point"]), case.attrs["seconds"]
        spans = Spans(self._device.synchronize)
        list(step_parts(self._served, point, spans, 0, self._group.barrier))
        totals = [sum(parts.values()) for parts in self._steps(point, spans, seconds)]
        profiles = []
        if self._eager:
            with spans.on(layer_methods(self._served)):
                profiles = list(self._steps(point, spans, _PROFILED * seconds, least=1))
        names = {name for parts in profiles for name in parts}
        return {
            "status": "ok",
            "timing": "wall_clock",
            "rank_samples_us": self._group.exchange(totals),
            "counters": {name: statistics.median(parts.get(name, 0) for parts in profiles) for name in names},
        }

    def _steps(self, point: Point, spans: Spans, seconds: float, least: int = _MIN_STEPS) -> Iterator[dict[str, float]]:
        start, count = perf_counter(), 0
        for serial in itertools.count(1):
            parts = list(step_parts(self._served, point, spans, serial, self._group.barrier))
            yield from parts
            count += len(parts)
            if count >= least and max(self._group.exchange(perf_counter() - start)) >= seconds:
                return
