"""Probing a cluster's hosts for their stack, their devices, and those devices' ranks on the grid."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from opledger.collectors.ascend.npu_health import physical_ids
from opledger.collectors.launch.channel import last_words
from opledger.collectors.launch.environment import EXPANSION_MODE
from opledger.collectors.launch.hosts import Event, Host, HostConnections, HostError, Slot
from opledger.core.finding import Finding
from opledger.core.hardware import Peak, declared_peak, expansion_mode, grid_conflict, grid_of, hardware_named
from opledger.core.measurement import Provenance
from opledger.core.stack import Stack
from opledger.core.topology import ClusterShape
from opledger.tasks.cluster.hosts import Facts, host_doubts, hosts_of, located
from opledger.tasks.cluster.stacks import agreed_stack, stack_doubts
from opledger.tasks.config import ClusterConfig


@dataclass
class ProbedCluster:
    """A cluster as its hosts described it.

    `slots` maps each rank to its device. `answers` has the facts of each host that answered. `lost` maps each host
    that cannot be used to the reason. `doubts` are the warnings about how the hosts fit together.
    """

    target: ClusterConfig
    shape: ClusterShape
    slots: dict[int, Slot]
    answers: Mapping[Host, Facts]
    lost: dict[Host, str] = field(default_factory=dict)
    doubts: list[Finding] = field(default_factory=list)

    @property
    def facts(self) -> Facts:
        """The first host's answer, which stands for the cluster."""
        return next(iter(self.answers.values()))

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
        return [*findings, *stack_doubts(self.target, self.shape.stack, self.facts), *self.doubts]

    def operator_slots(self) -> list[Slot]:
        """The devices over which single-device cases are spread."""
        slots = [slot for slot in self.slots.values() if slot.host not in self.lost] or list(self.slots.values())
        if self.shape.stack.kind == "cpu" and not self.target.cluster.devices:
            # Cores share a cache and memory, so unless told otherwise only one of each host works at a time.
            return list({slot.host: slot for slot in slots}.values())
        return slots


def survey(target: ClusterConfig) -> ProbedCluster:
    """Probes every host of a cluster, and checks that they all have the same stack.

    A host that does not answer is assumed to be like the others and is listed as lost. Raises HostError if none
    answers.
    """
    cluster = target.cluster
    hosts, answers, lost = _probe(target)
    stack, facts = agreed_stack(target, answers), next(iter(answers.values()))
    doubts = list(host_doubts(answers, target.name))
    if mode := expansion_mode(stack):
        facts["environment"] = {EXPANSION_MODE: mode} | facts["environment"]
    count = min(len(answer["devices"]) for answer in answers.values())
    indices = cluster.devices or list(range(min(count, 2) if stack.kind == "cpu" and not cluster.grid else count))
    if cluster.grid and not cluster.devices and stack.kind == "cpu":
        indices = indices[: max(1, math.prod(cluster.grid) // len(hosts))]
    if max(indices) >= count:
        raise target.error(["devices"], f"has {max(indices)}, but torch sees only {count} {stack.kind} devices")
    devices = [[answers.get(host, facts)["devices"][index] for index in indices] for host in hosts]
    slots = [
        Slot(host, index, stack.kind + name, answers.get(host, {}).get("machine", ""))
        for host, names in zip(hosts, devices, strict=True)
        for index, name in zip(indices, names, strict=True)
    ]
    grid, ranks = _place(target, stack, [list(map(int, own)) if stack.kind == "npu" else indices for own in devices])
    memory = min(answer["memory_bytes"] for answer in answers.values())
    shape = ClusterShape(stack, grid, frozenset(ranks), memory, len(indices) if stack.kind == "cpu" else 1)
    return ProbedCluster(target, shape, dict(zip(ranks, slots, strict=True)), answers, lost, doubts)


def _probe(target: ClusterConfig) -> tuple[list[Host], dict[Host, dict[str, Any]], dict[Host, str]]:
    """All hosts with their true addresses, the answers of those that gave one, and why the others gave none."""
    hosts, cluster = hosts_of(target), target.cluster
    kind = Stack.parse(cluster.stack).kind if cluster.stack and cluster.device == "auto" else cluster.device
    names = [host.address for host in hosts if host.address]
    job = {"task": "probe", "kind": kind, "engine": cluster.engine or "", "names": names}
    with HostConnections(hosts) as connections:
        endings = connections.call(hosts, cluster.measure.startup_timeout, job=job)
        lost = {ending["host"]: _why_no_answer(connections, ending) for ending in endings if "answer" not in ending}
        answers = {ending["host"]: ending["answer"] for ending in endings if "answer" in ending}
        # A container numbers its NPUs from 0, whichever it was given. Ranks and locks need the host's own numbers.
        with_npus = [host for host, answer in answers.items() if answer["kind"] == "npu"]
        for host, ids in physical_ids(connections, with_npus).items():
            logical = list(map(int, answers[host]["devices"]))
            answers[host]["devices"] = [str(ids[at] if max(logical) < len(ids) else at) for at in logical]
    if not answers:
        raise HostError("; ".join(lost.values()))
    found = {host: located(host, answers) for host in answers}
    return [found.get(host, host) for host in hosts], {found[host]: answers[host] for host in answers}, lost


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
    if cluster.devices and cluster.grid and not cluster.hosts:
        hosts = math.prod(cluster.grid) // len(cluster.devices)
    per_host = math.prod(cluster.grid) // hosts if cluster.grid else known.devices_per_host if known else 2
    grid, ranks = _place(target, stack, [cluster.devices or list(range(per_host))] * hosts)
    return ClusterShape(stack, grid, frozenset(ranks))


def _place(target: ClusterConfig, stack: Stack, devices: list[list[int]]) -> tuple[tuple[int, ...], list[int]]:
    """Lays each host's devices out on a grid. Returns the grid and each device's rank, host by host."""
    hosts, count = len(devices), len(devices[0])
    target.check_grid(count, hosts)
    known, configured = hardware_named(stack.device), target.cluster.grid
    if known is None:
        grid = configured or [size for size in (hosts, count) if size > 1] or [1]
        return grid_of(stack.device, grid), list(range(hosts * count))
    if conflict := grid_conflict(stack.device, configured):
        raise target.error(["grid"], f"{conflict}; remove `grid`")
    size = known.devices_per_host
    if hosts * size > math.prod(known.grid):
        limit = math.prod(known.grid) // size
        raise target.error(["hosts"], f"the simulator's {stack.device} has at most {limit} hosts; list only so many")
    # A larger host is several groups, such as an A2 with twice eight cards. No tier has the link between them.
    if any(min(own) // size != max(own) // size for own in devices):
        raise target.error(
            ["devices"],
            f"the simulator's {stack.device} has {size} devices on a host, and no tier for the link to a second group; "
            f"list `devices` from one group, 0 to {size - 1} or {size} to {2 * size - 1}",
        )
    # On known hardware a device's own number says which card and board it is on.
    return known.grid, [host * size + device % size for host, own in enumerate(devices) for device in own]
