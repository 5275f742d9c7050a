"""What an import is held to: the stack that it is filed under, and what the hardware can do."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from opledger.collectors.operators.catalogue import Catalogue
from opledger.core.errors import InputError, InvalidCase
from opledger.core.finding import Finding
from opledger.core.hardware import declared_peak, grid_conflict, hardware_named
from opledger.core.measurement import Measurement
from opledger.core.stack import Stack

# A collective that takes this many times as long as a larger one in its group was mostly waiting for other ranks.
# A switch of protocol can make the smaller message slower too, but not by this much.
_WAITING = 3


def destination_findings(stack: Stack, grid: Sequence[int] | None) -> Iterator[Finding]:
    """Checks --stack and --grid. An import cannot be taken back, so a slip in either should show at once."""
    if conflict := grid_conflict(stack.device, grid):
        raise InputError(f"{conflict}; leave --grid out")
    if not hardware_named(stack.device) and stack.device.upper().startswith("ATLAS"):
        message = (
            "is none of the Atlas 800 A2 and A3 devices that opledger knows, so no peak is checked; is it misspelt?"
        )
        yield Finding("stack", "warning", message, stack.device)


def doubted(measurements: Sequence[Measurement], stack: Stack, catalogue: Catalogue) -> dict[int, str]:
    """The positions of a capture's good measurements that should not be published after all, each with the reason."""
    good = {
        at: each.statistics.mean_us for at, each in enumerate(measurements) if each.statistics and each.status == "ok"
    }
    return dict(itertools.chain(_too_fast(measurements, good, stack, catalogue), _waiting(measurements, good)))


def _too_fast(
    measurements: Sequence[Measurement], times: dict[int, float], stack: Stack, catalogue: Catalogue
) -> Iterator[tuple[int, str]]:
    """Only the arithmetic is checked, since a capture does not say what was in the device's cache."""
    if (peak := declared_peak(stack.device)) is None:
        return
    for at, microseconds in times.items():
        case = measurements[at].case
        if operator := catalogue.get(case.kernel_type):
            with suppress(InvalidCase):
                if peak.exceeded(microseconds, operator.flops(operator.complete(replace(case, outputs=())))):
                    yield at, f"implausible: faster than the device's peak of {peak.tera_ops:g} TOP/s"


def _waiting(measurements: Sequence[Measurement], times: dict[int, float]) -> Iterator[tuple[int, str]]:
    curves: dict[object, list[int]] = defaultdict(list)
    for at in times:
        if ranks := measurements[at].ranks:
            curves[measurements[at].case.kernel_type, ranks].append(at)
    for curve in curves.values():
        fastest_larger = float("inf")
        for at in sorted(curve, key=lambda at: -measurements[at].case.attrs["message_bytes"]):
            if times[at] > _WAITING * fastest_larger:
                yield at, f"mostly waiting: over {_WAITING} times slower than a larger message in the same group"
            fastest_larger = min(fastest_larger, times[at])
