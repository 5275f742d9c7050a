"""The checks between an attempt and the ledger. Only what passes them all is `ok`, and so can be published."""

import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from opledger.collectors.launch.attempt import Attempt
from opledger.core.finding import Finding, Severity
from opledger.core.gate import Work, time_fault
from opledger.core.hardware import Peak
from opledger.core.measurement import FAILURES, Measurement
from opledger.tasks.planning.plan import PlannedCase

_CHECKS = {"wrong": "values", "implausible": "plausibility", "missing": "accounting", "noisy": "noise"}


@dataclass(frozen=True)
class Limits:
    """What a time must keep within. The first two are fractions of its median, and `cache_bytes` is the device's."""

    max_spread: float
    max_uncertainty: float
    peak: Peak | None
    cache_bytes: int


def wants_another(attempts: Sequence[Attempt], limits: Limits) -> bool:
    """Whether a case has no attempt yet, or only one that was noisy or failed through no fault of its own."""
    if len(attempts) != 1:
        return not attempts
    seen = attempts[0].statistics
    return attempts[0].retry or bool(seen and (seen.spread or 0) > limits.max_spread)


def judge(
    planned: PlannedCase, attempts: Sequence[Attempt], limits: Limits, chosen: Attempt | None = None
) -> Measurement:
    """Turns a case's attempts into its row for the ledger.

    The time comes from `chosen`, or else from the most precise attempt. A wrong result in any attempt still stands.
    """
    common = {
        "case": planned.case,
        "attempts": len(attempts),
        "device_seconds": sum(attempt.device_seconds for attempt in attempts),
        **{name: getattr(planned, name) for name in ("ranks", "flops", "bytes_moved", "operator_version")},
    }
    if not attempts:
        reason = planned.skip or "the worker never reported it"
        return Measurement(
            status="skipped" if planned.skip else "missing", reason=reason, measured_at_ns=time.time_ns(), **common
        )
    attempt = min(reversed(attempts), key=_preference)
    attempt = chosen if chosen and attempt.status != "wrong" else attempt
    seen = attempt.statistics
    measurement = Measurement(
        # A measurement refuses to be ok without a usable time, so that verdict has to come first.
        status="implausible" if attempt.status == "ok" and not seen else attempt.status,
        reason="a time is zero, negative or not finite" if attempt.status == "ok" and not seen else attempt.reason,
        measured_at_ns=attempt.at_ns,
        statistics=seen,
        samples_us=tuple(attempt.samples_us),
        rank_median_us=tuple(map(statistics.median, attempt.rank_samples_us)) if seen and planned.ranks else (),
        launched_kernels=tuple(attempt.launched_kernels),
        **{name: getattr(attempt, name) for name in ("timing", "cache", "place", "core_type", "op_state", "counters")},
        **{name: getattr(attempt, name) for name in ("launch", "implementation", "distribution")},
        **common,
    )
    if seen is None:
        return measurement
    work = Work(planned.flops, planned.bytes_moved, limits.cache_bytes)
    if fault := time_fault(planned.case, seen.median_us, limits.peak, work):
        return replace(measurement, status="implausible", reason=fault.removeprefix("implausible: "))
    if (seen.uncertainty or 0) > limits.max_uncertainty:
        reason = (
            f"held back: after {len(attempts)} attempt{'s' * (len(attempts) > 1)} "
            f"its median is known only to {seen.uncertainty:.0%}, "
            f"and the limit is {limits.max_uncertainty:.0%}; measure on a quieter machine"
        )
        return replace(measurement, status="noisy", reason=reason)
    return measurement


def findings_of(measurement: Measurement, limits: Limits) -> Iterator[Finding]:
    place, status = str(measurement.case), measurement.status
    spread = measurement.statistics.spread or 0 if measurement.statistics else 0
    if status not in ("ok", "suspect"):
        severity: Severity = "error" if status in FAILURES else "info" if status == "untimed" else "warning"
        yield Finding(_CHECKS.get(status, status), severity, measurement.reason, place)
    elif status == "ok" and spread > limits.max_spread:
        message = f"has a spread of {spread:.0%}; a quieter machine would give a firmer number"
        yield Finding("noise", "warning", message, place, f"at most {limits.max_spread:.0%}", f"{spread:.0%}")


def _preference(attempt: Attempt) -> tuple[bool, float]:
    """A sort key that puts a wrong result first, whatever other attempts gave, and then the most precise time."""
    seen = attempt.statistics
    return attempt.status != "wrong", (seen.uncertainty or 0) if seen else float("inf")
