"""Running a script of ours in a simulator's own interpreter.

The script gets the paths of a job and of an answer, both JSON. It answers with a `result`, or with an `error` and
whether the interpreter is `unfit` to run the simulator at all.
"""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opledger.core.errors import InputError

_JOB_SECONDS = 3600


class SimulatorFailed(InputError):
    """The simulator started, and could not do what it was asked. The message is its own."""


@dataclass(frozen=True)
class Driver:
    """`checkout` holds the simulator's source, unless that is installed in the interpreter."""

    title: str
    script: Path
    python: str
    checkout: Path | None = None

    def run(self, *jobs: Mapping[str, Any]) -> list[Any]:
        """Runs the script for each job, all at once, and returns their results."""
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
        environment |= {"PYTHONPATH": str(self.checkout)} if self.checkout else {}
        with tempfile.TemporaryDirectory(prefix="opledger-") as scratch, ExitStack() as running:
            started = []
            for number, job in enumerate(jobs):
                job_file, answer, log = (Path(scratch, f"{number}.{kind}") for kind in ("job", "answer", "log"))
                job_file.write_text(json.dumps(job), encoding="utf-8")
                process = subprocess.Popen(
                    [self.python, str(self.script), str(job_file), str(answer)],
                    cwd=scratch,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=running.enter_context(log.open("wb")),
                    stderr=subprocess.STDOUT,
                )
                running.enter_context(process)
                running.callback(process.kill)
                started.append((process, answer, log))
            deadline = time.monotonic() + _JOB_SECONDS
            return [self._result(*each, deadline) for each in started]

    def _result(self, process: "subprocess.Popen[bytes]", answer_file: Path, log: Path, deadline: float) -> Any:
        try:
            status = process.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            raise SimulatorFailed(f"it did not finish in {_JOB_SECONDS // 60} minutes") from None
        if not answer_file.exists():
            last: Sequence[str] = log.read_text(encoding="utf-8", errors="replace").strip().splitlines()[-1:]
            raise SimulatorFailed(f"it ended with status {status}{''.join(f' ({line[:200]})' for line in last)}")
        answer = json.loads(answer_file.read_bytes())
        if answer.get("unfit"):
            which = f"the {self.title} in {self.checkout}" if self.checkout else self.title
            raise InputError(f"{self.python} cannot run {which}: {answer['error']}")
        if "error" in answer:
            raise SimulatorFailed(answer["error"])
        return answer["result"]
