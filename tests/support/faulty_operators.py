"""A plugin whose operators misbehave. Those that wait take their cues from files in the directory $CUES."""

import os
import signal
import time
from pathlib import Path

from opledger.collectors.operators import Operator, exact, torch


class _Negation(Operator):
    def outputs(self, case):
        return case.inputs

    def misbehave(self, x):
        return x

    def portable(self, case, tensors):
        return lambda: self.misbehave(-tensors[0])

    def reference(self, case, tensors, pick):
        return [0 - exact(tensors[0])]


class Segfault(_Negation):
    kernel_type = "Segfault"

    def misbehave(self, x):
        os.kill(os.getpid(), signal.SIGSEGV)


class Hang(_Negation):
    """Creates $CUES/stalled, then hangs."""

    kernel_type = "Hang"

    def misbehave(self, x):
        Path(os.environ["CUES"], "stalled").touch()
        time.sleep(3600)


class OneWrong(_Negation):
    kernel_type = "OneWrong"

    def misbehave(self, x):
        x[-1] += 1
        return x


class Greedy(_Negation):
    kernel_type = "Greedy"

    def misbehave(self, x):
        return torch.empty(2**60, dtype=torch.int8)


class Boastful(_Negation):
    kernel_type = "Boastful"

    def flops(self, case):
        return 10**18


class NoKernel(_Negation):
    kernel_type = "NoKernel"

    def portable(self, case, tensors):
        result = -tensors[0]
        return lambda: result


class TwoKernels(_Negation):
    kernel_type = "TwoKernels"

    def misbehave(self, x):
        return x * 1


class _OnTwoRanks(_Negation):
    def ranks(self, case):
        return 2


class LastRankDies(_OnTwoRanks):
    kernel_type = "LastRankDies"

    def misbehave(self, x):
        if torch.distributed.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return x


class WaitsForCue(_OnTwoRanks):
    """Writes its process id into $CUES, then hangs unless $CUES/go exists."""

    kernel_type = "WaitsForCue"

    def portable(self, case, tensors):
        cues = Path(os.environ["CUES"])
        (cues / f"{torch.distributed.get_rank()}-{os.getpid()}.pid").touch()
        while not (cues / "go").exists():
            time.sleep(0.1)
        return super().portable(case, tensors)
