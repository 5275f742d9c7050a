"""Comparing the sum of a database's rows for a trace with the time that the trace's kernels take back to back."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from opledger.collectors.launch.attempt import Attempt
from opledger.collectors.launch.hosts import HostConnections
from opledger.collectors.launch.lanes import Lane
from opledger.collectors.launch.supervisor import attempts_at
from opledger.collectors.operators.catalogue import Catalogue
from opledger.collectors.worker.replay_case import replay_case
from opledger.core.case import Case
from opledger.core.collective import is_collective
from opledger.core.errors import InputError, OpledgerError
from opledger.core.finding import Finding
from opledger.core.statistics import Statistics
from opledger.core.topology import ClusterShape, group_for, nearest_group
from opledger.simulators.common.demand import Unsupported
from opledger.simulators.tensorcast.lookup.search import find_rows
from opledger.simulators.tensorcast.lookup.tables import Tables
from opledger.simulators.tensorcast.traces import Trace, Unanswerable, cases_of
from opledger.tasks.cluster.devices import occupy, worker_settings
from opledger.tasks.cluster.survey import ProbedCluster
from opledger.tasks.comparing.engine_error import database_of
from opledger.tasks.planning.plan import Workload

# A trace that launches more kernels than this in one pass is refused.
MAX_LAUNCHES = 100_000
# A replay gets a warning if the interquartile range of its passes exceeds this fraction of their median.
_NOISY_SPREAD = 0.1


@dataclass(frozen=True)
class Part:
    """One case's launches in one pass. `database_us` is its row's time multiplied by their number."""

    kernel_type: str
    case: str
    launches: int
    database_us: float
    replay_us: float


@dataclass(frozen=True)
class Validation:
    """One trace's time from the database and from its replay. `kernels` with the largest difference come first."""

    trace: str
    ranks: int
    database_us: float
    replay_us: float
    passes: int
    spread: float
    kernels: list[Part]
    left_out: list[Unsupported]

    @property
    def ratio(self) -> float:
        return self.database_us / self.replay_us

    def to_json(self) -> dict[str, Any]:
        return {"ratio": self.ratio} | asdict(self)

    def findings(self, tolerance: float) -> Iterator[Finding]:
        if abs(self.ratio - 1) > tolerance:
            expected = f"{1 - tolerance:.2f} to {1 + tolerance:.2f}"
            message = f"the rows add up to {self.ratio:.2f} of the replay, which is outside {expected}"
            yield Finding("ratio", "error", message, self.trace, expected, f"{self.ratio:.2f}")
        for each in self.left_out:
            message = f"{each.op} ({each.share:.1%} of the trace's estimated time) is in neither total: {each.reason}"
            yield Finding("left-out", "warning", message, self.trace)
        if self.spread > _NOISY_SPREAD:
            message = f"the passes spread over {self.spread:.0%}; a quieter machine would give a firmer ratio"
            yield Finding("noise", "warning", message, self.trace)


@dataclass(frozen=True)
class _Replay:
    """A trace that is ready to be replayed.

    `launches` are its cases in order, and `rows` their published times in microseconds. `ranks` is the group that
    runs it, and is empty if a single device does.
    """

    trace: str
    launches: list[Case]
    rows: dict[Case, float]
    ranks: tuple[int, ...]
    left_out: list[Unsupported]


def validate(
    site: ProbedCluster, workload: Workload, directory: Path, seconds: float
) -> tuple[list[Validation], list[Finding]]:
    """Replays each trace for `seconds`. Also returns the warnings about the devices. Nothing is recorded."""
    if site.lost:
        raise OpledgerError("; ".join(site.lost.values()))
    database = database_of(directory, site.shape.stack)
    replays = [_prepare(trace, database, workload.catalogue, site.shape) for trace in workload.traces]
    settings = replace(worker_settings(site, workload.plugins), profiler=None)
    settings = replace(settings, case_timeout_s=settings.case_timeout_s + seconds)
    attempts: list[Attempt] = []
    hosts = [slot.host for slot in site.slots.values()]
    with HostConnections(hosts, settings.plugins) as connections:
        findings = occupy(connections, site, list(site.slots.values()))
        for replay in replays:
            slots = [site.slots[rank] for rank in replay.ranks] or site.operator_slots()[:1]
            attempts += attempts_at(Lane(slots, [replay_case(replay.launches, seconds)]), connections, settings)
            if attempts[-1].status != "ok":
                raise OpledgerError(f"{replay.trace} could not be replayed: {attempts[-1].reason}")
    return list(map(_compare, replays, attempts)), findings


