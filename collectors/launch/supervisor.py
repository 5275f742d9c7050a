"""Running cases through workers, so that a crash, a hang or a lost host costs only the case that it hit."""

import math
import re
import time
from collections.abc import Callable, Mapping, Sequence

from opledger.collectors.launch.attempt import Attempt
from opledger.collectors.launch.channel import last_words
from opledger.collectors.launch.hosts import Event, HostConnections
from opledger.collectors.launch.lanes import MOST_HANDED, Lane
from opledger.collectors.launch.pool import Launch, Needs, Rank, WorkerPool, WorkerSettings
from opledger.collectors.worker.markers import MAX_CASES
from opledger.collectors.worker.messages import OUT_OF_MEMORY
from opledger.core.measurement import Status

# What HCCL and the operating system log when a port is in use. No case is blamed for that.
_PORT_TAKEN = re.compile(r"EJ0003|EI0019|Address already in use")
# Starts in a row that may fail before reaching a case. After that many, all of the lane's cases fail.
_FRUITLESS_STARTS = 2
# Seconds between two looks at the deadlines.
_TICK_S = 0.1
# A profiler's capture takes no further cases after this many seconds. Its vendor advises against longer ones, and an
# interrupted run loses a capture's times.
_LONGEST_CAPTURE_S = 300


