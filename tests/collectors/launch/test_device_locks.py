import sys

import psutil
import pytest
from processes import living, wait_for

from opledger.collectors.launch.hosts import Host, HostConnections, HostError, Slot

HOST = Host("here", sys.executable)


def devices(*numbers):
    return [Slot(HOST, number, f"test{number}") for number in numbers]


def test_a_second_run_waits_for_a_device_and_says_so():
    said = []
    with HostConnections([HOST]) as first, HostConnections([HOST]) as second:
        first.lock(devices(0, 1), 0, said.append)
        with pytest.raises(HostError, match="another run has held the devices"):
            second.lock(devices(1), 0, said.append)
    assert said == ["waiting for test1 on here, which another run is using"]


def test_runs_on_different_devices_do_not_wait():
    said = []
    with HostConnections([HOST]) as first, HostConnections([HOST]) as second:
        first.lock(devices(0), 0, said.append)
        second.lock(devices(1), 0, said.append)
    assert said == []


def test_a_device_stays_locked_until_its_last_user_is_gone(tmp_path):
    with HostConnections([HOST]) as first, HostConnections([HOST]) as third:
        first.lock(devices(0), 0, print)
        first.start(HOST, "user", ["sh", "-c", f"echo $$ >{tmp_path}/new; mv {tmp_path}/new {tmp_path}/pid; sleep 999"])
        wait_for((tmp_path / "pid").exists, "the process")
        user = psutil.Process(int((tmp_path / "pid").read_text()))
        first.unlock()
        with HostConnections([HOST]) as second, pytest.raises(HostError, match="another run"):
            second.lock(devices(0), 0, print)
        first.kill(HOST, "user")
        third.lock(devices(0), 600, print)
        wait_for(lambda: not living([user]), "the process to end")


def test_a_process_that_started_before_the_lock_was_taken_holds_it_too():
    with HostConnections([HOST]) as first, HostConnections([HOST]) as second:
        first.open_locks(devices(0))
        first.start(HOST, "early", ["sleep", "999"])
        first.lock(devices(0), 0, print)
        first.unlock()
        first.call([HOST], 600, ["true"])
        with pytest.raises(HostError, match="another run"):
            second.lock(devices(0), 0, print)
