"""Probing a cluster's hosts for their stack, their devices, and those devices' ranks on the grid."""

import math
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from opledger.collectors.launch.hosts import Event, Host, HostConnections, HostError, Slot, last_words
from opledger.collectors.operators.engine import TESTED_RELEASES
from opledger.core.errors import OpledgerError
from opledger.core.finding import Finding
from opledger.core.hardware import Peak, declared_peak, grid_conflict, grid_of, hardware_named, names_for_chip
from opledger.core.measurement import Provenance
from opledger.core.stack import Stack
from opledger.tasks.config import ClusterConfig

# A host's answer to the probe: its kind of device, chip, driver, libraries, devices and so on.
Facts = Mapping[str, Any]

# The share of a device's memory that one case may take.
_USABLE_MEMORY = 0.8


@dataclass(frozen=True)
class ClusterShape:
    """What planning needs to know about a cluster.

    `ranks` are the positions on `grid` for which the cluster has a device. `memory_bytes` is one device's memory,
    except that CPU ranks share their host's, `ranks_sharing_memory` at a time.
    """

    stack: Stack
    grid: tuple[int, ...]
    ranks: frozenset[int]
    memory_bytes: float = math.inf
    ranks_sharing_memory: int = 1

    def usable_bytes(self, group_size: int) -> float:
        """The memory that each rank of a group may take."""
        return _USABLE_MEMORY * self.memory_bytes / min(group_size, self.ranks_sharing_memory)


@dataclass
class ProbedCluster:
    """A cluster as its hosts described it.

    `slots` maps each rank to its device. `facts` come from the first host that answered. `lost` maps each host that
    cannot be used to the reason.
    """

    target: ClusterConfig
    shape: ClusterShape
    slots: dict[int, Slot]
    facts: Facts
    lost: dict[Host, str] = field(default_factory=dict)

    @property
    def provenance(self) -> Provenance:
        facts = self.facts
        return Provenance(facts["chip"], facts["driver"], facts["libraries"], facts["environment"], self.shape.grid)

    @property
    def peak(self) -> Peak | None:
        return self.target.peak or declared_peak(self.shape.stack.device)

    @property
    def findings(self) -> list[Finding]:
        findings = [Finding("host", "error", cause, self.target.name) for cause in self.lost.values()]
        named, chip = self.shape.stack.device, self.facts["chip"]
        if self.target.cluster.engine and not _is_tested(detected := detected_stack(self.facts)):
            message = f"opledger has not been run with vLLM {detected.versions['vllm']}; `validate --model` tests it"
            findings.append(Finding("engine", "warning", message, self.target.name))
        if self.shape.stack.framework == "vllm" and not self.target.cluster.engine:
            message = "the stack is named for vLLM, but the times are not those of its kernels; give --engine vllm"
            findings.append(Finding("engine", "warning", message, self.target.name))
        if named not in (detected_stack(self.facts).device, *names_for_chip(chip)):
            message = f"times are filed under the configured name {named}, and the device calls itself {chip}"
            findings.append(Finding("stack", "warning", message, self.target.name))
        return findings

    def operator_slots(self) -> list[Slot]:
        """The devices over which single-device cases are spread."""
        slots = [slot for slot in self.slots.values() if slot.host not in self.lost] or list(self.slots.values())
        if self.shape.stack.kind == "cpu" and not self.target.cluster.devices:
            # Cores share a cache and memory, so unless told otherwise only one of each host works at a time.
            return list({slot.host: slot for slot in slots}.values())
        return slots


def hosts_of(target: ClusterConfig) -> list[Host]:
    cluster = target.cluster
    prefix = tuple(cluster.prefix or ())
    python = cluster.python or ("python3" if cluster.hosts or prefix else sys.executable)
    ssh = (*cluster.ssh, "-o", "BatchMode=yes", "-o", "ConnectTimeout=15", "-T", "--")
    remote = [
        Host(host.name, python, (*ssh, host.name), prefix, host.address or host.name.rpartition("@")[2], cluster.env)
        for host in cluster.hosts
    ]
    return remote or [Host(target.name, python, prefix=prefix, env=cluster.env)]


