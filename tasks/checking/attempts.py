"""The checks between an attempt and the ledger. Only what passes them all is `ok`, and so can be published."""

import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from opledger.collectors.launch.attempt import Attempt
from opledger.core.collective import Collective, is_collective
from opledger.core.finding import Finding, Severity
from opledger.core.hardware import Peak
from opledger.core.measurement import FAILURES, Measurement
from opledger.core.statistics import Statistics, usable
from opledger.tasks.planning.plan import PlannedCase

_CHECKS = {"wrong": "values", "implausible": "plausibility", "missing": "accounting", "noisy": "noise"}


@dataclass(frozen=True)
class Limits:
    max_spread: float
    max_uncertainty: float
    peak: Peak | None
    cache_bytes: int


def wants_another(attempts: Sequence[Attempt], limits: Limits) -> bool:
    """Whether a case has no attempt yet, or only one that was noisy or failed through no fault of its own."""
    if len(attempts) != 1:
        return not attempts
    seen = statistics_of(attempts[0])
    return attempts[0].retry or bool(seen and (seen.spread or 0) > limits.max_spread)


def judge(
    planned: PlannedCase, attempts: Sequence[Attempt], limits: Limits, chosen: Attempt | None = None
) -> Measurement:
    """`chosen` is the attempt to take the time from. A wrong result in any other still stands."""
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
    seen = statistics_of(attempt)
    measurement = Measurement(
        # A measurement refuses to be ok without a usable time, so that verdict has to come first.
        status="implausible" if attempt.status == "ok" and not seen else attempt.status,
        reason="a time is zero, negative or not finite" if attempt.status == "ok" and not seen else attempt.reason,
        measured_at_ns=attempt.at_ns,
        statistics=seen,
        samples_us=tuple(_slowest(attempt)),
        rank_median_us=tuple(map(statistics.median, attempt.rank_samples_us)) if seen and planned.ranks else (),
        launched_kernels=tuple(attempt.launched_kernels),
        **{name: getattr(attempt, name) for name in ("timing", "cache", "place", "core_type", "op_state", "counters")},
        **common,
    )
    if seen is None:
        return measurement
    if fault := next(_above_peak(measurement, seen.median_us, limits), None):
        return replace(measurement, status="implausible", reason=fault)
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
        message = f"published with a spread of {spread:.0%}; a quieter machine would give a firmer number"
        yield Finding("noise", "warning", message, place, f"at most {limits.max_spread:.0%}", f"{spread:.0%}")


def _preference(attempt: Attempt) -> tuple[bool, float]:
    """A wrong result stands, whatever another attempt gave. Otherwise the firmest time does."""
    seen = statistics_of(attempt)
    return attempt.status != "wrong", (seen.uncertainty or 0) if seen else float("inf")


def _slowest(attempt: Attempt) -> list[float]:
    return max(filter(None, attempt.rank_samples_us), key=statistics.median, default=[])


def statistics_of(attempt: Attempt) -> Statistics | None:
    ranks = attempt.rank_samples_us
    return Statistics.of(_slowest(attempt)) if attempt.status == "ok" and ranks and all(map(usable, ranks)) else None


def _above_peak(measurement: Measurement, median_us: float, limits: Limits) -> Iterator[str]:
    if (peak := limits.peak) is None:
        return
    # What fits the cache need not come from memory.
    uncached = measurement.bytes_moved - limits.cache_bytes
    rates = [
        (measurement.flops / median_us / 1e6, peak.tera_ops, "TOP/s"),
        (uncached / median_us / 1e3, peak.memory_gb_s, "GB/s"),
    ]
    if is_collective(measurement.case.kernel_type) and peak.link_gb_s:
        bus = Collective.from_case(measurement.case).bandwidths_gb_s(median_us)[1]
        rates.append((bus, peak.link_gb_s, "GB/s of bus bandwidth"))
    for rate, limit, unit in rates:
        if rate > limit:
            yield f"{median_us:.3g} us would be {rate:.4g} {unit}, above the device's declared peak of {limit:g}"