class Supervisor:
    """Carries out one round: hands the lanes' cases to workers, enforces their deadlines, and replaces failed ones.

    `deliver` gets each attempt as it ends, except those whose time must first be read from a profiler's capture.
    Those stay in `launches`. `precisions` has, by case id, those that need less than the configured precision.
    Deadlines and `starting_seconds` are measured on `clock`.
    """

    def __init__(
        self,
        pool: WorkerPool,
        deliver: Callable[[Attempt], None],
        precisions: Mapping[str, float] | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._pool, self._settings, self._deliver, self._clock = pool, pool.settings, deliver, clock
        self._precisions = precisions or {}
        self._lanes: Sequence[Lane] = ()
        self._needs = Needs()
        # The lanes that have workers.
        self._lane_of: dict[Launch, Lane] = {}
        # The lanes whose capture is full. Their remaining cases are left without an attempt, for the next round.
        self._full: set[Lane] = set()
        self.launches: list[Launch] = []
        # Wall time within `run` during which workers were starting and no running worker had begun a case.
        # It includes the restarts after failures. Lanes that start together count once.
        self.starting_seconds = 0.0

    def run(self, lanes: Sequence[Lane], until: float = math.inf) -> None:
        """Returns when every case has an attempt or the captures are full, or when the clock has passed `until`."""
        self._lanes, self._needs = lanes, Needs.of([case for lane in lanes for case in lane.pending], self._settings)
        self._pool.make_room([lane.slots for lane in lanes], self._needs)
        tended = -math.inf
        while self._lane_of or any(lane.pending and lane not in self._full for lane in lanes):
            # A large cluster sends thousands of events a second, and has hundreds of lanes to look at.
            if (now := self._clock()) - tended >= _TICK_S:
                self._tend(now, until)
                tended = now
            news = self._pool.next_event(_TICK_S) if self._lane_of else None
            if self._lane_of and not any(launch.has_begun for launch in self._lane_of):
                self.starting_seconds += self._clock() - now
            if news and (lane := self._lane_of.get(news[0])):
                self._handle(lane, *news)
            tended = tended if self._lane_of else -math.inf

    def _tend(self, now: float, until: float) -> None:
        """Enforces the deadlines, and starts the lanes that wait.

        Hosts that are one machine may have the same device, and then their lanes take turns.
        """
        busy = {slot.device for lane in self._lane_of.values() for slot in lane.slots}
        # Idle workers may be why new ones cannot start, as on a GPU that admits one process.
        if not busy and any(lane.fruitless_starts and lane.pending for lane in self._lanes):
            self._pool.dismiss()
        for lane in self._lanes:
            if now > until and lane.pending:
                lane.pending.clear()
                self._stop(lane, "skipped", "the budget ran out")
            waits = lane.launch is None and lane.pending and lane not in self._full
            held_up = lane.fruitless_starts and self._pool.idle
            if waits and not held_up and busy.isdisjoint(slot.device for slot in lane.slots):
                busy.update(slot.device for slot in lane.slots)
                self._begin(lane)
            elif now > lane.deadline:
                self._time_out(lane)

    def _begin(self, lane: Lane) -> None:
        lane.launch = launch = self._pool.take(lane.slots, self._needs)
        self._lane_of[launch] = lane
        self.launches.append(launch)
        patience_s = self._settings.case_timeout_s if launch.has_begun else self._settings.startup_timeout_s
        lane.deadline = self._clock() + patience_s
        self._supply(lane, launch, math.inf)

    def _supply(self, lane: Lane, launch: Launch, last_case_seconds: float) -> None:
        """Keeps the workers in work. Once there is none, they become idle, or under a profiler end."""
        if launch.failure or launch.closing:
            return
        is_long = self._clock() - launch.begun_at > _LONGEST_CAPTURE_S
        if launch.profiler and (is_long or len(launch.cases) > MAX_CASES - MOST_HANDED):
            self._full.add(lane)
            return self._pool.close(launch)
        if not lane.pending and len(lane.slots) == 1:
            lane.take_from(self._lanes)
        if cases := lane.hand_out(last_case_seconds):
            self._pool.order(launch, cases, self._precisions, lane.handed == len(lane.pending), self._needs)
        elif not lane.pending and launch.profiler:
            self._pool.close(launch)
        elif not lane.pending:
            self._leave(lane, launch)
            self._pool.idle.append(launch)

    def _leave(self, lane: Lane, launch: Launch) -> None:
        lane.launch, lane.deadline, lane.handed = None, math.inf, 0
        del self._lane_of[launch]

    def _handle(self, lane: Lane, launch: Launch, rank: Rank, event: Event) -> None:
        kind = event["event"]
        if kind in ("start", "result", "done"):
            launch.in_case, rank.done = kind == "start", kind == "done"
            launch.begun_at = min(launch.begun_at, self._clock())
            if not launch.failure:
                lane.deadline = self._clock() + (
                    self._settings.export_timeout_s if rank.done else self._settings.case_timeout_s
                )
            if kind == "result":
                facts = {key: value for key, value in event.items() if key not in ("event", "name", "host")}
                self._finish_case(
                    lane, launch, Attempt(launch.cases[len(launch.attempts)].id, **facts, place=lane.place)
                )
        elif kind == "exit":
            # Only the `done` event shows success. The exit status does not: msprof exits with 0 after a crash, and
            # torch_npu can crash while exiting.
            if not rank.done:
                self._stop(lane, "crashed", "")
            if launch.has_ended:
                self._settle(lane, launch)

    def _finish_case(self, lane: Lane, launch: Launch, attempt: Attempt) -> None:
        launch.attempts.append(attempt)
        lane.fruitless_starts = 0
        if lane.pending:
            lane.pending.popleft()
            lane.handed -= 1
        self._supply(lane, launch, attempt.device_seconds)
        if attempt.timing != "kernel":
            self._deliver(attempt)

    def _time_out(self, lane: Lane) -> None:
        assert lane.launch
        if lane.launch.failure or lane.launch.ranks[0].done:
            # Only a profiler's export, or a shutdown, is left. The results stand.
            lane.deadline = math.inf
            self._pool.kill(lane.launch)
        elif lane.launch.has_begun:
            self._stop(lane, "timeout", f"no result within {self._settings.case_timeout_s:g} s")
        else:
            self._stop(lane, "timeout", f"not ready within {self._settings.startup_timeout_s:g} s")

    def _stop(self, lane: Lane, status: Status, reason: str) -> None:
        if lane.launch is None or lane.launch.failure:
            return
        lane.launch.failure = (status, reason)
        lane.deadline = self._clock() + self._settings.export_timeout_s
        self._pool.kill(lane.launch, spare_profiler=True)

    def _settle(self, lane: Lane, launch: Launch) -> None:
        """Once all ranks have ended: decides which cases a failure is recorded against."""
        self._leave(lane, launch)
        if launch.failure is None or not lane.pending:
            return
        endings = [(launch.ranks.index(rank), rank.ending) for rank in launch.ended if rank.ending]
        status, reason = launch.failure
        if not reason:
            # When one rank dies, its peers are stopped, or first complain of the connection. They are not the cause.
            index, ending = min(
                endings, key=lambda pair: (pair[1].get("stopped", False), "Connection" in pair[1]["log"])
            )
            reason = (f"rank {index}: " if len(launch.ranks) > 1 else "") + last_words(ending["code"], ending["log"])
            status = "out_of_memory" if OUT_OF_MEMORY.search(reason) else status
        lost = next(filter(None, (self._pool.connections.lost(slot.host) for slot in lane.slots)), "")
        blamed = launch.in_case and not lost and not any(_PORT_TAKEN.search(ending["log"]) for _, ending in endings)
        lane.fruitless_starts = 0 if blamed or launch.attempts else lane.fruitless_starts + 1
        if blamed:
            self._deliver(Attempt(lane.pending.popleft().id, status, reason, place=lane.place))
        elif lost or lane.fruitless_starts >= _FRUITLESS_STARTS:
            reason = lost or f"the worker could not start: {reason}"
            while lane.pending:
                self._deliver(Attempt(lane.pending.popleft().id, status, reason, retry=bool(lost), place=lane.place))


def attempts_at(lane: Lane, connections: HostConnections, settings: WorkerSettings) -> list[Attempt]:
    """Measures one lane with workers of its own, which end with it."""
    pool, attempts = WorkerPool(connections, settings), list[Attempt]()
    Supervisor(pool, attempts.append).run([lane])
    pool.dismiss()
    return attempts
