"""Running cases through workers, so that a crash, a hang or a lost host costs only the case that it hit."""

import math
import re
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from opledger.collectors.launch.attempt import Attempt
from opledger.collectors.launch.bundle import bundled_names
from opledger.collectors.launch.channel import last_words
from opledger.collectors.launch.environment import engine_defaults, hccl_defaults, network_defaults
from opledger.collectors.launch.hosts import Event, Host, HostConnections, Slot
from opledger.collectors.operators.builtin.moe import hccl_buffer_mib
from opledger.collectors.operators.engine import Launching
from opledger.collectors.worker.journal import OUT_OF_MEMORY
from opledger.core.case import Case
from opledger.core.measurement import Status
from opledger.core.stack import DeviceKind
from opledger.core.stopping import StoppingRule

MSPROF_SWITCHES = ("--task-time=l1", "--ai-core=on", "--aic-metrics=PipeUtilization")
# What HCCL and the operating system log when a port is in use. No case is blamed for that.
_PORT_TAKEN = re.compile(r"EJ0003|EI0019|Address already in use")
# Starts in a row that may fail before reaching a case. After that many, all of the lane's cases fail.
_FRUITLESS_STARTS = 2
# Seconds between two looks at the deadlines.
_TICK_S = 0.1


@dataclass(frozen=True)
class WorkerSettings:
    """How cases are measured. With a `profiler`, times come from its capture.

    `environment` has the variables that the run records.
    """

    kind: DeviceKind
    cache: Literal["hot", "cold"]
    rule: StoppingRule
    profiler: Literal["msprof", "torch_npu"] | None
    profiled_calls: int
    plugins: tuple[str, ...]
    startup_timeout_s: float
    case_timeout_s: float
    export_timeout_s: float
    launching: Launching = field(default_factory=Launching)
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(eq=False)
class Rank:
    """One worker process. `done` says that it got through all its cases, and `ending` is its `exit` event."""

    slot: Slot
    name: str
    started: bool = False
    pid: int | None = None
    done: bool = False
    ending: Event | None = None


@dataclass(eq=False)
class Launch:
    """One start of a lane's workers.

    `attempts` are the results so far, in the order of `cases`. `failure` is the status and the reason with which the
    workers were stopped; an empty reason is later taken from their logs.
    """

    ranks: list[Rank]
    cases: list[Case]
    attempts: list[Attempt] = field(default_factory=list)
    in_case: bool = False
    ended: list[Rank] = field(default_factory=list)
    failure: tuple[Status, str] | None = None

    @property
    def has_begun(self) -> bool:
        """Whether the workers have finished starting, and have reached their first case."""
        return self.in_case or bool(self.attempts)


class Lane:
    """A list of cases and the devices that measure them together: one device, or a group's ranks."""

    def __init__(self, slots: Sequence[Slot], cases: Sequence[Case]) -> None:
        self.slots, self.pending = list(slots), deque(cases)
        self.launch: Launch | None = None
        self.deadline = math.inf
        self.fruitless_starts = 0


