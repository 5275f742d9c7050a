"""Handing a job to a scheduler, asking after it, and cancelling it.

Each job carries a tag, which is the same for all jobs of one cluster and store. Only jobs with that tag are cancelled.
"""

import copy
import json
import os
import secrets
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import yaml

from opledger.collectors.jobs.link import SECRET
from opledger.collectors.launch.channel import last_words
from opledger.collectors.launch.hosts import HostError
from opledger.core.errors import InputError

_ANSWER_S = 120
# The states in which a job will not run again. Slurm puts a preempted job that may be requeued back to PENDING.
_SLURM_ENDINGS = ("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "TIMEOUT")
_SLURM_FILTERS = ("SQUEUE_", "SCANCEL_")
_KUBERNETES_ENDINGS = ("Complete", "Failed", "Completed", "Aborted", "Terminated")
_LABEL = "opledger-night"


class Scheduler(Protocol):
    """Each method raises HostError if the scheduler refuses or does not answer."""

    def submit(self, arguments: Sequence[str]) -> str:
        """Submits the job, with `arguments` added to its command. Returns what to call it in a message."""

    def ending(self) -> str:
        """How the job ended, or an empty string while it waits or runs."""

    def cancel(self) -> None:
        """Removes every job that has the tag, and does nothing if there is none."""


class Slurm:
    """Submits a batch script, which passes its arguments on to `opledger run --join`."""

    def __init__(self, script: Path, tag: str) -> None:
        if '"$@"' not in script.read_text(errors="replace"):
            raise InputError(f'{script} must pass its arguments on, as in `srun opledger run --join "$@"`')
        self._script, self._name, self._id = script, f"opledger-{tag}", ""
        # The option that names the job's cluster, if the script sent it to another than the local one.
        self._cluster: list[str] = []

    def submit(self, arguments: Sequence[str]) -> str:
        # The job's nodes may not reach this worker's Prefect server, and are no part of its flow run.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
        environment[SECRET] = secrets.token_urlsafe(32)
        command = ["sbatch", "--parsable", f"--job-name={self._name}", str(self._script), *arguments]
        self._id, _, cluster = _output(command, env=environment, cwd=self._script.parent).strip().partition(";")
        self._cluster = [f"--clusters={cluster}"] if cluster else []
        return f"Slurm job {self._id}"

    def ending(self) -> str:
        # Asked by its id, squeue would fail once Slurm has forgotten the job.
        listed = self._by_name("squeue", "--all", "--noheader", "--states=all", "--format=%i %T")
        state = dict(line.split()[:2] for line in listed.splitlines() if line.strip()).get(self._id, "ENDED")
        return state.lower() if state in (*_SLURM_ENDINGS, "PREEMPTED", "ENDED") else ""

    def cancel(self) -> None:
        self._by_name("scancel", f"--user={os.getuid()}")

    def _by_name(self, *command: str) -> str:
        """Runs a command on the tag's jobs, without the user's default filters, which could hide them."""
        environment = {name: value for name, value in os.environ.items() if not name.startswith(_SLURM_FILTERS)}
        return _output([*command, f"--name={self._name}", *self._cluster], env=environment)


class Kubernetes:
    """Creates the objects of a manifest: one Job, of Kubernetes or of Volcano, and what it needs, such as a Service."""

    def __init__(self, manifest: Path, tag: str) -> None:
        try:
            self._objects: list[Any] = list(filter(None, yaml.safe_load_all(manifest.read_bytes())))
            (self._job,) = (each for each in self._objects if each["kind"] == "Job")
            for each in self._objects:
                each["metadata"]["labels"] = (each["metadata"].get("labels") or {}) | {_LABEL: tag}
            self._name, joining = self._job["metadata"]["name"], list(_joining_containers(self._job))
            self._resources = [_resource(each) for each in self._objects]
        except (yaml.YAMLError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{manifest} is not a manifest with exactly one named Job ({error})") from None
        if not joining:
            raise InputError(f"{manifest} has no container with `--join` as a word of its `command` or `args`")
        self._tag = tag

    def submit(self, arguments: Sequence[str]) -> str:
        objects = copy.deepcopy(self._objects)
        for container in _joining_containers(objects[self._objects.index(self._job)]):
            # Kubernetes would expand $(NAME) in an argument.
            container["args"] = [*(container.get("args") or ()), *(each.replace("$", "$$") for each in arguments)]
        _output(["kubectl", "create", "--filename=-"], input=yaml.safe_dump_all(objects))
        return f"the job {self._name}"

    def ending(self) -> str:
        found = _output(["kubectl", "get", *_resource(self._job), self._name, "--ignore-not-found", "--output=json"])
        if not found.strip():
            return "deleted"
        status = json.loads(found).get("status") or {}
        states = [each.get("type") for each in status.get("conditions") or () if each.get("status") == "True"]
        states.append((status.get("state") or {}).get("phase"))
        return next((str(state).lower() for state in states if state in _KUBERNETES_ENDINGS), "")

    def cancel(self) -> None:
        for resource in dict.fromkeys(self._resources):
            _output(["kubectl", "delete", *resource, f"--selector={_LABEL}={self._tag}", "--cascade=foreground"])


def _resource(item: Mapping[str, Any]) -> tuple[str, ...]:
    """kubectl's words for an object's type and namespace. The group tells Volcano's Job from that of Kubernetes."""
    group, _, version = item["apiVersion"].rpartition("/")
    kind = f"{item['kind']}.{version}.{group}" if group else item["kind"]
    return (kind, f"--namespace={namespace}") if (namespace := item["metadata"].get("namespace")) else (kind,)


def _joining_containers(job: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    for task in job["spec"].get("tasks") or [job["spec"]]:
        for container in task["template"]["spec"]["containers"]:
            if "--join" in (*(container.get("command") or ()), *(container.get("args") or ())):
                yield container


def _output(command: Sequence[str], **options: Any) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_ANSWER_S, **options)
    except FileNotFoundError:
        raise InputError(f"{command[0]} is not on this worker's PATH") from None
    except subprocess.TimeoutExpired:
        raise HostError(f"{command[0]} did not answer within {_ANSWER_S} s") from None
    if done.returncode:
        raise HostError(f"{command[0]} failed: {last_words(done.returncode, done.stderr)}")
    return str(done.stdout)
