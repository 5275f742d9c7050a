"""Deciding whether a run or a night needs a message, and sending it. Nothing that goes wrong here costs a result."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from opledger.core.errors import OpledgerError
from opledger.core.stack import Stack
from opledger.storage import snapshots
from opledger.storage.location import store_at
from opledger.storage.store import Store
from opledger.tasks.comparing.changes import Changes, changes_in
from opledger.tasks.nightly.setup import Setup, read_collection, runs_of, write_night_report
from opledger.tasks.nightly.summary import Collection, Night
from opledger.tasks.notifying import problems
from opledger.tasks.notifying.delivery import deliver
from opledger.tasks.notifying.memory import remembering
from opledger.tasks.notifying.message import body_of, slowdowns, title_of
from opledger.tasks.running.request import Request, Summary

log = logging.getLogger(__name__)

# So many messages that no service took are sent along with the next.
_MOST_OWED = 3


def announce_night(setup: Setup, night: Night, deployment: str) -> None:
    _announce(setup, night, f"night {deployment}", lambda: night.report)


def announce_missed_night(setup: Setup, deployment: str, key: str, text: str) -> None:
    """For a night that could not speak for itself. The problem stands until that deployment's next night ends."""
    sighting = problems.Sighting(f"night {deployment}", [problems.Problem(problems.NIGHT, key, text)], set())
    if setup.configuration.config.notify:
        with _harmless():
            _tell(setup, [sighting], {}, lambda: None)


def announce_run(request: Request, outcome: Summary | Exception) -> None:
    """A run writes a report only if there is a message to name it in."""
    if not request.configuration.config.notify or not (document := request.target.document):
        return
    setup, store = Setup(document.path.absolute(), request.configuration, request.store.location), request.store
    if isinstance(outcome, Summary):
        collection = Collection(outcome.cluster, outcome.stack, runs=(outcome.run_id,), findings=outcome.findings)
        night = Night([collection], notes=outcome.findings, snapshot=outcome.database and outcome.snapshot)
    else:
        fault = str(outcome) if isinstance(outcome, OpledgerError | OSError) else repr(outcome)
        night = Night([Collection(request.target.name, request.target.cluster.stack or "", fault)])

    def report() -> str | None:
        if not snapshots.current(store):
            return None
        return str(write_night_report(setup, store, [each for each in night.own_findings if each.check == "cluster"]))

    # Another cluster's or stack's good run cures nothing of this one's.
    _announce(setup, night, f"run {request.target.name} {request.target.cluster.stack or ''}", report)


def _announce(setup: Setup, night: Night, origin: str, report: Callable[[], str | None]) -> None:
    if not setup.configuration.config.notify:
        return
    sightings, changes = [problems.of_night(night, origin)], {}
    for configured in night.collections:
        collection, cases = configured, problems.Cases()
        # What the store cannot tell is left out, and the rest is still announced.
        with _harmless():
            if collection.runs:
                store = store_at(setup.store)
                collection = collection if collection.findings else read_collection(store, collection)
                cases = problems.Cases.of(store, collection)
                changes[str(collection)] = changes_in(store, Stack.parse(collection.stack), collection.runs)
            else:
                changes |= _before_the_end(store_at(setup.store), collection, night.started_at)
        # A cluster's only stack need not be configured, and is then unknown while the cluster is down.
        several = sum(target.name == collection.cluster for target in setup.configuration.targets) > 1
        scope = f"{origin} {collection if several else collection.cluster}"
        sightings += problems.of_collection(collection, cases, scope)
        if collection.runs:
            sightings.append(problems.of_unranked(collection, changes.get(str(collection), Changes()), scope))
    with _harmless():
        _tell(setup, sightings, changes, report)


def _before_the_end(store: Store, collection: Collection, since: str) -> dict[str, Changes]:
    """What a cluster changed that ended without naming its run, as after a timeout. Its finished cases are recorded."""
    runs = defaultdict(list)
    for run_id, each in runs_of(store, collection.cluster, collection.stack).items():
        if each.get("started_at", "") >= since:
            runs[each["stack"]].append(run_id)
    return {str(replace(collection, stack=name)): changes_in(store, Stack.parse(name), runs[name]) for name in runs}


def _tell(
    setup: Setup,
    sightings: Sequence[problems.Sighting],
    changes: Mapping[str, Changes],
    report: Callable[[], str | None],
) -> None:
    urls = setup.configuration.config.notify
    with remembering(setup.store) as memory:
        new, known = memory.news(sightings)
        bodies = []
        if new or any(map(slowdowns, changes.values())):
            path = None
            with _harmless():
                path = report()
            where = f"{path} on {os.uname().nodename}" if path else "none was written"
            bodies.append(body_of(setup.store, where, new, known, changes))
        if not (bodies or memory.owed):
            return
        owed = (f"Not delivered at the time:\n{body}" for body in reversed(memory.owed))
        failures = deliver(urls, title_of(new, changes), "\n\n".join([*bodies, *owed]))
        for failure in failures:
            log.warning("%s: %s", failure.place, failure.message)
        memory.owed = [*memory.owed, *bodies][-_MOST_OWED:] if len(failures) == len(urls) else []


@contextmanager
def _harmless() -> Iterator[None]:
    """Turns any failure into a warning. Another library's error may quote a URL, so only its type is named."""
    try:
        yield
    except Exception as error:  # noqa: BLE001
        log.warning("notifying failed in part: %s", error if isinstance(error, OpledgerError) else type(error).__name__)
