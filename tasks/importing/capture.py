"""Recording a profiler capture in the ledger."""

import math
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from opledger.collectors.captures import soundness
from opledger.collectors.captures.collectives import Transfer, read_transfers
from opledger.collectors.captures.database import chips_in
from opledger.collectors.captures.groups import Group, Summary, summarise
from opledger.collectors.captures.identity import Identity
from opledger.collectors.captures.layout import NO_CAPTURE, Capture, find_captures
from opledger.collectors.captures.measurements import to_measurement
from opledger.collectors.captures.sheets import Unreadable
from opledger.collectors.captures.timeline import read_json
from opledger.collectors.captures.waiting import without_waiting
from opledger.core.errors import InputError
from opledger.core.finding import Finding
from opledger.core.gate import spelling_faults
from opledger.core.hardware import Peak, declared_peak, family_grid, grid_of, may_be
from opledger.core.measurement import Measurement, Provenance, new_run_id
from opledger.core.stack import Stack
from opledger.simulators.tensorcast.mapping.generate import FILE_NAME, mapping_for
from opledger.storage import grids, ledger
from opledger.storage.store import Store
from opledger.tasks.importing.checks import (
    destination_findings,
    gate_findings,
    gated,
    held_back,
    no_later_than_now,
    version_findings,
)
from opledger.tasks.importing.record import ImportResult, earlier_imports, importing, record_import, still_retracted

# A capture's time before this one comes from a device's own clock, which starts at boot, and so is no date.
_YEAR_2001_NS = 10**18


@dataclass
class CaptureImport(ImportResult):
    """`kernels` and `total_us` cover the calls that this import recorded. `unpublishable` counts calls too."""

    imported: list[str] = field(default_factory=list)
    already_imported: list[str] = field(default_factory=list)
    kernels: int = 0
    total_us: float = 0.0

    def summary(self) -> Iterator[str]:
        yield from (f"already imported: {capture}" for capture in self.already_imported)
        if self.run_id:
            yield (
                f"imported {self.kernels:,} kernels ({self.total_us:,.3f} us) as {self.cases.total():,} cases, "
                f"of which {self.outlook}"
            )


@dataclass(frozen=True)
class _Receipt:
    """What a run's manifest keeps of one capture."""

    path: str
    identity: Identity
    has_collectives: bool


def import_capture(
    store: Store,
    stack: Stack,
    path: Path,
    grid: Sequence[int] | None = None,
    world_size: int | None = None,
    peak: Peak | None = None,
) -> CaptureImport:
    """Records every capture under `path` that the stack does not have yet: all of them, or none if one is damaged.

    `grid` and `world_size`, the number of ranks in the profiled job, serve to find the tiers of collectives.
    """
    captures, peak = find_captures(path), peak or declared_peak(stack.device)
    if not captures:
        raise InputError(f"{path} {NO_CAPTURE}; nor does it hold {FILE_NAME}, or a log of nccl-tests or hccl_test")
    result, run_id = CaptureImport(str(stack)), new_run_id()
    summaries = [_read(capture, world_size, result.findings) for capture in captures]
    for capture in captures:
        _check_claims(capture, stack, world_size)
    result.findings += destination_findings(stack, grid, peak)
    grid, mapping = grid_of(stack.device, grid, family_grid(stack.device)), mapping_for(stack)
    with importing(store):
        earlier = list(_receipts(store, stack))
        receipts: list[_Receipt] = []
        tables = []
        for capture, summary, groups in zip(captures, summaries, without_waiting(summaries), strict=True):
            identity, dated_ns = Identity.of(summary), _dated_ns(capture, summary, result.findings)
            measurements = gated(_measurements(capture, groups, grid, dated_ns), peak, mapping)
            if any(receipt.identity.same_as(identity) for receipt in receipts):
                measurements = []
            elif seen := [(manifest, receipt) for manifest, receipt in earlier if receipt.identity.same_as(identity)]:
                measurements = _newly_good(store, stack, measurements, grid, seen)
                result.findings += still_retracted((manifest for manifest, _ in seen), str(capture))
            if not measurements:
                result.already_imported.append(str(capture))
                continue
            result.findings += gate_findings(measurements, str(capture))
            provenance = _provenance(capture, stack, grid, result.findings)
            tables.append(ledger.to_table(stack, run_id, measurements, provenance))
            receipts.append(_Receipt(str(capture), identity, any(measurement.ranks for measurement in measurements)))
            _count(result, capture, measurements)
        if receipts:
            result.run_id = run_id
            record_import(store, stack, result, {"captures": list(map(asdict, receipts))}, pa.concat_tables(tables))
    return result


def _check_claims(capture: Capture, stack: Stack, world_size: int | None) -> None:
    """Refuses a capture that contradicts what the user says of it."""
    if stack.kind != "npu":
        raise InputError(
            f"{capture} is a capture of an Ascend NPU's times, and {stack} is not an Ascend stack; "
            "its device must start with ATLAS or ASCEND, or its version must name cann"
        )
    if world_size and (capture.rank or 0) >= world_size:
        raise InputError(f"--world-size is {world_size}, but {capture} is that of rank {capture.rank}")
    # A damaged database beside a sound CSV costs only what it would have said.
    with suppress(Unreadable):
        for chip in chips_in(capture.database) if capture.database else ():
            if not may_be(stack.device, chip):
                raise InputError(f"{capture} was made on an {chip}, whose times cannot be filed under {stack.device}")


