"""What an import is held to: what the user says of it, and the gate."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta, timezone
from typing import Any

import numpy as np
import pyarrow as pa

from opledger.collectors.operators.catalogue import Catalogue, load_catalogue
from opledger.core.case import Case
from opledger.core.errors import InputError, InvalidCase
from opledger.core.finding import Finding
from opledger.core.gate import MOSTLY_WAITING, Work, time_fault, waiting_fault
from opledger.core.hardware import Peak, grid_conflict, hardware_named
from opledger.core.measurement import Measurement
from opledger.core.stack import Stack
from opledger.core.statistics import Statistics
from opledger.simulators.tensorcast.database.verbatim import AS_WRITTEN
from opledger.simulators.tensorcast.mapping.readers import reading_of
from opledger.simulators.tensorcast.matching.keys import lacks_attributes, lookup_of, transposed_first

# An import does not say what was in the device's cache. No device that has a known peak holds more than this.
_CACHE_BYTES = 256 * 2**20
# Dates are written in any time zone.
_CLOCK_SLACK = timedelta(days=1)
# The gate's checks, each of which gets a warning. The other reasons are ordinary in a capture.
_WARNED = ("implausible", "malformed", "mostly waiting", "wrong")


def destination_findings(stack: Stack, grid: Sequence[int] | None, peak: Peak | None) -> Iterator[Finding]:
    """Checks --stack and --grid, so that a slip in either shows at once."""
    if conflict := grid_conflict(stack.device, grid):
        raise InputError(f"{conflict}; leave --grid out")
    if not hardware_named(stack.device) and stack.device.upper().startswith("ATLAS") and not peak:
        message = (
            "is none of the Atlas 800 A2 and A3 devices that opledger knows, so no peak is checked; is it misspelt?"
        )
        yield Finding("stack", "warning", message, stack.device)
    if not peak:
        message = "has no known peak, so impossibly fast times go unnoticed; --config can give a cluster's `peak`"
        yield Finding("plausibility", "info", message, stack.device)


def version_findings(stack: Stack, recorded: Mapping[str, str], place: str) -> Iterator[Finding]:
    """`recorded` has the versions that a file gives, under the components' usual spellings, such as CANN."""
    for component, seen in recorded.items():
        named = stack.versions.get(component.lower())
        if named and seen and named.split(".")[:2] != seen.split(".")[:2]:
            message = f"was made with {component} {seen}, but is filed under a stack that names {named}"
            yield Finding("stack", "warning", message, place, named, seen)


def no_later_than_now(dated_ns: int, place: str, findings: list[Finding]) -> int:
    """A capture from the future would outrank every true one until its day came."""
    now_ns = time.time_ns()
    if dated_ns - now_ns > _CLOCK_SLACK.total_seconds() * 10**9:
        dated, today = (f"{datetime.fromtimestamp(ns // 10**9, timezone.utc):%Y-%m-%d}" for ns in (dated_ns, now_ns))
        message = f"is dated {dated}, in the future, for this machine's clock says {today}; it is filed as today's"
        findings.append(Finding("date", "warning", message, place, today, dated))
    return min(dated_ns, now_ns)


def gated(measurements: Sequence[Measurement], peak: Peak | None, mapping: Mapping[str, Any]) -> list[Measurement]:
    """The measurements of one capture, database or log. Those that will not be published now say why."""
    good = {at: each for at, each in enumerate(measurements) if each.status == "ok"}
    # Under an unknown mode, a kernel's tensors need not mean what they mean to its declaration.
    unknown = {
        kernel
        for kernel in {each.case.kernel_type for each in good.values()}
        if reading_of(mapping, kernel).unknown_mode
    }
    known = {kernel: operator for kernel, operator in load_catalogue().items() if kernel not in unknown}
    faults = dict(
        _unmatchable({at: each for at, each in good.items() if each.case.kernel_type not in unknown}, mapping)
    )
    faults |= dict(_faults(good, peak, known))
    faults |= dict(_slower_than_larger({at: each for at, each in good.items() if at not in faults}))
    return [held_back(each, faults.get(at, "")) for at, each in enumerate(measurements)]