def survey(target: ClusterConfig) -> ProbedCluster:
    """Probes every host of a cluster, and checks that they all have the same stack.

    A host that does not answer is assumed to be like the others and is listed as lost. Raises HostError if none
    answers.
    """
    hosts, cluster = hosts_of(target), target.cluster
    named = Stack.parse(cluster.stack) if cluster.stack else None
    job = {"task": "probe", "kind": named.kind if named and cluster.device == "auto" else cluster.device}
    job["engine"] = cluster.engine or ""
    with HostConnections(hosts) as connections:
        endings = connections.call(hosts, cluster.measure.startup_timeout, job=job)
        lost = {ending["host"]: _why_no_answer(connections, ending) for ending in endings if "answer" not in ending}
    answers = {ending["host"]: ending["answer"] for ending in endings if "answer" in ending}
    if not answers:
        raise HostError("; ".join(lost.values()))
    facts = next(iter(answers.values()))
    stack = detected_stack(facts)
    for host, answer in answers.items():
        if detected_stack(answer) != stack or answer.get("mixed"):
            raise StackMismatch(
                f"{target.name} mixes {stack} with {detected_stack(answer)} on {host.name}; split it into clusters"
            )
    if named:
        _check_configured_stack(named, stack, facts, target.name)
    elif cluster.engine and not _is_tested(stack):
        raise StackMismatch(
            f"{target.name} has vLLM {stack.versions['vllm']}, and opledger has been run only with "
            f"{' and '.join(TESTED_RELEASES)}; to try it anyway, name its stack: --stack {stack}"
        )
    stack = named or stack
    count = min(len(answer["devices"]) for answer in answers.values())
    indices = cluster.devices or list(range(min(count, 2) if stack.kind == "cpu" and not cluster.grid else count))
    if cluster.grid and not cluster.devices and stack.kind == "cpu":
        indices = indices[: max(1, math.prod(cluster.grid) // len(hosts))]
    if max(indices) >= count:
        raise target.error(["devices"], f"has {max(indices)}, but torch sees only {count} {stack.kind} devices")
    slots = [
        Slot(host, index, stack.kind + answers.get(host, facts)["devices"][index])
        for host in hosts
        for index in indices
    ]
    physical = [int(facts["devices"][index]) for index in indices] if stack.kind == "npu" else indices
    grid, ranks = _place(target, stack, len(hosts), physical)
    memory = min(answer["memory_bytes"] for answer in answers.values())
    shape = ClusterShape(stack, grid, frozenset(ranks), memory, len(indices) if stack.kind == "cpu" else 1)
    return ProbedCluster(target, shape, dict(zip(ranks, slots, strict=True)), facts, lost)


def _why_no_answer(connections: HostConnections, ending: Event) -> str:
    host, words = ending["host"], last_words(ending["code"], ending["log"])
    if "No module named 'vllm'" in words:
        words = "vLLM is not installed there; set the cluster's `python` to the interpreter that serves with it"
    return connections.lost(host) or f"{host.name} cannot run the worker with {host.python}: {words}"


def assumed_shape(target: ClusterConfig) -> ClusterShape:
    """The shape to plan for without probing: the configured devices, or else the simulator's whole grid."""
    cluster = target.cluster
    stack, hosts = Stack.parse(cluster.stack or ""), len(cluster.hosts) or 1
    known = hardware_named(stack.device)
    if not (cluster.hosts or cluster.devices or cluster.grid):
        whole = grid_of(stack.device)
        return ClusterShape(stack, whole, frozenset(range(math.prod(whole))))
    per_host = math.prod(cluster.grid) // hosts if cluster.grid else known.devices_per_host if known else 2
    grid, ranks = _place(target, stack, hosts, cluster.devices or list(range(per_host)))
    return ClusterShape(stack, grid, frozenset(ranks))


def _place(target: ClusterConfig, stack: Stack, hosts: int, devices: list[int]) -> tuple[tuple[int, ...], list[int]]:
    """Lays the devices out on a grid. Returns the grid and each device's rank, host by host."""
    target.check_grid(len(devices))
    known, configured = hardware_named(stack.device), target.cluster.grid
    if known is None:
        grid = configured or [size for size in (hosts, len(devices)) if size > 1] or [1]
        return grid_of(stack.device, grid), list(range(hosts * len(devices)))
    if conflict := grid_conflict(stack.device, configured):
        raise target.error(["grid"], f"{conflict}; remove `grid`")
    # On known hardware a device's own number says which card and board it is on.
    ranks = [host * known.devices_per_host + device for host in range(hosts) for device in devices]
    if max(devices) >= known.devices_per_host or max(ranks) >= math.prod(known.grid):
        limit = (
            f"{math.prod(known.grid) // known.devices_per_host} hosts with devices 0 to {known.devices_per_host - 1}"
        )
        raise target.error(["devices"], f"the simulator's {stack.device} has at most {limit}; list only those")
    return known.grid, ranks


class StackMismatch(OpledgerError):
    """The hosts do not have the stack that their numbers would be filed under."""


def detected_stack(facts: Facts) -> Stack:
    libraries = facts["libraries"]
    chip = re.sub(r"[^A-Za-z0-9]+", "_", re.sub(r"\((R|TM)\)|\bCPU\b|@.*", "", facts["chip"])).strip("_")
    version = f"torch{_release(libraries['torch'], 3)}"
    if facts["kind"] != "npu":
        if engine := facts.get("engine"):
            version = f"{engine}{_release(libraries[engine], 3)}_{version}"
        if facts["kind"] == "cpu":
            return Stack(f"CPU_{chip}", engine or "pytorch", version)
        return Stack(chip, engine or "pytorch", f"{version}_cuda{libraries['cuda']}")
    if not libraries["cann"]:
        raise StackMismatch(
            "CANN's version cannot be read; source the toolkit's set_env.sh through the cluster's `prefix`"
        )
    device = next(iter(names_for_chip(facts["chip"])), chip)
    version += f"_cann{_release(libraries['cann'], 2)}"
    if "vllm-ascend" not in libraries:
        return Stack(device, "torch_npu", version)
    return Stack(device, "vllm_ascend", f"vllm{_release(libraries['vllm-ascend'], 3)}_{version}")


def _is_tested(stack: Stack) -> bool:
    return _release(stack.versions.get("vllm", ""), 2) in TESTED_RELEASES


def _release(version: str, parts: int) -> str:
    return ".".join(re.findall(r"\d+", version)[:parts])


def _check_configured_stack(named: Stack, detected: Stack, facts: Facts, cluster: str) -> None:
    """Raises StackMismatch unless the configured stack name describes what the probe found.

    The name may give fewer digits of a version, leave a component out, or use another name for the same chip.
    """
    libraries = facts["libraries"] | {
        "vllm": facts["libraries"].get("vllm-ascend") or facts["libraries"].get("vllm", "")
    }
    aliases = names_for_chip(facts["chip"])
    # Any device name is accepted for a CPU, which a virtual machine may name only vaguely, and for an unknown NPU.
    unlisted_chip = facts["kind"] == "npu" and not aliases
    same_device = named.device in (detected.device, *aliases) or facts["kind"] == "cpu" or unlisted_chip
    faults = [] if named.kind == facts["kind"] and same_device else [f"the device is {facts['chip']}"]
    if "vllm" in named.framework and "vllm" not in named.versions and not libraries["vllm"]:
        faults.append("vllm is not installed")
    if facts.get("engine", "") not in named.framework:
        faults.append(f"a stack that is measured through {facts['engine']} must be named for it")
    for component, version in named.versions.items():
        found = libraries.get(component, "")
        checked = component in ("torch", "vllm", "cann", "cuda", "nccl")
        if checked and not re.match(re.escape(version) + r"(?!\d)", found, re.IGNORECASE):
            faults.append(f"{component} is {found or 'not installed'}")
    if faults:
        raise StackMismatch(
            f"{cluster} is configured as {named}, but {' and '.join(faults)}; correct `python`, or name it {detected}"
        )
