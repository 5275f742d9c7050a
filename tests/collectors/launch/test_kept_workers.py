"""Workers that outlive a round, and devices that share out their work. Each scripted case takes its size in seconds."""

import heapq
import itertools
from dataclasses import replace

import pytest

from opledger.collectors.launch import pool
from opledger.collectors.launch.hosts import Host, Slot
from opledger.collectors.launch.lanes import Lane
from opledger.collectors.launch.pool import WorkerPool, WorkerSettings
from opledger.collectors.launch.supervisor import Supervisor
from opledger.collectors.operators.engine import STEP_OVERHEAD, Launching
from opledger.collectors.worker.markers import MAX_CASES
from opledger.core.case import Case
from opledger.core.stopping import StoppingRule
from opledger.core.tensors import TensorSpec

SLOTS = [Slot(Host("here", "python"), index, f"cpu{index}") for index in range(3)]
SETTINGS = WorkerSettings("cpu", "hot", StoppingRule(), None, 4, (), 60, 600, 120)


def lasting(*seconds, kernel="Neg"):
    return [Case.of(kernel, [TensorSpec((each, index + 1), "fp32")]) for index, each in enumerate(seconds)]


class Workers:
    """Stands in for HostConnections, on a clock of its own. An `exclusive` device admits one process at a time."""

    def __init__(self, settings=SETTINGS, exclusive=False, scale=1):
        self.now, self.jobs, self.living, self.orders = 0, {}, set(), []
        self._due, self._free, self._serial = [], {}, itertools.count()
        self._exclusive, self._scale, self.faulty = exclusive, scale, ()
        self.pool = WorkerPool(self, settings)

    def round(self, *lanes, precisions=None):
        attempts = []
        self.supervisor = Supervisor(self.pool, attempts.append, precisions, clock=lambda: self.now)
        self.supervisor.run(lanes)
        return attempts

    def new_name(self):
        return f"job{next(self._serial)}"

    def home(self, host):
        return "/home"

    def lost(self, host):
        return ""

    def _at(self, when, name, event, **facts):
        heapq.heappush(self._due, (when, next(self._serial), {"event": event, "name": name, **facts}))

    def start(self, host, name, argv, job, defaults):
        refused = self._exclusive and any(self.jobs[other]["device"] == job["device"] for other in self.living)
        self.jobs[name], self._free[name] = job, self.now + 3
        self.living.add(name)
        if refused:
            self.kill(host, name, log="RuntimeError: the device is busy")

    def order(self, host, name, order):
        if name not in self.living:
            return
        self._free[name] = max(self._free[name], self.now)
        if order is None:
            self._at(self._free[name], name, "done")
            self._at(self._free[name], name, "exit", code=0, log="")
            self.living.remove(name)
        elif not (self.jobs[name]["group"] or {}).get("rank"):
            self.orders.append(order)
            for record in order["cases"]:
                faulty = self.jobs[name]["device"] in self.faulty
                seconds = 0 if faulty else self._scale * int(record["input_shapes"].split(",")[0])
                self._at(self._free[name], name, "start")
                self._free[name] += seconds
                self._at(self._free[name], name, "result", status="error" if faulty else "ok", device_seconds=seconds)

    def kill(self, host, name, pid=None, log=""):
        if name in self.living:
            self.living.remove(name)
            self._at(self.now, name, "exit", code=-9 * (not log) or 1, log=log)

    def next_event(self, timeout_s):
        assert self.now < 10_000, "the supervisor would wait for ever"
        if not self._due or self._due[0][0] > self.now + timeout_s:
            self.now += timeout_s
            return None
        when, _, event = heapq.heappop(self._due)
        self.now = max(self.now, when)
        return event


def test_a_device_and_a_group_each_start_once_however_the_rounds_alternate():
    workers = Workers()
    workers.pool.start_early(SLOTS[:1])
    for slots in [SLOTS[:1], SLOTS[:2]] * 3:
        assert [each.status for each in workers.round(Lane(slots, lasting(1, 2)))] == ["ok", "ok"]
    assert len(workers.jobs) == 3
    workers.pool.dismiss()
    assert not workers.living


