"""Examining a cluster without measuring on it."""

from collections.abc import Iterator
from typing import Any

from opledger.collectors.launch.channel import last_words
from opledger.collectors.launch.hosts import HostConnections, HostError
from opledger.core.finding import Finding
from opledger.tasks.cluster.devices import device_states
from opledger.tasks.cluster.stacks import StackMismatch
from opledger.tasks.cluster.survey import ProbedCluster, survey
from opledger.tasks.config import ClusterConfig

_ASCEND_PARTS = ("cann", "torch_npu", "vllm-ascend")


def examine(target: ClusterConfig) -> tuple[dict[str, Any], list[Finding], ProbedCluster | None]:
    """Probes a cluster. Returns the facts for `opledger doctor`, the findings, and the cluster if it answered."""
    try:
        site = survey(target)
    except StackMismatch as error:
        return {"cluster": target.name}, [Finding("stack", "error", str(error), target.name)], None
    except HostError as error:
        remedy = "check the cluster's `hosts`, `python` and `prefix`; on Ascend, CANN's set_env.sh must be sourced"
        return {"cluster": target.name}, [Finding("host", "error", f"{error}; {remedy}", target.name)], None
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
        cards = _card_findings(site) if site.shape.stack.kind == "cuda" else ()
        return facts, [*site.findings, *cards, Finding("npu", "info", message, target.name)], site
    findings = [*site.findings, *_ascend_findings(site), *_card_findings(site)]
    for name, check, good in (("health", "npu-health", "OK"), ("other users", "npu-busy", "none")):
        facts[name] = "see below" if any(each.check in (check, "npu-smi", "lock") for each in findings) else good
    return facts, findings, site


def _ascend_findings(site: ProbedCluster) -> Iterator[Finding]:
    cluster = site.target.cluster
    for host, answer in site.answers.items():
        if fault := answer["atb_fault"]:
            message = f"ATB does not load ({fault}); install NNAL, and source nnal/atb/set_env.sh through `prefix`"
            yield Finding("atb", "error", message, host.name)
    if "vllm-ascend" not in site.facts["libraries"]:
        yield Finding(
            "vllm-ascend",
            "warning",
            "not installed, so its own kernels are skipped; use vLLM's interpreter",
            site.target.name,
        )
    hosts = list({slot.host: None for slot in site.slots.values() if slot.host not in site.lost})
    with HostConnections(hosts) as connections:
        needed = cluster.measure.mode != "event" and cluster.measure.profiler == "msprof"
        for ending in connections.call(hosts, 60, ["msprof", "--help"]):
            if ending["code"]:
                cause = last_words(ending["code"], ending["log"])
                message = (
                    f"msprof does not run ({cause}); source CANN's set_env.sh, or set `measure.profiler: torch_npu`"
                )
                yield Finding("msprof", "error" if needed else "warning", message, ending["host"].name)


def _card_findings(site: ProbedCluster) -> Iterator[Finding]:
    slots = [slot for slot in site.slots.values() if slot.host not in site.lost]
    with HostConnections([slot.host for slot in slots]) as connections:
        try:
            connections.lock(slots, 2, lambda _: None)
        except HostError:
            yield Finding(
                "lock", "warning", "another opledger run has the cards; ask again when it ends", site.target.name
            )
        else:
            yield from device_states(connections, site, slots)[0]
