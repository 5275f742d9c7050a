"""Starting a run, or taking up an interrupted one."""

import hashlib
import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta, timezone
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc

from opledger.core.errors import InputError
from opledger.core.finding import Finding
from opledger.core.measurement import Provenance
from opledger.core.method import METHOD_COLUMNS, Method, settings_of
from opledger.core.stack import Stack
from opledger.simulators.registry import DATABASE
from opledger.storage.methods import publishable
from opledger.storage.runs import RunDirectory
from opledger.storage.store import Store
from opledger.tasks.checking.history import CaseHistory, read_histories, same_cluster
from opledger.tasks.cluster.survey import ProbedCluster
from opledger.tasks.config import ClusterConfig
from opledger.tasks.planning.plan import Plan, PlannedCase, Workload, make_plan
from opledger.tasks.running.estimate import roofline_us
from opledger.tasks.running.incremental import IncrementalSelector
from opledger.tasks.running.run import Run, conditions, interrupted_runs

log = logging.getLogger(__name__)

# A job that comes later than this after an interrupted one of the same plan wants new times.
_RESTARTED_WITHIN = timedelta(days=2)


def begin(
    store: Store, site: ProbedCluster, workload: Workload, resume: bool, incremental: bool = False, job: str = ""
) -> Run:
    """Plans a new run, or with `resume` takes up the stack's interrupted one.

    If there is none to take up, `resume` plans only the cases that have no good time. `incremental` plans the stale
    ones and a canary as well. `job` names a scheduler's job, which takes up its own run when it is started again.
    """
    stack = site.shape.stack
    plan = make_plan(workload, site.shape, store)
    digest, interrupted = _digest(plan), list(interrupted_runs(store, stack))
    last = interrupted[-1] if interrupted else None
    wanted = resume or (job and last and _restarts(last, job, digest))
    resumed = interrupted.pop() if last and wanted and _continues(last, site, workload, plan, digest) else None
    notes = {"job": job} if job else {}
    for run in interrupted:
        log.info("recording what the interrupted run %s had measured", run.id)
        run.record_journaled()
        run.end("interrupted")
        run.close()
    if resumed:
        log.info("resuming run %s", resumed.id)
        resumed.note(**notes)
        resumed.place_on(site)
        return resumed
    files = [
        name for each in workload.questions.values() for name in each.remember(workload.setting(store, site.shape))
    ]
    histories = read_histories(store, stack, site.target.name)
    shared = measured_for_others(store, histories, workload.simulators)
    chosen = _chosen(plan, site, histories, resume, incremental, shared)
    up_to_date = sum(planned.need == "fresh" for planned in chosen.reserve)
    facts = {"already_measured": up_to_date, "asked_for": digest, "simulators": workload.simulators, "workloads": files}
    run = Run.create(store, site, chosen, histories, **facts, **notes)
    findings = [Finding(each.state, "warning", each.reason, each.op) for each in plan.unsupported]
    # The run goes on, since the cases' own times are true. The audit tells whether the simulator then mixes them up.
    findings += (replace(finding, severity="warning") for finding in plan.findings)
    findings += _rivalries(store, site, chosen.cases)
    if site.peak is None:
        message = "no peak is known for this device, so impossibly fast times go unnoticed; set the cluster's `peak`"
        findings.append(Finding("plausibility", "warning", message, stack.device))
    run.directory.add_findings(findings)
    return run


def with_needs(
    plan: Plan, histories: Mapping[str, CaseHistory], target: ClusterConfig, stack: Stack, provenance: Provenance | None
) -> list[PlannedCase]:
    """The plan's cases, each with its reason to be measured."""
    selector = _selector(target, stack, provenance)
    # A size that refining once chose is in the database, and so is kept up like a listed one.
    cases = [*plan.cases, *(each for each in plan.reserve if each.case.id in histories)]
    if plan.aims:
        cases = _with_precisions(_with_whole_shares(cases, plan), plan, histories, stack)
    return selector.with_needs(cases, histories)


def _with_precisions(
    cases: list[PlannedCase], plan: Plan, histories: Mapping[str, CaseHistory], stack: Stack
) -> list[PlannedCase]:
    """Narrows the cases' precisions by their shares of each model's step. Until that is measured, a roofline says."""
    rough = {planned.case.id: roofline_us(planned, stack.kind) for planned in cases}
    measured = {case_id: history.published_us for case_id, history in histories.items()}
    precisions: dict[str, list[float | None]] = defaultdict(list)
    for aim in plan.aims:
        curves = (curve for curve in aim.model.curves if any(case_id in rough for case_id in curve.ids))
        is_known = all(sum(case_id in measured for case_id in curve.ids) >= min(2, len(curve.ids)) for curve in curves)
        for case_id, precision in aim.precisions(measured if is_known else rough).items():
            precisions[case_id].append(precision)
    return [reduce(PlannedCase.within, precisions[planned.case.id], planned) for planned in cases]


def _with_whole_shares(cases: list[PlannedCase], plan: Plan) -> list[PlannedCase]:
    """The cases, with the shares of their kernels' other cases spread over them, so that the shares still add up."""
    whole, kept = defaultdict[str, float](float), defaultdict[str, float](float)
    for totals, own in ((whole, (*plan.cases, *plan.spared)), (kept, cases)):
        for planned in own:
            totals[planned.case.kernel_type] += planned.share or 0
    scales = {kernel: whole[kernel] / share for kernel, share in kept.items() if share}
    return [replace(each, share=each.share and each.share * scales.get(each.case.kernel_type, 1)) for each in cases]


