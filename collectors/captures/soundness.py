"""Checks that a capture is complete and that its files agree. They apply whatever the check profile says."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import pyarrow as pa

from opledger.collectors.captures.batch import COLLECTIVE_CORES
from opledger.collectors.captures.database import database_batches
from opledger.collectors.captures.groups import Group, Summary, summarise_batches
from opledger.collectors.captures.layout import Capture
from opledger.collectors.captures.sheets import Sheet, Unreadable
from opledger.collectors.captures.timeline import read_json
from opledger.core.finding import Finding, Severity

# Two totals may differ by this much for each call and still agree, because times are rounded to three decimals.
_ROUNDING_US = 0.002
# They may also differ by this fraction, because some versions of the exporter write totals with fewer digits.
_RELATIVE = 1e-4


def guarded(check: str, findings: Callable[[], Iterable[Finding]]) -> Iterator[Finding]:
    """Runs a check, and turns a damaged file into an error finding so that the other checks still run."""
    try:
        yield from findings()
    except Unreadable as error:
        yield Finding(check, "error", error.cause, error.place)


def completeness(capture: Capture) -> Iterator[Finding]:
    for folder in capture.raw_directories:
        if not any(path.suffix != ".done" for path in folder.glob("end_info*")):
            message = "has no end_info: profiling was interrupted, and the last kernels may be missing"
            yield Finding("complete", "error", message, str(folder))
        elif (folder / "data").is_dir() and not (folder / "data" / "all_file.complete").exists():
            message = "has no data/all_file.complete: the raw data may be unfinished or partly copied"
            yield Finding("complete", "warning", message, str(folder))
    if superseded := capture.kernel_table.superseded:
        message = f"was exported more than once; {', '.join(path.name for path in superseded)} is older and not read"
        yield Finding("exports", "info", message, str(capture))
    info = capture.sidecar("profiler_info*.json")
    recorded = read_json(info)
    if "start_info" in recorded and not recorded.get("end_info"):
        yield Finding("complete", "error", "has no end_info: the profiler was never stopped", str(info))


def kernel_findings(capture: Capture, summary: Summary) -> Iterator[Finding]:
    place = str(capture)
    if not any(group.total_us and not group.key.duplicate for group in summary.groups):
        message = "holds no kernel that took any time: nothing ran on the device while it was profiled"
        yield Finding("kernels", "error", message, place)
    else:
        for untimed, what in (
            (False, "took 0 us"),
            (True, "have a duration that is missing, cut short or impossible,"),
        ):
            groups = (group for group in summary.groups if group.key.instant and group.key.untimed == untimed)
            if count := sum(group.statistics.sample_count for group in groups):
                yield Finding("durations", "warning", f"{count} kernels {what} and count as unmeasured", place)
    for name, count in summary.blanked.items():
        message = f"{name} is impossible in {count} rows and is blanked there; the durations stay"
        yield Finding("counters", "warning", message, place)
    for path in capture.kernel_table.files:
        with path.open("rb") as file:
            file.seek(-1, 2)
            if file.read() not in b"\r\n":
                yield Finding("complete", "warning", "the last line has no ending, so it may be truncated", str(path))


@dataclass
class _Totals:
    """The number of calls and the total time of each kernel type."""

    counts: Counter[str] = field(default_factory=Counter)
    times_us: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, groups: Iterable[Group]) -> "_Totals":
        totals = cls()
        for group in groups:
            if not group.key.duplicate:
                totals.add(group.key.kernel_type, group.statistics.sample_count, group.total_us)
        return totals

    def add(self, kernel_type: str, count: int, time_us: float) -> None:
        self.counts[kernel_type] += count
        self.times_us[kernel_type] = self.times_us.get(kernel_type, 0) + time_us

    def differences(self, other: "_Totals") -> Iterator[tuple[str, str, str]]:
        for kernel_type in sorted({*self.counts, *other.counts}):
            counts = [totals.counts[kernel_type] for totals in (self, other)]
            times = [totals.times_us.get(kernel_type, 0) for totals in (self, other)]
            if counts[0] != counts[1] or abs(times[0] - times[1]) > _ROUNDING_US * counts[0] + _RELATIVE * times[0]:
                ours, theirs = (f"{count} calls in {time:.3f} us" for count, time in zip(counts, times, strict=True))
                yield kernel_type or "kernels without a type", ours, theirs


def against_statistics(capture: Capture, summary: Summary) -> Iterator[Finding]:
    """Compares each kernel type's calls and total time with the exporter's own statistics tables.

    The exporter computes those separately, so a row that was lost from the kernel table shows as a difference.
    """
    # communication_statistic only warns: no recorded capture shows how exactly it follows op_summary.
    tables: tuple[tuple[str, bool, Severity], ...] = (
        ("op_statistic", False, "error"),
        ("communication_statistic", True, "warning"),
    )
    of_collectives = {group.key.kernel_type for group in summary.groups if group.key.duplicate or group.key.transfer}
    for kind, collective, severity in tables:
        if files := capture.table(kind).files:
            groups = (group for group in summary.groups if bool(group.key.transfer) == collective)
            ours = _Totals.of(group for group in groups if group.key.kernel_type)
            stated = _Totals()
            for kernel_type, core, count, time_us in (
                row for path in files for row in _stated(Sheet.open(path, ["Count"]))
            ):
                aside = core in COLLECTIVE_CORES or (kernel_type in of_collectives and kernel_type not in ours.counts)
                if collective or not (aside or kernel_type in ("", "N/A")):
                    stated.add(kernel_type, count, time_us)
            for kernel_type, seen, expected in ours.differences(stated):
                message = f"{kernel_type}: {expected} here, but {seen} in the kernel table; rows were lost or changed"
                yield Finding(kind.replace("_", "-"), severity, message, str(files[0]), expected, seen)


def _stated(sheet: Sheet) -> Iterator[tuple[str, str, int, float]]:
    kernel_type, core, count, total = map(sheet.find, ("OP Type", "Core Type", "Count", "Total Time(us)"))
    if not (kernel_type and count and total):
        raise Unreadable(sheet.path, "lacks one of the columns OP Type, Count and Total Time(us)")
    types = {name: pa.string() for name in (kernel_type, core) if name} | dict.fromkeys((count, total), pa.float64())
    for block in sheet.blocks():
        for index, row in enumerate(pa.table(block.read(types)).to_pylist()):
            if all(row[name] is not None and 0 <= row[name] < 1e18 for name in (count, total)):
                yield row[kernel_type].strip(), row.get(core, "").strip(), int(row[count]), row[total]
            elif row[kernel_type]:
                raise Unreadable(sheet.path, f"{count} or {total} is negative or not a number", block.line_of(index))


def against_database(capture: Capture, summary: Summary) -> Iterator[Finding]:
    path = capture.database
    if path and capture.kernel_table.files:
        stored = _Totals.of(summarise_batches(database_batches(path, counters=False)).groups)
        for kernel_type, seen, expected in _Totals.of(summary.groups).differences(stored):
            message = f"{kernel_type}: {expected} here, but {seen} in the CSV; rows were lost or changed"
            yield Finding("csv-database", "error", message, str(path), expected, seen)
