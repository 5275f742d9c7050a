"""Choosing what an incremental run measures.

It measures the cases that are missing, doubtful, stale or were measured in another way, and a canary: a rotating sample
of the others. If a canary's time has moved, the run widens to the cases that are like it.
"""

import json
import math
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from opledger.collectors.operators.engine import OVERHEADS, Launching
from opledger.core.collective import is_collective
from opledger.core.measurement import Provenance
from opledger.core.method import Method, settings_of
from opledger.tasks.checking.history import CaseHistory, software_digest
from opledger.tasks.config_schema import HistorySettings
from opledger.tasks.planning.plan import MeasureReason, PlannedCase

# How many of its nearest cases a lone canary that moved puts in doubt.
_NEAREST = 8


@dataclass(frozen=True)
class IncrementalSelector:
    """Gives each case its reason to be measured, by setting this run's conditions against those of its last good time.

    `provenance` is None for a plan that has asked no device. Software and environment then count as unchanged.
    """

    settings: HistorySettings
    provenance: Provenance | None
    profiled: bool
    cache: str
    launching: Launching = field(default_factory=Launching)

    def method_for(self, planned: PlannedCase, earlier: Method) -> Method:
        """The method by which this run would measure a case. What is not known here is taken from an earlier one."""
        # Without a profiler the device decides the timer, and a stack keeps its device. Only an NPU has a profiler.
        device_timer = "event" if earlier.timing == "kernel" else earlier.timing
        kernel = planned.case.kernel_type
        return Method(
            timing="kernel" if self.profiled and kernel not in OVERHEADS else device_timer,
            cache="hot" if is_collective(kernel) else self.cache,
            operator_version=planned.operator_version,
            settings=self._environment or earlier.settings,
            **self.launching.parts(kernel),
        )

    @cached_property
    def _environment(self) -> str | None:
        return settings_of(self.provenance.environment) if self.provenance else None

    def with_needs(self, cases: Sequence[PlannedCase], histories: Mapping[str, CaseHistory]) -> list[PlannedCase]:
        provenance, oldest = self.provenance, time.time_ns() - self.settings.max_age * 1e9
        software = provenance and software_digest(provenance.driver, json.dumps(provenance.libraries))

        def need(planned: PlannedCase, history: CaseHistory | None) -> MeasureReason:
            if history is None:
                return "missing"
            if self.method_for(planned, history.method) != history.method or software not in (None, history.software):
                return "changed"
            return "suspect" if history.in_doubt else "stale" if history.measured_at_ns < oldest else "fresh"

        needs = {planned.case.id: need(planned, histories.get(planned.case.id)) for planned in cases}
        fresh = [planned for planned in cases if needs[planned.case.id] == "fresh" and not planned.skip]
        needs |= dict.fromkeys(_canary(fresh, histories, self.settings.canary), "canary")
        return [replace(planned, need=needs[planned.case.id]) for planned in cases]


def _canary(fresh: Sequence[PlannedCase], histories: Mapping[str, CaseHistory], share: float) -> list[str]:
    """The ids of the cases that have gone unmeasured the longest, as many as cost `share` of all their device time.

    Up to half of that time goes first to one case of each kernel, so that every kernel is watched.
    """
    cost = {planned.case.id: max(histories[planned.case.id].device_seconds, 1e-6) for planned in fresh}
    # Cases that were recorded together come up in the order of their ids, which is a random one.
    queue = sorted(cost, key=lambda case_id: (histories[case_id].sequence, histories[case_id].run_id, case_id))
    kernel = {planned.case.id: planned.case.kernel_type for planned in fresh}
    heads = {kernel[case_id]: case_id for case_id in reversed(queue)}
    last_seen = {kernel[case_id]: position for position, case_id in enumerate(queue)}
    chosen, spent, allowed = dict[str, None](), 0.0, share * sum(cost.values())
    for candidates, limit in (([heads[name] for name in sorted(heads, key=last_seen.__getitem__)], 0.5), (queue, 1)):
        for case_id in candidates:
            if case_id not in chosen and (spent + cost[case_id] <= limit * allowed * (1 + 1e-9)):
                chosen[case_id], spent = None, spent + cost[case_id]
    return list(chosen) or queue[: share > 0]


def widened(
    compared: Sequence[PlannedCase], moved: Collection[str], up_to_date: Sequence[PlannedCase]
) -> list[PlannedCase]:
    """Those of the `up_to_date` cases that are in doubt because some of the `compared` ones moved.

    That is every case if most kernels moved, a kernel's cases if a fair share of it moved, and otherwise those nearest
    to each case that did.
    """
    counts = Counter(planned.case.kernel_type for planned in compared)
    movers: dict[str, list[PlannedCase]] = defaultdict(list)
    for planned in compared:
        if planned.case.id in moved:
            movers[planned.case.kernel_type].append(planned)
    if len(movers) > len(counts) / 2 and len(moved) >= len(compared) / 4:
        return list(up_to_date)
    wider: dict[str, PlannedCase] = {}
    for kernel, cases in movers.items():
        own = [planned for planned in up_to_date if planned.case.kernel_type == kernel]
        if len(cases) < max(3, counts[kernel] / 4) and len(cases) * _NEAREST < len(own):
            everyone = [*own, *(planned for planned in compared if planned.case.kernel_type == kernel)]
            near = {each.case.id for mover in cases for each in _nearest(mover, everyone)}
            own = [planned for planned in own if planned.case.id in near]
        wider |= {planned.case.id: planned for planned in own}
    return list(wider.values())


def _nearest(mover: PlannedCase, others: Sequence[PlannedCase]) -> list[PlannedCase]:
    """The cases whose inputs are closest in size to the mover's. `others` includes the mover itself."""

    def apart(other: PlannedCase) -> float:
        pairs = zip(mover.case.inputs, other.case.inputs, strict=False)
        return sum(abs(math.log((a.numel + 1) / (b.numel + 1))) + (a.dtype != b.dtype) for a, b in pairs)

    return sorted(others, key=apart)[: _NEAREST + 1]
