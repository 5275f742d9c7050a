"""Writing one simulated step as a sum over the cases that have a time."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from opledger.collectors.operators.catalogue import Catalogue
from opledger.collectors.operators.engine import LAYER_OVERHEAD, STEP_OVERHEAD, Launching
from opledger.core.case import Case
from opledger.core.collective import is_collective
from opledger.simulators.common.demand import Demand
from opledger.simulators.tensorcast.database.overheads import CARRIERS
from opledger.simulators.tensorcast.workloads.expected import Expectations
from opledger.storage.workloads.reference_steps import Call, ReferenceStep


class StepWriter:
    def __init__(self, timed: Sequence[Case], catalogue: Catalogue, launching: Launching) -> None:
        known = (case for case in timed if case.kernel_type in catalogue or is_collective(case.kernel_type))
        overheads = [case for case in timed if case.kernel_type in CARRIERS] if launching.engine else []
        self._curves = Expectations(((case, math.nan) for case in known if case.kernel_type not in CARRIERS), catalogue)
        # Of a decode and a prefill with as many tokens, the one with more requests gives the row its overhead.
        overheads.sort(key=lambda case: case.attrs.get("requests", 0))
        self._of_step = {case.inputs[:2]: case for case in overheads if case.kernel_type == STEP_OVERHEAD}
        eager = launching.launch == "eager"
        self._of_layer = [case for case in overheads if case.kernel_type == LAYER_OVERHEAD and eager][-1:]

    def step(self, workload: str, name: str, demand: Demand) -> ReferenceStep:
        """`demand` is that of the step alone. A case that lies between no measured ones stays as it is."""
        launches, shares = defaultdict[Case, float](float), defaultdict[Case, float](float)
        for need in (need for need in demand.needs if need.calls):
            for case, weight in (self._curves.blend(need.case) or {need.case: 1.0}).items():
                shares[case] += weight * need.share
                for each in (case, *self._carried_by(case)):
                    launches[each] += weight * need.calls
        unanswered: dict[str, float] = defaultdict(float)
        for refused in demand.unsupported:
            unanswered[refused.op] += refused.share or 0.0
        calls = [Call(case, launches[case], shares[case]) for case in launches]
        return ReferenceStep(workload, name, calls, dict(unanswered))

    def _carried_by(self, case: Case) -> Iterator[Case]:
        """The engine's overheads that the database adds to the case's row."""
        if case.kernel_type == CARRIERS[STEP_OVERHEAD] and case.inputs[:2] in self._of_step:
            yield self._of_step[case.inputs[:2]]
        if case.kernel_type == CARRIERS[LAYER_OVERHEAD]:
            yield from self._of_layer
