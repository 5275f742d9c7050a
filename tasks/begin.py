"""Starting a run, or taking up an interrupted one."""

import logging
from dataclasses import replace

import pyarrow.compute as pc

from opledger.core.finding import Finding
from opledger.core.stack import Stack
from opledger.storage.latest import latest
from opledger.storage.rules.user import save_served
from opledger.storage.store import Store
from opledger.tasks.plan import Plan, Planned, Selectors, make_plan
from opledger.tasks.run import Run, conditions, interrupted_runs
from opledger.tasks.survey import Site

log = logging.getLogger(__name__)


def begin(store: Store, site: Site, selectors: Selectors, resume: bool) -> Run:
    """With `resume`, the stack's interrupted run goes on. If there is none, only cases without a value are run."""
    stack = site.reach.stack
    plan = make_plan(selectors, site.reach, store)
    interrupted = list(interrupted_runs(store, stack))
    resumed = (
        interrupted.pop() if resume and interrupted and _continues(interrupted[-1], site, selectors, plan) else None
    )
    for run in interrupted:
        log.info("recording what the interrupted run %s had measured", run.id)
        run.record_journaled()
        run.end("interrupted")
        run.close()
    if resumed:
        log.info("resuming run %s", resumed.id)
        return resumed
    save_served(store.rules(stack), selectors.served)
    known = measured(store, stack, plan.cases) if resume else set()
    run = Run.create(
        store,
        site,
        replace(plan, cases=[each for each in plan.cases if each.case.id not in known]),
        already_measured=len(known),
    )
    findings = [Finding("unsupported", "warning", each.reason, each.op) for each in plan.unsupported]
    if site.peak is None:
        message = "no peak is known for this device, so impossibly fast times go unnoticed; set the cluster's `peak`"
        findings.append(Finding("plausibility", "warning", message, stack.device))
    run.directory.add_findings(findings)
    return run


def measured(store: Store, stack: Stack, cases: list[Planned]) -> set[str]:
    """The ids of the cases that have a good microbenchmark under their operator's present version."""
    rows = latest(store, stack)
    rows = rows.filter(pc.equal(rows["source"], "microbench"))
    versions = dict(zip(rows["case_id"].to_pylist(), rows["operator_version"].to_pylist(), strict=True))
    return {planned.case.id for planned in cases if versions.get(planned.case.id) == planned.operator_version}


def _continues(run: Run, site: Site, selectors: Selectors, plan: Plan) -> bool:
    same_conditions = all(run.manifest[key] == value for key, value in conditions(site).items())
    wanted, planned = ({each.case.id for each in cases} for cases in (plan.cases, run.planned))
    same_cases = planned <= wanted and len(wanted) == len(planned) + run.manifest["already_measured"]
    same_devices = all(rank in site.slots for each in run.planned for rank in each.ranks)
    return same_conditions and same_devices and (same_cases or not selectors.explicit)
