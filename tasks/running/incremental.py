"""What an incremental run measures, and how its canary widens."""

import json
import math
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from opledger.core.collective import is_collective
from opledger.core.measurement import Provenance
from opledger.tasks.checking.history import CaseHistory, software_digest
from opledger.tasks.config import HistorySettings
from opledger.tasks.planning.plan import MeasureReason, PlannedCase

_NEAREST = 8


@dataclass(frozen=True)
class IncrementalSelector:
    """How this run measures, to set against how a value was measured. A plan without a device has no provenance."""

    settings: HistorySettings
    provenance: Provenance | None
    profiled: bool
    cache: str

    def with_needs(self, cases: Sequence[PlannedCase], histories: Mapping[str, CaseHistory]) -> list[PlannedCase]:
        provenance, oldest = self.provenance, time.time_ns() - self.settings.max_age * 1e9
        software = provenance and software_digest(
            provenance.driver, *map(json.dumps, (provenance.libraries, provenance.environment))
        )

        def need(planned: PlannedCase, history: CaseHistory | None) -> MeasureReason:
            if history is None:
                return "missing"
            cache = "hot" if is_collective(planned.case.kernel_type) else self.cache
            then = history.operator_version, history.software, history.timing == "kernel", history.cache
            if then != (planned.operator_version, software or history.software, self.profiled, cache):
                return "changed"
            return "suspect" if history.in_doubt else "stale" if history.measured_at_ns < oldest else "fresh"

        needs = {planned.case.id: need(planned, histories.get(planned.case.id)) for planned in cases}
        fresh = [planned for planned in cases if needs[planned.case.id] == "fresh" and not planned.skip]
        needs |= dict.fromkeys(_canary(fresh, histories, self.settings.canary), "canary")
        return [replace(planned, need=needs[planned.case.id]) for planned in cases]


def _canary(fresh: Sequence[PlannedCase], histories: Mapping[str, CaseHistory], share: float) -> list[str]:
    """The longest unmeasured, for `share` of the cases' device time. Up to half goes to one case of each kernel."""
    cost = {planned.case.id: max(histories[planned.case.id].device_seconds, 1e-6) for planned in fresh}
    # Run ids sort by time. The cases of one run come up in the order of their ids, which is a random one.
    queue = sorted(cost, key=lambda case_id: (histories[case_id].run_id, case_id))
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
    """Those of the `up_to_date` cases that are in doubt because some of the `compared` ones moved."""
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
    """By the sizes of their inputs. The mover is among the others."""

    def apart(other: PlannedCase) -> float:
        pairs = zip(mover.case.inputs, other.case.inputs, strict=False)
        return sum(abs(math.log((a.numel + 1) / (b.numel + 1))) + (a.dtype != b.dtype) for a, b in pairs)

    return sorted(others, key=apart)[: _NEAREST + 1]
