"""The base of programs written in PyPTO: interpreting them anywhere, and launching them on an NPU."""

import ctypes
import os
import re
import tempfile
from pathlib import Path
from typing import Any, ClassVar
from unittest.mock import patch

from opledger.collectors.operators.custom.extras import require_extra
from opledger.collectors.operators.custom.pypto_calculator import calculator
from opledger.collectors.operators.custom.pypto_dumps import Dumps
from opledger.collectors.operators.declaration import Call, DryRun, Operator
from opledger.collectors.operators.inputs import torch_dtype
from opledger.collectors.operators.lazy import Tensor, lazy_import, torch, torch_npu
from opledger.collectors.operators.reference import WrongResult
from opledger.core.case import Case
from opledger.core.errors import InvalidCase

pypto = lazy_import("pypto")


class PyptoProgram(Operator):
    """Declare `program` in place of `portable` and `npu`. Outputs start as zeros."""

    needs_profiler = True
    # The order of its tasks is decided anew at each launch.
    checks_every_launch = True
    # After a compilation that failed, PyPTO refuses the next one or hangs in it.
    restarts_after_error = True
    # How far compiling may move an element, relative and absolute. Tiling changes the order of a sum.
    pass_tolerance: ClassVar[float] = 1e-3

    def program(self, case: Case, *tensors: Any) -> None:
        """The body of a `pypto.function`, given PyPTO tensors for the inputs and then the outputs."""
        raise InvalidCase(f"{self.kernel_type} declares no `program`")

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        # PyPTO holds only their addresses, so the call must hold the tensors.
        held = [*(tensor.cpu() for tensor in tensors), *_zeros(case)]
        _start("NPU", Path.cwd())
        arguments = pypto.runtime._pto_to_tensor_data(self._compile(case, held))

        def call() -> list[Tensor]:
            outputs = held[len(tensors) :]
            # Else an earlier launch's results would hide a read that came too soon.
            for output in outputs:
                output.zero_()
            # PyPTO launches on streams of its own, which must not overtake the opening marker.
            torch_npu.npu.synchronize()
            # Not through PyPTO's wrapper of this, which drops the message of a failed launch.
            if failure := pypto.pypto_impl.DeviceRunOnceDataFromHost(arguments, []):
                raise RuntimeError(f"PyPTO: {failure}")
            return outputs

        return call

    def dry_run(self, case: Case, tensors: list[Any]) -> DryRun:
        outputs = _zeros(case)
        with tempfile.TemporaryDirectory(dir=Path.cwd()) as folder:
            _start("SIM", Path(folder))
            ctypes.CDLL(str(calculator()), mode=ctypes.RTLD_GLOBAL)
            # The last pass shows what all of them did. Each one that is checked dumps every tensor of every task.
            pypto.set_verify_options(
                enable_pass_verify=True,
                pass_verify_pass_filter=["CodegenPreproc"],
                pass_verify_error_tol=[self.pass_tolerance] * 2,
            )
            # A golden only makes the interpreter dump that output. SIM mode itself computes nothing.
            goldens = [*[None] * len(tensors), *_zeros(case)]
            pypto.set_verify_golden_data(in_out_tensors=[*tensors, *outputs], goldens=goldens)
            arguments = self._compile(case, [*tensors, *outputs])
            dumps = Dumps(Path(folder))
            if fault := dumps.pass_fault():
                raise WrongResult(fault)
            computed = [dumps.computed(position, like) for position, like in enumerate(outputs, len(tensors))]
            # Given a path, it starts python3 three times to draw charts, which takes longer than the model.
            with patch.dict(os.environ, PATH=folder):
                pypto.cost_model._cost_model_run_once_data_from_host(arguments, [])
            estimate = f"estimate, not a measurement: {dumps.estimated_cycles()} cycles in PyPTO's cost model"
            files = {"tasks.csv": dumps.task_graph()}
        return DryRun(f"compiled, and checked on PyPTO's CPU interpreter; {estimate}", computed, files)

    def _compile(self, case: Case, tensors: list[Tensor]) -> list[Any]:
        arguments = [pypto.from_torch(tensor, f"tensor{position}") for position, tensor in enumerate(tensors)]
        try:
            with pypto.function(re.sub(r"\W", "_", self.kernel_type), *arguments):
                self.program(case, *arguments)
        except RuntimeError as error:
            # PyPTO goes on to compile a program that failed halfway. The first error is the one with the user's line.
            first = error.__context__ or error
            # A case's reason is one line, and PyPTO's first holds only a code.
            if str(first).startswith("Errcode"):
                first.args = (str(first).replace("!\n", ": ", 1),)
            raise first from None
        return arguments


def _zeros(case: Case) -> list[Tensor]:
    return [torch.zeros(spec.shape, dtype=torch_dtype(spec.dtype)) for spec in case.outputs]


def _start(mode: str, parent: Path) -> None:
    """Forgets the last program and its options. PyPTO has one of each for a process."""
    require_extra("pypto", "pypto", "0.2.0")
    # Its default is ./output, where the profiler's capture is.
    os.environ["TILE_FWK_OUTPUT_DIR"] = str(parent)
    pypto.runtime._device_init()
    pypto.reset_options()
    pypto.set_options(runtime_options={"run_mode": int(pypto.RunMode[mode])})
