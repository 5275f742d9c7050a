"""Nights on a real server, with two clusters that share only an S3 store. Each test measures sizes of its own."""

import io
import json
import os
import sys
import time
from importlib.resources import files
from pathlib import Path

import pandas as pd
import psutil
import pytest
import yaml
from prefect_site import PASSWORD, PREFECT, Site, eventually, postgresql
from processes import living
from runs import COMMAND, PATIENT, add
from s3_server import BUCKET, SECRET_KEY, s3_server  # noqa: F401

pytestmark = pytest.mark.services

ALPHA, ALPHA_TOO, BETA = "CPU_ALPHA/pytorch/torch2", "CPU_ALPHA/other/torch2", "CPU_BETA/pytorch/torch2"
CLUSTERS = ("alpha", "beta")
POOLS = ("opledger", "opledger-alpha", "opledger-beta")
GATE = str(Path(__file__).with_name("gate_operator.py"))
SECRET = "hf-token-that-must-stay-home"


class Team(Site):
    def __init__(self, directory, database, s3):
        super().__init__(directory, database, s3.environment)
        self.s3, self.store, self.config = s3.client, s3.new_store(), directory / "opledger.yaml"

    def machine(self, name):
        # This worker has the configuration somewhere else than where it was deployed from.
        elsewhere = {"OPLEDGER_CONFIG": str(self.directory / "beta/copy.yaml")} if name == "opledger-beta" else {}
        return super().machine(name) | elsewhere

    def configure(self, operators, cron=None, alpha=(), beta=(), **others):
        self.cues = self.directory / f"cues-{len(list(self.directory.glob('cues-*')))}"
        clusters = {"alpha": {"stacks": [{"stack": ALPHA}], **dict(alpha)}, "beta": {"stack": BETA, **dict(beta)}}
        for name, cluster in clusters.items():
            (self.cues / name).mkdir(parents=True)
            cluster.update(env={"CUES": str(self.cues / name), "TOKEN": SECRET})
        config = {
            "clusters": clusters | others,
            "suites": "suite.yaml",
            "measure": PATIENT | {"case_timeout": "1h", "cache": "hot"},
            "nightly": {"cron": cron, "timezone": "Asia/Shanghai", "store": self.store},
            "collect": {"retry_delay": "0.1s"},
        }
        suite = {"plugins": GATE, "operators": operators}
        for path in (self.config, self.directory / "beta/copy.yaml"):
            path.parent.mkdir(exist_ok=True)
            path.write_text(yaml.safe_dump(config))
            path.with_name("suite.yaml").write_text(yaml.safe_dump(suite))

    def deploy(self):
        return json.loads(self.call(*COMMAND, "deploy", "--json"))

    def objects(self, area, ending=""):
        prefix = f"{self.store.rpartition('/')[2]}/{area}"
        keys = [each["Key"] for each in self.s3.list_objects_v2(Bucket=BUCKET, Prefix=prefix).get("Contents", [])]
        return [self.s3.get_object(Bucket=BUCKET, Key=key)["Body"].read() for key in keys if key.endswith(ending)]

    def rows(self, *sizes):
        """What the bucket's ledger has of these sizes."""
        ledger = pd.concat(pd.read_parquet(io.BytesIO(part)) for part in self.objects("measurements/", ".parquet"))
        return ledger[ledger.input_shapes.str.extract(r"(\d+)", expand=False).astype(int).isin(sizes)]

    def published(self, stack):
        """The stack's files, as the machine that publishes has them."""
        directories = (self.directory / "opledger/state/opledger").glob("*/database")
        return {path.name: path.read_text() for each in directories for path in (each / stack).glob("*")}

    def held_at_gate(self, cluster):
        """The processes of the cluster's run, once two cases are in its journal and the third waits."""
        pid = int(eventually(lambda: next((self.cues / cluster).glob("*.pid"), None), f"{cluster}'s third case").stem)
        journals = (self.directory / f"opledger-{cluster}/state").glob("opledger/*/runs/*/journal.jsonl")
        journal = max(journals)
        eventually(lambda: journal.read_text().count("\n") == 2, "two cases in the journal")
        processes = self.offspring(f"opledger-{cluster}")
        assert psutil.Process(pid) in processes
        return processes

    def open_gates(self):
        for cluster in CLUSTERS:
            (self.cues / cluster / "go").touch()
        return pd.Timestamp.now("UTC")


