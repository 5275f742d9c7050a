"""Measuring the cases that a worker is given, on one rank.

The next case is never prepared beside a timed call: a second thread would delay launches, and on a CPU share the cache.
"""

import os
from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from time import perf_counter
from typing import Any
from uuid import uuid4

import torch

from opledger.collectors.devices.base import Device, Step
from opledger.collectors.engines.host import HostEngine
from opledger.collectors.engines.layers import layer_call
from opledger.collectors.operators import Operator, torch_npu
from opledger.collectors.operators.catalogue import load_catalogue
from opledger.collectors.operators.engine import OVERHEADS, Launching
from opledger.collectors.operators.faults import explained
from opledger.collectors.operators.inputs import Weights
from opledger.collectors.worker.collectives import checked_collective
from opledger.collectors.worker.group import Distributed, Group
from opledger.collectors.worker.messages import OUT_OF_MEMORY, Journal
from opledger.collectors.worker.sampling import Sampler, drawn
from opledger.collectors.worker.trial import NotCaptured, WrongResult, checked, checked_call, dry_run, made_inputs
from opledger.core.case import Case
from opledger.core.collective import Collective, is_collective
from opledger.core.stopping import StoppingRule

# Cases reuse the allocator's buffers until their tensors add up to this. Keeping more would fragment the memory, and
# leave none to libraries that allocate their own.
_BYTES_BETWEEN_RELEASES = 2**30


