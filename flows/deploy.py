"""The deployments of a configuration. They are made by `prefect deploy`, from a prefect.yaml that is written here."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.client.schemas.filters import DeploymentFilter, DeploymentFilterTags, WorkPoolFilter, WorkPoolFilterName
from prefect.client.schemas.schedules import CronSchedule
from prefect.exceptions import ObjectNotFound
from prefect.workers.process import ProcessWorker
from pydantic import ValidationError

from opledger.core.errors import InputError, OpledgerError
from opledger.documents.strict_yaml import Document
from opledger.flows.cluster import collect
from opledger.flows.nightly import MANUAL, SCHEDULED, nightly
from opledger.flows.server import NO_TELEMETRY, TAG
from opledger.tasks.nightly.setup import Setup

# A later `opledger deploy` removes only work pools with this description.
_POOL_DESCRIPTION = "Made by `opledger deploy`."
_RUN_SETTINGS = {
    # The client's waits double, so that nine retries outlast a quarter of an hour without a server.
    "PREFECT_CLIENT_MAX_RETRIES": "9",
    # Keeps a line for every case out of the worker's output.
    "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "INFO",
}
_HEADER = """\
# Written by `opledger deploy --print`. Change the configuration and print it again, rather than editing this.
# Once the work pools exist: prefect deploy --all --prefect-file THIS_FILE
"""


class Deployments:
    """The deployments and work pools that a configuration calls for. Only `apply` needs a server."""

    def __init__(self, setup: Setup) -> None:
        self._entries: dict[str, dict[str, Any]] = {}
        self._job = {"env": setup.to_environment() | NO_TELEMETRY | _RUN_SETTINGS}
        pool, scheduled = setup.configuration.config.nightly.work_pool, {"incremental": True}
        self._add(nightly, SCHEDULED, pool, parameters=scheduled, schedules=_schedules(setup))
        self._add(nightly, MANUAL, pool)
        for target in setup.configuration.targets:
            self._add(collect, target.name, target.cluster.work_pool, parameters={"cluster": target.name})
        self.names = list(self._entries)
        self.pools: list[str] = list(dict.fromkeys(each["work_pool"]["name"] for each in self._entries.values()))

    def _add(self, flow: Any, name: str, pool: str | None, **rest: Any) -> None:
        self._entries[f"{flow.name}/{name}"] = {
            "name": name,
            "entrypoint": f"{flow.fn.__module__}.{flow.fn.__name__}",
            "description": flow.description.partition("\n")[0],
            "tags": [TAG],
            "work_pool": {"name": pool, "job_variables": self._job},
            # Runs take turns by a lock of their own. Prefect would end one whose lease on a slot ran out in an outage.
            "concurrency_limit": None,
        } | rest

    def prefect_file(self) -> str:
        content = {"name": "opledger", "pull": [], "deployments": list(self._entries.values())}
        return _HEADER + yaml.safe_dump(content, sort_keys=False, width=120)

    def apply(self) -> list[str]:
        """Creates or updates them, and removes those that the configuration no longer has. Returns what it removed."""
        with get_client(sync_client=True) as client, tempfile.TemporaryDirectory() as directory:
            for pool in self.pools:
                _ensure_pool(client, pool)
            Path(directory, "prefect.yaml").write_text(self.prefect_file(), encoding="utf-8")
            command = [sys.executable, "-m", "prefect", "--no-prompt", "deploy", "--all"]
            environment = os.environ | {"PREFECT_API_URL": str(client.api_url)}
            done = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
            if done.returncode:
                raise OpledgerError(f"`prefect deploy` failed: {(done.stdout + done.stderr).strip()[-500:]}")
            return list(self._remove_others(client))

    def _remove_others(self, client: SyncPrefectClient) -> Iterator[str]:
        for each in client.read_deployments(deployment_filter=DeploymentFilter(tags=DeploymentFilterTags(all_=[TAG]))):
            name = f"{client.read_flow(each.flow_id).name}/{each.name}"
            if name.startswith(f"{collect.name}/") and name not in self._entries:
                client.delete_deployment(each.id)
                yield f"deployment {name}"
            elif self._entries.get(name, {}).get("schedules") == []:
                # `prefect deploy` takes an empty list to mean no change.
                for schedule in each.schedules:
                    client.delete_deployment_schedule(each.id, schedule.id)
                    yield f"schedule of {name}"
        for pool in client.read_work_pools():
            named = WorkPoolFilter(name=WorkPoolFilterName(any_=[pool.name]))
            if pool.description == _POOL_DESCRIPTION and not client.read_deployments(work_pool_filter=named):
                client.delete_work_pool(pool.name)
                yield f"work pool {pool.name}"


def _schedules(setup: Setup) -> list[dict[str, str]]:
    settings = setup.configuration.config.nightly
    if settings.cron is None:
        return []
    try:
        CronSchedule(cron=settings.cron)
    except ValidationError:
        message = f'{settings.cron!r} is not a schedule; write minute, hour, day, month and weekday, like "0 1 * * *"'
        raise Document.read(setup.path).error(["nightly", "cron"], message) from None
    return [{"slug": "nightly", "cron": settings.cron, "timezone": settings.timezone}]


def _ensure_pool(client: SyncPrefectClient, name: str) -> None:
    try:
        kind = client.read_work_pool(name).type
    except ObjectNotFound:
        # `prefect work-pool create` would make the server fetch this template from GitHub.
        template = ProcessWorker.get_default_base_job_template()
        pool = WorkPoolCreate(name=name, type="process", description=_POOL_DESCRIPTION, base_job_template=template)
        kind = client.create_work_pool(pool).type
    if kind != "process":
        raise InputError(f"the work pool {name} is of type {kind}, not process; give `work_pool` another name")