def gates(sizes):
    return [{"kernel": "Gate", "inputs": "fp32[N]", "sweep": {"N": list(sizes)}}]


def assert_each_measured_once(rows, cases, early, moment):
    """`early` of the cases were finished before `moment`, and must not have been measured again."""
    assert (len(rows), rows.case_id.nunique(), set(rows.status)) == (cases, cases, {"ok"})
    assert (rows.measured_at < moment).sum() == early


def assert_no_orphans(processes):
    eventually(lambda: not living(processes), "the end of every process of the run")


def assert_no_secret_shown(team):
    kinds = ("deployments", "work_pools", "flow_runs", "task_runs", "logs", "artifacts")
    shown = str([[team.post(f"/{kind}/filter") for kind in kinds], team.objects("runs/")])
    assert not [secret for secret in (SECRET, SECRET_KEY, PASSWORD) if secret in shown]


@pytest.fixture(scope="module")
def started(tmp_path_factory, s3_server):  # noqa: F811
    with postgresql() as database:
        team = Team(tmp_path_factory.mktemp("team"), database, s3_server)
        try:
            team.start("server")
            team.configure([add(1)])
            team.deploy()
            yield team
        finally:
            for name in reversed(team.processes):
                team.kill(name)


@pytest.fixture
def team(started):
    for name in ("server", *POOLS):
        started.start(name)
    yield started
    # What a failed test leaves would keep the next one from its turn.
    started.open_gates()
    for run in started.post("/flow_runs/filter", flow_runs={"state": {"type": {"any_": ["PENDING", "RUNNING"]}}}):
        started.post(f"/flow_runs/{run['id']}/set_state", state={"type": "CANCELLING"})


def test_the_server_wants_its_password(started):
    assert started.http.post("/deployments/filter", auth=None).status_code == 401


def test_prefect_deploys_the_example_and_opledger_removes_what_its_configuration_lacks(started):
    team = started
    ours = team.deployment("opledger-collect/alpha")
    made = team.get("/work_pools/opledger-alpha")
    team.post("/work_pools/", name="opledger-a3", **{key: made[key] for key in ("type", "description")})
    team.post("/work_pools/", name="opledger-a2", type="process", description="Someone else's.")
    example = str(files("opledger.deployments") / "prefect.yaml")
    team.call(*PREFECT, "--no-prompt", "deploy", "--all", "--prefect-file", example)
    (schedule,) = team.deployment("opledger-nightly/nightly")["schedules"]
    assert (schedule["schedule"]["cron"], schedule["schedule"]["timezone"]) == ("0 1 * * *", "Asia/Shanghai")
    assert team.deployment("opledger-collect/a3")["work_pool_name"] == "opledger-a3"

    removed = team.deploy()["removed"]

    assert sorted(removed) == [
        *(f"deployment opledger-collect/{name}" for name in ("a2", "a3")),
        "schedule of opledger-nightly/nightly",
        "work pool opledger-a3",
    ]
    assert {pool["name"] for pool in team.post("/work_pools/filter")} == {*POOLS, "opledger-a2"}
    assert team.deployment("opledger-nightly/nightly")["schedules"] == []
    again = team.deployment("opledger-collect/alpha")
    assert again["id"] == ours["id"]


def test_deploying_again_takes_away_the_limit_of_an_earlier_release(started):
    name = "opledger-collect/alpha"
    started.http.patch(f"/deployments/{started.deployment(name)['id']}", json={"concurrency_limit": 1})
    assert started.deployment(name)["global_concurrency_limit"]
    started.deploy()
    assert started.deployment(name)["global_concurrency_limit"] is None


