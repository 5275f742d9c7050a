"""A cluster's hosts: how each is reached, and at which address the others' ranks find it."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from ipaddress import ip_address
from socket import gethostname
from typing import Any

from opledger.collectors.jobs.leader import Member
from opledger.collectors.launch.hosts import Host
from opledger.core.finding import Finding
from opledger.core.method import bears_on_time
from opledger.tasks.config import ClusterConfig

# A host's answer to the probe: its kind of device, chip, driver, libraries, devices and so on.
Facts = Mapping[str, Any]


def hosts_of(target: ClusterConfig) -> list[Host]:
    """The nodes of the job that this process leads, or else the configured hosts, or else this machine."""
    cluster = target.cluster
    prefix = tuple(cluster.prefix or ())
    python = cluster.python or ("python3" if prefix or (cluster.hosts and target.nodes is None) else "")
    patience_s = cluster.measure.startup_timeout
    local = Host(target.name, python or sys.executable, prefix=prefix, env=cluster.env, connect_s=patience_s)
    if target.nodes is not None:
        return _nodes(local, target.nodes, python)
    ssh = (*cluster.ssh, "-o", "BatchMode=yes", "-o", "ConnectTimeout=15", "-T", "--")
    remote = [
        replace(local, name=host.name, ssh=(*ssh, host.name), address=host.address or host.name.rpartition("@")[2])
        for host in cluster.hosts
    ]
    return remote or [local]


def _nodes(local: Host, others: Sequence[Member], python: str) -> list[Host]:
    """Each node is at the address of its end of the link. One that came over loopback is on node 0's machine."""
    ends = [member.node.link.address for member in others if member.node.link]
    own = min(ends, key=_is_loopback, default="")
    hosts = [replace(local, name=f"node0@{gethostname()}", address=own)]
    for rank, member in enumerate(others, 1):
        name, address = f"node{rank}@{member.hostname}".rstrip("@"), member.address
        address = own if address and _is_loopback(address) else address
        hosts.append(replace(local, name=name, python=python or member.python, address=address, node=member.node.start))
    return hosts


def located(host: Host, answers: Mapping[Host, Facts]) -> Host:
    """The host with a numeric address and its interface, if what any host resolves its name to is one of its own.

    The others' opinion matters, since Debian maps a host's own name to 127.0.1.1. Loopback serves only if all hosts
    are one machine.
    """
    interfaces = answers[host]["interfaces"]
    meanings = [each for answer in answers.values() for each in answer["resolved"].get(host.address, ())]
    if outward := next((each for each in meanings if each in interfaces and not _is_loopback(each)), None):
        return replace(host, address=outward, interface=interfaces[outward])
    one_machine = len({answer["machine"] for answer in answers.values()}) == 1
    if one_machine and (inward := next(filter(_is_loopback, meanings), None)):
        return replace(host, address=inward, interface="lo")
    return host


def _is_loopback(address: str) -> bool:
    return ip_address(address).is_loopback


def host_doubts(answers: Mapping[Host, Facts], cluster: str) -> Iterator[Finding]:
    """The warnings about how several hosts fit together."""
    (first, facts), *others = answers.items()
    for host in (host for host in answers if others and not host.interface):
        message = f"no host resolves {host.address} to an outward address of this one; give its `address` in `hosts`"
        yield Finding("address", "warning", message, host.name)
    for host, answer in others:
        differing = {name for name, _ in facts["environment"].items() ^ answer["environment"].items()}
        if names := sorted(filter(bears_on_time, differing)):
            message = f"differs in {', '.join(names)} from {first.name}, whose values are recorded; set it in `env`"
            yield Finding("environment", "warning", message, host.name)
    machines: dict[str, list[str]] = defaultdict(list)
    for host, answer in answers.items():
        machines[answer["machine"]].append(host.name)
    for together in (names for names in machines.values() if names[1:]):
        message = f"{', '.join(together)} are one machine, so the collectives between them cross no real network"
        yield Finding("machine", "warning", message, cluster)
