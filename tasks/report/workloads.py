"""A stack's workloads on the page: each step's predicted time, its change, what it lacks, and the engine's verdict."""

import shlex
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from opledger.collectors.operators.catalogue import load_catalogue
from opledger.core.case import Case
from opledger.core.hardware import grid_of
from opledger.simulators.tensorcast.lookup.search import find_rows
from opledger.simulators.tensorcast.lookup.tables import Tables
from opledger.simulators.tensorcast.traces import Trace, demand_of
from opledger.storage.columns import Integers
from opledger.storage.workloads.reference_steps import Call, ReferenceStep
from opledger.tasks.comparing.changes import PricedStep
from opledger.tasks.comparing.timeline import Timeline
from opledger.tasks.report.charts import Chart

# The name of a trace's only step, and of the sum over a file of queries, which does not say how often each is asked.
_TRACED, _QUERIED = "the traced step", "each query once"


@dataclass(frozen=True)
class StepView:
    """One line of the table of workloads, and the view behind it.

    `ratio` is the step's change in the stack's latest night, and `judged` says that a listed change explains it.
    `kernels` has each kernel's time in the step, the largest first. `engine` is the workload's last validation.
    """

    id: str
    step: PricedStep
    ratio: float | None
    judged: bool
    kernels: list[tuple[str, float]]
    history: Chart | None
    engine: Mapping[str, Any] = field(default_factory=dict)

    @property
    def us(self) -> float | None:
        return float(self.step.us[-1]) if self.step.us.any() else None

    @property
    def option(self) -> str:
        """How a command names the workload."""
        return shlex.join(["--trace" if self.step.name in (_TRACED, _QUERIED) else "--model", self.step.workload])


def kernel_times(step: PricedStep, timeline: Timeline) -> list[tuple[str, float]]:
    used = step.launches > 0
    times = pd.Series((step.launches * timeline.today_us)[used]).groupby(np.asarray(timeline.kernels[used])).sum()
    return [(str(kernel), float(us)) for kernel, us in times.sort_values(ascending=False).items()]


def traced_step(trace: Trace, tables: Tables, timeline: Timeline, behind: Mapping[str, Integers]) -> ReferenceStep:
    """A trace as a sum over the ledger's cases whose rows answer it in the tables, exactly or by interpolation."""
    grid = grid_of(str(tables.mapping.get("device")), tables.mapping.get("grid_shape"), default=())
    demand = demand_of([trace], tables.mapping, load_catalogue(), tables.kind, grid)
    needs = [need for need in demand.needs if need.calls]
    matches, calls = find_rows(tables, (need.case for need in needs), interpolate=True), list[Call]()
    for need in needs:
        parts: list[tuple[Case, float]] = [(need.case, 1.0)]
        if match := matches.get(need.case):
            cases = [(behind[match.table.kernel][row], weight) for row, weight in match.blend]
            parts = [(timeline.case(at), weight) for at, weight in cases] if min(cases)[0] >= 0 else parts
        calls += (Call(case, weight * need.calls, weight * need.share) for case, weight in parts)
    unanswered: dict[str, float] = defaultdict(float)
    for refused in demand.unsupported:
        unanswered[refused.op] += refused.share or 0.0
    return ReferenceStep(Path(trace.name).name, _TRACED if len(trace.order) else _QUERIED, calls, dict(unanswered))
