"""What the logs of both tools come to: tables of timed collectives."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from opledger.core.errors import InputError

# The names that the tools give their programs, and the collectives that those are to us.
_PROGRAMS = {"allreduce": "all_reduce", "allgather": "all_gather", "reducescatter": "reduce_scatter"}
_PROGRAMS |= dict.fromkeys(("alltoallvc", "alltoallv", "alltoall"), "all_to_all")
_OTHERS = ("allgatherv", "reducescatterv", "broadcast", "sendrecv", "hypercube", "scatter", "gather", "reduce")
_SPELLINGS = sorted(("[_-]?".join(name) for name in (*_PROGRAMS, *_OTHERS)), key=len, reverse=True)
_PROGRAM = re.compile(f"(?<![a-z])({'|'.join(_SPELLINGS)})(?![a-z])", re.IGNORECASE)
# mpirun's --tag-output and srun's --label put the rank before each line.
_RANK_TAG = re.compile(r"\[[\w.@-]+,\d+\](\[[^]\n]*\])?<std(out|err)>: ?|^ *\d+: ", re.MULTILINE)


class Timing(NamedTuple):
    """One line of a table. `message_bytes` is as a Collective has it. `fault` says why it cannot be published."""

    line: int
    dtype: str
    message_bytes: int
    time_us: float
    fault: str = ""


@dataclass(frozen=True)
class Hints:
    """What the user says of a log: its collective, and the number of ranks that ran."""

    op: str | None = None
    world_size: int | None = None


@dataclass
class TimingTable:
    """One run of a program. `hosts` has each rank's host where the log names them, and `warnings` the doubts."""

    tool: str
    op: str
    ranks: int
    timings: list[Timing]
    hosts: list[str] = field(default_factory=list)
    devices: Collection[str] = ()
    versions: dict[str, str] = field(default_factory=dict)
    graph: bool = False
    warnings: list[str] = field(default_factory=list)


def untagged(text: str) -> str:
    return _RANK_TAG.sub("", text)


def op_named(text: str) -> str | None:
    """The collective that a program's or a file's name stands for, such as all_reduce for `allreduce_8gpu.log`."""
    if not (found := _PROGRAM.search(text)):
        return None
    name = re.sub("[_-]", "", found[0].lower())
    return _PROGRAMS.get(name, name)


def agreed(what: str, option: str, given: int | str | None, shown: int | str | None, place: str) -> None:
    if given and shown and given != shown:
        raise InputError(f"{option} is {given}, but {place} shows {shown} {what}".rstrip())
