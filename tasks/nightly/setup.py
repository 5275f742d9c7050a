"""The steps that only deployed flows take: loading their configuration, and reading and reporting on the store."""

import hashlib
import logging
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from opledger.collectors.launch.hosts import HostError
from opledger.core.errors import InputError, OpledgerError
from opledger.core.finding import Finding
from opledger.core.stack import Stack, is_safe_name
from opledger.documents.paths import state_directory, user_path
from opledger.storage import snapshots
from opledger.storage.files import locked
from opledger.storage.location import checked_location, is_url, store_at
from opledger.storage.runs import RunDirectory, manifests
from opledger.storage.store import Store, StoreUnreachable
from opledger.tasks.config import Configuration, is_suite_path
from opledger.tasks.nightly.summary import Collection
from opledger.tasks.report import nights, write_report
from opledger.tasks.running.audit import audit_configured, measured_layouts
from opledger.tasks.running.request import Request
from opledger.tasks.running.run import interrupted_runs
from opledger.tasks.validating import judge_night

log = logging.getLogger(__name__)

# The errors after which a later retry may succeed.
TRANSIENT = (HostError, StoreUnreachable)


@dataclass(frozen=True)
class Setup:
    """The configuration file and the store of a deployment."""

    path: Path
    configuration: Configuration
    store: str

    @classmethod
    def load(cls, path: Path, store: str | None = None) -> "Setup":
        path = path.absolute()
        configuration = Configuration.load(path)
        location = store or configuration.config.nightly.store
        if not store and not is_url(checked_location(location)):
            location = str(path.parent / user_path(location))
        return cls(path, configuration, checked_location(location))

    def to_environment(self) -> dict[str, str]:
        return {"OPLEDGER_DEPLOYED_CONFIG": str(self.path), "OPLEDGER_DEPLOYED_STORE": self.store}

    @classmethod
    def from_environment(cls) -> "Setup":
        """Loads the setup that the deployment's environment variables name.

        A worker's own OPLEDGER_CONFIG takes precedence, since its machine may keep the file elsewhere.
        """
        path = os.environ.get("OPLEDGER_CONFIG") or os.environ.get("OPLEDGER_DEPLOYED_CONFIG")
        if not path or not Path(path).is_absolute() or not Path(path).exists():
            raise InputError(
                f"the worker on {os.uname().nodename} has no configuration{f' at {path}' if path else ''}; "
                "set its OPLEDGER_CONFIG to the file's absolute path"
            )
        return cls.load(Path(path), os.environ.get("OPLEDGER_DEPLOYED_STORE"))

    def beside(self, name: str) -> str:
        """Resolves a path against the configuration file's directory, because flow runs start in a temporary one."""
        return str(self.path.parent / user_path(name))

    def tag(self, name: str) -> str:
        """A short word for something of this store, such as a cluster, that is the same every night."""
        return hashlib.sha256(f"{self.store} {name}".encode()).hexdigest()[:12]

    def turn(self, name: str, wait: bool = True) -> AbstractContextManager[None]:
        """The lock by which this machine's flow runs of one deployment take turns.

        Without `wait`, entering it raises BlockingIOError while another run has its turn.
        """
        return locked(state_directory() / "turns" / self.tag(name), wait)

    def suite(self, name: str) -> str:
        return self.beside(name) if is_suite_path(name) else name


def runs_of(store: Store, cluster: str, stack: str | None) -> dict[str, dict[str, Any]]:
    """The manifests of a cluster's runs on one stack, or else on any, by the runs' ids."""
    return {
        directory.id: each
        for directory, each in manifests(store)
        if each.get("cluster") == cluster and (not stack or stack == each["stack"])
    }


def _manifests_of(request: Request) -> Iterable[dict[str, Any]]:
    return runs_of(request.store, request.target.name, request.target.cluster.stack).values()


def begun(request: Request) -> bool:
    """Whether a run of this cluster and stack was started within the last `collect.timeout`.

    A retry resumes only if there is such a run. Resuming without one would report old values as tonight's work.
    """
    now, timeout = datetime.now(timezone.utc), request.target.cluster.collect.timeout
    return any(
        (now - datetime.fromisoformat(each["started_at"])).total_seconds() < timeout for each in _manifests_of(request)
    )


