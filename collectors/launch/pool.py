"""The pool of workers: starting them, keeping them between rounds, and ending them."""

import math
import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path
from typing import Literal

from opledger.collectors.launch.attempt import Attempt
from opledger.collectors.launch.bundle import bundled_names
from opledger.collectors.launch.environment import engine_defaults, hccl_defaults, network_defaults
from opledger.collectors.launch.hosts import Event, Host, HostConnections, Slot
from opledger.collectors.operators.builtin.moe import hccl_buffer_mib
from opledger.collectors.operators.engine import OVERHEADS, Launching
from opledger.collectors.worker.replay_case import ENGINE_STEP, REPLAY
from opledger.core.case import Case
from opledger.core.measurement import Status
from opledger.core.stack import DeviceKind
from opledger.core.stopping import StoppingRule

MSPROF_SWITCHES = ("--task-time=l1", "--ai-core=on", "--aic-metrics=PipeUtilization")
# The kernel types of the cases that a worker must know of when it starts.
_PREPARED_FOR = (*OVERHEADS, ENGINE_STEP, REPLAY)
# Seconds that an idle worker has to end by itself before it is killed, and as many again to be reported dead.
_ENDING_S = 30.0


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


@dataclass(frozen=True)
class Needs:
    """What some cases require of a worker's start.

    `expected` are those for which it must prepare: one that needs an engine at all, and all that need room in it.
    """

    profiler: str | None = None
    hccl_buffer_mib: int = 0
    expected: tuple[Case, ...] = ()

    @classmethod
    def of(cls, cases: Sequence[Case], settings: WorkerSettings) -> "Needs":
        launching = settings.launching
        sized = (case for case in cases if case.kernel_type in _PREPARED_FOR)
        engines = (case for case in cases if launching.parts(case.kernel_type)["implementation"] == launching.engine)
        # An engine's overheads are the host's time, to which a profiler would add its own.
        profiler = None if cases[0].kernel_type in OVERHEADS else settings.profiler
        return cls(profiler, hccl_buffer_mib(cases), tuple(dict.fromkeys(sized)) or tuple(islice(engines, 1)))

    def are_met_by(self, prepared: Sequence[Case]) -> bool:
        """Whether a worker that expected other cases is ready for these."""
        sized = (case for case in self.expected if case.kernel_type in _PREPARED_FOR)
        return bool(prepared or not self.expected) and set(sized) <= set(prepared)


@dataclass(eq=False)
class Rank:
    """One worker process. `done` says that it ended in good order, and `ending` is its `exit` event."""

    slot: Slot
    name: str
    started: bool = False
    pid: int | None = None
    done: bool = False
    ending: Event | None = None


@dataclass(eq=False)
class Launch:
    """One start of the workers for a device or a group.

    `buffer_mib` is the HCCL buffer that they were started with. `expected` are the cases that they prepared for, and is
    None until their first order. `cases` are those that they have been given, and `attempts` the results so far, in the
    same order. `closing` says that they have been told to end. `failure` is the status and the reason with which they
    were stopped; an empty reason is later taken from their logs.
    """

    ranks: list[Rank]
    profiler: str | None = None
    buffer_mib: int = 0
    expected: Sequence[Case] | None = None
    cases: list[Case] = field(default_factory=list)
    attempts: list[Attempt] = field(default_factory=list)
    in_case: bool = False
    closing: bool = False
    ended: list[Rank] = field(default_factory=list)
    failure: tuple[Status, str] | None = None
    # The orders that were given before all ranks had started.
    early_orders: list[Event | None] = field(default_factory=list)
    # The supervisor's clock at their first case.
    begun_at: float = math.inf

    @property
    def has_begun(self) -> bool:
        """Whether the workers have finished starting, and have reached their first case."""
        return self.begun_at < math.inf

    @property
    def has_ended(self) -> bool:
        return all(rank.ending or not rank.started for rank in self.ranks)

    @property
    def slots(self) -> list[Slot]:
        return [rank.slot for rank in self.ranks]


