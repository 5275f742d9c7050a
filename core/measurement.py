"""A measurement: one case on one stack in one run."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Literal, get_args
from uuid import uuid4

from opledger.core.case import Case
from opledger.core.method import Method
from opledger.core.statistics import Reported, Statistics

# docs/storage.md says what each means.
Status = Literal[
    "ok",
    "skipped",
    "deferred",
    "noisy",
    "suspect",
    "untimed",
    "unpublishable",
    "wrong",
    "implausible",
    "error",
    "crashed",
    "timeout",
    "out_of_memory",
    "missing",
]
FAILURES: tuple[Status, ...] = ("wrong", "implausible", "error", "crashed", "timeout", "out_of_memory", "missing")

# microbench: measured here. profile: from a whole-model capture. database: a row adopted from an existing database.
# Where several sources have a time for one query, a database publishes that of the one listed first.
Source = Literal["microbench", "database", "profile"]
SOURCES: tuple[Source, ...] = get_args(Source)

# What the checks against history have to say of a row, beyond its status:
#   changed    a good time that is confirmed to differ from the case's history, and so begins a new level
#   accepted   a held time that a user accepted, which begins a new level too
#   spike      a good time far outside those of its neighbouring sizes, which repeated
#   in_doubt   a case that was deferred although a canary near it had moved
Remark = Literal["", "changed", "accepted", "spike", "in_doubt"]


def timestamp() -> str:
    """The present time, as manifests and other records of the store write it."""
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


def new_run_id() -> str:
    return f"{datetime.now(timezone.utc):%Y%m%dT%H%M%S%f}"[:-3] + f"-{uuid4().hex[:6]}"


@dataclass(frozen=True)
class Provenance:
    """What a run's numbers depend on besides the case."""

    device_name: str = ""
    driver: str = ""
    libraries: Mapping[str, str] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)
    grid: tuple[int, ...] = ()


@dataclass(frozen=True)
class Measurement:
    """One row of the ledger. `reason` explains the status or the remark to a person, and no decision reads it."""

    case: Case
    status: Status
    measured_at_ns: int
    source: Source = "microbench"
    reason: str = ""
    remark: Remark = ""
    statistics: Statistics | Reported | None = None
    samples_us: tuple[float, ...] = ()
    timing: str = ""
    cache: str = ""
    launch: str = Method.launch
    implementation: str = Method.implementation
    distribution: str = Method.distribution
    attempts: int = 1
    device_seconds: float = 0.0
    place: str = ""
    operator_version: int = 0
    flops: int = 0
    bytes_moved: int = 0
    # Collectives: the group on the grid, and each member's median. The statistics are those of each call's minimum.
    ranks: tuple[int, ...] = ()
    rank_median_us: tuple[float, ...] = ()
    # From a profiler: the kernels of one call, longest first, and the longest one's core, state and counters.
    launched_kernels: tuple[str, ...] = ()
    core_type: str = ""
    op_state: str = ""
    counters: Mapping[str, float] = field(default_factory=dict)
    # From an adopted database: of its rows that answer one query, the simulator takes the one with the lowest number.
    precedence: int = 0
    # From a capture that is imported again, or from a copy of our own database: the run that first recorded the time.
    counted_in: str = ""

    def __post_init__(self) -> None:
        if self.status != "ok" and not self.reason:
            raise ValueError(f"a measurement that is {self.status} needs a reason")
        if self.status == "ok" and not (
            self.statistics
            and all(0 < time < math.inf for time in (self.statistics.median_us, self.statistics.mean_us))
        ):
            raise ValueError(f"{self.case} cannot be ok without a positive, finite time")
