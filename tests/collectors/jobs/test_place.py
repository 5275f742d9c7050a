import pytest

from opledger.collectors.jobs.place import place_in, slurm_hosts
from opledger.core.errors import InputError

SLURM = {"SLURM_NODEID": "2", "SLURM_STEP_NUM_NODES": "3", "SLURM_STEP_NODELIST": "a3-[08-09],b1", "SLURM_NTASKS": "48"}
VOLCANO = {"VC_TASK_INDEX": "1", "VC_MY_TASK_NUM": "2", "VC_MY_TASK_HOSTS": "j-my-task-0.j,j-my-task-1.j"}
PLAIN = {"RANK": "1", "WORLD_SIZE": "4", "MASTER_ADDR": "10.0.0.1", "MASTER_PORT": "23456"}


@pytest.mark.parametrize(
    ("environment", "place"),
    [
        (PLAIN, (1, 4, "10.0.0.1", 23456)),
        (PLAIN | {"RANK": " 1\n", "MASTER_ADDR": "[fd00::1]", "MASTER_PORT": ""}, (1, 4, "fd00::1", 29617)),
        (SLURM | {"SLURM_JOB_ID": "4005"}, (2, 3, "a3-08", 29622)),
        (SLURM | {"MASTER_PORT": "999", "WORLD_SIZE": "48"}, (2, 3, "a3-08", 999)),
        ({"SLURM_NODEID": "0", "SLURM_JOB_NUM_NODES": "1"}, (0, 1, "", 29617)),
        ({"JOB_COMPLETION_INDEX": "3", "WORLD_SIZE": "4", "MASTER_ADDR": "j-0.s"}, (3, 4, "j-0.s", 29617)),
        (VOLCANO, (1, 2, "j-my-task-0.j", 29617)),
        (VOLCANO | PLAIN, (1, 4, "10.0.0.1", 23456)),
        ({"VC_TASK_INDEX": "1", "MA_NUM_HOSTS": "2", "VC_WORKER_HOSTS": "w-0.x,w-1.x"}, (1, 2, "w-0.x", 29617)),
    ],
)
def test_a_node_learns_its_place(environment, place):
    found = place_in(environment)
    assert (found.rank, found.size, found.master, found.port) == place


def test_the_pods_of_several_volcano_tasks_are_numbered_together(monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "j-my-task-1")
    found = place_in(VOLCANO | {"VC_MASTER_HOSTS": "j-master-0.j", "VC_MASTER_NUM": "1"})
    assert (found.rank, found.size, found.master) == (2, 3, "j-master-0.j")


def test_a_second_task_on_a_slurm_node_is_spare():
    assert [place_in(SLURM | {"SLURM_LOCALID": task}).spare for task in "01"] == [False, True]


def test_slurms_lists_are_expanded_in_order():
    names = ["x", "r1n09", "r1n10", "r1n12", "r2n09", "r2n10", "r2n12", "y7.ib"]
    assert slurm_hosts("x,r[1-2]n[09-10,12],y[7].ib") == names


@pytest.mark.parametrize(
    ("environment", "words"),
    [
        ({}, "finds no job"),
        (PLAIN | {"MASTER_ADDR": ""}, "another scheduler, set MASTER_ADDR$"),
        (PLAIN | {"RANK": "4"}, "node 4 of 4"),
        (PLAIN | {"RANK": "-1"}, "whole number in RANK"),
        (PLAIN | {"MASTER_PORT": "70000"}, "65535"),
        (PLAIN | {"TORCHELASTIC_RUN_ID": "none"}, "once on each node"),
        ({"JOB_COMPLETION_INDEX": "1"}, "WORLD_SIZE, which is not set"),
        ({"JOB_COMPLETION_INDEX": "1", "WORLD_SIZE": "2"}, "set MASTER_ADDR"),
        ({"SLURM_NODEID": "0", "SLURM_JOB_NUM_NODES": "2"}, "through srun"),
        (SLURM | {"SLURM_STEP_NODELIST": "n[1-99999999999999999999]"}, "limit"),
        ({"VC_TASK_INDEX": "0"}, "`svc`"),
    ],
)
def test_what_is_missing_or_wrong_is_named(environment, words):
    with pytest.raises(InputError, match=words):
        place_in(environment)
