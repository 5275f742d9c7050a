"""The output of nccl-tests' programs, such as all_reduce_perf.

`size` is the whole array in bytes: all ranks' shares for all_gather and reduce_scatter, and what one rank sends for an
all-to-all. `count` is one share's elements. Times are means in microseconds, out of place and then in place.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from opledger.collectors.vendor_tests.tables import Hints, Timing, TimingTable, agreed, op_named, untagged
from opledger.core.collective import IN_SHARES, KERNEL_TYPES
from opledger.core.errors import InputError
from opledger.core.tensors import DTYPES, dtype_name

TOOL = "nccl-tests"
SIGNATURE = rb"nThread +\d+ +nGpus|algbw +busbw"

_START = re.compile(r"#? *nThread +\d+ +nGpus")
_HEADER = re.compile(r"#? *size +count +type\b.*algbw +busbw")
_RANK = re.compile(r"#? *Rank +(\d+) +(?:Group +(\d+) +)?Pid +\d+ +on +(\S+) +device +\d+ +\[[^]]*\] *(.*)")
_ROW = re.compile(r" *\d{1,15} +\d{1,15} +[a-z]\w*( |$)")
_VERSION = re.compile(r"NCCL version (?P<NCCL>\d+\.\d+\.\d+)\+cuda(?P<CUDA>\d+\.\d+)")


class _Line(NamedTuple):
    """`cells` are the out-of-place columns by name. A line that was cut short or broken into has none."""

    number: int
    size: int
    share: int
    dtype: str
    reduction: str
    root: int
    cells: dict[str, str]
    wrong_in_place: str


@dataclass
class _Run:
    """The lines of one program's output. `named` is the collective that it, or a command line above it, names."""

    named: str | None = None
    settings: str = ""
    header: list[str] = field(default_factory=list)
    ranks: dict[int, tuple[str, str, str]] = field(default_factory=dict)
    lines: list[_Line] = field(default_factory=list)
    ended: bool = False
    failed: bool = False

    @cached_property
    def failed_somewhere(self) -> bool:
        """Whether its summary counts errors that no line shows. Old releases print only the largest difference."""
        return self.failed and not any(map(_is_wrong, self.lines))


def read(path: Path, text: str, hints: Hints) -> Iterator[TimingTable]:
    version = _VERSION.search(text)
    for run in _runs(untagged(text)):
        if not run.lines:
            continue
        for missing in [rank for rank in range(len(run.ranks)) if rank not in run.ranks][:1]:
            raise InputError(f"{path} lists {len(run.ranks)} ranks, but not rank {missing}; mend or remove those lines")
        # With NCCL_TESTS_SPLIT, several groups run at once, and the table is that of the first rank's.
        members = [each for _, each in sorted(run.ranks.items()) if each[0] == run.ranks[min(run.ranks)][0]]
        agreed("ranks", "--world-size", hints.world_size, len(members), str(path))
        agreed("", "--operator", hints.op, run.named, str(path))
        if not (ranks := len(members) or hints.world_size):
            raise InputError(f"{path} is output of {TOOL} without its list of ranks; give their number as --world-size")
        op = _op_of(run, ranks, hints.op or run.named, path)
        cut = "ends before its summary, so the program failed or the log is cut short"
        yield TimingTable(
            TOOL,
            op,
            ranks,
            [_timing(line, op, ranks, run) for line in run.lines],
            hosts=[host for _, host, _ in members],
            devices={device.strip() for _, _, device in members} - {""},
            versions=version.groupdict() if version else {},
            graph=bool(re.search(r"graph: *[1-9]", run.settings)),
            warnings=[] if run.ended else [cut],
        )


def _runs(text: str) -> Iterator[_Run]:
    run, named = _Run(), None
    for number, line in _without_library_lines(text):
        if _START.match(line) or (_HEADER.match(line) and run.header):
            yield run
            run = _Run(settings=line) if _START.match(line) else _Run(settings=run.settings, ranks=run.ranks)
        if found := _RANK.match(line):
            run.ranks[int(found[1])] = (found[2], found[3], found[4])
        elif _HEADER.match(line):
            run.header, run.named, named = line.lstrip("# ").split(), named, None
        elif run.header and not run.ended and _ROW.match(line):
            run.lines.append(_parsed(number, line, run.header))
        elif re.match(r"#? *(Out of bounds values|Avg bus bandwidth)", line):
            run.ended, run.failed = True, run.failed or "FAILED" in line
        elif (program := re.search(r"\b(\w+)_perf(_mpi)?\b", line)) and "concluded" not in line:
            named = op_named(program[1])
    yield run


def _without_library_lines(text: str) -> Iterator[tuple[int, str]]:
    """The numbered lines. A row is printed in pieces, and NCCL's own messages can fall between them."""
    hosts = "".join(f"{re.escape(host)}|" for host in {found[3] for found in _RANK.finditer(text)})
    message = re.compile(rf"(\[[\d :-]+\] )?(({hosts}[A-Za-z][\w.-]{{0,63}}):\d+:\d+ \[\d+\] |NCCL version ).*")
    pending = ""
    for number, line in enumerate(text.replace("\t", " ").split("\n"), 1):
        if "NCCL" in line and (found := message.search(line)):
            pending += line[: found.start()]
        elif line.strip():
            yield number, pending + line
            pending = ""
    yield number, pending


