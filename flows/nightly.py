"""The night: collect every cluster, publish once, and tell what happened."""

import logging
import time
from contextlib import ExitStack
from datetime import datetime, timezone
from typing import Any
from uuid import UUID

from prefect import flow, runtime
from prefect.artifacts import create_markdown_artifact
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.objects import State
from prefect.events import emit_event
from prefect.states import Cancelled, Completed, Failed

from opledger.core.errors import OpledgerError
from opledger.flows.fan_out import collect_all
from opledger.flows.liveness import tied_to_worker
from opledger.flows.logs import run_logs
from opledger.tasks import prefect_tasks as tasks
from opledger.tasks.nightly.setup import (
    TRANSIENT,
    Setup,
    audit_collection,
    current_snapshot,
    keep_findings,
    open_store,
    read_collection,
    write_night_report,
)
from opledger.tasks.nightly.summary import SKIPPED, Night
from opledger.tasks.notifying.announce import announce_night

log = logging.getLogger(__name__)

# The deployment that has the schedule, and the one to start by hand.
SCHEDULED, MANUAL = "nightly", "manual"
# The label of a flow run that has seen to its own notification.
ANNOUNCED_LABEL = "opledger.announced"

_open_store = tasks.step("open-store", open_store)
_audit = tasks.step("audit", audit_collection)
_write_report = tasks.step("report", write_night_report)


@flow(name="opledger-nightly", persist_result=False)
def nightly(
    cluster: str = "",
    stack: str = "",
    suite: str = "",
    trace: str = "",
    operators: list[str] = [],  # noqa: B006
    incremental: bool = False,
) -> State[Any]:
    """Collects the clusters, publishes what passed, and writes the report.

    Args:
        cluster: Only this cluster. Empty: all.
        stack: Only this DEVICE/framework/version, or a part of a configured one. Empty: all.
        suite: A built-in suite, or a file relative to the configuration. Empty: the configured suites and traces.
        trace: A simulator trace, relative to the configuration.
        operators: Only these kernels.
        incremental: Measure only what is missing, stale, suspect or changed, and a canary.
    """
    night, setup, deployment = Night(), None, runtime.deployment.name
    with run_logs(), tied_to_worker(), get_client(sync_client=True) as client, ExitStack() as turn:
        try:
            setup = Setup.from_environment()
            night.store = setup.store
            try:
                turn.enter_context(setup.turn(f"night {deployment}", wait=deployment != SCHEDULED))
            except BlockingIOError:
                return Cancelled(message="The night before is still running.")
            if deployment == SCHEDULED:
                _require_punctual(
                    runtime.flow_run.scheduled_start_time, setup.configuration.config.nightly.max_lateness
                )
            # The UI's fields are text areas, which keep a stray line break.
            targets = setup.configuration.select(cluster.strip() or None, stack.strip())
            asked = {"suite": suite.strip(), "trace": trace.strip(), "operators": [each.strip() for each in operators]}
            night.collections = collect_all(client, targets, asked | {"incremental": incremental})
            _publish_patiently(setup, night)
        except (OpledgerError, OSError) as error:
            night.faults.append(str(error))
        except Exception as error:
            night.faults.append(repr(error))
            _announce(client, setup, night)
            raise
        _announce(client, setup, night)
    return Completed(message=night.message) if night.ok else Failed(message=night.message)


def _require_punctual(due: datetime, allowed_s: float) -> None:
    """A worker takes up overdue runs of any age, and one that returns at noon must not occupy the clusters then."""
    if (late_s := (datetime.now(timezone.utc) - due).total_seconds()) > allowed_s:
        raise OpledgerError(
            f"{SKIPPED}: it began {late_s / 3600:.1f} h late, and `nightly.max_lateness` is {allowed_s / 3600:g} h"
        )


def _publish_patiently(setup: Setup, night: Night) -> None:
    patience = setup.configuration.config.collect
    for _ in range(patience.retries):
        try:
            return _publish(setup, night)
        except TRANSIENT as error:
            log.warning("%s; trying again in %g s", error, patience.retry_delay)
            time.sleep(patience.retry_delay)
    _publish(setup, night)


def _publish(setup: Setup, night: Night) -> None:
    store, night.previous = _open_store(setup.store)
    night.collections = [read_collection(store, each) for each in night.collections]
    publication = tasks.publish_store(store, setup.configuration.config.keep)
    night.snapshot, night.notes = publication.snapshot, publication.findings
    night.rows = {str(stack): rows for stack, rows in publication.rows.items()}
    if errors := [each for each in publication.findings if each.severity == "error"]:
        night.faults.append(": ".join(filter(None, ("Publishing failed", errors[0].place, errors[0].message))))
    if publication.rows:
        night.collections = [
            _audit(setup, store, each) if each.stack in night.rows else each for each in night.collections
        ]
        # A validation publishes again, with its result.
        night.snapshot = current_snapshot(store)
    if publication.snapshot or night.previous:
        night.report = str(_write_report(setup, store, night.own_findings))


def _announce(client: SyncPrefectClient, setup: Setup | None, night: Night) -> None:
    # The owner is told first, since all else needs Prefect's server.
    if setup:
        announce_night(setup, night, runtime.deployment.name or MANUAL)
        client.update_flow_run_labels(UUID(runtime.flow_run.id), {ANNOUNCED_LABEL: True})
    keep_findings(night.store, night.own_findings)
    create_markdown_artifact(night.summary_page(), "opledger-summary", "What became of each cluster")
    create_markdown_artifact(night.findings_page(), "opledger-findings", "Errors and warnings")
    create_markdown_artifact(night.database_page(), "opledger-database", f"Snapshot: {night.snapshot or 'none'}")
    emit_event(
        f"opledger.night.{'completed' if night.ok else 'failed'}",
        resource={
            "prefect.resource.id": f"opledger.night.{runtime.flow_run.id}",
            "prefect.resource.name": runtime.flow_run.name or "",
        },
        payload=night.event_payload(),
    )
