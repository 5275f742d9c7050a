"""Measuring a job's cases on one rank."""

import os
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from opledger.collectors.devices.base import Device, Step
from opledger.collectors.operators import torch_npu
from opledger.collectors.operators.catalogue import load_catalogue
from opledger.collectors.operators.faults import explained
from opledger.collectors.worker.collectives import checked_collective
from opledger.collectors.worker.group import Distributed, Group
from opledger.collectors.worker.journal import OUT_OF_MEMORY, Journal
from opledger.collectors.worker.sampling import Sampler
from opledger.collectors.worker.trial import WrongResult, checked_call, dry_run
from opledger.core.case import Case
from opledger.core.collective import Collective, is_collective
from opledger.core.stopping import StoppingRule


class Measurer:
    """Checks and times a job's cases, one after another. Every rank runs one.

    Only rank 0 reports starts and results. It reports a start before any rank begins that case, so that the supervisor
    knows which case a crash belongs to.
    """

    def __init__(self, job: dict[str, Any], device: Device, journal: Journal, output: Path) -> None:
        self._job, self._device, self._journal, self._output = job, device, journal, output
        self._catalogue = load_catalogue(job["plugins"])
        self._group = Distributed(device, job["group"], journal.report) if job["group"] else Group()
        # Texts to keep with the current case, such as generated code. They are reported even if the case raises.
        self._files: dict[str, str] = {}

    def run(self) -> None:
        with torch.no_grad(), self._profiler():
            for serial, record in enumerate(self._job["cases"]):
                self._report("start")
                self._group.barrier()
                start = perf_counter()
                outcome = self._outcome(serial, Case.from_json(record))
                self._report("result", **outcome, device_seconds=(perf_counter() - start) * self._group.size)
                self._device.release()
                operator = self._catalogue.get(record["kernel_type"])
                if operator and operator.restarts_after_error and outcome["status"] in ("error", "out_of_memory"):
                    # An exit between cases, without `done`, makes the supervisor start a new worker for the remaining
                    # cases without failing any.
                    return
            self._group.barrier()
            self._journal.report("done")

    def _report(self, event: str, **facts: Any) -> None:
        if self._group.rank == 0:
            self._journal.report(event, **facts)

    def _outcome(self, serial: int, case: Case) -> dict[str, Any]:
        self._files = {}
        try:
            outcome = self._measure(serial, case)
        except WrongResult as wrong:
            outcome = {"status": "wrong", "reason": str(wrong)}
        except Exception as error:  # A user's code can raise anything, and that costs its own case alone.
            lacking = isinstance(error, NotImplementedError | ModuleNotFoundError)
            # Other ranks may be waiting inside a collective, so a group can only start afresh.
            if self._group.size > 1 and not lacking:
                raise
            reason = explained(error, type(self._catalogue.get(case.kernel_type)).__module__)
            # After a device fault this raises too, and the supervisor starts a clean process.
            self._device.synchronize()
            status = "skipped" if lacking else "out_of_memory" if OUT_OF_MEMORY.search(reason) else "error"
            outcome = {"status": status, "reason": reason}
        return outcome | {"files": self._files}

    def _measure(self, serial: int, case: Case) -> dict[str, Any]:
        operator = None if is_collective(case.kernel_type) else self._catalogue[case.kernel_type]
        npu = self._device.kind == "npu"
        if operator and not npu and operator.runs_dry:
            return {"status": "untimed", "reason": dry_run(operator, case, self._files)}
        if operator and npu and operator.needs_profiler and not self._job["profiler"]:
            raise NotImplementedError("runs outside torch's stream, where events cannot time it; use `mode: kernel`")
        call: Step | None = None
        reset, fault = None, None
        try:
            if operator is None:
                call, reset, check = checked_collective(Collective.from_case(case), self._device, self._group.rank)
                for step in (reset, call, check):
                    if step:
                        step()
            else:
                call = checked_call(operator, case, self._device.place, npu, self._files)
        except WrongResult as wrong:
            fault = f"rank {self._group.rank}: {wrong}" if self._group.size > 1 else str(wrong)
        faults = list(filter(None, self._group.exchange(fault)))
        if faults or call is None:
            return {"status": "wrong", "reason": faults[0]}
        cold = self._job["cache"] == "cold" and not is_collective(case.kernel_type)
        sampler = Sampler(self._device, self._group, call, reset, cold)
        outcome = {"status": "ok", "cache": "cold" if cold else "hot"}
        if self._job["profiler"]:
            sampler.marked(serial, self._job["profiled_calls"])
            return outcome | {"timing": "kernel"}
        return outcome | {
            "timing": self._device.timing,
            "rank_samples_us": sampler.timed(StoppingRule(**self._job["rule"])),
        }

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
