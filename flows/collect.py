"""The flow that measures one stack of one cluster."""

from contextlib import closing

from prefect import flow

from opledger.tasks import prefect_tasks as tasks
from opledger.tasks.cluster.devices import worker_settings
from opledger.tasks.running.request import Request, Summary, conclude
from opledger.tasks.running.schedule import last_moment, scheduled


def collect_stack(request: Request, resume: bool, publish: bool) -> Summary:
    """Call it inside a flow."""
    site = tasks.survey_cluster(request.target)
    worker_settings(site)
    with closing(tasks.plan(request.store, site, request.workload, resume, request.incremental)) as run:
        until = last_moment(run, site, request.started, request.until)
        for shard in scheduled(run, site, until):
            for cases in run.rounds(shard, until):
                for job in tasks.measure_shard(run, site, cases, until):
                    tasks.check_capture(run, job)
            tasks.record(run, tasks.check_shard(run, shard, until))
        publication = tasks.publish_store(request.store, request.target.keep) if publish else None
        return conclude(run, publication, site.findings)


@flow(name="opledger-run", persist_result=False, validate_parameters=False)
def run(request: Request, resume: bool = False) -> Summary:
    """`opledger run`: plan, measure, check, record and publish."""
    return collect_stack(request, resume, publish=True)
