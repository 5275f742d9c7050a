"""The real simulator's time for whole steps from a database, and each kernel's part in it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from opledger.simulators.tensorcast.lookup.tables import Tables
from opledger.simulators.tensorcast.mapping.generate import kernels_of
from opledger.simulators.tensorcast.process.simulator import Simulator
from opledger.simulators.tensorcast.traces import Trace
from opledger.simulators.tensorcast.workloads.audit import SOURCES, answers_to


@dataclass(frozen=True)
class Prediction:
    """`kernels_us` has the time from each kernel's table. `guessed` are the operators that the database lacks."""

    kernels_us: dict[str, float]
    guessed: list[str]

    @property
    def us(self) -> float:
        return sum(self.kernels_us.values())


def predictions(simulator: Simulator, tables: Tables, traces: Sequence[Trace]) -> list[Prediction]:
    """A step's time is the sum of the reader's answers to its calls, as in the simulator's own commands."""
    answers = iter(answers_to(simulator, tables, [call for trace in traces for call in trace.calls]))
    found = []
    for trace in traces:
        kernels_us, guessed = defaultdict[str, float](float), set()
        for call, count, answer in zip(trace.calls, trace.counts, answers, strict=False):
            if answer["source"] == "guessed" or answer["source"] not in SOURCES:
                guessed.add(call.op)
            elif answer["us"]:
                kernel, *_ = *kernels_of(tables.mapping["operator_mappings"][call.op]), call.op
                kernels_us[kernel] += count * answer["us"]
        found.append(Prediction(dict(kernels_us), sorted(guessed)))
    return found