def held_back(measurement: Measurement, reason: str) -> Measurement:
    return replace(measurement, status="unpublishable", reason=reason, ranks=()) if reason else measurement


def gate_findings(measurements: Sequence[Measurement], place: str) -> Iterator[Finding]:
    for check in _WARNED:
        if held := [each for each in measurements if each.reason.startswith(f"{check}: ")]:
            first = held[0]
            example = f"{first.case if first.case.inputs else first.place}: {first.reason.partition(': ')[2]}"
            yield Finding(check.split()[-1], "warning", f"{len(held)} rows are held back, such as {example}", place)


def _faults(good: Mapping[int, Measurement], peak: Peak | None, catalogue: Catalogue) -> Iterator[tuple[int, str]]:
    for at, each in good.items():
        assert each.statistics
        case, statistics = each.case, each.statistics
        work = _least_work(case, catalogue) if peak else Work()
        faults = [time_fault(case, time_us, peak, work) for time_us in {statistics.median_us, statistics.mean_us}]
        if isinstance(statistics, Statistics):
            faults.append(waiting_fault(case, statistics.median_us, statistics.min_us or math.inf))
        if any(faults):
            yield at, max(faults)


def _least_work(case: Case, catalogue: Catalogue) -> Work:
    """Of a kernel that the catalogue cannot describe, it is only known that it writes its outputs."""
    flops, moved = 0, sum(spec.nbytes for spec in case.outputs)
    if operator := catalogue.get(case.kernel_type):
        # Another writer's attributes may be ones that the declaration does not have.
        given = {name: value for name, value in case.attrs.items() if name != AS_WRITTEN}
        for attrs in (None, given) if given else (None,):
            with suppress(InvalidCase):
                whole = operator.complete(Case.of(case.kernel_type, case.inputs, (), attrs))
                flops, moved = operator.flops(whole), operator.bytes_moved(whole)
    # Indices and lengths decide how much of its other tensors a kernel touches, and no table holds their values.
    indexed = any(spec.dtype in ("int32", "int64") for spec in case.inputs)
    # Under expert parallelism the tokens fill only part of a buffer of fixed size, and the list of groups says which.
    partial = indexed and case.kernel_type.startswith("GroupedMatmul")
    return Work(0 if partial else flops, 0 if indexed else moved, _CACHE_BYTES)


def _unmatchable(good: Mapping[int, Measurement], mapping: Mapping[str, Any]) -> Iterator[tuple[int, str]]:
    """The rows that a publication would leave out, whatever else the ledger holds."""
    by_kernel: dict[str, list[int]] = defaultdict(list)
    for at, each in good.items():
        by_kernel[each.case.kernel_type].append(at)
    for kernel, positions in by_kernel.items():
        rows, lookup = pa.Table.from_pylist([good[at].case.to_json() for at in positions]), lookup_of(kernel, mapping)
        # A row that is published as it was written does no harm by never matching.
        ours = np.array([AS_WRITTEN not in good[at].case.attrs for at in positions])
        for faulty, reason in (
            (
                lacks_attributes(rows, lookup) & ours,
                "no lengths: the simulator matches attention by its sequence lengths",
            ),
            (transposed_first(rows, lookup), "transposed: the simulator would take this product for the plain one"),
        ):
            yield from ((at, reason) for at, found in zip(positions, faulty, strict=True) if found)


def _slower_than_larger(good: Mapping[int, Measurement]) -> Iterator[tuple[int, str]]:
    """A collective in which a rank waited every time shows only beside a larger message."""
    curves: dict[object, list[tuple[int, int, float]]] = defaultdict(list)
    for at, each in good.items():
        if each.ranks and each.statistics and each.source == "profile":
            size = each.case.attrs["message_bytes"]
            curves[each.case.kernel_type, each.ranks].append((size, at, each.statistics.median_us))
    for curve in curves.values():
        fastest_larger = math.inf
        for _, at, time_us in sorted(curve, reverse=True):
            if time_us > MOSTLY_WAITING * fastest_larger:
                yield at, f"mostly waiting: over {MOSTLY_WAITING} times slower than a larger message in the same group"
            fastest_larger = min(fastest_larger, time_us)
