"""The order of a run's work: its plan, as far as a budget allows, and then what the results call for."""

import logging
import math
import time
from collections.abc import Iterator
from dataclasses import replace

from opledger.core.measurement import FAILURES
from opledger.tasks.cluster.devices import worker_settings
from opledger.tasks.cluster.survey import ProbedCluster
from opledger.tasks.planning.plan import PlannedCase
from opledger.tasks.running.budget import by_value, ending_seconds, export_seconds, next_batch
from opledger.tasks.running.incremental import widened
from opledger.tasks.running.measure import shards
from opledger.tasks.running.run import Run

log = logging.getLogger(__name__)

# Each addition to the plan starts workers again.
_MOST_ADDITIONS = 20


def last_moment(run: Run, site: ProbedCluster, started: float, until: float) -> float:
    """When measuring has to stop, for the run to have published and ended by `until`."""
    if until == math.inf:
        return until
    export = export_seconds(until - started) if worker_settings(site).profiler else 0
    return until - export - ending_seconds(run.store, len(run.planned), time.monotonic() - started)


def scheduled(run: Run, site: ProbedCluster, until: float = math.inf) -> Iterator[list[PlannedCase]]:
    """Shards, each of which must be recorded before the next is asked for. After `until`, all the rest is one."""
    for additions in range(_MOST_ADDITIONS + 1):
        if additions and not _widen(run) and not _refine(run):
            return
        while (waiting := run.unrecorded(run.planned)) and time.monotonic() < until:
            if until < math.inf:
                waiting = _affordable(run, site, waiting, until - time.monotonic())
            yield from (shard for shard in shards(waiting, site) if time.monotonic() < until)
        if waiting:
            yield waiting
            # There is no time to measure them, but recording them is how the next run learns of the doubt.
            if _widen(run):
                yield run.unrecorded(run.planned)
            return


def _affordable(run: Run, site: ProbedCluster, waiting: list[PlannedCase], seconds_left: float) -> list[PlannedCase]:
    seconds = {case_id: history.device_seconds for case_id, history in run.context.histories.items()}
    seconds |= {case_id: attempts[0].device_seconds for case_id, attempts in run.attempts.items() if attempts}
    return next_batch(by_value(waiting), seconds, len(site.operator_slots()), seconds_left)


def _widen(run: Run) -> bool:
    """Adds the cases that a moved canary puts in doubt."""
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
    reserve = run.reserve
    offered = {case_id for case_id, planned in reserve.items() if planned.need == "refined"}
    wanted = dict.fromkeys(case_id for family in run.families for case_id in family.wanted(run.context.times, offered))
    if wanted:
        log.info("refining sweeps with %d more cases", len(wanted))
        run.extend([reserve[case_id] for case_id in wanted])
    return bool(wanted)
