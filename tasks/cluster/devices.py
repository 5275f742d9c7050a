"""Getting a cluster's devices ready to measure: the settings for their workers, their locks and their health."""

import logging
import math
import time
from collections.abc import Sequence

from opledger.collectors.ascend.npu_health import card_findings
from opledger.collectors.launch.hosts import HostConnections, Slot
from opledger.collectors.launch.supervisor import WorkerSettings
from opledger.core.errors import OpledgerError
from opledger.core.finding import Finding
from opledger.core.stopping import StoppingRule
from opledger.tasks.cluster.survey import ProbedCluster

log = logging.getLogger(__name__)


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
    )


def occupy(
    connections: HostConnections, site: ProbedCluster, slots: Sequence[Slot], until: float = math.inf
) -> list[Finding]:
    """Locks the devices and makes sure that they are fit to measure on.

    Returns the warnings, and raises UnfitDevices for any error. The monotonic time `until` shortens the wait for the
    locks.
    """
    cluster = site.target.cluster
    connections.lock(slots, min(cluster.measure.device_wait, max(1, until - time.monotonic())), log.info)
    findings = (
        list(card_findings(connections, slots, cluster.tolerate_health)) if site.shape.stack.kind == "npu" else []
    )
    if errors := [f"{finding.place}: {finding.message}" for finding in findings if finding.severity == "error"]:
        raise UnfitDevices("\n".join(errors))
    return findings
