"""Measuring a shard of a run's cases on the cluster's devices."""

import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace

from opledger.collectors.ascend.profiling import ProfiledJob, attributed, capture_findings, gather
from opledger.collectors.launch.attempt import Attempt
from opledger.collectors.launch.lanes import Lane
from opledger.collectors.launch.supervisor import Supervisor
from opledger.collectors.operators.engine import OVERHEADS
from opledger.core.collective import is_collective
from opledger.tasks.cluster.devices import worker_settings
from opledger.tasks.cluster.survey import ProbedCluster
from opledger.tasks.cluster.workers import ClusterWorkers
from opledger.tasks.planning.plan import PlannedCase
from opledger.tasks.running.run import Run

# The most cases that a shard has for each device. A shard is reviewed and recorded as a whole.
_SHARD_CASES = 1000
# A case is heavy if it has this many operations or bytes of input. Those go first, so that no device ends long after
# the others.
_HEAVY_FLOPS, _HEAVY_BYTES = 10**8, 2**21
# How many of a shard's new cases are controls, which every device measures so that a slow one shows.
_CONTROLS = 6
# A shard with fewer new cases than this has no controls.
_CASES_FOR_CONTROLS = 24


def shards(cases: Sequence[PlannedCase], site: ProbedCluster) -> list[list[PlannedCase]]:
    """Splits cases into shards, which are lists that can share their workers, and keeps their order.

    Cases that a trace calls for have shards of their own, and so are recorded first. Under a profiler they do not,
    because each shard costs the start and the export of a capture.
    """
    profiled = bool(worker_settings(site).profiler)
    alike: dict[object, list[PlannedCase]] = defaultdict(list)
    for planned in cases:
        kernel = planned.case.kernel_type
        apart = kernel in OVERHEADS if profiled else bool(planned.share)
        alike[planned.ranks, is_collective(kernel), apart].append(planned)
    sizes = {key: _SHARD_CASES * (1 if same[0].ranks else len(site.operator_slots())) for key, same in alike.items()}
    return [same[at : at + sizes[key]] for key, same in alike.items() for at in range(0, len(same), sizes[key])]


def lanes_for(run: Run, site: ProbedCluster, cases: Sequence[PlannedCase]) -> list[Lane]:
    """Deals a shard's cases out to the devices.

    Where there is a choice, a case that is measured again goes to another device, and none goes to a slow one. A device
    that runs out of work may take over the first attempts of another.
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
        if not tried:
            lanes[name].movable.add(case.id)
        turns.remove(name)
        turns.append(name)
    return [lane for lane in lanes.values() if lane.pending]


def heavy_first(cases: Sequence[PlannedCase]) -> list[PlannedCase]:
    """The heavy cases by falling work, with those of one weight together, and then the others in their order."""
    sweeps: dict[object, list[PlannedCase]] = defaultdict(list)
    light: list[PlannedCase] = []
    for planned in cases:
        largest = max(planned.case.inputs[1:], key=lambda spec: spec.nbytes, default=None)
        is_heavy = planned.flops >= _HEAVY_FLOPS or sum(spec.nbytes for spec in planned.case.inputs) >= _HEAVY_BYTES
        (sweeps[planned.case.kernel_type, largest] if is_heavy else light).append(planned)

    def work(planned: PlannedCase) -> float:
        return planned.flops / _HEAVY_FLOPS + planned.bytes_moved / _HEAVY_BYTES

    ordered = sorted(sweeps.values(), key=lambda sweep: -max(map(work, sweep)))
    return [*(planned for sweep in ordered for planned in sorted(sweep, key=work, reverse=True)), *light]


def measure(
    workers: ClusterWorkers, run: Run, site: ProbedCluster, cases: Sequence[PlannedCase], until: float = math.inf
) -> list[ProfiledJob]:
    """Measures each case once, and adds the attempts to the run.

    Under a profiler, the times are in the captures of the jobs that are returned, and `check_capture` adds them.
    """
    # Under a budget the cases are in the order of their value. A group's ranks all end together.
    lanes = lanes_for(run, site, cases if until < math.inf or cases[0].ranks else heavy_first(cases))
    hosts = {slot.host for lane in lanes for slot in lane.slots}
    label = f"{len(run.attempts):06d}-{(started_ns := time.time_ns())}"
    run.show_progress()
    if cause := next((site.lost[host] for host in hosts if host in site.lost), None):
        for planned in cases:
            run.add(Attempt(planned.case.id, "crashed", cause))
        return []
    if time.monotonic() >= until:
        return []
    with run.timed() as clock:
        pool = workers.pool(run.manifest["plugins"])
        connections, pool.logs = pool.connections, run.directory.path / "logs" / label
        clock.switch_to("lock_wait")
        if warnings := workers.occupy(hosts, until):
            run.directory.add_findings(warnings)
        clock.switch_to("measuring")
        supervisor = Supervisor(pool, run.add, {each.case.id: each.precision for each in cases if each.precision})
        try:
            supervisor.run(lanes, until)
        finally:
            clock.count_as("starting", supervisor.starting_seconds)
        run.note_devices(started_ns, *workers.states())
        captured = [
            each for each in supervisor.launches if any(attempt.timing == "kernel" for attempt in each.attempts)
        ]
        if captured:
            workers.release()
        captures = run.directory.path / "captures"
        jobs = [
            gather(connections, each, pool.settings, captures / f"{label}-{each.ranks[0].name}") for each in captured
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
