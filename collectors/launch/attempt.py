"""An attempt: what one try at a case gave, before any checker has looked at it."""

import time
from dataclasses import dataclass, field

from opledger.core.measurement import Status


@dataclass(frozen=True)
class Attempt:
    """`retry` marks a failure that was not the case's own doing. `files` are texts to keep with the run, by name."""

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
