"""Reading what PyPTO's interpreter and cost model leave on disk. Its own verdict forgives wrong elements."""

import csv
import ctypes
import json
from pathlib import Path

from opledger.collectors.operators.declaration import require
from opledger.collectors.operators.lazy import Tensor, torch


class Dumps:
    """The folder of one compilation."""

    def __init__(self, parent: Path) -> None:
        # PyPTO keeps its reports open, with their ends still in the C library's buffers.
        ctypes.CDLL(None).fflush(None)
        (self._verified,) = parent.glob("*/verify_*")
        self._folder = self._verified.parent

    def computed(self, position: int, like: Tensor) -> Tensor:
        """What the interpreter left in the program's argument at `position`."""
        (dump,) = self._verified.glob(f"tensor_graph/tensor_graph~{position}~[0-9]*.data")
        return torch.frombuffer(bytearray(dump.read_bytes()), dtype=like.dtype).reshape(like.shape)

    def pass_fault(self) -> str | None:
        """How the compiled program's results differ from those of the program as written."""
        with (self._verified / "verify_result_brief.csv").open(newline="") as file:
            checks = [row for row in csv.DictReader(file) if row["passName"] != "tensor_graph"]
        for row in checks:
            if int(row["errorCount"]) or row["verifyResult"] != "PASS":
                place = f"{row['verifyType']} at {row['loopInfo']}"
                return f"PyPTO's compiler passes changed {row['errorCount']} elements in {place}"
        for line in (self._verified / "verify_exception.log").read_text(errors="replace").splitlines():
            if line.strip() and " Verify " not in line:
                return f"PyPTO's interpreter failed on the compiled program: {line.strip()}"
        require(checks, "PyPTO's interpreter did not check the compiled program; put its operations in a pypto.loop")
        return None

    def estimated_cycles(self) -> int:
        """From the start of the cost model's first task to the end of its last."""
        cores = json.loads((self._folder / "CostModelSimulationOutput" / "_simulate.swim.json").read_bytes())
        tasks = [task for core in cores if core["coreType"].startswith(("AIC", "AIV")) for task in core["tasks"]]
        return int(max(task["execEnd"] for task in tasks) - min(task["execStart"] for task in tasks))

    def task_graph(self) -> str:
        """A row for each task, which ends with the tasks that wait for it."""
        return (self._folder / "dyn_topo.txt").read_text()