class Measurer:
    """Checks and times the cases of its orders, one after another. Every rank runs one.

    Only rank 0 reports starts and results. It reports a start before any rank begins that case, so that the supervisor
    knows which case a crash belongs to.
    """

    def __init__(
        self, job: dict[str, Any], expected: list[Any], device: Device, journal: Journal, output: Path
    ) -> None:
        """An engine is made large enough for the `expected` cases."""
        self._job, self._device, self._journal, self._output = job, device, journal, output
        # A device that refuses this process does so now, when no case can be blamed for it.
        device.synchronize()
        self._weights = Weights()
        # The size of the tensors of the cases since the allocator last gave its memory back.
        self._bytes_used = 0
        self._catalogue = load_catalogue(job["plugins"])
        self._group = Distributed(device, job["group"], journal.report) if job["group"] else Group()
        # Texts to keep with the current case, such as generated code. They are reported even if the case raises.
        self._files: dict[str, str] = {}
        # When to stop sampling the current case.
        self._rule = StoppingRule(**job["rule"])
        # Whether a capture has failed, which can leave the device's allocator in the middle of it.
        self._unfit = False
        self._launching = Launching(**job["launching"])
        self._place = {"rank": self._group.rank, "size": self._group.size, "device": device.index}
        self._host: HostEngine | None = None
        if self._launching.engine:
            self._place["name"] = self._group.exchange(f"opledger-{uuid4().hex}")[0]
            self._start_engine([Case.from_json(record) for record in expected])

    def _start_engine(self, cases: list[Case]) -> None:
        if any(map(self._is_engines, cases)):
            self._host = HostEngine(cases, self._device, self._place, self._job["cache"] == "cold")

    def _is_engines(self, case: Case) -> bool:
        return self._launching.parts(case.kernel_type)["implementation"] == self._launching.engine

    def run(self, orders: Iterable[dict[str, Any]]) -> None:
        """An order has `cases`, each with the `precision` that is enough for it. One without any ends a round."""
        serial = 0
        with torch.no_grad(), self._profiler():
            for order in orders:
                for record, precision in zip(order["cases"], order["precisions"], strict=True):
                    if not self._take_turn(serial, Case.from_json(record), precision):
                        # An exit between cases, without `done`, makes the supervisor start a new worker for the
                        # remaining cases without failing any.
                        return
                    serial += 1
                if not order["cases"]:
                    # Another worker may have this device next.
                    self._weights.clear()
                    self._release()
            self._group.barrier()
            self._journal.report("done")

    def _take_turn(self, serial: int, case: Case, precision: float | None) -> bool:
        """Measures and reports one case. Returns whether this process is still fit for another."""
        self._report("start")
        self._group.barrier()
        start = perf_counter()
        self._rule = StoppingRule(**self._job["rule"]).loosened(precision)
        self._weights.begin(case.kernel_type)
        outcome = self._outcome(serial, case)
        self._report("result", **outcome, device_seconds=(perf_counter() - start) * self._group.size)
        if outcome["status"] != "ok":
            self._weights.clear()
        self._bytes_used += sum(spec.nbytes for spec in (*case.inputs, *case.outputs))
        if outcome["status"] != "ok" or self._bytes_used > _BYTES_BETWEEN_RELEASES:
            self._release()
        operator = self._catalogue.get(case.kernel_type)
        failed = outcome["status"] in ("error", "out_of_memory")
        return not (
            self._unfit or (failed and (self._launching.engine or (operator and operator.restarts_after_error)))
        )

    def _release(self) -> None:
        self._device.release()
        self._bytes_used = 0

    def _report(self, event: str, **facts: Any) -> None:
        if self._group.rank == 0:
            self._journal.report(event, **facts)

    def _outcome(self, serial: int, case: Case) -> dict[str, Any]:
        self._files = {}
        try:
            outcome = self._measure(serial, case)
        except WrongResult as wrong:
            outcome = {"status": "wrong", "reason": str(wrong)}
        except NotCaptured as cause:
            outcome, self._unfit = {"status": "skipped", "reason": str(cause)}, True
        except Exception as error:  # A user's code can raise anything, and that costs its own case alone.
            lacking = isinstance(error, NotImplementedError | ModuleNotFoundError)
            # Other ranks may be waiting inside a collective, so a group can only start afresh.
            if self._group.size > 1 and not lacking:
                raise
            reason = explained(error, type(self._catalogue.get(case.kernel_type)).__module__)
            if self._device.kind == "npu" and (limit := self._limit(case)):
                reason += f"; on Ascend this kernel is documented to take only {limit}"
            # After a device fault this raises too, and the supervisor starts a clean process.
            self._device.synchronize()
            status = "skipped" if lacking else "out_of_memory" if OUT_OF_MEMORY.search(reason) else "error"
            outcome = {"status": status, "reason": reason}
        return outcome | {"files": self._files}

    def _limit(self, case: Case) -> str:
        operator = self._catalogue.get(case.kernel_type)
        return operator.ascend_limit(case) if operator else ""

    def _measure(self, serial: int, case: Case) -> dict[str, Any]:
        operator = None if is_collective(case.kernel_type) else self._catalogue[case.kernel_type]
        npu, method = self._device.kind == "npu", self._launching.parts(case.kernel_type)
        if operator and not npu and operator.runs_dry:
            return {"status": "untimed", "reason": dry_run(operator, case, self._files)}
        if operator and npu and operator.needs_profiler and not self._job["profiler"]:
            raise NotImplementedError("runs outside torch's stream, where events cannot time it; use `mode: kernel`")
        outcome = {"status": "ok", "cache": self._job["cache"] if operator else "hot", **method}
        if case.kernel_type in OVERHEADS:
            if not self._host:
                raise NotImplementedError("is an engine's own time; measure it with --engine")
            return outcome | {"timing": "wall_clock", "rank_samples_us": [drawn(self._host.overhead(case), self._rule)]}
        with ExitStack() as state:
            call: Step | None = None
            reset, fault = None, None
            try:
                call, reset = self._operator(operator, case, state) if operator else self._collective(case)
            except WrongResult as wrong:
                fault = f"rank {self._group.rank}: {wrong}" if self._group.size > 1 else str(wrong)
            faults = list(filter(None, self._group.exchange(fault)))
            if faults or call is None:
                return {"status": "wrong", "reason": faults[0]}
            sampler = Sampler(self._device, self._group, call, reset)
            if self._job["profiler"]:
                sampler.marked(serial, self._job["profiled_calls"])
                return outcome | {"timing": "kernel"}
            return outcome | {"timing": self._device.timing, "rank_samples_us": sampler.timed(self._rule)}

    def _collective(self, case: Case) -> tuple[Step, Step | None]:
        """The checked call, and what runs before each repetition."""
        communicator = self._host.communicator if self._host and self._is_engines(case) else None
        call, reset, check = checked_collective(
            Collective.from_case(case), self._device, self._group.rank, communicator
        )
        for step in (reset, call, check):
            if step:
                step()
        return call, reset

    def _operator(self, operator: Operator, case: Case, state: ExitStack) -> tuple[Step, Step | None]:
        """The same for an operator. `state` lasts until it has been timed."""
        method, npu = self._launching.parts(case.kernel_type), self._device.kind == "npu"
        case = operator.distributed(case, method["distribution"]) if method["distribution"] else case
        capture = self._device.captured if method["launch"] == "graph" else None
        if self._host and self._is_engines(case):
            bench = state.enter_context(self._host.calling())
            tensors = made_inputs(operator, case, self._device.place, self._weights)
            layer = layer_call(bench, case, tensors)
            call = checked(operator, case, tensors, layer.call, capture, layer.outputs)
            return call, self._host.as_in_a_step(operator, case, tensors, layer)
        if self._launching.engine and not npu and operator.is_composition:
            raise NotImplementedError(
                f"{self._launching.engine} is not measured for it, and nothing stands in for that"
            )
        call = checked_call(operator, case, self._device.place, npu, self._files, capture, self._weights)
        return call, self._device.evict_cache if self._job["cache"] == "cold" else None

    def _profiler(self) -> AbstractContextManager[Any]:
        """torch_npu's profiler, if the job uses it instead of msprof. The two cannot be nested."""
        if self._job["profiler"] != "torch_npu":
            return nullcontext()
        profiler = torch_npu.profiler
        profile: AbstractContextManager[Any] = profiler.profile(
            activities=[profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.NPU],
            on_trace_ready=profiler.tensorboard_trace_handler(os.fspath(self._output)),
            experimental_config=profiler._ExperimentalConfig(
                profiler_level=profiler.ProfilerLevel.Level1,
                aic_metrics=profiler.AiCMetrics.PipeUtilization,
                data_simplification=False,
            ),
        )
        return profile
