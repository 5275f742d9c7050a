"""The supervisor's deadlines and its account of time, with scripted workers on a clock that only the script moves."""

import itertools
from dataclasses import replace

import pytest
from made_up import CPU, case

from opledger.collectors.launch.hosts import Host, Slot
from opledger.collectors.launch.lanes import Lane
from opledger.collectors.launch.pool import WorkerPool
from opledger.collectors.launch.supervisor import Supervisor
from opledger.tasks.cluster.devices import worker_settings
from opledger.tasks.cluster.survey import ProbedCluster, assumed_shape
from opledger.tasks.config import Configuration

HOST = Host("here", "python")
FIRST, SECOND = (case("Neg", f"fp32[{size}]") for size in (1, 2))
EVENTS = {
    "start": {"event": "start"},
    "result": {"event": "result", "status": "ok"},
    "done": {"event": "done"},
    "exit": {"event": "exit", "code": 0, "log": ""},
    "refused": {"event": "exit", "code": 1, "log": "RuntimeError: Connection refused"},
    "stopped": {"event": "exit", "code": -9, "log": "", "stopped": True},
    "crash": {"event": "exit", "code": -11, "log": ""},
}


class ScriptedWorkers:
    """Stands in for HostConnections. Each worker follows the next script, which maps seconds since its start to events.

    A second passes whenever the supervisor waits and no event is due.
    """

    def __init__(self, scripts):
        self.now, self.killed_at = 0, []
        self._scripts, self._due, self._names = iter(scripts), [], itertools.count()

    def new_name(self):
        return f"job{next(self._names)}"

    def home(self, host):
        return "/home"

    def lost(self, host):
        return ""

    def start(self, host, name, *_):
        self._due += [(self.now + after, name, event) for after, event in next(self._scripts).items()]

    def order(self, host, name, order):
        pass

    def kill(self, host, name, pid=None):
        self.killed_at.append(self.now)
        self._due.append((self.now, name, "stopped"))

    def next_event(self, timeout_s):
        assert self.now < 10_000, "the supervisor would wait for ever"
        if not self._due or min(self._due)[0] > self.now:
            self.now += 1
        if self._due and (due := min(self._due))[0] <= self.now:
            self._due.remove(due)
            return EVENTS[due[2]] | {"name": due[1]}
        return None


@pytest.fixture
def supervise(tmp_path):
    (tmp_path / "config.yaml").write_text(
        f"clusters: {{test: {{stack: {CPU}}}}}\nmeasure: {{startup_timeout: 1m, case_timeout: 20s, export_timeout: 2m}}"
    )
    (target,) = Configuration.load(tmp_path / "config.yaml").targets
    settings = worker_settings(ProbedCluster(target, assumed_shape(target), {}, {HOST: {}}))

    def run(lanes, *scripts, slots=None, profiler=None):
        workers, attempts = ScriptedWorkers(scripts), []
        pool = WorkerPool(workers, replace(settings, profiler=profiler))
        supervisor = Supervisor(pool, attempts.append, clock=lambda: workers.now)
        slots = slots or [[Slot(HOST, index, f"cpu{index}")] for index in range(len(lanes))]
        supervisor.run(list(map(Lane, slots, lanes)))
        return supervisor, workers, [(attempt.status, attempt.reason) for attempt in attempts]

    return run


@pytest.mark.parametrize(
    ("scripts", "killed_at", "outcome"),
    [
        ([{}, {}], [61, 122], ("timeout", "the worker could not start: not ready within 60 s")),
        ([{5: "start"}], [5 + 21], ("timeout", "no result within 20 s")),
        ([{5: "start", 6: "result", 7: "done"}], [7 + 121], ("ok", "")),
        ([{60: "start", 80: "result", 81: "done", 201: "exit"}], [], ("ok", "")),
    ],
    ids=["start", "case", "export", "just in time"],
)
def test_a_worker_is_killed_once_its_configured_timeout_has_passed(supervise, scripts, killed_at, outcome):
    _, workers, attempts = supervise([[FIRST]], *scripts, profiler="msprof")
    assert (workers.killed_at, attempts) == (killed_at, [outcome])


def one_case(start, seconds):
    return {start: "start", start + seconds: "result"}


def test_starting_seconds_end_at_the_first_case_of_any_lane(supervise):
    supervisor, workers, _ = supervise([[FIRST], [SECOND]], one_case(7, 10), one_case(4, 10))
    assert (supervisor.starting_seconds, workers.now) == (4, 17)


def test_a_restart_counts_as_starting_unless_another_lane_is_measuring(supervise):
    crashing = {4: "start", 6: "crash"}
    alone, _, attempts = supervise([[FIRST, SECOND]], crashing, one_case(3, 2))
    beside, _, _ = supervise([[FIRST, SECOND], [FIRST]], crashing, one_case(4, 15), one_case(3, 2))
    assert [status for status, _ in attempts] == ["crashed", "ok"]
    assert (alone.starting_seconds, beside.starting_seconds) == (4 + 3, 4)


def test_a_rank_that_was_stopped_for_anothers_failure_is_not_blamed(supervise):
    pair = [[Slot(HOST, index, f"cpu{index}") for index in range(2)]]
    _, _, attempts = supervise([[FIRST]], *[{}, {3: "refused"}] * 2, slots=pair)
    assert attempts == [("crashed", "the worker could not start: rank 1: RuntimeError: Connection refused")]


def test_hosts_that_are_one_machine_take_turns_on_a_device(supervise):
    same = [[Slot(Host(name, "python"), 0, "cpu0", "one machine")] for name in "ab"]
    _, workers, _ = supervise([[FIRST], [SECOND]], one_case(4, 10), one_case(4, 10), slots=same)
    assert workers.now >= 2 * 14