def is_measured(planned: PlannedCase) -> bool:
    """Whether a case's last try gave a good value, in the way in which it would be measured now."""
    return planned.need in ("fresh", "canary", "stale")


def _selector(target: ClusterConfig, stack: Stack, provenance: Provenance | None) -> IncrementalSelector:
    measure = target.cluster.measure
    profiled, launching = measure.profiles(stack.kind), target.launching(stack.kind)
    return IncrementalSelector(target.history, provenance, profiled, measure.cache, launching)


def _rivalries(store: Store, site: ProbedCluster, cases: Sequence[PlannedCase]) -> Iterator[Finding]:
    """Warns where the run measures cases whose published times are another cluster's, or were taken in another way."""
    stack, planned = site.shape.stack, {each.case.id: each for each in cases if not each.skip}
    selector, rows = _selector(site.target, stack, site.provenance), publishable(store, stack)
    clusters, chips, contrasts = Counter[str](), Counter[str](), Counter[str]()
    wanted = pc.is_in(rows["case_id"], pa.array(list(planned), pa.string()))
    rows = rows.select(["case_id", "cluster", "device_name", *METHOD_COLUMNS]).filter(
        pc.and_(wanted, pc.equal(rows["source"], "microbench"))
    )
    for row in rows.to_pylist():
        theirs = Method.of_row(row)
        # That an edited kernel's times replace the old ones surprises nobody.
        ours = replace(selector.method_for(planned[row["case_id"]], theirs), operator_version=theirs.operator_version)
        if ours != theirs:
            contrasts[ours.contrast(theirs)] += 1
        if not same_cluster(row["cluster"], site.target.name):
            clusters[row["cluster"]] += 1
        if row["device_name"] not in ("", None, site.provenance.device_name):
            chips[row["device_name"]] += 1
    for chip, count in chips.items():
        message = f"{count} cases have published times from another chip, {chip}; give each chip its own `stack`"
        yield Finding("chip", "warning", message, site.target.name)
    for contrast, count in contrasts.items():
        message = (
            f"{count} cases have published times by another method than this run's, which has {contrast}; "
            "a table keeps its method unless this run has most of its cases"
        )
        yield Finding("method", "warning", message, site.target.name)
    for cluster, count in clusters.items():
        message = (
            f"{count} cases have published times from the cluster {cluster}, which this run's can replace; "
            "if the clusters differ, give each its own `stack`"
        )
        yield Finding("cluster-mix", "warning", message, site.target.name)


def measured_for_others(store: Store, histories: Mapping[str, CaseHistory], simulators: Sequence[str]) -> set[str]:
    """The cases whose newest time is from a run for other simulators than these. Simulators share such a time."""
    runs = {history.run_id for history in histories.values()} if simulators else set()
    others = set()
    for run_id in runs:
        with suppress(InputError, FileNotFoundError):
            manifest = RunDirectory(store.runs / run_id).read("manifest")
            # An earlier release's run of a model names no simulator.
            theirs = manifest.get("simulators", [DATABASE.name] * bool(manifest.get("layouts")))
            others |= {run_id} if theirs and not set(theirs) & set(simulators) else set()
    return {case_id for case_id, history in histories.items() if history.run_id in others}


def _chosen(
    plan: Plan,
    site: ProbedCluster,
    histories: Mapping[str, CaseHistory],
    resume: bool,
    incremental: bool,
    shared: Set[str],
) -> Plan:
    """The plan, with the cases that need no measuring now moved to its reserve. `shared` ones need none while fresh."""
    chosen = replace(plan, cases=[], reserve=[each for each in plan.reserve if each.case.id not in histories])
    for planned in with_needs(plan, histories, site.target, site.shape.stack, site.provenance):
        taken_over = planned.case.id in shared and planned.need in ("fresh", "canary")
        if planned.need == "fresh" if incremental else taken_over or (resume and is_measured(planned)):
            chosen.reserve.append(replace(planned, need="fresh"))
        else:
            chosen.cases.append(planned)
    return chosen


def _digest(plan: Plan) -> str:
    ids = sorted(each.case.id for each in (*plan.cases, *plan.reserve))
    return hashlib.sha256("".join(ids).encode()).hexdigest()[:20]


def _restarts(run: Run, job: str, digest: str) -> bool:
    """Whether a job is the interrupted run's own, started again. Not every scheduler gives a job a lasting id."""
    age = datetime.now(timezone.utc) - datetime.fromisoformat(run.manifest["started_at"])
    return (run.manifest.get("job"), run.manifest["asked_for"]) == (job, digest) and age < _RESTARTED_WITHIN


def _continues(run: Run, site: ProbedCluster, workload: Workload, plan: Plan, digest: str) -> bool:
    """Whether an interrupted run is the one that is asked for now, under the conditions that it had."""
    now = conditions(site)
    # A job that is started again may get other cards and addresses, which show in its environment.
    if settings_of(now["provenance"]["environment"]) == run.context.environment:
        now["provenance"]["environment"] = run.manifest["provenance"]["environment"]
    same_conditions = all(run.manifest[key] == value for key, value in now.items())
    same_devices = all(rank in site.slots for each in run.planned for rank in each.ranks)
    # A model that the plan has without an aim asks for its full grid. A run of the full grid satisfies any aim.
    aims = dict.fromkeys(plan.layouts, 0.0) | {aim.name: aim.step_error for aim in plan.aims}
    same_aims = all(aims.get(aim.name, aim.step_error) == aim.step_error for aim in run.aims)
    is_asked_for = run.manifest["asked_for"] == digest or not workload.explicit
    return same_conditions and same_devices and same_aims and is_asked_for
