"""Measuring a shard of a run's cases on the cluster's devices."""

import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace

from opledger.collectors.ascend.profiling import ProfiledJob, attributed, capture_findings, gather
from opledger.collectors.launch.attempt import Attempt
from opledger.collectors.launch.hosts import HostConnections
from opledger.collectors.launch.supervisor import Lane, Supervisor
from opledger.collectors.operators.engine import OVERHEADS
from opledger.core.collective import is_collective
from opledger.tasks.cluster.devices import occupy, states_afterwards, worker_settings
from opledger.tasks.cluster.survey import ProbedCluster
from opledger.tasks.planning.plan import PlannedCase
from opledger.tasks.running.run import Run

# The most cases that a shard has for each device. Every shard starts its workers anew, which costs seconds.
_SHARD_CASES = 1000
# The same under a profiler, whose capture should stay under five minutes and within the range of the markers.
_PROFILED_SHARD_CASES = 200
# How many of a shard's new cases are controls, which every device measures so that a slow one shows.
_CONTROLS = 6
# A shard with fewer new cases than this has no controls.
_CASES_FOR_CONTROLS = 24


def shards(cases: Sequence[PlannedCase], site: ProbedCluster) -> list[list[PlannedCase]]:
    """Splits cases into shards, which are lists that can share their workers, and keeps their order.

    Cases that a trace calls for never share a shard with those that none does.
    """
    profiled = bool(worker_settings(site).profiler)
    size = _PROFILED_SHARD_CASES if profiled else _SHARD_CASES
    alike: dict[object, list[PlannedCase]] = defaultdict(list)
    for planned in cases:
        kernel = planned.case.kernel_type
        unprofiled = profiled and kernel in OVERHEADS
        alike[planned.ranks, is_collective(kernel), bool(planned.share), unprofiled].append(planned)
    sizes = {key: size * (1 if same[0].ranks else len(site.operator_slots())) for key, same in alike.items()}
    return [same[at : at + sizes[key]] for key, same in alike.items() for at in range(0, len(same), sizes[key])]


def lanes_for(run: Run, site: ProbedCluster, cases: Sequence[PlannedCase]) -> list[Lane]:
    """Deals a shard's cases out to the devices.

    Where there is a choice, a case that is measured again goes to another device, and none goes to a slow one.
    """
    if cases[0].ranks:
        return [Lane([site.slots[rank] for rank in cases[0].ranks], [planned.case for planned in cases])]
    slots = site.operator_slots()
    healthy = [slot for slot in slots if (run.context.ranks.get(str(slot)),) not in run.avoided]
    lanes = {str(slot): Lane([slot], []) for slot in healthy or slots}
    # Without a history, only cases that every device measures can show that one of them is slow.
    new = [
        each.case.id for each in cases if each.case.id not in run.context.histories and each.case.id not in run.attempts
    ]
    checked = run.context.settings.check and len(new) >= _CASES_FOR_CONTROLS
    controls = new[:: math.ceil(len(new) / _CONTROLS)] if checked else []
    turns = deque(lanes)
    for case in (planned.case for planned in cases):
        if case.id in controls:
            for lane in lanes.values():
                lane.pending.append(case)
            continue
        tried = Counter(attempt.place for attempt in run.attempts.get(case.id, ()))
        name = next((each for each in turns if each not in tried), None) or min(turns, key=tried.__getitem__)
        lanes[name].pending.append(case)
        turns.remove(name)
        turns.append(name)
    return [lane for lane in lanes.values() if lane.pending]


def measure(run: Run, site: ProbedCluster, cases: Sequence[PlannedCase], until: float = math.inf) -> list[ProfiledJob]:
    """Measures each case once, and adds the attempts to the run.

    Under a profiler, the times are in the captures of the jobs that are returned, and `check_capture` adds them.
    """
    settings = worker_settings(site, run.manifest["plugins"])
    # An engine's overheads are the host's time, to which a profiler would add its own.
    settings = replace(settings, profiler=None) if cases[0].case.kernel_type in OVERHEADS else settings
    lanes = lanes_for(run, site, cases)
    hosts = {slot.host for lane in lanes for slot in lane.slots}
    label = f"{len(run.attempts):06d}-{(started_ns := time.time_ns())}"
    run.show_progress()
    if cause := next((site.lost[host] for host in hosts if host in site.lost), None):
        for planned in cases:
            run.add(Attempt(planned.case.id, "crashed", cause))
        return []
    if time.monotonic() >= until:
        return []
    with run.timed() as clock, HostConnections(list(hosts), settings.plugins) as connections:
        clock.switch_to("lock_wait")
        # All of the cluster's devices on these hosts are locked, so that a neighbour's work cannot disturb a timing.
        slots = [slot for slot in site.slots.values() if slot.host in hosts]
        run.directory.add_findings(occupy(connections, site, slots, until))
        clock.switch_to("measuring")
        supervisor = Supervisor(connections, settings, run.directory.path / "logs" / label, run.add)
        try:
            supervisor.run(lanes, until)
        finally:
            clock.count_as("starting", supervisor.starting_seconds)
        run.note_devices(started_ns, *states_afterwards(connections, site, slots))
        connections.unlock()
        jobs = [
            gather(connections, launch, settings, run.directory.path / "captures" / f"{label}-{launch.ranks[0].name}")
            for launch in supervisor.launches
            if any(attempt.timing == "kernel" for attempt in launch.attempts)
        ]
        site.lost |= {host: connections.lost(host) for host in hosts if connections.lost(host)}
        run.place_on(site)
    return jobs


def check_capture(run: Run, job: ProfiledJob) -> None:
    """Checks a profiled job's captures, and adds the attempts whose times they hold.

    A capture's errors are only warnings of the run: the cases that they touch are tried again, and fail by themselves.
    """
    findings = capture_findings(job)
    run.directory.add_findings(
        replace(each, severity="warning") if each.severity == "error" else each for each in findings
    )
    for attempt in attributed(job, findings):
        run.add(attempt)