def _parsed(number: int, line: str, header: Sequence[str]) -> _Line:
    size, share, dtype, *rest = line.split()
    reduction = rest.pop(0) if rest and rest[0].isalpha() else "none"
    root = rest.pop(0) if "root" in header and rest else "-1"
    names = header[header.index("algbw") - 1 :]
    width = next((at for at in range(1, len(names)) if names[at] == names[0]), len(names))
    whole = len(rest) >= len(names) and re.fullmatch(r"-?\d{1,9}( [\d.]+(e[-+]?\d+)?){3}", " ".join([root, *rest[:3]]))
    cells = dict(zip(names[:width], rest, strict=False)) if whole and all(n.count(".") < 2 for n in rest[:3]) else {}
    in_place = dict(zip(names[width:], rest[width:], strict=False)).get("#wrong", "")
    return _Line(
        number, int(size), int(share), dtype_name(dtype), reduction, int(root) if cells else -1, cells, in_place
    )


def _op_of(run: _Run, ranks: int, named: str | None, path: Path) -> str:
    """The run's collective. Older releases do not print it, but most of them can be told apart by their numbers."""
    sound = [line for line in run.lines if line.cells and line.share]
    fitting = _fitting(max(sound, key=lambda line: float(line.cells["algbw"])), ranks) if sound else set()
    if named in KERNEL_TYPES and sound and named not in fitting:
        raise InputError(
            f"{path} is said to time {named} among {ranks} ranks, but its sizes and bandwidths are those of "
            f"{' or '.join(sorted(fitting)) or 'another number of ranks'}"
        )
    by_file = op_named(path.name)
    if op := named or (by_file if by_file in fitting or not sound else None) or (len(fitting) == 1 and min(fitting)):
        return op
    if not sound:
        raise InputError(f"{path}, line {run.lines[0].number}: no row of this table has all of its columns")
    if not fitting:
        raise InputError(f"{path}: its sizes and bandwidths are those of no collective among {ranks} ranks")
    raise InputError(f"{path} does not say which collective it timed; give --operator {' or '.join(sorted(fitting))}")


def _fitting(line: _Line, ranks: int) -> set[str]:
    """The collectives that could have printed a line, by its shares, reduction, root and bus bandwidth."""
    part, reduces = (ranks - 1) / ranks, line.reduction != "none"
    # Whether each has a root, whether it is in shares, its bus over its algorithm bandwidth, and if the reduction fits.
    known = {
        "all_reduce": (False, False, 2 * part, reduces),
        "reduce_scatter": (False, True, part, reduces),
        "all_gather": (False, True, part, not reduces),
        "all_to_all": (False, True, part, not reduces),
        "sendrecv": (False, False, 1.0, True),
        "reduce": (True, False, 1.0, reduces),
        "broadcast": (True, False, 1.0, not reduces),
        **dict.fromkeys(("gather", "scatter"), (True, True, part, not reduces)),
    }
    algorithm, bus = float(line.cells["algbw"]), float(line.cells["busbw"])
    item = DTYPES[line.dtype].size if line.dtype in DTYPES else None
    fitting = {
        op
        for op, (rooted, shared, ratio, fits) in known.items()
        if fits and rooted == (line.root >= 0) and abs(algorithm * ratio - bus) <= 0.02 + 0.002 * bus
        if item is None or line.size == line.share * item * (ranks if shared else 1)
    }
    # These two cannot run in place, so only their in-place result goes unchecked. Old releases do not show that.
    if line.cells.get("#wrong", "N/A") != "N/A":
        unchecked = {"all_to_all", "sendrecv"}
        return fitting & unchecked if line.wrong_in_place == "N/A" else fitting - unchecked or fitting
    return fitting


def _is_wrong(line: _Line) -> bool:
    return not {line.cells.get("#wrong", ""), line.wrong_in_place} <= {"", "0", "N/A"}


def _timing(line: _Line, op: str, ranks: int, run: _Run) -> Timing:
    message_bytes = line.size // ranks if op in IN_SHARES else line.size
    if not line.cells:
        return Timing(line.number, line.dtype, message_bytes, 0, "cut short: the line lacks some of its columns")
    time_us, algorithm = float(next(iter(line.cells.values()))), float(line.cells["algbw"])
    faults = {
        "wrong: the program found errors in the result": _is_wrong(line) or run.failed_somewhere,
        "no duration: with -C the time is the host's, for launching the call": "cputime" in line.cells,
        "no duration: with -m the time is a share of several calls": re.search(r"agg iters: *(?!1\b)\d", run.settings),
        "no table: the tables hold reductions by sum only": line.reduction not in ("sum", "none"),
        "implausible: the time and the bandwidth contradict each other": (
            abs(line.size / 1000 - algorithm * time_us) > 0.006 * time_us + 0.06 * algorithm + line.size / 10**5
        ),
    }
    return Timing(line.number, line.dtype, message_bytes, time_us, next(filter(faults.get, faults), ""))
