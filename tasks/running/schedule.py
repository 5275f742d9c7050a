"""The order of a run's work: first its plan, as far as the budget allows, and then the cases that its results add."""

import logging
import math
import time
from collections.abc import Generator, Iterator
from dataclasses import replace

from opledger.core.measurement import FAILURES
from opledger.tasks.cluster.devices import worker_settings
from opledger.tasks.cluster.survey import ProbedCluster
from opledger.tasks.planning.plan import PlannedCase
from opledger.tasks.running.aiming import Aiming
from opledger.tasks.running.budget import by_value, ending_seconds, export_seconds, next_batch
from opledger.tasks.running.incremental import widened
from opledger.tasks.running.measure import shards
from opledger.tasks.running.run import Run

log = logging.getLogger(__name__)

# How many times a run may extend its plan by widening or refining. A model's rounds have their own limit.
_MOST_ADDITIONS = 20
# What a model's run took to start beyond this many seconds was spent simulating, and says nothing of how it will end.
_MOST_STARTING_SECONDS = 20.0


def last_moment(run: Run, site: ProbedCluster, started: float, until: float) -> float:
    """The time at which measuring must stop, so that the run has published and ended by `until`.

    All times are readings of `time.monotonic()`, and `started` is when the budget began.
    """
    if until == math.inf:
        return until
    export = export_seconds(until - started) if worker_settings(site).profiler else 0
    starting = time.monotonic() - started
    if run.manifest.get("layouts"):
        starting = min(starting, _MOST_STARTING_SECONDS)
    return until - export - ending_seconds(run.store, len(run.planned), starting)


def scheduled(run: Run, site: ProbedCluster, until: float = math.inf) -> Iterator[list[PlannedCase]]:
    """Yields the run's shards, which are the lists of cases that are measured and recorded together.

    The caller must record each shard before it asks for the next, because the results decide what follows. Once the
    monotonic time `until` has passed, the remaining cases are yielded without being split, to be recorded as deferred.
    """
    aiming, additions = Aiming(run, len(site.operator_slots()), bool(worker_settings(site).profiler)), 0
    while True:
        while (waiting := run.unrecorded(run.planned)) and time.monotonic() < until:
            if until < math.inf:
                waiting = _affordable(run, site, waiting, until - time.monotonic())
            yield from (shard for shard in shards(waiting, site) if time.monotonic() < until)
        if waiting:
            yield waiting
            # No time is left for the cases that widening adds. Recording them as deferred tells the next run that they
            # are in doubt.
            if _widen(run):
                yield run.unrecorded(run.planned)
            aiming.judge(seconds_left=0)
            return
        additions += 1
        # A sweep's cases and a model's share their round, but widening comes first, since both build on its times.
        if additions <= _MOST_ADDITIONS and _widen(run):
            continue
        if (additions <= _MOST_ADDITIONS and _refine(run)) | aiming.refine(until - time.monotonic()):
            continue
        if not (yield from _checked(aiming, site, until)):
            return


def _checked(aiming: Aiming, site: ProbedCluster, until: float) -> Generator[list[PlannedCase], None, bool]:
    """Yields the shards of the models' held-out steps. Returns whether those showed that more cases are needed."""
    yield from (shard for shard in shards(aiming.to_check(until - time.monotonic()), site) if time.monotonic() < until)
    return aiming.judge(until - time.monotonic())


def _affordable(run: Run, site: ProbedCluster, waiting: list[PlannedCase], seconds_left: float) -> list[PlannedCase]:
    return next_batch(by_value(waiting), run.device_seconds(), len(site.operator_slots()), seconds_left)


def _widen(run: Run) -> bool:
    """Adds to the plan the up-to-date cases that a moved canary puts in doubt. Returns whether there were any.

    The canary is the sample of up-to-date cases that an incremental run measures anyway. One of them, or a stale or
    widened case, has moved if it has a confirmed change or now fails.
    """
    if up_to_date := [planned for planned in run.reserve.values() if planned.need == "fresh"]:
        compared = [planned for planned in run.planned if planned.need in ("stale", "canary", "widened")]
        moved = {
            planned.case.id
            for planned in compared
            if planned.case.id in run.changed or run.recorded[planned.case.id] in FAILURES
        }
        if wider := widened(compared, moved, up_to_date):
            log.info("%d of %d cases moved, so the canary widens by %d", len(moved), len(compared), len(wider))
            run.extend([replace(planned, need="widened") for planned in wider])
            return True
    return False


def _refine(run: Run) -> bool:
    """Adds to the plan the sizes that the refined sweeps ask for next. Returns whether there were any."""
    reserve = run.reserve
    offered = {case_id for case_id, planned in reserve.items() if planned.need == "refined"}
    asked = (family.wanted(run.context.times, offered, run.earlier_us) for family in run.families)
    wanted = dict.fromkeys(case_id for own in asked for case_id in own)
    if wanted:
        log.info("refining sweeps with %d more cases", len(wanted))
        run.extend([reserve[case_id] for case_id in wanted])
    return bool(wanted)