def test_a_night_that_is_hours_late_is_skipped_and_announced(team):
    due = (pd.Timestamp.now("UTC") - pd.Timedelta(hours=8)).isoformat()
    state = {"type": "SCHEDULED", "state_details": {"scheduled_time": due}}
    night = team.post(f"/deployments/{team.deployment('opledger-nightly/nightly')['id']}/create_flow_run", state=state)
    assert "it began 8.0 h late" in team.ending(night)["message"]
    assert (team.event(night)["event"], team.children(night, "alpha")) == ("opledger.night.failed", [])


def test_a_schedule_fires_by_itself_collects_both_clusters_and_never_overlaps(team):
    # A sixth field gives seconds, so a second night is due while the first one runs.
    team.configure(
        [add(11), add(12)], cron="* * * * * */15", alpha={"stacks": [{"stack": ALPHA}, {"stack": ALPHA_TOO}]}
    )
    team.deploy()
    name = "opledger-nightly/nightly"
    eventually(lambda: any(run["state_type"] == "CANCELLED" for run in team.runs(name)), "a second night")
    deployment = team.deployment(name)
    team.http.delete(f"/deployments/{deployment['id']}/schedules/{deployment['schedules'][0]['id']}").raise_for_status()
    eventually(lambda: len([run for run in team.runs(name) if not run["end_time"]]) == 1, "the others' cancellation")
    (night,) = (run for run in team.runs(name) if not run["end_time"])

    ending = team.ending(night)

    assert (ending["type"], night["auto_scheduled"]) == ("COMPLETED", True), ending["message"]
    assert team.rows(11, 12).groupby("stack").size().to_dict() == {ALPHA: 2, ALPHA_TOO: 2, BETA: 2}
    assert all('"12;12"' in team.published(stack)["Add.csv"] for stack in (ALPHA, ALPHA_TOO, BETA))
    first, second = team.children(night, "alpha")
    assert pd.Timestamp(first["end_time"]) <= pd.Timestamp(second["created"])
    eventually(lambda: "measuring 2/2" in team.logs(first), "the steps' log lines")
    event, artifacts = team.event(night), team.artifacts(night)
    assert (event["event"], event["payload"]["failed_clusters"]) == ("opledger.night.completed", [])
    assert sorted(artifacts) == ["opledger-database", "opledger-findings", "opledger-summary"]
    assert event["payload"]["snapshot"] in artifacts["opledger-database"]
    assert all(run_id in artifacts["opledger-summary"] for run_id in team.rows(11).run_id)
    assert "CPU_BETA" in Path(event["payload"]["report"]).read_text()
    assert_no_secret_shown(team)


def test_a_parameter_of_the_wrong_type_is_refused(started):
    manual = started.deployment("opledger-nightly/manual")["id"]
    answer = started.http.post(f"/deployments/{manual}/create_flow_run", json={"parameters": {"operators": 3}})
    assert answer.is_client_error
    assert "operators" in answer.text


def test_a_manual_trigger_does_one_cluster_and_a_server_outage_in_mid_run_costs_it_nothing(team):
    """OPLEDGER_TEST_OUTAGE_S makes the outage last so many seconds longer."""
    sizes = range(31, 35)
    team.configure([add(1)])
    suite = {"plugins": GATE, "operators": [add(30), *gates(sizes)]}
    (team.directory / "beta/extra.yaml").write_text(yaml.safe_dump(suite))
    parameters = ["-p", "cluster=beta", "-p", "suite=extra.yaml", "-p", 'operators=["Gate"]']
    team.call(*PREFECT, "deployment", "run", "opledger-nightly/manual", "--flow-run-name", "by-hand", *parameters)
    (night,) = team.post("/flow_runs/filter", flow_runs={"name": {"any_": ["by-hand"]}})
    processes = team.held_at_gate("beta")

    team.kill("server")
    moment = team.open_gates()
    eventually(lambda: team.objects("measurements/") and len(team.rows(*sizes)), "rows, while there is no server")
    time.sleep(float(os.environ.get("OPLEDGER_TEST_OUTAGE_S", 0)))
    team.start("server")

    ending = team.ending(night)
    assert ending["type"] == "COMPLETED", ending["message"]
    assert not team.children(night, "alpha")
    assert_each_measured_once(team.rows(30, *sizes), cases=4, early=2, moment=moment)
    assert all(f'"{size}"' in team.published(BETA)["Gate.csv"] for size in sizes)
    assert_no_orphans(processes)


