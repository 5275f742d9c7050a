"""An attempt: what one try at a case gave, before any checker has looked at it."""

import time
from dataclasses import dataclass, field
from functools import cached_property
from statistics import median

from opledger.core.measurement import Status
from opledger.core.method import Method
from opledger.core.statistics import Statistics, usable, without_waiting


@dataclass(frozen=True)
class Attempt:
    """One try at a case: its status, and each rank's samples if it was timed.

    `retry` marks a failure that the case did not cause, such as a lost host. `place` names the devices that ran it.
    `files` holds texts to keep with the run, such as generated code, by file name.
    """

    case_id: str
    status: Status
    reason: str = ""
    retry: bool = False
    rank_samples_us: list[list[float]] = field(default_factory=list)
    timing: str = ""
    cache: str = ""
    place: str = ""
    device_seconds: float = 0.0
    at_ns: int = field(default_factory=time.time_ns)
    launched_kernels: list[str] = field(default_factory=list)
    core_type: str = ""
    op_state: str = ""
    counters: dict[str, float] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    launch: str = Method.launch
    implementation: str = Method.implementation
    distribution: str = Method.distribution
    # Whether it belongs to a run that was planned when a group's time was its slowest rank's, waiting included.
    by_slowest_rank: bool = False

    @property
    def samples_us(self) -> list[float]:
        """The samples that stand for all ranks."""
        if self.by_slowest_rank:
            return max(filter(None, self.rank_samples_us), key=median, default=[])
        return without_waiting(self.rank_samples_us)

    @cached_property
    def statistics(self) -> Statistics | None:
        """None unless it gave a usable time on every rank."""
        timed = self.status == "ok" and self.rank_samples_us and all(map(usable, self.rank_samples_us))
        return Statistics.of(self.samples_us) if timed else None
