"""Nights through a real Slurm, whose controller and two nodes are network namespaces of this machine."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from importlib.resources import files
from pathlib import Path

import pytest
import yaml
from namespaces import Network
from prefect_site import PREFECT, eventually
from runs import COMMAND, add, read_ledger, run_options

pytestmark = pytest.mark.services

SLURM_CONF = """\
ClusterName=test
SlurmctldHost=n0(192.0.2.1)
AuthInfo=socket={home}/munge
StateSaveLocation={home}
SlurmctldPidFile={home}/controller.pid
SlurmdPidFile={home}/%n.pid
SlurmdSpoolDir={home}/%n
ProctrackType=proctrack/linuxproc
MpiDefault=none
MailProg=/bin/true
NodeName=n[1-2] NodeAddr=192.0.2.[2-3]
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm(ExitStack):
    def __init__(self, directory):
        super().__init__()
        self.directory, self.network = directory, self.enter_context(Network(directory))
        # A socket's path must be short.
        home = Path(self.enter_context(tempfile.TemporaryDirectory()))
        (home / "slurm.conf").write_text(SLURM_CONF.format(home=home))
        (home / "key").write_bytes(os.urandom(64))
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_API")}
        self.environment |= {"SLURM_CONF": str(home / "slurm.conf"), "PREFECT_HOME": str(directory / "prefect")}
        self.environment |= {"TMPDIR": str(home), "PREFECT_WORKER_QUERY_SECONDS": "1"}
        own = (f"--{name}-file={home}/{name}" for name in ("key", "pid", "seed"))
        self.start("n0", "munged", "--foreground", "--force", f"--socket={home}/munge", *own)
        eventually((home / "munge").exists, "munge")
        for host, daemon in (("n0", "slurmctld"), ("n1", "slurmd"), ("n2", "slurmd")):
            self.start(host, daemon, "-D")
        eventually(lambda: self.call("sinfo", "--noheader", "--format=%D %t") == "2 idle\n", "two idle nodes", 60)

    def start(self, host, *command):
        log = self.enter_context((self.directory / f"{host}-{Path(command[0]).name}.log").open("w"))
        process = subprocess.Popen(
            [*self.network.entering(host), *command], env=self.environment, stdout=log, stderr=log
        )
        self.callback(self.enter_context(process).terminate)

    def call(self, *command):
        command = [*self.network.entering("n0"), *command]
        return subprocess.run(command, env=self.environment, capture_output=True, text=True).stdout

    def night(self):
        """The message with which a manual night ends."""
        self.call(*PREFECT, "deployment", "run", "opledger-nightly/manual", "--watch", "--watch-interval=2")
        listed = json.loads(self.call(*PREFECT, "flow-run", "ls", "--flow-name=opledger-nightly", "--output=json"))
        return max(listed, key=lambda run: run["created"])["state"]["message"]


def test_a_night_goes_through_slurm_and_one_that_stays_queued_is_cancelled(tmp_path):
    if not shutil.which("slurmctld"):
        pytest.skip("Debian's slurm-wlm is not installed")
    script = files("opledger.deployments").joinpath("slurm.sbatch").read_text()
    (tmp_path / "job.sbatch").write_text(script.replace("/opt/opledger/bin/opledger", f"{sys.executable} -m opledger"))
    cluster = {"device": "cpu", "devices": [0], "job": {"sbatch": "job.sbatch"}}
    options = run_options(tmp_path, [add(1)], [{"ops": "all_reduce", "bytes": 4096, "ranks": 2}], cluster)
    path = tmp_path / "config.yaml"
    config = yaml.safe_load(path.read_text()) | {"nightly": {"cron": None}, "collect": {"retries": 0}}
    path.write_text(yaml.safe_dump(config))
    with Slurm(tmp_path) as slurm:
        slurm.start("n0", *COMMAND, "serve", *options[:4])
        eventually(
            lambda: "opledger-nightly/manual" in (tmp_path / f"n0-{Path(COMMAND[0]).name}.log").read_text(), "serve"
        )
        login = (tmp_path / "prefect/opledger-serve/password").read_text().strip()
        slurm.environment |= {"PREFECT_API_URL": "http://127.0.0.1:4200/api", "PREFECT_API_AUTH_STRING": login}

        assert "Published snapshot" in (message := slurm.night())
        assert "failed" not in message
        ledger = read_ledger(tmp_path)
        assert list(ledger.status) == ["ok", "ok"]
        assert [each.partition(":")[0] for each in ledger[ledger.num_devices == 2].place.iloc[0].split()] == [
            "node0@n1",
            "node1@n2",
        ]

        slurm.call("scontrol", "update", "PartitionName=all", "State=DOWN")
        path.write_text(yaml.safe_dump(config | {"collect": {"retries": 0, "timeout": "25s"}}))
        assert "failed" in slurm.night()
        states = ("squeue", "--noheader", "--states=all", "--sort=i", "--format=%T")
        eventually(lambda: slurm.call(*states).split() == ["COMPLETED", "CANCELLED"], "the job's cancellation", 60)
