"""The flow that measures one stack of one cluster."""

from contextlib import closing

from prefect import flow

from opledger.tasks import prefect_tasks as tasks
from opledger.tasks.cluster.workers import ClusterWorkers, HeadStart
from opledger.tasks.running.audit import add_commands, measured_layouts, prepare_audit
from opledger.tasks.running.loop import carry_out
from opledger.tasks.running.reference import save_reference_steps
from opledger.tasks.running.request import Request, Summary, conclude
from opledger.tasks.running.schedule import last_moment


def collect_stack(request: Request, resume: bool, publish: bool, head_start: HeadStart | None = None) -> Summary:
    """Surveys, plans, measures and records one stack, each step as a Prefect task. Call it inside a flow."""
    request.store.require_usable()
    with closing(head_start or HeadStart(request.target, request.workload.plugins)) as started:
        return _collect(request, tasks.survey_cluster(started), resume, publish)


def _collect(request: Request, workers: ClusterWorkers, resume: bool, publish: bool) -> Summary:
    site = workers.site
    with closing(tasks.plan(request.store, site, request.workload, resume, request.incremental, request.job)) as run:
        # The audit's steps are simulated first, so that they count against the budget and disturb no timing.
        layouts = measured_layouts(run.manifest)
        audit_seconds = prepare_audit(request.workload, layouts) if publish else 0.0
        until = last_moment(run, site, request.started, request.until) - audit_seconds
        carry_out(run, site, until, tasks.shard_steps(workers))
        run.directory.add_findings(workers.finish())
        save_reference_steps(run, site.shape, request.workload)
        if not publish and request.target.validation.nightly:
            tasks.time_engine(run, site, request.workload)
        publication, ending = tasks.publish_store(request.store, request.target.keep) if publish else None, None
        if request.workload.simulators and publication and run.stack in publication.rows:
            ending = tasks.audit(request.store, run.stack, request.workload, layouts)
            add_commands(ending, request.store, site.shape, request.workload)
        return conclude(run, publication, site.findings, ending)


@flow(name="opledger-run", persist_result=False, validate_parameters=False)
def run(request: Request, resume: bool = False, publish: bool = True, head_start: HeadStart | None = None) -> Summary:
    """`opledger run`: plan, measure, check, record and publish."""
    return collect_stack(request, resume, publish, head_start)
