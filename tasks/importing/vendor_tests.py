"""Recording the logs of nccl-tests and hccl_test in the ledger."""

import math
import re
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa

from opledger.collectors.vendor_tests import hccl_test, nccl_tests
from opledger.collectors.vendor_tests.tables import Hints, Timing, TimingTable
from opledger.core.case import Case
from opledger.core.collective import KERNEL_TYPES, Collective
from opledger.core.errors import InputError, InvalidCase
from opledger.core.finding import Finding
from opledger.core.hardware import Peak, declared_peak, family_grid, grid_of, hardware_named
from opledger.core.measurement import Measurement, Provenance, new_run_id
from opledger.core.stack import Stack
from opledger.core.statistics import Reported
from opledger.core.topology import tier_of
from opledger.simulators.tensorcast.mapping.generate import mapping_for
from opledger.storage import grids, ledger
from opledger.storage.columns import with_columns
from opledger.storage.latest import latest
from opledger.storage.store import Store
from opledger.tasks.importing.checks import destination_findings, gate_findings, gated, version_findings
from opledger.tasks.importing.record import (
    ImportResult,
    content_digest,
    earlier_imports,
    importing,
    record_import,
    still_retracted,
)

_MAX_BYTES = 256 * 2**20
# The files of a directory that are looked into. A file that is named by itself may have any name.
_SUFFIXES = (".log", ".txt", ".out", "")
# A GPU's model in its name, such as H100 or 4090.
_MODEL = re.compile(r"(?<![A-Z\d])([A-Z]{1,2}\d{1,3}[A-Z]?|\d{4})(?![A-Z\d])")
# A log that was copied from a terminal can hold its colours, and one from a web page no-break spaces.
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


@dataclass
class LogImport(ImportResult):
    """`imported` and `already_imported` name each table by its file, collective and ranks."""

    imported: list[str] = field(default_factory=list)
    already_imported: list[str] = field(default_factory=list)

    def summary(self) -> Iterator[str]:
        yield from (f"already imported: {table}" for table in self.already_imported)
        yield from (f"imported {table}" for table in self.imported)
        if self.run_id:
            yield f"{self.cases.total():,} cases, of which {self.outlook}"


def find_logs(path: Path) -> list[Path]:
    """The logs of either tool at or below `path`."""
    files = (
        [each for each in sorted(path.rglob("[!.]*")) if each.suffix.lower() in _SUFFIXES] if path.is_dir() else [path]
    )
    signature = re.compile(nccl_tests.SIGNATURE + b"|" + hccl_test.SIGNATURE)
    found = []
    for file in (each for each in files if each.is_file() and each.suffix.lower() not in (".csv", ".db")):
        with file.open("rb") as stream:
            found += [file] if signature.search(stream.read(_MAX_BYTES)) else []
    return found


def import_logs(
    store: Store, stack: Stack, paths: Sequence[Path], hints: Hints, grid: Sequence[int] | None, peak: Peak | None
) -> LogImport:
    """Records every table in the logs that the stack does not have yet: all of them, or none if one is refused."""
    result, run_id, peak = LogImport(str(stack)), new_run_id(), peak or declared_peak(stack.device)
    tables = _tables(paths, hints, result.findings)
    for path, table in tables:
        result.findings += _check_claims(table, stack, str(path))
    result.findings += destination_findings(stack, grid, peak)
    with importing(store):
        grid = grid_of(stack.device, grid or family_grid(stack.device) or _own_grid(store, stack, tables))
        earlier, mapping = list(earlier_imports(store, stack)), mapping_for(stack)
        parts, digests, timed_by = list[pa.Table](), list[str](), dict[Case, str]()
        for path, table in tables:
            name = f"{path}: {table.tool}, {table.op} among {table.ranks} ranks"
            ranks = _ranks(table, stack, grid, str(path), result.findings)
            measurements = gated(list(_measurements(table, ranks, grid, path.name)), peak, mapping)
            digest = content_digest(measurements, (table.tool, grid))
            if (same := [each for each in earlier if digest in each.get("logs", ())]) or digest in digests:
                result.already_imported.append(name)
                result.findings += still_retracted(same, str(path))
                continue
            result.imported.append(name)
            result.count(measurements)
            result.findings += gate_findings(measurements, str(path))
            own = {each.case: each.place for each in measurements if each.status == "ok"}
            for case in [case for case in own if case in timed_by][:1]:
                message = f"times the same cases as {timed_by[case]}, and replaces those times; import one of them"
                result.findings.append(Finding("log", "warning", message, own[case]))
            timed_by |= own
            parts.append(_rows(table, stack, run_id, measurements, grid))
            digests.append(digest)
        if parts:
            result.run_id = run_id
            record_import(store, stack, result, {"logs": digests}, pa.concat_tables(parts))
    return result


def _rows(
    table: TimingTable, stack: Stack, run_id: str, measurements: Sequence[Measurement], grid: tuple[int, ...]
) -> pa.Table:
    libraries = {name.lower(): version for name, version in table.versions.items()}
    provenance = Provenance(min(table.devices, default=""), libraries=libraries, grid=grid)
    rows = ledger.to_table(stack, run_id, measurements, provenance)
    return with_columns(rows, method=[table.tool + "-graph" * table.graph] * len(rows))


