"""The output of hccl_test's programs, such as all_reduce_test.

`data_size` is the whole array in bytes: all ranks' shares for all_gather and reduce_scatter, and what one rank sends
for an all-to-all. Times are means in microseconds. The table names neither the collective, the ranks nor the dtype, so
these come from a command line above it, or from the user.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from opledger.collectors.vendor_tests.tables import Hints, Timing, TimingTable, agreed, op_named, untagged
from opledger.core.collective import IN_SHARES
from opledger.core.errors import InputError
from opledger.core.tensors import DTYPES, dtype_name

TOOL = "hccl_test"
SIGNATURE = rb"data_size\(Bytes\).{0,20}ave?g_time"

_PROGRAM = re.compile(r"\b(\w+)_test\b(?![/.])")
_ROW = re.compile(r" *(\d{1,15}) *\|")
_WHOLE_ROW = re.compile(r" *\d+ *\| *(\d+\.?\d*) *\| *(\d+\.?\d*) *\| *(success|failed|NULL)", re.IGNORECASE)


@dataclass
class _Run:
    """The rows of one program's output, each with its line's number and whether a rank complained just before it."""

    command: str
    rows: list[tuple[int, str, bool]] = field(default_factory=list)


def read(path: Path, text: str, hints: Hints) -> Iterator[TimingTable]:
    runs = [run for run in _runs(untagged(text)) if run.rows]
    if runs[1:] and not all(run.command for run in runs):
        raise InputError(f"{path} holds {len(runs)} runs of {TOOL}, not all with their command lines; split the file")
    for run in runs:
        program = next((found for found in _PROGRAM.finditer(run.command) if op_named(found[1])), None)
        launcher, options = (run.command[: program.start()], run.command[program.end() :]) if program else ("", "")
        named, started = program and op_named(program[1]), _option(launcher, "-n|-np|--np")
        shown = int(started) if started.isdigit() else None
        agreed("", "--operator", hints.op, named, str(path))
        agreed("ranks", "--world-size", hints.world_size, shown, str(path))
        op, ranks = named or hints.op or op_named(path.name), shown or hints.world_size
        if not (op and ranks):
            lacking = ["--operator, such as all_reduce"] * (not op) + ["the ranks as --world-size"] * (not ranks)
            raise InputError(f"{path} is output of {TOOL} without its command line; give {', and '.join(lacking)}")
        dtype = dtype_name(_option(options, "-d|--datatype") or "fp32")
        timings = [_timing(*row, op, ranks, dtype, _option(options, "-o|--op") or "sum") for row in run.rows]
        per_host = _option(options, "-p|--npus")
        hosts = [str(rank // int(per_host)) for rank in range(ranks)] if re.fullmatch(r"[1-9]\d*", per_host) else []
        assumed = "has no command line, so it is taken to be in fp32, which is the program's default"
        yield TimingTable(TOOL, op, ranks, timings, hosts, warnings=[] if program else [assumed])


def _runs(text: str) -> Iterator[_Run]:
    run, command, complained = None, "", False
    for number, line in enumerate(text.replace("\t", " ").replace("\\\n", " ").split("\n"), 1):
        if re.search(SIGNATURE.decode(), line):
            yield from [run] if run else []
            run, command = _Run(command), ""
        elif run and _ROW.match(line):
            run.rows.append((number, line, complained))
            complained = False
        elif "check result failed" in line:
            complained = True
        elif any(op_named(found[1]) for found in _PROGRAM.finditer(line)) and re.search(r" --?[a-z]", line):
            command = line
    yield from [run] if run else []


def _option(words: str, names: str) -> str:
    found = re.search(rf"(?<!\S)(?:{names})[ =]+(\w{{1,7}})\b", words)
    return found[1] if found else ""


def _timing(number: int, line: str, complained: bool, op: str, ranks: int, dtype: str, reduction: str) -> Timing:
    size, item = int(line.partition("|")[0]), DTYPES[dtype].size if dtype in DTYPES else 1
    shared = op in IN_SHARES
    message_bytes = item * math.ceil(size / item / (ranks if shared else 1))
    if not (row := _WHOLE_ROW.match(line)):
        return Timing(number, dtype, message_bytes, 0, "cut short: the line lacks some of its columns")
    time_us, bandwidth = float(row[1]), float(row[2])
    # Releases differ in whether their GB is 10**9 or 2**30 bytes.
    moved, slack = (
        [bandwidth * time_us * unit / 10**6 for unit in (10**9, 2**30)],
        0.01 * size + 0.02 * time_us + ranks * item,
    )
    faults = {
        "wrong: the program found errors in the result": complained or row[3].lower() == "failed",
        "no table: the tables hold reductions by sum only": reduction != "sum" and "reduce" in op,
        "implausible: the time and the bandwidth contradict each other": all(
            abs(each - size) > slack for each in moved
        ),
    }
    return Timing(number, dtype, message_bytes, time_us, next(filter(faults.get, faults), ""))
