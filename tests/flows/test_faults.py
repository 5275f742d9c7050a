import json
import os
import signal
import subprocess
import sys

import hangs
import psutil
import pytest
from made_up import rows
from processes import in_foreground, living, wait_for
from runs import COMMAND, add, faulty, read_ledger, run_options, waiting_ranks

from opledger.simulators.tensorcast.database.verify import verify_tree

HUGE = {"kernel": "Mul", "inputs": "fp32[1000000,1000000]; fp32[1000000,1000000]"}


@pytest.fixture(scope="module")
def stricken(prefect, tmp_path_factory):
    """One run in which sound cases stand between every kind of fault."""
    directory = tmp_path_factory.mktemp("faults")
    operators = [add(100), faulty("Segfault"), add(200), faulty("Hang"), add(300)]
    operators += [*map(faulty, ("OneWrong", "Greedy", "Boastful")), HUGE, add(400), faulty("LastRankDies")]
    cluster = {"device": "cpu", "env": {"CUES": str(directory)}}
    options = run_options(directory, operators, cluster=cluster, case_timeout=10)
    done = subprocess.run([sys.executable, hangs.__file__, directory, "run", *options], capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    return done.returncode, json.loads(done.stdout), read_ledger(directory), directory


@pytest.mark.parametrize(
    ("kernel", "status", "cause"),
    [
        ("Segfault", "crashed", "killed by SIGSEGV"),
        ("Hang", "timeout", "no result within 10 s"),
        ("OneWrong", "wrong", "1 of 64 checked elements"),
        ("Greedy", "out_of_memory", "allocate"),
        ("Boastful", "implausible", "above the device's declared peak"),
        ("Mul", "skipped", "too large"),
        ("LastRankDies", "crashed", "rank 1: killed by SIGKILL"),
    ],
)
def test_a_fault_is_recorded_with_its_cause_and_never_published(stricken, kernel, status, cause):
    _, summary, ledger, directory = stricken
    (row,) = ledger[ledger.kernel_type == kernel].itertuples()
    assert row.status == status
    assert cause in row.reason
    assert any(cause in finding["message"] for finding in summary["findings"])
    assert not (directory / summary["database"] / f"{kernel}.csv").exists()


def test_the_other_cases_survive_in_a_whole_database(stricken):
    status, summary, _, directory = stricken
    assert status == 1
    assert summary["cases"]["ok"] == 4
    published = rows(directory / summary["database"] / "Add.csv")
    assert [row["Output Shapes"] for row in published] == ["400", "300", "200", "100"]
    assert not [finding for finding in verify_tree(directory / "store") if finding.severity == "error"]


@pytest.mark.services
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=lambda ending: ending.name)
def test_an_interrupted_run_leaves_no_process_and_resumes_with_what_is_missing(prefect, opledger, tmp_path, ending):
    cluster = {"device": "cpu", "env": {"CUES": str(tmp_path)}}
    options = run_options(tmp_path, [add(100), faulty("WaitsForCue")], cluster=cluster)
    # On the embedded server, which is one more process that must end.
    env = {name: value for name, value in os.environ.items() if name != "PREFECT_API_URL"}
    command = in_foreground([*COMMAND, "run", *options])
    with subprocess.Popen(command, stderr=subprocess.PIPE, env=env, start_new_session=True) as run:
        try:
            ranks = wait_for(lambda: waiting_ranks(tmp_path), "both ranks")
            family = psutil.Process(run.pid).children(recursive=True)
        finally:
            os.killpg(run.pid, ending)
        assert b"prefect" not in run.stderr.read().lower()
    assert run.returncode == (130 if ending == signal.SIGINT else -ending)
    assert set(ranks) <= set(family)
    wait_for(lambda: not living(family), "the run's processes to end")
    before = read_ledger(tmp_path)

    (tmp_path / "go").touch()
    resumed = opledger("run", "--resume", *options)
    after = read_ledger(tmp_path)
    assert resumed.status == 0
    assert before.kernel_type.tolist() == ["Add"]
    assert after.kernel_type.tolist() == ["Add", "WaitsForCue"]
    assert set(after.run_id) == {resumed.json["run_id"]}


def test_an_interpreter_without_torch_is_named(prefect, opledger, tmp_path):
    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError(\"No module named 'torch'\")")
    result = opledger("run", *run_options(tmp_path, [add(1)], cluster={"env": {"PYTHONPATH": str(tmp_path)}}))
    assert result.status == 1
    assert "cannot run the worker" in result.json["error"]
    assert "No module named 'torch'" in result.json["error"]
