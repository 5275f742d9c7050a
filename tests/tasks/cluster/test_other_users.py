"""Cards that someone else uses, before and while they are measured. `nvidia-smi` is a script that prints files."""

import os
import sys
from contextlib import closing

import pytest
from pretend import Cluster, sweep

from opledger.collectors.launch.attempt import Attempt
from opledger.collectors.launch.hosts import Host, HostConnections, Slot
from opledger.collectors.nvidia.gpu_health import gpu_states
from opledger.core.finding import Finding
from opledger.tasks.running.begin import begin
from opledger.tasks.running.request import Request

IDLE = "GPU-aa, 1980 MHz, 4 MiB, 0x0000000000000001"


@pytest.mark.parametrize(
    ("cards", "users", "found"),
    [
        (IDLE, "", []),
        (f"{IDLE}\nGPU-bb, 345 MHz, 70000 MiB, 0x0000000000000040", "GPU-bb, 7, python", []),
        (IDLE, "GPU-aa, 4242, vllm", [("gpu-busy", "error")]),
        (IDLE.replace("4 MiB", "61000 MiB"), "", [("gpu-busy", "warning")]),
        (IDLE.replace("01", "48"), "", [("gpu-throttled", "warning")]),
        ("GPU-aa, 1980 MHz, [N/A], [N/A]", "", []),
        ("Failed to initialize NVML", "", [("nvidia-smi", "warning")]),
    ],
    ids=["idle", "another card", "busy", "hidden user", "hot", "not reported", "unreadable"],
)
def test_a_gpus_users_and_slowdowns_are_found(tmp_path, cards, users, found):
    script = f'#!/bin/sh\ncase "$1" in --query-gpu=*) echo "{cards}";; *) echo "{users}";; esac\n'
    (tmp_path / "nvidia-smi").write_text(script)
    (tmp_path / "nvidia-smi").chmod(0o755)
    host = Host("box", sys.executable, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    with HostConnections([host]) as connections:
        states = gpu_states(connections, [Slot(host, 0, "cudaaa")])
    assert [(each.check, each.severity) for each in states.findings] == found
    assert states.clocks_mhz == ({"box:cudaaa": 1980} if "GPU-aa" in cards else {})


def test_times_from_a_card_that_turns_out_to_be_shared_are_void_also_after_a_restart(tmp_path):
    cluster = Cluster(tmp_path, [sweep(sizes=[1, 2, 3])], grid=(2,))
    request = Request(str(cluster.store), tmp_path / "config.yaml")
    site = cluster.site(request)
    with closing(begin(request.store, site, request.workload, resume=False)) as run:
        for planned, (card, at_ns) in zip(run.planned, [(0, 5), (0, 20), (1, 20)], strict=True):
            run.add(
                Attempt(planned.case.id, "ok", "", False, [[9.0] * 5], "event", "hot", f"node:card{card}", 1, at_ns)
            )
        run.note_devices(10, [Finding("gpu-busy", "error", "in use by process 7", "node:card0")], {"node:card0": 1410})
    with closing(begin(request.store, site, request.workload, resume=True)) as resumed:
        rows = resumed.check(resumed.planned)
    assert [row.status for row in rows] == ["ok", "missing", "ok"]
    assert rows[1].reason == "just after it was timed, node:card0: in use by process 7"
    assert resumed.manifest["clocks_mhz"] == {"node:card0": [1410, 1410]}
