"""`opledger run --join` on four hosts that have only a network between them, under each scheduler's variables."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import yaml
from namespaces import NAMES, Network
from processes import wait_for
from runs import COMMAND, add, faulty, read_ledger, run_options, waiting_ranks

pytestmark = pytest.mark.services

SECRET = "the-secret-of-this-job"
HOSTS = ",".join(f"{name}.job" for name in NAMES)
SCHEDULERS = {
    "slurm": ("SLURM_NODEID", {"SLURM_STEP_NUM_NODES": "4", "SLURM_STEP_NODELIST": "n[0-3]", "SLURM_JOB_ID": "77"}),
    "kubernetes": ("JOB_COMPLETION_INDEX", {"WORLD_SIZE": "4", "MASTER_ADDR": "n0.job"}),
    "volcano": ("VC_TASK_INDEX", {"VC_NODE_NUM": "4", "VC_NODE_HOSTS": HOSTS}),
    "modelarts": ("VC_TASK_INDEX", {"MA_NUM_HOSTS": "4", "VC_WORKER_HOSTS": HOSTS}),
    "plain": ("RANK", {"WORLD_SIZE": "4", "MASTER_ADDR": "192.0.2.1", "MASTER_PORT": "29500"}),
}
GATE = str(Path(__file__).parents[2] / "flows/gate_operator.py")


def reductions(*sizes):
    return [{"ops": "all_reduce", "bytes": 4096, "ranks": list(sizes)}]


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    with Network(tmp_path_factory.mktemp("network")) as network:
        yield network


@dataclass
class Ending:
    status: int
    out: str
    err: str


class Job:
    def __init__(self, network, directory):
        self.network, self.directory, self.nodes = network, directory, {}

    def configure(self, operators=(), collectives=(), **job):
        cluster = {"device": "cpu", "devices": [0], "job": job, "env": {"CUES": str(self.directory)}}
        self.options = run_options(self.directory, operators, collectives, cluster)

    def start(self, scheduler, ranks=(3, 1, 0, 2), secret=SECRET):
        own, shared = SCHEDULERS[scheduler]
        # Node 0 has a network of its own, and so a Prefect server of its own.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_API")}
        for rank in ranks:
            self.nodes[rank] = subprocess.Popen(
                [*self.network.entering(NAMES[rank]), *COMMAND, "run", "--join", *self.options],
                env=environment | shared | {own: str(rank), "OPLEDGER_JOB_SECRET": secret},
                stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True,
            )  # fmt: skip

    def endings(self):
        """By rank, once no process is left on any host."""
        outputs = {rank: node.communicate(timeout=600) for rank, node in sorted(self.nodes.items())}
        wait_for(lambda: not self.network.processes(), "the end of every process on the hosts", 60)
        return {rank: Ending(self.nodes[rank].returncode, *output) for rank, output in outputs.items()}


@pytest.fixture
def job(network, tmp_path):
    job = Job(network, tmp_path)
    yield job
    for node in job.nodes.values():
        node.kill()


def host_errors(ending):
    return [each["message"] for each in json.loads(ending.out)["findings"] if each["check"] == "host"]


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_every_node_runs_one_command_and_node_0_alone_reports(job, scheduler):
    job.configure(collectives=reductions(4))
    job.start(scheduler)
    first, *others = endings = job.endings().values()
    assert [each.status for each in endings] == [0] * 4, first.err
    assert (json.loads(first.out)["cases"], [each.out for each in others]) == ({"ok": 1}, [""] * 3)
    places = read_ledger(job.directory).place[0].split()
    assert [place.partition(":")[0] for place in places] == [f"node{rank}@n{rank}" for rank in range(4)]
    kept = [*(job.directory / "store").rglob("*"), *Path(os.environ["PREFECT_HOME"]).rglob("*")]
    assert not [path for path in kept if path.is_file() and SECRET.encode() in path.read_bytes()]
    assert SECRET not in str(endings)


def test_a_late_node_is_named_and_the_cases_that_fit_the_others_go_on(job):
    job.configure([add(1), add(2)], reductions(2, 4), join_timeout="20s")
    job.start("slurm", (0, 2, 3))
    endings, ledger = job.endings(), read_ledger(job.directory)
    assert host_errors(endings[0]) == [
        "cannot reach host node1@n1: it did not join within 20 s, which is `job.join_timeout`"
    ]
    assert json.loads(endings[0].out)["cases"] == {"ok": 3, "crashed": 1}
    assert list(ledger[ledger.num_devices == 2].ranks.iloc[0]) == [0, 2]
    assert [each.status for each in endings.values()] == [1] * 3


def test_a_killed_node_is_named_and_its_case_moves_to_the_others(job):
    job.configure([faulty("WaitsForCue"), add(1)])
    job.start("volcano")
    ranks = wait_for(lambda: waiting_ranks(job.directory), "both ranks")
    assert all("OPLEDGER_JOB_SECRET" not in rank.environ() for rank in ranks)
    job.nodes[1].kill()
    psutil.wait_procs(ranks, timeout=600)
    (job.directory / "go").touch()
    first, ledger = job.endings()[0], read_ledger(job.directory)
    assert (first.status, json.loads(first.out)["cases"]) == (1, {"ok": 2})
    assert host_errors(first)[0].startswith("lost host node1@n1: the node died")
    assert list(ledger[ledger.kernel_type == "WaitsForCue"].ranks.iloc[0]) == [0, 2]


def test_one_wrong_secret_stops_every_node_before_anything_is_measured(job):
    job.configure([add(1)])
    job.start("kubernetes", (0, 1, 3))
    job.start("kubernetes", [2], "another-secret")
    for ending in job.endings().values():
        assert (ending.status, "different values of OPLEDGER_JOB_SECRET" in ending.err) == (1, True)
    assert not (job.directory / "store").exists()


def test_a_preempted_job_resumes_by_the_same_command_on_whichever_nodes_it_gets(job):
    job.configure()
    suite = {"plugins": GATE, "operators": [{"kernel": "Gate", "inputs": "fp32[N]", "sweep": {"N": [*range(1, 13)]}}]}
    (job.directory / "suite.yaml").write_text(yaml.safe_dump(suite))
    job.start("modelarts")
    wait_for(lambda: list(job.directory.glob("*.pid")), "the third case")
    (journal,) = job.directory.glob("store/runs/*/journal.jsonl")
    wait_for(lambda: journal.read_text().count("\n") == 2, "two cases in the journal")
    job.nodes[0].kill()
    assert all("node 0 died" in ending.err for rank, ending in job.endings().items() if rank)
    (job.directory / "go").touch()
    job.start("plain")
    result = json.loads(job.endings()[0].out)
    assert (result["run_id"], result["cases"]) == (journal.parent.name, {"ok": 12})
    assert journal.read_text().count("\n") == 12


def test_hosts_that_map_their_own_names_to_loopback_form_a_group_over_ssh(network, prefect, opledger, tmp_path):
    """A script that runs its last argument on the host stands in for ssh."""
    cases = (f'{name}) exec {" ".join(network.entering(name))} sh -c "$8";;' for name in NAMES)
    ssh = ["sh", "-c", f'case "$7" in {" ".join(cases)} esac', "ssh"]
    cluster = {"hosts": NAMES[:2], "ssh": ssh, "python": sys.executable, "device": "cpu", "devices": [0]}
    assert opledger("run", *run_options(tmp_path, (), reductions(2), cluster)).json["cases"] == {"ok": 1}
