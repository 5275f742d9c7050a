"""Recording a profiler capture in the ledger."""

import math
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path

import pyarrow as pa

from opledger.collectors.captures import soundness
from opledger.collectors.captures.collectives import Transfer, read_transfers
from opledger.collectors.captures.groups import Summary, summarise
from opledger.collectors.captures.identity import Identity
from opledger.collectors.captures.layout import NO_CAPTURE, Capture, find_captures
from opledger.collectors.captures.measurements import to_measurement
from opledger.collectors.captures.sheets import Unreadable
from opledger.collectors.captures.timeline import read_json
from opledger.collectors.operators.catalogue import load_catalogue
from opledger.core.errors import InputError
from opledger.core.finding import Finding
from opledger.core.hardware import family_grid, grid_of
from opledger.core.measurement import Measurement, Provenance, new_run_id
from opledger.core.stack import Stack
from opledger.storage import ledger
from opledger.storage.store import Store
from opledger.tasks.importing.checks import destination_findings, doubted
from opledger.tasks.importing.record import ImportResult, earlier_imports, importing, record_import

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
                f"of which {self.cases['ok']:,} can be published (run {self.run_id})"
            )


@dataclass(frozen=True)
class _Receipt:
    """What a run's manifest keeps of one capture."""

    path: str
    identity: Identity
    has_collectives: bool


def import_capture(
    store: Store, stack: Stack, path: Path, grid: Sequence[int] | None = None, world_size: int | None = None
) -> CaptureImport:
    """Records every capture under `path` that the stack does not have yet: all of them, or none if one is damaged.

    `grid` and `world_size`, the number of ranks in the profiled job, serve to find the tiers of collectives.
    """
    captures = find_captures(path)
    if not captures:
        raise InputError(f"{path} {NO_CAPTURE}")
    if stack.kind != "npu":
        raise InputError(
            f"a capture holds an Ascend NPU's times, and {stack} is not an Ascend stack; "
            "its device must start with ATLAS or ASCEND, or its version must name cann"
        )
    result, run_id = CaptureImport(str(stack), findings=list(destination_findings(stack, grid))), new_run_id()
    grid, catalogue = grid_of(stack.device, grid, family_grid(stack.device)), load_catalogue()
    with importing(store):
        earlier = list(_receipts(store, stack))
        receipts: list[_Receipt] = []
        tables = []
        for capture in captures:
            summary = _read(capture, world_size, result.findings)
            identity = Identity.of(summary)
            known = [*earlier, *((run_id, receipt) for receipt in receipts)]
            seen = [(run, receipt) for run, receipt in known if receipt.identity.same_as(identity)]
            measurements = _measurements(capture, summary, grid)
            for at, reason in doubted(measurements, stack, catalogue).items():
                measurements[at] = replace(measurements[at], status="unpublishable", reason=reason, ranks=())
            if seen:
                # Given the grid or the database this time, collectives that had no tier or size may now have one.
                lacking = not any(receipt.has_collectives for _, receipt in seen)
                measurements = [replace(each, counted_in=seen[0][0]) for each in measurements if lacking and each.ranks]
            if not measurements:
                result.already_imported.append(str(capture))
                continue
            provenance = _provenance(capture, stack, grid, result.findings)
            tables.append(ledger.to_table(stack, run_id, measurements, provenance))
            receipts.append(_Receipt(str(capture), identity, any(measurement.ranks for measurement in measurements)))
            _count(result, capture, measurements)
        if receipts:
            result.run_id = run_id
            manifest = result.to_json() | {"captures": [asdict(receipt) for receipt in receipts]}
            record_import(store, stack, run_id, manifest, pa.concat_tables(tables))
    return result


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
    summary = summarise(capture, _Transfers(capture, world_size, findings))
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


def _measurements(capture: Capture, summary: Summary, grid: Sequence[int]) -> list[Measurement]:
    ended_ns = max(summary.span_ns, default=0)
    measured_at_ns = ended_ns if ended_ns > _YEAR_2001_NS else time.time_ns()
    place = (capture.only or capture.root).name
    return [to_measurement(group, grid, measured_at_ns, place) for group in summary.groups]


def _provenance(capture: Capture, stack: Stack, grid: tuple[int, ...], findings: list[Finding]) -> Provenance:
    path = capture.sidecar("profiler_info*.json")
    try:
        info = read_json(path)
    except Unreadable:
        return Provenance(grid=grid)  # The completeness check has reported it.
    libraries = {name: str(info[f"{name}_version"]) for name in ("cann", "torch_npu") if info.get(f"{name}_version")}
    named, recorded = stack.versions.get("cann"), libraries.get("cann")
    if named and recorded and named.split(".")[:2] != recorded.split(".")[:2]:
        message = f"was made with CANN {recorded}, but is filed under a stack that names {named}"
        findings.append(Finding("stack", "warning", message, str(capture), named, recorded))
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


def _receipts(store: Store, stack: Stack) -> Iterator[tuple[str, _Receipt]]:
    """The captures that the stack has already, each with the run that imported it."""
    for manifest in earlier_imports(store, stack):
        for kept in manifest.get("captures", ()):
            yield manifest["run_id"], _Receipt(kept["path"], Identity(**kept["identity"]), kept["has_collectives"])