def test_a_cancelled_night_stops_its_cluster_and_keeps_what_was_finished(team):
    sizes = range(41, 45)
    team.configure(gates(sizes))
    night = team.trigger(cluster="alpha")
    processes = team.held_at_gate("alpha")
    moment = pd.Timestamp.now("UTC")

    team.post(f"/flow_runs/{night['id']}/set_state", state={"type": "CANCELLING"})

    assert [team.ending(run)["type"] for run in (night, *team.children(night, "alpha"))] == ["CANCELLED"] * 2
    assert_no_orphans(processes)
    assert_each_measured_once(team.rows(*sizes), cases=2, early=2, moment=moment)


def test_runs_resume_after_a_killed_worker_and_after_a_dead_machine(team):
    sizes = range(51, 55)
    team.configure(gates(sizes), beta={"collect": {"silence": "16s"}})
    night = team.trigger()
    processes = [*team.held_at_gate("alpha"), *team.held_at_gate("beta")]

    team.kill("opledger-alpha", with_offspring=False)
    team.kill("opledger-beta")
    assert_no_orphans(processes)
    moment = team.open_gates()
    for pool in POOLS:
        team.start(pool)

    ending = team.ending(night)
    assert ending["type"] == "COMPLETED", ending["message"]
    rows = team.rows(*sizes)
    for cluster, stack in zip(CLUSTERS, (ALPHA, BETA), strict=True):
        attempts = team.children(night, cluster)
        assert (attempts[0]["state_type"], attempts[-1]["state_type"]) == ("CRASHED", "COMPLETED")
        assert_each_measured_once(rows[rows["stack"] == stack], cases=4, early=2, moment=moment)
    assert "no sign of life" in team.children(night, "beta")[0]["state"]["message"]
    assert rows.run_id.nunique() == 2


def test_clusters_that_are_away_are_named_and_keep_their_database_while_another_is_retried(team):
    if not team.published(BETA):
        team.configure([add(60)])
        team.ending(team.trigger(cluster="beta"))
    before = team.published(BETA)
    team.kill("opledger-beta")
    collect = team.deployment("opledger-collect/beta")
    slow = team.post("/deployments/", name="slow", flow_id=collect["flow_id"], work_pool_name="opledger-beta")
    down_once = ["sh", "-c", 'test -e "$0" && exec "$@"; touch "$0"; exit 255', str(team.directory / "was-down")]
    team.configure(
        [add(61)],
        alpha={"prefix": down_once, "python": sys.executable},
        beta={"stacks": [{"stack": BETA}, {"stack": "CPU_BETA/other/torch2"}], "collect": {"worker_wait": "4s"}},
        slow={"collect": {"timeout": "1s"}},
        undeployed={},
    )

    night = team.trigger()

    ending = team.ending(night)
    assert ending["type"] == "FAILED"
    assert ending["message"].startswith(f"beta ({BETA}) failed: no worker of the pool opledger-beta")
    assert "slow failed: not finished within 1 s. undeployed failed: it has no deployment" in ending["message"]
    assert [run["state_name"] for run in team.children(night, "alpha")] == ["Unreachable", "Completed"]
    assert [run["state_type"] for name in ("beta", "slow") for run in team.children(night, name)] == ["CANCELLED"] * 2
    assert '"61;61"' in team.published(ALPHA)["Add.csv"]
    assert team.published(BETA) == before != {}
    event = team.event(night)
    assert event["event"] == "opledger.night.failed"
    assert event["payload"]["failed_clusters"] == ["beta", "slow", "undeployed"]
    assert "no worker" in team.artifacts(night)["opledger-findings"]
    later = json.loads(team.call(*COMMAND, "report", "--store", team.store, "--json"))["findings"]
    assert {each["place"] for each in later if each["check"] == "cluster"} >= {f"beta ({BETA})", "undeployed"}
    team.http.delete(f"/deployments/{slow['id']}")
