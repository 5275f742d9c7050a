"""Running the clusters' collections side by side, and seeing each to its end.

Each cluster is a generator that yields while it waits. So one thread serves them all, and a cancellation reaches it.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Generator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar
from uuid import UUID, uuid4

import httpx
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun
from prefect.deployments import run_deployment
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelling, Crashed

from opledger.flows.cluster import RUN_LABEL, UNREACHABLE, collect
from opledger.flows.liveness import HEARTBEAT_LABEL
from opledger.tasks.config import ClusterConfig
from opledger.tasks.nightly.summary import Collection

log = logging.getLogger(__name__)

_Result = TypeVar("_Result")
_Waiting = Generator[None, None, _Result]

# Seconds between two looks at each cluster's flow run.
_POLL_S = 2.0
# The fraction of a stack's time that its run gets as a budget. The rest is for starting and recording.
_BUDGET = 0.9


@dataclass(frozen=True)
class _Ending:
    """How one attempt at collecting a stack ended.

    `fault` is empty on success, and `run` is the id of the run that it recorded, if any. `transient` says that another
    attempt may succeed. `final` says that the cluster's other stacks would fail in the same way, and are not tried.
    """

    fault: str = ""
    run: str = ""
    transient: bool = False
    final: bool = False


def collect_all(
    client: SyncPrefectClient, targets: Sequence[ClusterConfig], asked: Mapping[str, Any]
) -> list[Collection]:
    """Collects every target, and returns what became of each. `asked` are flow parameters that all of them get."""
    stacks: dict[str, list[ClusterConfig]] = defaultdict(list)
    for target in targets:
        stacks[target.name].append(target)
    results: dict[str, list[Collection]] = {}
    with ExitStack() as stack:
        clusters = {
            name: stack.enter_context(closing(_Cluster(client, each, asked).take_turns()))
            for name, each in stacks.items()
        }
        while True:
            for name in [name for name in clusters if name not in results]:
                try:
                    next(clusters[name])
                except StopIteration as ended:
                    results[name] = ended.value
            if len(results) == len(clusters):
                return [collection for name in clusters for collection in results[name]]
            time.sleep(_POLL_S)


class _Cluster:
    """Collects one cluster's stacks in turn, within the cluster's `collect.timeout`."""

    def __init__(self, client: SyncPrefectClient, targets: list[ClusterConfig], asked: Mapping[str, Any]) -> None:
        self._client, self._targets, self._asked = client, targets, asked
        self._name, self._pool = targets[0].name, targets[0].cluster.work_pool
        self._patience = targets[0].cluster.collect
        self._deadline = time.monotonic() + self._patience.timeout

    def take_turns(self) -> _Waiting[list[Collection]]:
        collections, ending = [], _Ending()
        for turn, target in enumerate(self._targets):
            collection = Collection(self._name, target.cluster.stack or "", ending.fault)
            if not ending.final:
                collection, ending = yield from self._persist(collection, len(self._targets) - turn)
            if collection.fault:
                log.error("%s failed: %s", collection, collection.fault)
            else:
                log.info("%s is collected", collection)
            collections.append(collection)
        return collections

    def _persist(self, collection: Collection, sharing: int) -> _Waiting[tuple[Collection, _Ending]]:
        """Collects one stack, retrying transient faults. The time left is split among `sharing` stacks."""
        while True:
            budget = max(1, round(_BUDGET * (self._deadline - time.monotonic()) / sharing))
            ending = yield from self._attempt(collection, budget)
            runs = (*collection.runs, ending.run) if ending.run else collection.runs
            collection = replace(collection, fault=ending.fault, attempts=collection.attempts + 1, runs=runs)
            again = time.monotonic() + self._patience.retry_delay
            if not ending.transient or collection.attempts > self._patience.retries or again > self._deadline:
                return collection, ending
            log.warning("%s: %s; trying again in %g s", collection, ending.fault, self._patience.retry_delay)
            while time.monotonic() < again:
                yield

    def _attempt(self, collection: Collection, budget_s: int) -> _Waiting[_Ending]:
        own = {"cluster": self._name, "stack": collection.stack, "budget": f"{budget_s}s"}
        try:
            child = run_deployment(
                f"{collect.name}/{self._name}",
                parameters={**self._asked, **own, "resume": collection.attempts > 0},
                flow_run_name=f"{self._name} {collection.stack.rpartition('/')[2]}".strip(),
                timeout=0,
                # The client repeats a request whose answer was lost, which must not create a second flow run.
                idempotency_key=uuid4().hex,
            )
        except ObjectNotFound:
            return _Ending("it has no deployment; run `opledger deploy`", final=True)
        assert isinstance(child, FlowRun)
        log.info("%s: attempt %d is flow run %s", collection, collection.attempts + 1, child.id)
        try:
            return (yield from self._watch(child.id))
        except ObjectNotFound:
            return _Ending("its flow run was deleted")
        except BaseException:
            with suppress(httpx.HTTPError, ObjectNotFound):
                self._client.set_flow_run_state(child.id, Cancelling(message="The night was stopped."))
            raise

    def _watch(self, child: UUID) -> _Waiting[_Ending]:
        """Polls a flow run until it ends, falls silent or outlasts the deadline."""
        # Silence is counted in answered polls, so that a server outage is not held against the cluster.
        last_sign, quiet_s = None, 0.0
        while True:
            yield
            try:
                run = self._client.read_flow_run(child)
            except (httpx.TransportError, httpx.HTTPStatusError):
                if time.monotonic() > self._deadline:
                    return _Ending("the Prefect server did not answer", final=True)
                continue
            assert run.state
            if run.state.is_final():
                return _ending_of(run)
            # A new state or heartbeat shows that a worker is alive. Scheduled and Late show nothing, because the server
            # sets them.
            sign = None if run.state.name in ("Scheduled", "Late") else (run.state.id, run.labels.get(HEARTBEAT_LABEL))
            last_sign, quiet_s = sign, quiet_s + _POLL_S if sign == last_sign else 0
            started = not run.state.is_scheduled() and not run.state.is_pending()
            if time.monotonic() > self._deadline:
                fault = f"not finished within {self._patience.timeout:g} s"
            elif quiet_s <= (limit := self._patience.silence if started else self._patience.worker_wait):
                continue
            elif run.state.is_scheduled():
                fault = f"no worker of the pool {self._pool} took it up within {limit:g} s"
            else:
                fault = f"its worker gave no sign of life for {limit:g} s"
                self._client.set_flow_run_state(child, Crashed(message=fault))
                return _Ending(fault, transient=not run.state.is_cancelling())
            self._client.set_flow_run_state(child, Cancelling(message=fault))
            return _Ending(fault, final=True)


def _ending_of(run: FlowRun) -> _Ending:
    assert run.state
    state, run_id = run.state, str(run.labels.get(RUN_LABEL, ""))
    if state.is_completed():
        return _Ending(run=run_id) if run_id else _Ending("its flow run is marked as completed, but recorded no run")
    fault = state.message if state.is_failed() and state.message else f"{state.name}: {state.message or 'no reason'}"
    return _Ending(fault, run_id, transient=state.is_crashed() or state.name == UNREACHABLE)