class WorkerPool:
    """Starts workers on some hosts, and keeps the `idle` ones, since a start costs seconds.

    A device has at most one idle worker of its own, and one that is a rank of a group: two HCCL ranks on a card would
    want the same ports. Workers under a profiler are never kept, because their times come only when they end.
    The output of the workers that have ended is saved in `logs`, once that is set.
    """

    def __init__(self, connections: HostConnections, settings: WorkerSettings) -> None:
        self.connections, self.settings = connections, settings
        self.idle: list[Launch] = []
        self.logs: Path | None = None
        self._starts = 0
        # Every worker that has not been seen to end, by name.
        self._living: dict[str, tuple[Launch, Rank]] = {}

    def start_early(self, slots: Sequence[Slot]) -> None:
        """Starts an idle worker for each device. It imports torch, and touches no device until it has an order."""
        self.idle += (self._launch([slot], Needs()) for slot in slots if not self.settings.profiler)

    def make_room(self, groups: Collection[Sequence[Slot]], needs: Needs) -> None:
        """Ends the idle workers that are in the way of measuring on each of these devices or groups."""
        wanted, in_groups = set(map(tuple, groups)), {slot.device for group in groups if group[1:] for slot in group}

        def is_in_the_way(launch: Launch) -> bool:
            # A profiler records everything that runs on its device.
            if needs.profiler or needs.hccl_buffer_mib > launch.buffer_mib:
                return True
            if tuple(launch.slots) in wanted:
                return launch.expected is not None and not needs.are_met_by(launch.expected)
            return bool(launch.ranks[1:]) and not in_groups.isdisjoint(slot.device for slot in launch.slots)

        self.dismiss(list(filter(is_in_the_way, self.idle)))

    def take(self, slots: Sequence[Slot], needs: Needs) -> Launch:
        """The idle workers of these devices, or else new ones. `make_room` has ended those that do not suit."""
        if kept := next((launch for launch in self.idle if launch.slots == list(slots)), None):
            self.idle.remove(kept)
        return kept or self._launch(slots, needs)

    def _launch(self, slots: Sequence[Slot], needs: Needs) -> Launch:
        ranks = [Rank(slot, self.connections.new_name()) for slot in slots]
        launch = Launch(ranks, needs.profiler, needs.hccl_buffer_mib)
        self._starts += 1
        # Across hosts, the others start once rank 0 has said where it listens.
        if len({slot.host for slot in slots}) > 1:
            self._start(launch, range(1), {"address": slots[0].host.address})
        else:
            self._start(launch, range(len(slots)), None)
        return launch

    def _start(self, launch: Launch, indices: range, endpoint: Event | None) -> None:
        """Starts some of a launch's ranks. They meet at `endpoint`, or without one in a file on their host."""
        settings, first = self.settings, launch.ranks[0]
        timeout_s = settings.startup_timeout_s + settings.case_timeout_s
        job = {
            "task": "measure",
            "kind": settings.kind,
            "plugins": bundled_names(settings.plugins),
            "cache": settings.cache,
            "rule": asdict(settings.rule),
            "profiler": launch.profiler,
            "profiled_calls": settings.profiled_calls,
            "launching": asdict(settings.launching),
        }
        defaults = engine_defaults(settings.kind) if settings.launching.engine else {}
        if settings.kind == "npu":
            defaults |= hccl_defaults(first.slot, self._starts, timeout_s, launch.buffer_mib, settings.environment)
        devices: dict[Host, list[int]] = defaultdict(list)
        for rank in launch.ranks:
            devices[rank.slot.host].append(rank.slot.index)
        for index in indices:
            rank = launch.ranks[index]
            host, rank.started = rank.slot.host, True
            home = self.connections.home(host)
            group = {"rank": index, "size": len(launch.ranks), "devices": devices[host], "timeout_s": timeout_s}
            group |= endpoint or {"file": f"{home}/{first.name}.rendezvous"}
            msprof = ["msprof", f"--output={home}/{rank.name}/output", *MSPROF_SWITCHES]
            self._living[rank.name] = launch, rank
            self.connections.start(
                host,
                rank.name,
                msprof if launch.profiler == "msprof" else (),
                job | {"device": rank.slot.index, "group": group if launch.ranks[1:] else None},
                defaults | network_defaults(host if endpoint else None, settings.environment),
            )
            for order in launch.early_orders:
                self.connections.order(host, rank.name, order)

    def order(
        self, launch: Launch, cases: Sequence[Case], precisions: Mapping[str, float], last: bool, needs: Needs
    ) -> None:
        """Gives the workers more cases. The first order also tells them what to prepare for."""
        order = {
            "cases": [case.to_json() for case in cases],
            "precisions": [precisions.get(case.id) for case in cases],
            "last": last,
        }
        if launch.expected is None:
            launch.expected = needs.expected
            order["expected"] = [case.to_json() for case in needs.expected]
        launch.cases += cases
        self._send(launch, order)

    def close(self, launch: Launch) -> None:
        """Tells the workers to end after the cases that they hold."""
        launch.closing = True
        self._send(launch, None)

    def _send(self, launch: Launch, order: Event | None) -> None:
        if not launch.ranks[-1].started:
            launch.early_orders.append(order)
        for rank in (rank for rank in launch.ranks if rank.started):
            self.connections.order(rank.slot.host, rank.name, order)

    def kill(self, launch: Launch, spare_profiler: bool = False) -> None:
        """With `spare_profiler`, msprof lives on to export what it has."""
        for rank in launch.ranks:
            pid = rank.pid if spare_profiler and launch.profiler == "msprof" else None
            self.connections.kill(rank.slot.host, rank.name, pid)

    def next_event(self, timeout_s: float) -> tuple[Launch, Rank, Event] | None:
        """The next event of a worker, after doing what it asks of the pool."""
        event = self.connections.next_event(timeout_s)
        if not event or event.get("name") not in self._living:
            return None
        launch, rank = self._living[event["name"]]
        if event["event"] == "alive":
            rank.pid = event["pid"]
        elif event["event"] == "listening" and not launch.failure:
            self._start(launch, range(1, len(launch.ranks)), {"address": rank.slot.host.address, "port": event["port"]})
        elif event["event"] == "exit":
            rank.ending = event
            launch.ended.append(rank)
            del self._living[rank.name]
            if self.logs and event["log"].strip():
                self.logs.mkdir(parents=True, exist_ok=True)
                (self.logs / f"{rank.name}.log").write_text(event["log"], encoding="utf-8")
            if launch in self.idle:
                self.idle.remove(launch)
                self.kill(launch)
        return launch, rank, event

    def dismiss(self, launches: Sequence[Launch] | None = None) -> None:
        """Ends some idle workers, or all, and waits for them. No lane may be at work: its events would be lost."""
        launches = list(self.idle if launches is None else launches)
        for launch in launches:
            self.idle.remove(launch)
        for end in (self.close, self.kill):
            deadline = time.monotonic() + _ENDING_S
            for launch in launches:
                end(launch)
            while launches and time.monotonic() < deadline:
                # A group that has lost a rank would wait for it.
                if (news := self.next_event(0.2)) and news[2]["event"] == "exit" and news[2]["code"]:
                    self.kill(news[0])
                launches = [launch for launch in launches if not launch.has_ended]

    def residents(self) -> dict[str, list[str]]:
        """The process ids of the idle workers that have opened their device, by the device's name."""
        found: dict[str, list[str]] = defaultdict(list)
        for rank in (rank for launch in self.idle if launch.has_begun for rank in launch.ranks):
            found[str(rank.slot)].append(str(rank.pid))
        return dict(found)
