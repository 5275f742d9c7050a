"""A node's place in a scheduler's job, from the variables that the scheduler sets."""

import re
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from opledger.core.errors import InputError

# Node 0 listens here unless MASTER_PORT is set. Slurm's jobs may share a node, so they add their id modulo 2,000.
_PORT, _SLURM_PORTS = 29617, 2000
_MOST_NODES = 4096


@dataclass(frozen=True)
class Place:
    """This is node `rank` of `size`, and node 0 listens at `master` and `port`.

    `names` are the nodes' host names, if the scheduler tells them. `spare` marks a second task on a node, which has
    nothing to do.
    """

    rank: int
    size: int
    master: str
    port: int
    names: tuple[str, ...] = ()
    spare: bool = False


def place_in(environment: Mapping[str, str]) -> Place:
    variables = _Variables({name: value.strip() for name, value in environment.items() if value.strip()})
    if "TORCHELASTIC_RUN_ID" in variables:
        raise InputError("torchrun starts a process for each device; start `--join` once on each node, without it")
    port, spare, names = _PORT, False, list[str]()
    if not (unset := [name for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR") if name not in variables]):
        rank, size = variables.number("RANK"), variables.number("WORLD_SIZE")
    elif "SLURM_NODEID" in variables:
        rank, size, names = _slurm(variables)
        port += variables.number("SLURM_JOB_ID", 0) % _SLURM_PORTS
        spare = variables.number("SLURM_LOCALID", 0) > 0
    elif "VC_TASK_INDEX" in variables:
        rank, size, names = _volcano(variables)
    elif "JOB_COMPLETION_INDEX" in variables:
        rank, size = variables.number("JOB_COMPLETION_INDEX"), variables.number("WORLD_SIZE")
    else:
        raise InputError(
            "--join finds no job of Slurm, Kubernetes, Volcano or ModelArts here; "
            f"under another scheduler, set {' and '.join(unset)}"
        )
    if not rank < size <= _MOST_NODES:
        raise InputError(f"this would be node {rank} of {size}; nodes count from 0, and the limit is {_MOST_NODES}")
    if not 0 < (port := variables.number("MASTER_PORT", port)) < 2**16:
        raise InputError(f"MASTER_PORT is {port}, and must be from 1 to 65535")
    if not (master := variables.get("MASTER_ADDR") or next(iter(names), "")) and size > 1:
        raise InputError("nothing names the job's first node; set MASTER_ADDR to its address")
    return Place(rank, size, master.strip("[]"), port, tuple(names), spare)


class _Variables(dict[str, str]):
    def number(self, name: str, default: int | None = None) -> int:
        if name not in self and default is not None:
            return default
        if not re.fullmatch(r"[0-9]{1,18}", self.get(name, "")):
            raise InputError(f"--join needs a whole number in {name}, which is {self.get(name, 'not set')}")
        return int(self[name])


def _slurm(variables: _Variables) -> tuple[int, int, list[str]]:
    # A batch script has SLURM_NODEID too, but runs on the first node alone.
    if "SLURM_STEP_NUM_NODES" not in variables and variables.number("SLURM_JOB_NUM_NODES", 1) > 1:
        raise InputError("this Slurm job has several nodes; start `--join` through srun, so that each runs it")
    names = slurm_hosts(variables.get("SLURM_STEP_NODELIST", ""))
    return variables.number("SLURM_NODEID"), variables.number("SLURM_STEP_NUM_NODES", 1), names


def slurm_hosts(text: str) -> list[str]:
    """The names in a compressed list such as `login,rack[1-2]-n[08-10,12]`."""
    pending, names = re.findall(r"(?:[^,\[]|\[[^\]]*\])+", text)[::-1], []
    while pending:
        if not (found := re.search(r"\[(\d+)(?:-(\d+))?(?:,([^\]]*))?\]", name := pending.pop())):
            names.append(name)
            continue
        (first, last, rest), before, after = found.groups(), name[: found.start()], name[found.end() :]
        numbers = range(int(first), int(last or first) + 1)
        if len(names) + len(pending) + numbers.stop - numbers.start > _MOST_NODES:
            raise InputError(f"SLURM_STEP_NODELIST has more than the limit of {_MOST_NODES} nodes")
        pending += [f"{before}[{rest}]{after}"] if rest else []
        pending += (f"{before}{number:0{len(first)}}{after}" for number in reversed(numbers))
    return names


def _volcano(variables: _Variables) -> tuple[int, int, list[str]]:
    """A Volcano job has one or more tasks, each with its own indices. ModelArts runs one, which is called worker."""
    index = variables.number("VC_TASK_INDEX")
    listed = (re.fullmatch(r"VC_(.+)_HOSTS", name) for name in sorted(variables))
    tasks = {found[1]: variables[found[0]].replace(" ", "").split(",") for found in listed if found}
    if not tasks:
        raise InputError("this Volcano job does not list its hosts; give it the plugins `svc` and `env`")
    if "MA_NUM_HOSTS" in variables:
        return index, variables.number("MA_NUM_HOSTS"), tasks.get("WORKER", [])
    names = [name for hosts in tasks.values() for name in hosts]
    size = sum(variables.number(f"VC_{task}_NUM", len(hosts)) for task, hosts in tasks.items())
    return index if len(tasks) == 1 else _own_position(names), size, names


def _own_position(names: Sequence[str]) -> int:
    pods, own = [name.partition(".")[0] for name in names], socket.gethostname().partition(".")[0]
    if own not in pods:
        raise InputError(f"this Volcano job has several tasks, and none of them lists {own}; give it only one task")
    return pods.index(own)
