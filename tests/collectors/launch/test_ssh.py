"""Two hosts, which are two names for one real sshd on loopback."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from made_up import rows
from processes import living, wait_for
from runs import COMMAND, add, faulty, read_ledger, run_options, waiting_ranks

from opledger.collectors.launch.hosts import Host, HostConnections

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
pytestmark = [pytest.mark.services, pytest.mark.skipif(not SSHD, reason="sshd is not installed")]
REDUCTION = {"ops": "all_reduce", "bytes": 4096, "ranks": 2}


@pytest.fixture(scope="module")
def ssh_config(tmp_path_factory):
    """Every name answers but `down`, for which nothing listens. A login is dropped while another is under way."""
    home = tmp_path_factory.mktemp("ssh")
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", home / key], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    settings = [f"ListenAddress 127.0.0.1:{port}", f"HostKey {home}/host", f"AuthorizedKeysFile {home}/user.pub"]
    (home / "sshd_config").write_text(
        "\n".join([*settings, "StrictModes no", "MaxStartups 1", f"PidFile {home}/pid", ""])
    )
    with socket.socket() as silent, subprocess.Popen([SSHD, "-D", "-f", home / "sshd_config"]) as sshd:
        silent.bind(("127.0.0.1", 0))
        (home / "config").write_text(
            f"Host down\nPort {silent.getsockname()[1]}\nHost *\nHostName 127.0.0.1\nPort {port}\nLogLevel ERROR\n"
            f"IdentityFile {home}/user\nUserKnownHostsFile {home}/known\nStrictHostKeyChecking accept-new\n"
        )
        try:
            wait_for((home / "pid").exists, "sshd")
            yield home / "config"
        finally:
            sshd.terminate()


def cluster(ssh_config, cues, *hosts):
    # The prefix stands where `docker exec` would, and has a word that a shell would split.
    prefix = ["env", f"OPLEDGER_LOCK_DIR={cues}/the locks", "TORCH_NOTE=a b; $(false)"]
    return {
        "hosts": [{"name": name, "address": "127.0.0.1"} for name in hosts or ("node1", "node2")],
        "ssh": ["ssh", "-F", str(ssh_config)],
        "python": sys.executable,
        "prefix": prefix,
        "device": "cpu",
        "devices": [0, 1],
        "env": {"CUES": str(cues)},
    }


def test_a_collective_across_hosts_carries_the_outer_tier(prefect, opledger, ssh_config, tmp_path):
    options = run_options(tmp_path, [add(size) for size in range(1, 5)], [REDUCTION], cluster(ssh_config, tmp_path))
    result = opledger("run", *options)
    ledger = read_ledger(tmp_path)
    assert result.json["cases"] == {"ok": 6}
    reductions = ledger[ledger.kernel_type == "hcom_allReduce_"].sort_values("topology_tier")
    assert [list(ranks) for ranks in reductions.ranks] == [[0, 2], [0, 1]]
    assert [place.count("node2") for place in reductions.place] == [1, 0]
    (table,) = Path(result.json["database"]).parents[1].glob("gloo/*/hcom_allReduce_.csv")
    assert [row["topology_tier"] for row in rows(table)] == ["0", "1"]
    assert ledger[ledger.kernel_type == "Add"].place.nunique() == 4
    assert json.loads(ledger.environment[0])["TORCH_NOTE"] == "a b; $(false)"


def test_a_host_that_is_down_fails_its_groups_and_the_others_do_the_rest(prefect, opledger, ssh_config, tmp_path):
    hosts = cluster(ssh_config, tmp_path, "node1", "down") | {"devices": [0]}
    result = opledger("run", *run_options(tmp_path, [add(1), add(2)], [REDUCTION], hosts))
    assert (result.status, result.json["cases"]) == (1, {"ok": 2, "crashed": 1})
    assert read_ledger(tmp_path).reason.str.startswith("cannot reach host down").sum() == 1


@pytest.mark.parametrize("victim", ["rank", "host", "supervisor"])
def test_a_death_fails_the_group_and_leaves_no_process_on_any_host(prefect, ssh_config, tmp_path, victim):
    options = run_options(tmp_path, [faulty("WaitsForCue")], cluster=cluster(ssh_config, tmp_path) | {"devices": [0]})
    with subprocess.Popen([*COMMAND, "run", *options], stdout=subprocess.PIPE) as run:
        try:
            ranks = wait_for(lambda: waiting_ranks(tmp_path), "both ranks")
            agents = [rank.parent() for rank in ranks]
            {"rank": ranks[1], "host": agents[1], "supervisor": psutil.Process(run.pid)}[victim].kill()
            output, _ = run.communicate(timeout=600)
        finally:
            run.send_signal(signal.SIGKILL)
    wait_for(lambda: not living([*ranks, *agents]), "the hosts' processes to end")
    if victim != "supervisor":
        assert json.loads(output)["cases"] == {"ok": 0, "crashed": 1}
        assert read_ledger(tmp_path).reason[0].startswith({"rank": "rank 1: killed", "host": "lost host node2"}[victim])


def test_logins_that_a_busy_sshd_drops_are_repeated(ssh_config):
    hosts = [Host(f"node{at}", sys.executable, ("ssh", "-F", str(ssh_config), f"node{at}")) for at in range(12)]
    with HostConnections(hosts) as connections:
        assert [connections.lost(host) for host in hosts] == [""] * 12


@pytest.mark.skipif(not shutil.which("tcsh"), reason="tcsh is not installed")
def test_a_host_whose_login_shell_is_tcsh_is_reached():
    with HostConnections([host := Host("node", sys.executable, ("tcsh", "-c"))]) as connections:
        assert connections.lost(host) == ""