def test_a_card_is_never_in_two_groups():
    workers = Workers()
    workers.round(Lane(SLOTS[:2], lasting(1)))
    workers.round(Lane(SLOTS[1:], lasting(1)))
    assert sorted(workers.jobs[name]["device"] for name in workers.living) == [1, 2]


def test_a_worker_that_died_while_idle_costs_no_case():
    workers = Workers()
    workers.round(Lane(SLOTS[:1], lasting(1)))
    workers.kill(None, *workers.living)
    assert [each.status for each in workers.round(Lane(SLOTS[:1], lasting(1, 2)))] == ["ok", "ok"]


def test_idle_workers_give_way_on_a_device_that_admits_one_process():
    workers = Workers(exclusive=True)
    for slots in (SLOTS[:1], SLOTS[:2], SLOTS[:1]):
        assert [each.status for each in workers.round(Lane(slots, lasting(1)))] == ["ok"]


def test_an_engine_is_started_again_only_for_a_step_that_it_has_no_room_for():
    workers, starts = Workers(replace(SETTINGS, launching=Launching("vllm"))), []
    step, larger = lasting(1, 2, kernel=STEP_OVERHEAD)
    for cases in (lasting(1), lasting(1, kernel="RmsNorm"), [step], lasting(2, kernel="SwiGlu"), [step], [larger]):
        workers.round(Lane(SLOTS[:1], cases))
        starts.append(len(workers.jobs))
    assert starts == [1, 2, 3, 3, 3, 4]


@pytest.mark.parametrize(("movable", "ends_by"), [(True, 3 + 48), (False, 3 + 81)])
def test_a_device_that_runs_out_of_work_takes_over_what_may_move(movable, ends_by):
    workers, cases = Workers(), lasting(*[4] * 20, *[1] * 4)
    lanes = [Lane(SLOTS[:1], cases[:20]), Lane(SLOTS[1:2], cases[20:])]
    lanes[0].movable = {each.id for each in cases[:20] if movable}
    attempts = workers.round(*lanes)
    assert sorted(each.case_id for each in attempts) == sorted(each.id for each in cases)
    assert ends_by - 7 < workers.now <= ends_by
    assert sum(not order["cases"] for order in workers.orders) == 2


def test_a_device_that_fails_its_cases_takes_over_none():
    workers, cases = Workers(), lasting(*[1] * 40)
    workers.faulty, lanes = [1], [Lane(SLOTS[:1], cases[:30]), Lane(SLOTS[1:2], cases[30:])]
    lanes[0].movable = {each.id for each in cases[:30]}
    assert [each.status for each in workers.round(*lanes)].count("error") == 10


def test_collectives_never_inherit_the_buffer_that_other_cases_needed(monkeypatch):
    monkeypatch.setattr(pool, "hccl_buffer_mib", lambda cases: 900 * (cases[0].kernel_type == "Large"))
    workers = Workers()
    for kernel in ("Large", "hcom_allReduce_"):
        workers.round(Lane(SLOTS[:2], lasting(1, kernel=kernel)))
    assert [launch.buffer_mib for launch in workers.pool.idle] == [0]


def test_each_case_reaches_its_worker_with_its_own_precision():
    workers, cases = Workers(), lasting(1, 2)
    workers.round(Lane(SLOTS[:1], cases), precisions={cases[1].id: 0.06})
    assert workers.orders[0]["precisions"] == [None, 0.06]


@pytest.mark.parametrize(("scale", "least", "most"), [(0.01, 950, MAX_CASES), (1, 300, 303)], ids=["markers", "time"])
def test_a_capture_is_as_long_as_its_markers_and_five_minutes_allow(scale, least, most):
    workers = Workers(replace(SETTINGS, profiler="msprof"), scale=scale)
    attempts = workers.round(Lane(SLOTS[:1], lasting(*[1] * 1100)))
    [launch] = workers.supervisor.launches
    assert least <= len(attempts) <= most and launch.failure is None and not workers.living
