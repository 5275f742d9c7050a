"""A run's manifest splits its wall time by use. The clock here moves only when a test's stand-in says so."""

import time
from contextlib import closing
from types import SimpleNamespace

import pytest
from made_up import CPU
from pretend import Cluster, sweep

from opledger.storage.store import Store
from opledger.tasks.report.runs import past_runs
from opledger.tasks.running import measure
from opledger.tasks.running.begin import begin
from opledger.tasks.running.request import Request

KEYS = ("lock_wait_seconds", "starting_seconds", "measuring_seconds", "worker_seconds")


def test_waiting_starting_and_measuring_are_kept_apart_and_add_up_across_an_interruption(tmp_path, monkeypatch):
    clock, endings = [0.0], [None, KeyboardInterrupt]

    def taking(seconds, result=()):
        def step(*_):
            clock[0] += seconds
            return result

        return step

    class Supervisor:
        launches, starting_seconds = (), 4

        def __init__(self, *_):
            pass

        def run(self, *_):
            clock[0] += 4 + 30
            if ending := endings.pop():
                raise ending

    pool = SimpleNamespace(connections=SimpleNamespace(lost=taking(0, "")))
    workers = SimpleNamespace(pool=taking(1, pool), occupy=taking(600), states=taking(0, ([], {})))
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(measure, "Supervisor", Supervisor)
    cluster = Cluster(tmp_path, [sweep()])
    request = Request(str(cluster.store), tmp_path / "config.yaml")
    site = cluster.site(request)
    with closing(begin(request.store, site, request.workload, resume=False)) as run, pytest.raises(KeyboardInterrupt):
        measure.measure(workers, run, site, run.planned)
    with closing(begin(request.store, site, request.workload, resume=True)) as run:
        measure.measure(workers, run, site, run.planned)
    assert [run.directory.read("manifest")[key] for key in KEYS] == [1200, 10, 60, 70]


def test_the_reports_device_time_is_that_of_the_cases(tmp_path):
    cluster = Cluster(tmp_path, [sweep()])
    run_id = cluster.run().run_id
    [run] = past_runs(Store(cluster.store), CPU, {run_id: {"worker_seconds": 600}})
    assert run.device_seconds == 4
