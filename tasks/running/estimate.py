"""Estimating a plan's device time before it is measured, and what a budget would leave out."""

import statistics
from collections.abc import Mapping, Sequence

from opledger.core.collective import is_collective
from opledger.core.stack import DeviceKind
from opledger.tasks.checking.history import CaseHistory
from opledger.tasks.planning.plan import PlannedCase
from opledger.tasks.running.budget import by_value

# The operations and the bytes that a kernel is assumed to get through in a second, on each kind of device.
_RATES: dict[DeviceKind, tuple[float, float]] = {"cpu": (5e10, 3e9), "cuda": (2e14, 8e11), "npu": (1.5e14, 6e11)}
# The time that any case takes, however small: emptying the caches and sampling.
_CASE_SECONDS = 0.2
# The calls of a slow case: one to check it, and the fewest that warm it up and time it.
_CALLS = 8
# The speed at which a case's inputs are drawn, which happens on the host.
_INPUT_BYTES_PER_SECOND = 2e8
# The least time that a call is assumed to take on each kind of device, in microseconds.
_LAUNCH_US: dict[DeviceKind, float] = {"cpu": 20, "cuda": 3, "npu": 3}
# How many times slower than a device's memory its links are assumed to be, both to start and to move a byte.
_LINK_SLOWNESS = 10
# With this many of the plan's cases measured, their true times correct the estimates of the others.
_CASES_TO_CALIBRATE = 20


def roofline_us(planned: PlannedCase, kind: DeviceKind) -> float:
    """A rough estimate of one call's time, from its arithmetic and its bytes."""
    operations_s, bytes_s = _RATES[kind]
    moved = planned.bytes_moved or sum(spec.nbytes for spec in planned.case.inputs)
    us = _LAUNCH_US[kind] + 1e6 * (planned.flops / operations_s + moved / bytes_s)
    return us * (_LINK_SLOWNESS if is_collective(planned.case.kernel_type) else 1)


def device_seconds(
    cases: Sequence[PlannedCase], histories: Mapping[str, CaseHistory], kind: DeviceKind, repeats: int = 1
) -> dict[str, float]:
    """Each case's time on one device, by its id: what it took last time, or else an estimate from its work."""

    def estimate(planned: PlannedCase) -> float:
        inputs = sum(spec.nbytes for spec in planned.case.inputs)
        call = roofline_us(planned, kind) / 1e6
        rounds = 1 if planned.precision else repeats
        return rounds * (_CASE_SECONDS + _CALLS * call + inputs / _INPUT_BYTES_PER_SECOND)

    estimates = {planned.case.id: estimate(planned) for planned in cases if not planned.skip}
    took = {case_id: histories[case_id].device_seconds for case_id in estimates.keys() & histories.keys()}
    known = {case_id: seconds for case_id, seconds in took.items() if seconds > 0}
    enough = len(known) >= _CASES_TO_CALIBRATE
    scale = statistics.median(known[case_id] / estimates[case_id] for case_id in known) if enough else 1
    return {case_id: known.get(case_id, seconds * scale) for case_id, seconds in estimates.items()}


def left_out(cases: Sequence[PlannedCase], seconds: Mapping[str, float], devices: int, budget: float) -> set[str]:
    """The ids of the cases that a run would not reach in `budget` seconds, with operators spread over `devices`."""
    spent, late = 0.0, set()
    for planned in by_value([each for each in cases if each.case.id in seconds]):
        spent += seconds[planned.case.id] / (1 if planned.ranks else devices)
        if spent > budget:
            late.add(planned.case.id)
    return late
