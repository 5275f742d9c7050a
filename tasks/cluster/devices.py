"""Getting a cluster's devices ready to measure: the settings for their workers, their locks and their health."""

import logging
import math
import time
from collections.abc import Sequence

from opledger.collectors.ascend.npu_health import card_findings
from opledger.collectors.launch.hosts import HostConnections, Slot
from opledger.collectors.launch.pool import WorkerSettings
from opledger.collectors.nvidia.gpu_health import gpu_states
from opledger.core.errors import OpledgerError
from opledger.core.finding import Finding
from opledger.core.stopping import StoppingRule
from opledger.tasks.cluster.survey import ProbedCluster

log = logging.getLogger(__name__)

# Seconds for which a driver may go on listing a worker that has just ended.
_RELEASE_S = 5.0


class UnfitDevices(OpledgerError):
    """A card is busy or unhealthy, so nothing measured on the cluster could be trusted."""


def worker_settings(site: ProbedCluster, plugins: Sequence[str] = ()) -> WorkerSettings:
    measure, kind = site.target.cluster.measure, site.shape.stack.kind
    profiled = measure.profiles(kind)
    if profiled and kind != "npu":
        raise site.target.error(
            ["measure", "mode"], f"`kernel` needs an Ascend profiler, and this is {kind}; use `event`"
        )
    if profiled and measure.profiler == "msprof" and not site.facts["msprof"]:
        raise UnfitDevices(
            f"{site.target.name}: msprof is not on PATH; source the toolkit's set_env.sh, or see `opledger doctor`"
        )
    return WorkerSettings(
        kind=kind,
        cache=measure.cache,
        rule=StoppingRule(precision=measure.precision, max_seconds=measure.max_sampling_time),
        profiler=measure.profiler if profiled else None,
        profiled_calls=measure.profiled_calls,
        plugins=tuple(plugins),
        startup_timeout_s=measure.startup_timeout,
        case_timeout_s=measure.case_timeout,
        export_timeout_s=measure.export_timeout,
        launching=site.target.launching(kind),
        environment=site.facts.get("environment", {}),
    )


def occupy(
    connections: HostConnections, site: ProbedCluster, slots: Sequence[Slot], until: float = math.inf
) -> list[Finding]:
    """Locks the devices and makes sure that they are fit to measure on.

    Returns the warnings, and raises UnfitDevices for any error. The monotonic time `until` shortens the wait for the
    locks.
    """
    connections.lock(slots, min(site.target.cluster.measure.device_wait, max(1, until - time.monotonic())), log.info)
    findings, _ = device_states(connections, site, slots)
    if errors := [f"{finding.place}: {finding.message}" for finding in findings if finding.severity == "error"]:
        raise UnfitDevices("\n".join(errors))
    return findings


def device_states(
    connections: HostConnections, site: ProbedCluster, slots: Sequence[Slot]
) -> tuple[list[Finding], dict[str, int]]:
    """The findings about the devices' health and other users, and the clocks in MHz of those that tell theirs."""
    if site.shape.stack.kind == "npu":
        return list(card_findings(connections, slots, site.target.cluster.tolerate_health)), {}
    if site.shape.stack.kind == "cuda":
        states = gpu_states(connections, slots)
        return states.findings, states.clocks_mhz
    return [], {}


def states_afterwards(
    connections: HostConnections, site: ProbedCluster, slots: Sequence[Slot]
) -> tuple[list[Finding], dict[str, int]]:
    """The same once the workers have ended. An error then means that a device's times cannot be trusted."""
    findings, clocks = device_states(connections, site, slots)
    if any(finding.severity == "error" for finding in findings):
        time.sleep(_RELEASE_S)
        findings, _ = device_states(connections, site, slots)
    return findings, clocks
