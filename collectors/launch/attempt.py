"""An attempt: what one try at a case gave, before any checker has looked at it."""

import time
from dataclasses import dataclass, field

from opledger.core.measurement import Status
from opledger.core.method import Method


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
