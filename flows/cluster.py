"""The flow that a cluster's worker runs. It records measurements; the nightly flow publishes them."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from uuid import UUID

from prefect import flow, runtime
from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import State
from prefect.states import Completed, Failed

from opledger.core.errors import OpledgerError
from opledger.core.finding import Finding
from opledger.flows.collect import collect_stack
from opledger.flows.liveness import heartbeats, tied_to_worker
from opledger.flows.logs import run_logs
from opledger.tasks.nightly.setup import TRANSIENT, Setup, begun, salvage
from opledger.tasks.nightly.submitting import run_as_job, scheduler_of
from opledger.tasks.prefect_tasks import step
from opledger.tasks.running.request import Request

# The label of a flow run that holds the id of the opledger run that it recorded.
RUN_LABEL = "opledger.run-id"
# The name of the failed state that means a host or the store was away. The nightly flow retries those.
UNREACHABLE = "Unreachable"
# Heartbeats sent within `collect.silence`, after which the nightly flow takes a run for dead.
_BEATS_IN_A_SILENCE = 10

_run_as_job = step("job", run_as_job)


@flow(name="opledger-collect", persist_result=False)
def collect(
    cluster: str,
    stack: str = "",
    suite: str = "",
    trace: str = "",
    operators: list[str] = [],  # noqa: B006
    incremental: bool = False,
    budget: str = "",
    resume: bool = False,
) -> State[Any]:
    """Measures one stack of a cluster and records it. To publish as well, run opledger-nightly/manual.

    Args:
        cluster: The cluster that this work pool serves.
        stack: DEVICE/framework/version. Needed if the cluster has several.
        suite: A built-in suite, or a file relative to the configuration. Empty: the configured suites and traces.
        trace: A simulator trace, relative to the configuration.
        operators: Only these kernels.
        incremental: Measure only what is missing, stale, suspect or changed, and a canary.
        budget: End within this time, such as 30m.
        resume: Go on where a recent attempt stopped.
    """
    flow_run = UUID(runtime.flow_run.id)
    with run_logs(), tied_to_worker(), get_client(sync_client=True) as client:
        try:
            setup = Setup.from_environment()
            patience = setup.configuration.select_one(cluster, stack).cluster.collect
            with heartbeats(flow_run, patience.silence / _BEATS_IN_A_SILENCE), setup.turn(f"collect {cluster}"):
                suites, traces = [setup.suite(suite)] if suite else [], [setup.beside(trace)] if trace else []
                request = Request(
                    setup.store, setup.path, cluster, stack, suites, traces, operators, budget, incremental
                )
                options = [f"--config={setup.path}", f"--store={setup.store}", f"--cluster={cluster}"]
                lists = {"stack": [stack] * bool(stack), "suite": suites, "trace": traces, "operator": operators}
                options += (f"--{name}={value}" for name, values in lists.items() for value in values)
                run_id, cases, findings = _collect(setup, request, resume, options + ["--incremental"] * incremental)
            client.update_flow_run_labels(flow_run, {RUN_LABEL: run_id})
            request.store.share(required=True)
        except (OpledgerError, OSError) as error:
            return Failed(name=UNREACHABLE if isinstance(error, TRANSIENT) else "Failed", message=str(error))
    return _verdict(run_id, cases, findings)


def _collect(
    setup: Setup, request: Request, resume: bool, options: list[str]
) -> tuple[str, Mapping[str, int], list[Finding]]:
    """The run's id, its count of cases by status, and its findings. `options` spell the request for a job."""
    try:
        resume = resume and begun(request)
        if scheduler := scheduler_of(setup, request.target):
            directory = _run_as_job(scheduler, request, options + ["--resume"] * resume)
            return directory.id, directory.read("manifest")["cases"], directory.findings()
        summary = collect_stack(request, resume, publish=False)
        return summary.run_id, summary.cases, summary.findings
    finally:
        # Record the finished cases of an interrupted run now, since only this machine may have its journal.
        # If that fails too, the cluster's next run records them.
        with suppress(OpledgerError, OSError):
            salvage(request)


def _verdict(run_id: str, cases: Mapping[str, int], findings: list[Finding]) -> State[Any]:
    errors = [finding for finding in findings if finding.severity == "error"]
    if lost := [finding.message for finding in errors if finding.check == "host"]:
        return Failed(name=UNREACHABLE, message="; ".join(lost))
    if errors:
        more = f" (and {len(errors) - 1} more errors)" if errors[1:] else ""
        return Failed(name="ChecksFailed", message=f"{errors[0].place}: {errors[0].message}{more}".removeprefix(": "))
    counts = ", ".join(f"{count} {status}" for status, count in cases.items())
    return Completed(message=f"Run {run_id} recorded {counts}.")