class Supervisor:
    """Starts workers for each lane, holds them to their deadlines, and starts new ones after a failure.

    `deliver` gets each attempt as it ends, except those whose time must first be read from a profiler's capture.
    Those stay in `launches`. Deadlines and `starting_seconds` are measured on `clock`.
    """

    def __init__(
        self,
        connections: HostConnections,
        settings: WorkerSettings,
        logs: Path,
        deliver: Callable[[Attempt], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._connections, self._settings, self._logs, self._deliver = connections, settings, logs, deliver
        self._clock = clock
        self.launches: list[Launch] = []
        # Wall time within `run` during which workers were starting and no running worker had begun a case.
        # It includes the restarts after failures. Lanes that start together count once.
        self.starting_seconds = 0.0

    def run(self, lanes: Sequence[Lane], until: float = math.inf) -> None:
        """Returns when every case has an attempt, or when the clock has passed `until`."""
        owners: dict[str, tuple[Lane, Rank]] = {}
        tended = -math.inf
        while any(lane.launch or lane.pending for lane in lanes):
            # A large cluster sends thousands of events a second, and has hundreds of lanes to look at.
            if (now := self._clock()) - tended >= _TICK_S:
                owners |= self._tend(lanes, now, until)
                tended = now
            event = self._connections.next_event(_TICK_S)
            if not any(lane.launch.has_begun for lane in lanes if lane.launch) and any(lane.launch for lane in lanes):
                self.starting_seconds += self._clock() - now
            if event and event.get("name") in owners:
                lane, rank = owners[event["name"]]
                self._handle(lane, rank, event)
                tended = tended if lane.launch or not lane.pending else -math.inf

    def _tend(self, lanes: Sequence[Lane], now: float, until: float) -> dict[str, tuple[Lane, Rank]]:
        """Enforces the deadlines, and starts the lanes that wait. Returns the new workers by name.

        Hosts that are one machine may have the same device, and then their lanes take turns.
        """
        started: dict[str, tuple[Lane, Rank]] = {}
        busy = {slot.device for lane in lanes if lane.launch for slot in lane.slots}
        for lane in lanes:
            if now > until and lane.pending:
                lane.pending.clear()
                self._stop(lane, "skipped", "the budget ran out")
            if lane.launch is None and lane.pending and busy.isdisjoint(slot.device for slot in lane.slots):
                busy.update(slot.device for slot in lane.slots)
                started |= {rank.name: (lane, rank) for rank in self._launch(lane).ranks}
            elif now > lane.deadline:
                self._time_out(lane)
        return started

    def _launch(self, lane: Lane) -> Launch:
        lane.launch = Launch([Rank(slot, self._connections.new_name()) for slot in lane.slots], list(lane.pending))
        lane.deadline = self._clock() + self._settings.startup_timeout_s
        self.launches.append(lane.launch)
        # Across hosts, the others start once rank 0 has said where it listens.
        if len({slot.host for slot in lane.slots}) > 1:
            self._start(lane.launch, range(1), {"address": lane.slots[0].host.address})
        else:
            self._start(lane.launch, range(len(lane.slots)), None)
        return lane.launch

    def _start(self, launch: Launch, indices: range, endpoint: Event | None) -> None:
        """Starts some of a launch's ranks. They meet at `endpoint`, or without one in a file on their host."""
        settings, first = self._settings, launch.ranks[0]
        timeout_s = settings.startup_timeout_s + settings.case_timeout_s
        job = {
            "task": "measure",
            "kind": settings.kind,
            "plugins": bundled_names(settings.plugins),
            "cache": settings.cache,
            "rule": asdict(settings.rule),
            "profiler": settings.profiler,
            "profiled_calls": settings.profiled_calls,
            "launching": asdict(settings.launching),
            "cases": [case.to_json() for case in launch.cases],
        }
        defaults = engine_defaults(settings.kind) if settings.launching.engine else {}
        if settings.kind == "npu":
            buffer_mib = hccl_buffer_mib(launch.cases)
            start = self.launches.index(launch) + 1
            defaults |= hccl_defaults(first.slot, start, timeout_s, buffer_mib, settings.environment)
        devices: dict[Host, list[int]] = defaultdict(list)
        for rank in launch.ranks:
            devices[rank.slot.host].append(rank.slot.index)
        for index in indices:
            rank = launch.ranks[index]
            host, rank.started = rank.slot.host, True
            home = self._connections.home(host)
            group = {"rank": index, "size": len(launch.ranks), "devices": devices[host], "timeout_s": timeout_s}
            group |= endpoint or {"file": f"{home}/{first.name}.rendezvous"}
            msprof = ["msprof", f"--output={home}/{rank.name}/output", *MSPROF_SWITCHES]
            self._connections.start(
                host,
                rank.name,
                msprof if settings.profiler == "msprof" else (),
                job | {"device": rank.slot.index, "group": group if launch.ranks[1:] else None},
                defaults | network_defaults(host if endpoint else None, settings.environment),
            )

    def _handle(self, lane: Lane, rank: Rank, event: Event) -> None:
        launch, kind = lane.launch, event["event"]
        if launch is None or rank not in launch.ranks:
            return
        if kind == "alive":
            rank.pid = event["pid"]
        elif kind == "listening" and not launch.failure:
            self._start(launch, range(1, len(launch.ranks)), {"address": rank.slot.host.address, "port": event["port"]})
        elif kind in ("start", "result", "done"):
            launch.in_case, rank.done = kind == "start", kind == "done"
            if not launch.failure:
                lane.deadline = self._clock() + (
                    self._settings.export_timeout_s if rank.done else self._settings.case_timeout_s
                )
            if kind == "result":
                facts = {key: value for key, value in event.items() if key not in ("event", "name", "host")}
                self._finish_case(
                    lane, launch, Attempt(launch.cases[len(launch.attempts)].id, **facts, place=_place(lane))
                )
        elif kind == "exit":
            rank.ending = event
            launch.ended.append(rank)
            # Only the `done` event shows success. The exit status does not: msprof exits with 0 after a crash, and
            # torch_npu can crash while exiting.
            if not rank.done:
                self._stop(lane, "crashed", "")
            if all(each.ending or not each.started for each in launch.ranks):
                self._settle(lane, launch)

    def _finish_case(self, lane: Lane, launch: Launch, attempt: Attempt) -> None:
        launch.attempts.append(attempt)
        if lane.pending:
            lane.pending.popleft()
        if attempt.timing != "kernel":
            self._deliver(attempt)

    def _time_out(self, lane: Lane) -> None:
        assert lane.launch
        if lane.launch.failure or lane.launch.ranks[0].done:
            # Only a profiler's export, or a shutdown, is left. The results stand.
            lane.deadline = math.inf
            for rank in lane.launch.ranks:
                self._connections.kill(rank.slot.host, rank.name)
        elif lane.launch.has_begun:
            self._stop(lane, "timeout", f"no result within {self._settings.case_timeout_s:g} s")
        else:
            self._stop(lane, "timeout", f"not ready within {self._settings.startup_timeout_s:g} s")

    def _stop(self, lane: Lane, status: Status, reason: str) -> None:
        if lane.launch is None or lane.launch.failure:
            return
        lane.launch.failure = (status, reason)
        lane.deadline = self._clock() + self._settings.export_timeout_s
        for rank in lane.launch.ranks:
            self._connections.kill(rank.slot.host, rank.name, rank.pid if self._settings.profiler == "msprof" else None)

    def _settle(self, lane: Lane, launch: Launch) -> None:
        """Once all ranks have ended: keeps their logs, and decides which cases a failure is recorded against."""
        lane.launch, lane.deadline = None, math.inf
        endings = [(launch.ranks.index(rank), rank.ending) for rank in launch.ended if rank.ending]
        for index, ending in endings:
            if ending["log"].strip():
                self._logs.mkdir(parents=True, exist_ok=True)
                (self._logs / f"{launch.ranks[index].name}.log").write_text(ending["log"], encoding="utf-8")
        if launch.failure is None or not lane.pending:
            return
        status, reason = launch.failure
        if not reason:
            # When one rank dies, its peers are stopped, or first complain of the connection. They are not the cause.
            index, ending = min(
                endings, key=lambda pair: (pair[1].get("stopped", False), "Connection" in pair[1]["log"])
            )
            reason = (f"rank {index}: " if len(launch.ranks) > 1 else "") + last_words(ending["code"], ending["log"])
            status = "out_of_memory" if OUT_OF_MEMORY.search(reason) else status
        lost = next(filter(None, (self._connections.lost(slot.host) for slot in lane.slots)), "")
        blamed = launch.in_case and not lost and not any(_PORT_TAKEN.search(ending["log"]) for _, ending in endings)
        lane.fruitless_starts = 0 if blamed or launch.attempts else lane.fruitless_starts + 1
        if blamed:
            self._deliver(Attempt(lane.pending.popleft().id, status, reason, place=_place(lane)))
        elif lost or lane.fruitless_starts >= _FRUITLESS_STARTS:
            reason = lost or f"the worker could not start: {reason}"
            while lane.pending:
                self._deliver(Attempt(lane.pending.popleft().id, status, reason, retry=bool(lost), place=_place(lane)))


def _place(lane: Lane) -> str:
    return " ".join(map(str, lane.slots))
