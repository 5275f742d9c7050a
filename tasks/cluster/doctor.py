"""Examining a cluster without measuring on it."""

from collections.abc import Iterator
from typing import Any

from opledger.collectors.ascend.npu_health import card_findings
from opledger.collectors.launch.hosts import HostConnections, HostError, last_words
from opledger.core.finding import Finding
from opledger.tasks.cluster.survey import ProbedCluster, StackMismatch, survey
from opledger.tasks.config import ClusterConfig

_ASCEND_PARTS = ("cann", "torch_npu", "vllm-ascend")


def examine(target: ClusterConfig) -> tuple[dict[str, Any], list[Finding]]:
    """Probes a cluster. Returns the facts that `opledger doctor` prints, and the findings about it."""
    try:
        site = survey(target)
    except StackMismatch as error:
        return {"cluster": target.name}, [Finding("stack", "error", str(error), target.name)]
    except HostError as error:
        remedy = "check the cluster's `hosts`, `python` and `prefix`; on Ascend, CANN's set_env.sh must be sourced"
        return {"cluster": target.name}, [Finding("host", "error", f"{error}; {remedy}", target.name)]
    facts = {
        "cluster": target.name,
        "stack": str(site.shape.stack),
        "chip": site.facts["chip"],
        "devices": len(site.slots),
        "grid": list(site.shape.grid),
        "driver": site.facts["driver"] or "unknown",
        **site.facts["libraries"],
        **{part: site.facts["libraries"].get(part, "not installed") for part in _ASCEND_PARTS},
        "msprof": site.facts["msprof"] or "not on PATH",
    }
    if site.shape.stack.kind != "npu":
        message = (
            "no NPU is in use; for one, set `python` to an interpreter with torch_npu and source CANN's set_env.sh"
        )
        return facts, [*site.findings, Finding("npu", "info", message, target.name)]
    findings = [*site.findings, *_ascend_findings(site)]
    for name, check, good in (("health", "npu-health", "OK"), ("other users", "npu-busy", "none")):
        facts[name] = "see below" if any(each.check in (check, "npu-smi", "lock") for each in findings) else good
    return facts, findings


def _ascend_findings(site: ProbedCluster) -> Iterator[Finding]:
    cluster, slots = site.target.cluster, [slot for slot in site.slots.values() if slot.host not in site.lost]
    hosts = list({slot.host: None for slot in slots})
    if "vllm-ascend" not in site.facts["libraries"]:
        yield Finding(
            "vllm-ascend",
            "warning",
            "not installed, so its own kernels are skipped; use vLLM's interpreter",
            site.target.name,
        )
    with HostConnections(hosts) as connections:
        needed = cluster.measure.mode != "event" and cluster.measure.profiler == "msprof"
        for ending in connections.call(hosts, 60, ["msprof", "--help"]):
            if ending["code"]:
                cause = last_words(ending["code"], ending["log"])
                message = (
                    f"msprof does not run ({cause}); source CANN's set_env.sh, or set `measure.profiler: torch_npu`"
                )
                yield Finding("msprof", "error" if needed else "warning", message, ending["host"].name)
        try:
            connections.lock(slots, 2, lambda _: None)
        except HostError:
            yield Finding(
                "lock", "warning", "another opledger run has the cards; ask again when it ends", site.target.name
            )
        else:
            yield from card_findings(connections, slots, cluster.tolerate_health)
