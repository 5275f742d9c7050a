"""The gate: the checks that a row must pass to be published, whatever its source. See docs/checks.md.

Each check returns the reason why a row fails, which is empty if it passes. A reason starts with the check's name.
"""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from opledger.core.case import Case
from opledger.core.collective import OPS, SIZES, Collective
from opledger.core.errors import InvalidCase
from opledger.core.hardware import Peak
from opledger.core.tensors import MAX_AXES, MAX_ELEMENTS

# No device launches a kernel more quickly, and no kernel of a served model takes longer.
SHORTEST_US, LONGEST_US = 0.01, 3600e6
# The kernels that cannot end before other ranks have arrived: collectives, and what is fused with one.
WAITING_KERNELS = "(?i)^hcom_|^DispatchFFN|^DispatchGmm|MoeDistribute|AllReduce|AllGather|ReduceScatter|All_?to_?All"
# A time this many times that of the same or more work was mostly spent waiting. A switch of protocol can make a smaller
# message the slower one too, but not by this much.
MOSTLY_WAITING = 3
# A mean this many times its median is that of a few stalled calls, and does not stand for the others.
SKEWED = 1.5
# No cache that a kernel's inputs can lie in is this many times as fast as the device's memory.
_CACHE_SPEEDUP = 20

# A spreadsheet takes the shape 4096,512 for a number. It saves that as 4,096,512 or as 4096512.
_NUMERAL = re.compile(r"\d+(,\d{3,})+")
_GROUPED = re.compile(r"\d{1,3}(,\d{3}){2,}")
_LEADING_ZERO = re.compile(r"\b0\d")
# One dtype or format, such as DT_BF16 or NC1HWC0:1.
_NAME = re.compile(r"([A-Za-z][\w.:+()/ -]{0,63})?", re.ASCII)


class Work(NamedTuple):
    """The least that a kernel must compute and move. A cache may have held `cache_bytes` of that."""

    flops: int = 0
    bytes_moved: int = 0
    cache_bytes: int = 0

    @property
    def memory_bytes(self) -> int:
        """How many bytes from memory take at least as long."""
        return max(self.bytes_moved - self.cache_bytes, self.bytes_moved // _CACHE_SPEEDUP)


def waits(kernel_type: str) -> bool:
    return re.search(WAITING_KERNELS, kernel_type) is not None


def time_fault(case: Case, time_us: float, peak: Peak | None, work: Work) -> str:
    if not SHORTEST_US <= time_us <= LONGEST_US:
        return f"implausible: the duration of {time_us:.3g} us is not between {SHORTEST_US} us and an hour"
    bus_gb_s = 0.0
    if case.kernel_type in OPS:
        # The bandwidth does not depend on the dtype, which an adopted row need not have.
        with suppress(InvalidCase):
            sizes = (case.attrs[name] for name in SIZES)
            bus_gb_s = Collective(OPS[case.kernel_type], "int8", *sizes).bandwidths_gb_s(time_us)[1]
    excess = peak.exceeded(time_us, work.flops, work.memory_bytes, bus_gb_s) if peak else ""
    return excess and f"implausible: {excess}"


def waiting_fault(case: Case, median_us: float, min_us: float) -> str:
    """For calls in a real job, where nothing made the ranks start together."""
    waited = waits(case.kernel_type) and median_us > MOSTLY_WAITING * min_us
    return f"mostly waiting: most calls took over {MOSTLY_WAITING} times as long as the quickest" * waited


def spelling_faults(rows: Sequence[Sequence[str]]) -> list[str]:
    """The fault of each row of one table. A row is the shapes, dtypes and formats of its inputs, and of its outputs.

    5,120,512 may be a shape or a spreadsheet's number. It is taken for the latter if its table has a sure one.
    """
    regrouped = list(map(_regrouped, rows))
    if any(regrouped):
        alike = (next(filter(_GROUPED.fullmatch, row[::3]), "") for row in rows)
        regrouped = [sure or likely for sure, likely in zip(regrouped, alike, strict=True)]
    return [
        f"malformed: a spreadsheet has taken a shape for a number, and saved it as {cell}" if cell else _malformed(row)
        for row, cell in zip(rows, regrouped, strict=True)
    ]


def _regrouped(row: Sequence[str]) -> str:
    """A cell of shapes that has a leading zero, or the digits of another of the row's shapes in other groups."""
    shapes = [shape for cell in row[::3] for shape in cell.split(";")]
    for cell in row[::3]:
        if _LEADING_ZERO.search(cell):
            return cell
        if cell.isdigit() or _GROUPED.fullmatch(cell):
            same_digits = (each for each in shapes if each != cell and each.replace(",", "") == cell.replace(",", ""))
            if any(map(_NUMERAL.fullmatch, same_digits)):
                return cell
    return ""


def _malformed(row: Sequence[str]) -> str:
    for what, cells in (("dtype", row[1::3]), ("format", row[2::3])):
        for name in (name.strip() for cell in cells for name in cell.split(";")):
            if not _NAME.fullmatch(name):
                return f"malformed: {name!r:.40} is not the name of a {what}"
    for shape in (shape for cell in row[::3] for shape in cell.split(";")):
        sizes = re.findall(r"\d{1,18}", shape)
        if len(sizes) > MAX_AXES or math.prod(map(int, sizes)) > MAX_ELEMENTS:
            return f"malformed: no device holds a tensor of the shape {shape:.40}"
    return ""
