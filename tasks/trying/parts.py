"""Running one tiny case through each part that a night needs, by the real pipeline, into a scratch store."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from pathlib import Path

from opledger.collectors.operators import Operator
from opledger.collectors.operators.engine import OVERHEADS
from opledger.core.collective import is_collective
from opledger.core.errors import OpledgerError
from opledger.core.finding import Finding, Severity
from opledger.storage import ledger
from opledger.storage.store import Store
from opledger.tasks.cluster.survey import ProbedCluster
from opledger.tasks.cluster.workers import ClusterWorkers
from opledger.tasks.config_schema import HistorySettings
from opledger.tasks.planning.plan import PlannedCase, Workload
from opledger.tasks.running.begin import begin
from opledger.tasks.running.loop import Steps, carry_out
from opledger.tasks.running.measure import measure
from opledger.tasks.running.run import Run

# The times are not kept, so they are taken as briefly as can be, and no other run is waited for.
_BRIEFLY = {"profiled_calls": 3, "max_sampling_time": 0.01, "repeats": 1, "device_wait": 2.0}
_BRIEFLY |= {"max_spread": inf, "max_uncertainty": inf}
_CAPTURE, _ENGINE = "profiler capture", "engine"
# Only some releases of vllm-ascend have these families' kernels, so a sound installation may skip them.
_RECENT_FAMILIES = ("deepseek_v4", "delta_rule")
_REMEDIES = {
    "custom operators": "use the interpreter of a vllm-ascend that was built with its custom kernels for this chip",
    "Triton kernels": "install the triton-ascend that this vllm-ascend asks for",
    "ATB": "install NNAL of CANN's release, and source nnal/atb/set_env.sh through the cluster's `prefix`",
    _ENGINE: "check that vLLM itself serves a small model with the cluster's `python`, `prefix` and `env`",
    _CAPTURE: "try `measure.profiler: torch_npu`; msprof also refuses a TMPDIR that others may write to",
    "collectives": "check each host's `address`, the firewall and the cards' links, as with hccl_test or nccl-tests",
}
_OTHERWISE = "check that torch, its device plugin and the toolkit are releases that belong together"
_WRONG = "the kernel ran and its result differs from the reference; please report this, with `--archive`"


@dataclass(frozen=True)
class Tried:
    """`parts` says of each part whether it is `ok`, `failed` or `skipped`. `run` is the directory of the run."""

    parts: dict[str, str]
    findings: list[Finding]
    run: Path


def try_parts(site: ProbedCluster, directory: Path) -> Tried:
    target, store = site.target, Store(directory / "store")
    cluster = target.cluster.model_copy(update={"measure": target.cluster.measure.model_copy(update=_BRIEFLY)})
    site = replace(site, target=replace(target, cluster=cluster, history=HistorySettings(check=False)))
    # A pair of ranks shows each tier's links, and only a group of all shows that every host can take part.
    everyone = {"ops": "all_reduce", "bytes": "64KiB", "ranks": max(2, len(site.slots))}
    store.runs.mkdir(parents=True)
    (suite := directory / "everyone.yaml").write_text(json.dumps({"collectives": [everyone]}))
    workload = Workload(site.target, ["doctor", str(suite)], (), ())
    with closing(begin(store, site, workload, resume=False)) as run, closing(ClusterWorkers(site)) as workers:
        try:
            carry_out(run, site, inf, Steps(partial(measure, workers)))
            workers.release()
        except OpledgerError as error:
            failure = Finding("deep", "error", f"nothing could be tried: {error}", target.name)
            return Tried({}, [failure], run.directory.path)
        outcomes = list(_outcomes(run, site, workload))
    severities: dict[str, set[Severity | None]] = defaultdict(set)
    for part, finding in outcomes:
        severities[part].add(finding.severity if finding else None)
    parts = {
        part: "failed" if "error" in own else "ok" if None in own else "skipped" for part, own in severities.items()
    }
    return Tried(parts, list(dict.fromkeys(finding for _, finding in outcomes if finding)), run.directory.path)


def _outcomes(run: Run, site: ProbedCluster, workload: Workload) -> Iterator[tuple[str, Finding | None]]:
    """For each case, its part and what went wrong. A profiled case also shows whether captures work."""
    rows = ledger.read(ledger.parts(run.store, run.stack, run.id), ["case_id", "status", "reason", "timing"])
    by_case = {row["case_id"]: row for row in rows.to_pylist()}
    for planned in run.planned:
        kernel, row = planned.case.kernel_type, by_case[planned.case.id]
        if kernel in OVERHEADS and not site.target.cluster.engine:
            continue
        part = _part_of(planned, site, workload)
        if row["timing"] == "kernel" and row["status"] == "missing":
            # The call ran, so the fault may be the profiler's as well as the part's.
            yield _CAPTURE, _failure(site, _CAPTURE, f"{kernel}: {row['reason']}; {_REMEDIES[_CAPTURE]}")
            yield part, _failure(site, part, f"{kernel}: it ran, and the capture has no time for it")
            continue
        if row["timing"] == "kernel":
            yield _CAPTURE, None
        if row["status"] == "ok":
            yield part, None
            continue
        # On other devices, and without vllm-ascend, some kernels are skipped by design.
        needed = row["status"] != "skipped" or (site.shape.stack.framework == "vllm_ascend" and part in _REMEDIES)
        remedy = _WRONG if row["status"] == "wrong" else _REMEDIES.get(part.partition(",")[0], _OTHERWISE)
        message = f"{kernel}: {row['reason']}" + f"; {remedy}" * needed
        yield part, _failure(site, part, message, "error" if needed else "info")


def _failure(site: ProbedCluster, part: str, message: str, severity: Severity = "error") -> Finding:
    return Finding("deep", severity, message, f"{site.target.name}, {part}")


def _part_of(planned: PlannedCase, site: ProbedCluster, workload: Workload) -> str:
    kernel, kind = planned.case.kernel_type, site.shape.stack.kind
    if is_collective(kernel):
        size, tier = planned.case.attrs["num_devices"], planned.case.attrs["topology_tier"]
        return f"collectives, {size} ranks in tier {tier}"
    if site.target.launching(kind).parts(kernel)["implementation"] != "catalogue":
        return _ENGINE
    operator = workload.catalogue[kernel]
    family = type(operator).__module__.split(".")[4]
    return (kind == "npu" and family not in _RECENT_FAMILIES and _library_of(operator)) or f"kernels, {family}"


def _library_of(operator: Operator) -> str:
    api = operator.ascend.api if operator.ascend else ""
    if api.startswith(("torch_npu.atb.", "torch_npu._npu_")):
        return "ATB"
    return "custom operators" if "_C_ascend" in api else "Triton kernels" if "vllm" in api else ""