def _tables(paths: Sequence[Path], hints: Hints, findings: list[Finding]) -> list[tuple[Path, TimingTable]]:
    """A log without times is that of a job that failed. It is skipped if there are others."""
    tables: list[tuple[Path, TimingTable]] = []
    empty = "is output of nccl-tests or hccl_test, but holds no times: the program did not get so far"
    for path in paths:
        if path.stat().st_size > _MAX_BYTES:
            raise InputError(f"{path} is over {_MAX_BYTES >> 20} MiB, the limit for a log; filter its NCCL INFO lines")
        text = _COLOUR.sub("", path.read_text(encoding="utf-8-sig", errors="replace")).replace("\xa0", " ")
        own = [*nccl_tests.read(path, text, hints), *hccl_test.read(path, text, hints)]
        tables += ((path, table) for table in own)
        findings += [] if own else [Finding("log", "warning", empty, str(path))]
    if not tables:
        raise InputError(f"{paths[0]} {empty}")
    return tables


def _check_claims(table: TimingTable, stack: Stack, place: str) -> Iterator[Finding]:
    kind, devices = ("cuda", "GPUs") if table.tool == nccl_tests.TOOL else ("npu", "Ascend NPUs")
    if stack.kind != kind:
        raise InputError(f"{place} is output of {table.tool}, which times {devices}, and {stack} is not their stack")
    for device in sorted(table.devices):
        ours, theirs = (re.sub(r"[^A-Z\d]+", " ", name.upper()).strip() for name in (stack.device, device))
        models = [_MODEL.search(name) for name in (ours, theirs)]
        if models[0] and models[1] and models[0][0] != models[1][0]:
            raise InputError(f"{place} holds the times of {device}, which cannot be filed under {stack.device}")
        if ours != theirs:
            yield Finding("stack", "warning", f"was made on {device}, but is filed under {stack.device}", place)
    yield from version_findings(stack, table.versions, place)
    yield from (Finding("log", "warning", message, place) for message in table.warnings)


def _own_grid(store: Store, stack: Stack, tables: Sequence[tuple[Path, TimingTable]]) -> tuple[int, ...]:
    """Hosts by devices, as a run on the same hosts would have it, unless the stack has a grid that holds them all."""
    hosts = [Counter(table.hosts) or Counter({"": table.ranks}) for _, table in tables]
    own = (max(map(len, hosts)), max(count for each in hosts for count in each.values()))
    known = grids.largest(stack.device, latest(store, stack))
    room = (known[0], math.prod(known[1:])) if known[1:] else (1, *known)
    if known and room[0] >= own[0] and room[1] >= own[1]:
        return known
    return tuple(size for size in own if size > 1) or (2,)


def _ranks(
    table: TimingTable, stack: Stack, grid: Sequence[int], place: str, findings: list[Finding]
) -> tuple[int, ...]:
    """The group's ranks on the grid. Each host's ranks take its first devices."""
    known, counts = hardware_named(stack.device), list(Counter(table.hosts).values())
    per_host = known.devices_per_host if known else math.prod(grid[1:] or grid)
    if counts and max(counts) <= per_host and len(counts) * per_host <= math.prod(grid):
        return tuple(host * per_host + device for host, count in enumerate(counts) for device in range(count))
    # One axis also describes several hosts with one device each.
    if counts and not (max(counts) == 1 == len(grid)):
        shown = f"{len(counts)} hosts of up to {max(counts)} ranks"
        message = f"shows {shown}, and the grid {list(grid)} has {per_host} on a host; its first ranks are assumed"
        findings.append(Finding("grid", "warning", message, place))
    return tuple(range(table.ranks))


def _measurements(
    table: TimingTable, ranks: tuple[int, ...], grid: Sequence[int], file_name: str
) -> Iterator[Measurement]:
    """A size that the program timed several times gets the median of those."""
    now_ns = time.time_ns()
    repeats: dict[tuple[Case, str], list[Timing]] = defaultdict(list)
    for timing in table.timings:
        repeats[_case(table, timing, ranks, grid)].append(timing)
    for (case, reason), timings in repeats.items():
        times_us = [each.time_us for each in timings]
        yield Measurement(
            case,
            "unpublishable" if reason else "ok",
            now_ns,
            "database",
            reason,
            statistics=Reported(statistics.median(times_us), statistics.fmean(times_us)) if all(times_us) else None,
            launch="graph" if table.graph else "eager",
            place=f"{file_name}:{timings[0].line}",
            ranks=() if reason else ranks,
        )


def _case(table: TimingTable, timing: Timing, ranks: tuple[int, ...], grid: Sequence[int]) -> tuple[Case, str]:
    """A line's case, and the reason why it cannot be published, which is empty if it can."""
    attrs = {"message_bytes": timing.message_bytes, "num_devices": table.ranks}
    case = Case.of(KERNEL_TYPES.get(table.op, f"hcom_{table.op}_"), (), attrs=attrs)
    if table.op not in KERNEL_TYPES:
        return case, f"no table: the database has tables for {', '.join(KERNEL_TYPES)} only"
    if not timing.message_bytes or table.ranks < 2:
        return case, "no size: nothing was sent, because the message is empty or the group has one rank"
    try:
        case = Collective(table.op, timing.dtype, timing.message_bytes, table.ranks, tier_of(ranks, grid)).case
    except InvalidCase as error:
        return case, f"no table: {error}"
    except ValueError as error:
        return case, f"no tier: {error}; correct --grid"
    return case, timing.fault or "no duration: the program printed 0 us" * (not 0 < timing.time_us < math.inf)