def salvage(request: Request) -> None:
    """Records what the cluster's interrupted runs had measured, so that it is published. They can still be resumed."""
    for stack in {each["stack"] for each in _manifests_of(request) if each["state"] == "running"}:
        _record_interrupted(request.store, Stack.parse(stack))


def _record_interrupted(store: Store, stack: Stack | None) -> None:
    for run in interrupted_runs(store, stack):
        with closing(run):
            log.info("recording what the interrupted run %s had measured", run.id)
            run.record_journaled()


def open_store(location: str) -> tuple[Store, str | None]:
    """Opens the store with every cluster's latest rows. Returns it and the name of its current snapshot."""
    store = store_at(location)
    # Opening an unreachable shared store falls back on this machine's copy, which lacks tonight's runs. `sole_writer`
    # raises instead.
    with store.sole_writer():
        previous = snapshots.current(store)
    _record_interrupted(store, None)
    return store, previous


def read_collection(store: Store, collection: Collection) -> Collection:
    """Completes a collection with the stack, case counts and findings that the store has for its runs.

    Each retry takes up what the runs before it left, so the `ok` cases are summed and all else comes from the last run.
    """
    measured = 0
    for run_id in collection.runs:
        directory = RunDirectory(store.runs / run_id)
        if not is_safe_name(run_id) or not (directory.path / "manifest.json").exists():
            fault = f"its run {run_id} is not in the store that is published; every worker must reach the same store"
            return replace(collection, fault=collection.fault or fault)
        manifest = directory.read("manifest")
        cases = Counter(manifest["cases"])
        measured += cases["ok"]
        collection = replace(
            collection, stack=manifest["stack"], cases=dict(cases, ok=measured), findings=directory.findings()
        )
    return collection


def audit_collection(setup: Setup, store: Store, collection: Collection) -> Collection:
    """Audits what a cluster measured of its configured models and traces, if this machine has the simulator.

    It also judges the engine's steps, if the cluster timed any. The results go into the run's directory, and a wrong
    answer or a prediction beyond the tolerance fails the collection.
    """
    if collection.fault or not collection.runs:
        return collection
    target = setup.configuration.select_one(collection.cluster, collection.stack)
    directory = RunDirectory(store.runs / collection.runs[-1])
    manifest = directory.read("manifest")
    ending = audit_configured(store, Stack.parse(collection.stack), target, measured_layouts(manifest))
    ending.findings.extend(judge_night(store, target, manifest))
    if not (ending.audits or ending.findings):
        return collection
    directory.add_findings(ending.findings)
    directory.update_manifest(**ending.about_audits)
    store.share()
    wrong = (f"{each.place}: {each.message}" for each in ending.findings if each.severity == "error")
    return replace(collection, fault=next(wrong, ""), findings=[*collection.findings, *ending.findings])


def current_snapshot(store: Store) -> str | None:
    return snapshots.current(store)


def keep_findings(location: str, findings: Sequence[Finding]) -> None:
    """Leaves a night's own findings in the store, for later reports.

    The store may be what failed. A night that was refused before it opened one does not create it.
    """
    try:
        if location and findings and (store := store_at(location)).root.exists():
            nights.keep(store, findings)
    except (OpledgerError, OSError) as error:
        log.warning("later reports will lack this night's failures: %s", error)


def write_night_report(setup: Setup, store: Store, findings: Sequence[Finding]) -> Path:
    """Writes tonight's HTML report and returns its path. Only the newest `keep.snapshots` reports are kept."""

    config = setup.configuration.config
    directory = Path(setup.beside(config.nightly.reports)) if config.nightly.reports else store.root / "reports"
    path = directory / f"night-{datetime.now(timezone.utc):%Y%m%dT%H%M%S}Z.html"
    directory.mkdir(parents=True, exist_ok=True)
    write_report(store, path, findings)
    for old in sorted(directory.glob("night-*T*Z.html"))[: -config.keep.snapshots]:
        old.unlink()
    return path
