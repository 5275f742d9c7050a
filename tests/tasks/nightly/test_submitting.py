"""Waiting for a scheduler's job. tests/flows/test_slurm_night.py has a real scheduler."""

import subprocess
import time

import pytest
from runs import COMMAND, add, run_options

from opledger.collectors.jobs.submission import Slurm
from opledger.collectors.launch.hosts import HostError
from opledger.core.errors import InputError, OpledgerError
from opledger.tasks.nightly import submitting
from opledger.tasks.running.request import Request


class Queue:
    """It gives these answers in turn, and then says for ever that the job waits."""

    def __init__(self, *answers, runs=False):
        self.answers, self.runs, self.calls = list(answers), runs, []

    def submit(self, arguments):
        self.calls.append("submit")
        if self.runs:
            subprocess.run(["env", "SLURM_NODEID=0", "OPLEDGER_JOB_SECRET=s", *COMMAND, "run", "--join", *arguments])
        return "job 7"

    def ending(self):
        if isinstance(answer := self.answers.pop(0) if self.answers else "", BaseException):
            raise answer
        return answer

    def cancel(self):
        self.calls.append("cancel")


@pytest.fixture
def collect(tmp_path, monkeypatch):
    monkeypatch.setattr(submitting, "_POLL_S", 0.01)
    options = run_options(tmp_path, [add(1)])

    def through(queue, budget="1h", started=None):
        request = Request(options[3], tmp_path / "config.yaml", budget=budget, started=started)
        return submitting.run_as_job(queue, request, options)

    return through


def test_a_job_records_without_publishing_and_a_scheduler_that_is_away_is_asked_again(collect, prefect, tmp_path):
    run = collect(Queue("", HostError("away"), "completed", runs=True))
    assert (run.read("manifest")["cases"], (tmp_path / "store/database").exists()) == ({"ok": 1}, False)


@pytest.mark.parametrize(
    ("answers", "waited_s", "error", "said"),
    [
        ((), 4000, OpledgerError, "job 7 had not ended within its 3600 s, and was cancelled"),
        (["node_fail"], 0, HostError, r"job 7 ended \(node_fail\) with no finished run"),
        ([KeyboardInterrupt()], 0, KeyboardInterrupt, None),
    ],
)
def test_however_the_wait_ends_no_job_is_left(collect, answers, waited_s, error, said):
    queue = Queue(*answers)
    with pytest.raises(error, match=said):
        collect(queue, started=time.monotonic() - waited_s)
    assert queue.calls == ["cancel", "submit", "cancel"]


def test_a_batch_script_that_drops_its_arguments_is_refused(tmp_path):
    (tmp_path / "job.sh").write_text("#!/bin/sh\nsrun opledger run --join\n")
    with pytest.raises(InputError, match="must pass its arguments on"):
        Slurm(tmp_path / "job.sh", "tag")


def test_a_job_is_asked_after_and_cancelled_on_its_own_cluster_without_the_users_filters(tmp_path, monkeypatch):
    shown = '[ -z "$SQUEUE_PARTITION" ] && echo "$*" | grep -q -e "--all .*--clusters=far" && echo 7 RUNNING; :'
    for name, script in {"sbatch": 'echo "7;far"', "squeue": shown, "scancel": 'echo "$@" >"$0.log"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("SQUEUE_PARTITION", "another")
    slurm = Slurm(tmp_path / "scancel", "tag")
    assert (slurm.submit([]), slurm.ending()) == ("Slurm job 7", "")
    slurm.cancel()
    assert (tmp_path / "scancel.log").read_text().endswith("--name=opledger-tag --clusters=far\n")
