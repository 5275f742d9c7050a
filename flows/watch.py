"""Noticing, in `opledger serve`, a night that crashed or is overdue. Such a night cannot announce itself."""

import logging
import time
from collections.abc import Iterator
from datetime import datetime, timezone

import httpx
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import FlowRun
from prefect.client.schemas.sorting import FlowRunSort
from prefect.exceptions import ObjectNotFound

from opledger.flows.nightly import ANNOUNCED_LABEL, MANUAL, SCHEDULED, nightly
from opledger.tasks.nightly.setup import Setup
from opledger.tasks.nightly.summary import SKIPPED
from opledger.tasks.notifying.announce import announce_missed_night

log = logging.getLogger(__name__)

# Seconds between two looks at the nights.
_LOOK_S = 15


class NightWatch:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._next_look, self._told = setup, 0.0, set[tuple[str, str]]()
        self._lateness_s = setup.configuration.config.nightly.max_lateness
        self._longest_s = self._lateness_s + max(each.cluster.collect.timeout for each in setup.configuration.targets)

    def look(self) -> None:
        """May be called as often as is convenient."""
        if not self._setup.configuration.config.notify or time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + _LOOK_S
        try:
            with get_client(sync_client=True) as client:
                found = [(name, *each) for name in (SCHEDULED, MANUAL) for each in self._missed(client, name)]
        except (httpx.HTTPError, ObjectNotFound) as error:
            log.warning("the nights cannot be watched just now: %s", error)
            return
        for deployment, run, key, what in found:
            if (str(run.id), key) not in self._told:
                self._told.add((str(run.id), key))
                text = f"The night of {run.expected_start_time:%Y-%m-%d %H:%M} UTC {what}"
                announce_missed_night(self._setup, deployment, key, text)

    def stopped(self, reason: str) -> None:
        announce_missed_night(self._setup, SCHEDULED, "stopped", f"`opledger serve` has ended: {reason}")

    def _missed(self, client: SyncPrefectClient, name: str) -> Iterator[tuple[FlowRun, str, str]]:
        """A deployment's nights that need a message, each with its problem's key and what happened to it."""
        now, deployment = datetime.now(timezone.utc), client.read_deployment_by_name(f"{nightly.name}/{name}")

        def newest(*states: str, sort: FlowRunSort = FlowRunSort.EXPECTED_START_TIME_DESC) -> list[FlowRun]:
            wanted = {"deployment_id": {"any_": [deployment.id]}, "state": {"type": {"any_": states}}}
            due = FlowRunFilter.model_validate(wanted | {"expected_start_time": {"before_": now}})
            return client.read_flow_runs(flow_run_filter=due, sort=sort, limit=1)

        for run in newest("COMPLETED", "FAILED", "CRASHED"):
            if run.state and not run.state.is_completed() and ANNOUNCED_LABEL not in run.labels:
                yield run, "crashed", f"{'crashed' if run.state.is_crashed() else 'failed'}: {run.state.message}"
        for run in newest("SCHEDULED", "PENDING", sort=FlowRunSort.EXPECTED_START_TIME_ASC):
            if run.expected_start_time and (now - run.expected_start_time).total_seconds() > self._lateness_s:
                yield run, SKIPPED, "is overdue: it has not begun"
        # A manual night may wait for its turn for any time.
        for run in newest("RUNNING", sort=FlowRunSort.EXPECTED_START_TIME_ASC) if name == SCHEDULED else ():
            if run.start_time and (now - run.start_time).total_seconds() > self._longest_s:
                yield run, "stuck", f"is overdue: it has not ended within {self._longest_s / 3600:g} h"