class _Transfers:
    """Looks for sizes when the first collective turns up, because that may mean reading a whole timeline."""

    def __init__(self, capture: Capture, world_size: int | None, findings: list[Finding]) -> None:
        self._read = partial(read_transfers, capture, world_size)
        self._findings = findings
        self._lock = threading.Lock()
        self._by_name: dict[str, Transfer] | None = None
        self._unknown = Transfer()

    def __call__(self, name: str) -> Transfer:
        with self._lock:
            if self._by_name is None:
                try:
                    self._by_name = self._read()
                except Unreadable as error:
                    self._by_name = {}
                    self._findings.append(Finding("collective-sizes", "warning", error.cause, error.place))
        return self._by_name.get(name, self._unknown)


def _read(capture: Capture, world_size: int | None, findings: list[Finding]) -> Summary:
    summary = summarise(capture, _Transfers(capture, world_size, findings), strict=False)
    if not summary.groups:
        raise InputError(f"{capture} holds no kernels: nothing ran on the device while it was profiled")
    doubts = (
        *soundness.guarded("complete", partial(soundness.completeness, capture)),
        *soundness.kernel_findings(capture, summary),
        *soundness.guarded("op-statistic", partial(soundness.against_statistics, capture, summary)),
    )
    # Rows that are missing from a capture do not make the others wrong.
    findings += (replace(doubt, severity="warning") if doubt.severity == "error" else doubt for doubt in doubts)
    return summary


def _dated_ns(capture: Capture, summary: Summary, findings: list[Finding]) -> int:
    ended_ns = max(summary.span_ns, default=0)
    return no_later_than_now(ended_ns, str(capture), findings) if ended_ns > _YEAR_2001_NS else time.time_ns()


def _measurements(capture: Capture, groups: Sequence[Group], grid: Sequence[int], dated_ns: int) -> list[Measurement]:
    measurements = [to_measurement(group, grid, dated_ns, (capture.only or capture.root).name) for group in groups]
    faults = spelling_faults([group.key.tensors for group in groups])
    return [
        held_back(each, fault) if each.status == "ok" and not each.ranks else each
        for each, fault in zip(measurements, faults, strict=True)
    ]


def _provenance(capture: Capture, stack: Stack, grid: tuple[int, ...], findings: list[Finding]) -> Provenance:
    path = capture.sidecar("profiler_info*.json")
    try:
        info = read_json(path)
    except Unreadable:
        return Provenance(grid=grid)  # The completeness check has reported it.
    libraries = {name: str(info[f"{name}_version"]) for name in ("cann", "torch_npu") if info.get(f"{name}_version")}
    # torch_npu is numbered after the torch that it is built for.
    recorded = {"CANN": libraries.get("cann", ""), "torch": libraries.get("torch_npu", "")}
    findings += version_findings(stack, recorded, str(capture))
    return Provenance(libraries=libraries, grid=grid)


def _count(result: CaptureImport, capture: Capture, measurements: Sequence[Measurement]) -> None:
    result.imported.append(str(capture))
    times_us = [result.total_us]
    for measurement in measurements:
        result.cases[measurement.status] += 1
        if (statistics := measurement.statistics) and (count := statistics.sample_count) and not measurement.counted_in:
            result.kernels += count
            times_us.append(count * statistics.mean_us)
            if measurement.status != "ok":
                result.unpublishable[measurement.reason] += count
    result.total_us = math.fsum(times_us)


def _receipts(store: Store, stack: Stack) -> Iterator[tuple[dict[str, Any], _Receipt]]:
    """The captures that the stack has already, each with the manifest of its import."""
    for manifest in earlier_imports(store, stack):
        for kept in manifest.get("captures", ()):
            yield manifest, _Receipt(kept["path"], Identity(**kept["identity"]), kept["has_collectives"])


def _newly_good(
    store: Store,
    stack: Stack,
    measurements: Sequence[Measurement],
    grid: Sequence[int],
    seen: Sequence[tuple[dict[str, Any], _Receipt]],
) -> list[Measurement]:
    """Of a capture that was imported before, the rows that a grid, a database or a peak makes publishable this time.

    Collectives that have a tier keep it, unless their import was retracted.
    """
    parts = [part for manifest, _ in seen for part in ledger.parts(store, stack, manifest["run_id"])]
    good = [row for row in ledger.read(parts, ["case_id", "grid", "status"]).to_pylist() if row["status"] == "ok"]
    cases = {row["case_id"] for row in good}
    on_this_grid = {row["case_id"] for row in good if grids.parsed(row["grid"]) == tuple(grid)}
    standing = [(manifest["run_id"], receipt) for manifest, receipt in seen if "retracted" not in manifest]
    tiered = any(receipt.has_collectives for _, receipt in standing)
    return [
        replace(each, counted_in=standing[0][0] if standing else "")
        for each in measurements
        if each.status == "ok"
        and (not tiered and each.case.id not in on_this_grid if each.ranks else each.case.id not in cases)
    ]