def _prepare(trace: Trace, database: Tables, catalogue: Catalogue, shape: ClusterShape) -> _Replay:
    """Chooses the calls to replay: those with exact rows, on one device or on the group that takes the most time."""
    if not trace.order:
        raise InputError(f"{trace.name} lists queries, not their order and number; give the simulator's Chrome trace")
    needs: dict[int, list[Case]] = {}
    reasons: dict[int, str] = {}
    for position, call in enumerate(trace.calls):
        try:
            needs[position] = cases_of(call, database.mapping, catalogue, shape.stack.kind, shape.grid)
        except Unanswerable as error:
            needs[position], reasons[position] = [], str(error)
    matches = find_rows(database, (case for cases in needs.values() for case in cases))
    rows = {case: match.latency_us for case, match in matches.items()}
    groups = {case: _group(case, catalogue, shape) for case in rows}
    busiest: dict[tuple[int, ...], float] = defaultdict(float)
    for position, cases in needs.items():
        for case in cases:
            if group := groups.get(case):
                busiest[group] += rows[case] * trace.counts[position]
    ranks = max(busiest, key=busiest.__getitem__, default=())
    for position, cases in needs.items():
        for case in cases:
            if case not in rows:
                reasons[position] = (
                    f"the database lacks an exact {case.kernel_type} row; `opledger run --trace` adds it"
                )
            elif case.kernel_type in catalogue and catalogue[case.kernel_type].needs_profiler:
                reasons[position] = f"{case.kernel_type} runs outside torch's stream, so a replay cannot time it"
            elif groups[case] is None:
                reasons[position] = "the cluster has too few devices for its group"
            elif groups[case] not in ((), ranks):
                reasons[position] = f"a replay has one group of ranks, and that of {len(ranks)} takes more time"
    launches = [case for position in trace.order if position not in reasons for case in needs[position]]
    left_out = _left_out(trace, reasons)
    if not launches:
        raise InputError(
            f"{trace.name}: nothing to compare: {left_out[0].reason if left_out else 'every call is free'}"
        )
    _check_size(trace.name, launches, catalogue, shape, len(ranks) or 1)
    return _Replay(trace.name, launches, rows, ranks, left_out)


def _group(case: Case, catalogue: Catalogue, shape: ClusterShape) -> tuple[int, ...] | None:
    """The ranks on which a run measures the case: () for a single device, and None if the cluster has too few."""
    if is_collective(case.kernel_type):
        return group_for(case.attrs["num_devices"], case.attrs["topology_tier"], shape.grid, shape.ranks)
    return nearest_group(catalogue[case.kernel_type].ranks(case), shape.grid, shape.ranks)


def _left_out(trace: Trace, reasons: dict[int, str]) -> list[Unsupported]:
    """The calls that are in neither total."""
    shares, totals = trace.shares(), defaultdict[tuple[str, str], float](float)
    for position, reason in reasons.items():
        totals[trace.calls[position].op, reason] += shares[position]
    return Unsupported.ranked(totals)


def _check_size(name: str, launches: Sequence[Case], catalogue: Catalogue, shape: ClusterShape, ranks: int) -> None:
    if len(launches) > MAX_LAUNCHES:
        raise InputError(f"{name} launches {len(launches):,} kernels, and the limit is {MAX_LAUNCHES:,}; shorten it")
    counts = Counter(launches)
    # The replay gives each launch its own copy of every input but the first.
    held = sum(
        spec.nbytes * (count if slot else 1) for case, count in counts.items() for slot, spec in enumerate(case.inputs)
    )
    working = max((catalogue[c.kernel_type].footprint(c) for c in counts if c.kernel_type in catalogue), default=0)
    usable = shape.usable_bytes(ranks)
    if held + working > usable:
        raise OpledgerError(
            f"{name} needs about {(held + working) / 2**30:.1f} GiB on each device for its layers' weights, "
            f"and {usable / 2**30:.1f} are to spare; simulate fewer layers"
        )


def _compare(replay: _Replay, attempt: Attempt) -> Validation:
    parts = [
        Part(case.kernel_type, str(case), count, replay.rows[case] * count, attempt.counters[case.id])
        for case, count in Counter(replay.launches).items()
    ]
    total = Statistics.of(max(attempt.rank_samples_us, key=statistics.median))
    return Validation(
        trace=replay.trace,
        ranks=len(attempt.rank_samples_us),
        database_us=sum(part.database_us for part in parts),
        replay_us=total.median_us,
        passes=total.sample_count,
        spread=total.spread or 0,
        kernels=sorted(parts, key=lambda part: -abs(part.database_us - part.replay_us)),
        left_out=replay.left_out,
    )
