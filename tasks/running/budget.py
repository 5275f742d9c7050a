"""Fitting a run into a time budget: how much time to reserve for its end, and which cases to measure first."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import get_args

from opledger.storage.store import Store
from opledger.tasks.planning.plan import MeasureReason, PlannedCase

# The least time reserved for shutting down, however quickly the run started.
_LEAST_ENDING_SECONDS = 4.0
# The most time reserved for shutting down, however slowly the run started.
_MOST_ENDING_SECONDS = 60.0
# The most time reserved for a profiler's export, however large the budget.
_MOST_EXPORT_SECONDS = 300.0
# Estimated time to record and publish one case. It is reserved for every planned case.
_SECONDS_PER_CASE = 0.001
# Estimated speed of writing the database's CSV files again. A lower figure reserves more time.
_DATABASE_BYTES_PER_SECOND = 2e6
# The device time assumed for a case while no case has a known one.
_UNKNOWN_CASE_SECONDS = 0.1
# Batches are not halved below this length, because another capture or group would cost more than a wrong estimate does.
_SHORTEST_BATCH_SECONDS = 5.0


def ending_seconds(store: Store, cases: int, starting_seconds: float) -> float:
    """Estimates the time needed after the last case to record, publish and shut down.

    Shutting down is assumed to take half as long as starting did: a machine that is slow at one is slow at both.
    """
    published = sum(path.stat().st_size for path in store.database.glob("**/*.csv"))
    fixed = min(max(_LEAST_ENDING_SECONDS, starting_seconds / 2), _MOST_ENDING_SECONDS)
    return fixed + _SECONDS_PER_CASE * cases + published / _DATABASE_BYTES_PER_SECOND


def export_seconds(budget_seconds: float) -> float:
    """The time to keep for a profiler, which exports its capture after the last case."""
    return min(budget_seconds / 10, _MOST_EXPORT_SECONDS)


def by_value(cases: Sequence[PlannedCase]) -> list[PlannedCase]:
    """Sorts cases so that those most worth measuring come first.

    They are ordered by need, as `MeasureReason` lists the needs, and then by their share of a traced model's time.
    Among equals the kernels take turns. Each gives its smallest and largest case first and then bisects the sizes
    between, so that a table can be interpolated wherever the run stops.
    """
    kernels: dict[tuple[str, str], list[PlannedCase]] = defaultdict(list)
    for planned in cases:
        kernels[planned.case.kernel_type, planned.need].append(planned)
    turns: dict[str, int] = {}
    for members in kernels.values():
        members.sort(key=lambda planned: sum(spec.nbytes for spec in planned.case.inputs))
        # Both ends come first. `i & -i` is the largest power of two that divides i, so nine cases are taken in the
        # order 0, 8, 4, 2, 6, 1, 3, 5, 7.
        coarse_first = sorted(range(len(members)), key=lambda i: (0 < i < len(members) - 1, -(i & -i) if i else -1e9))
        turns |= {members[index].case.id: turn for turn, index in enumerate(coarse_first)}
    pressing = get_args(MeasureReason)
    return sorted(cases, key=lambda each: (pressing.index(each.need), -(each.share or 0), turns[each.case.id]))


def next_batch(
    cases: Sequence[PlannedCase], seconds: Mapping[str, float], devices: int, seconds_left: float
) -> list[PlannedCase]:
    """Takes cases from the front of `cases` until their estimated time fills half of the time left.

    A batch is measured shard by shard and not in order of value, so cutting it short could lose its best cases. The
    spare half lets it finish even if the estimate is too low.

    `seconds` maps case ids to their known device times, and other cases are assumed to take the mean of those. Operator
    cases are spread over `devices` devices.
    """
    usual = statistics.fmean(seconds.values()) if seconds else _UNKNOWN_CASE_SECONDS
    spent = 0.0
    for count, planned in enumerate(cases, 1):
        spent += seconds.get(planned.case.id, usual) / (len(planned.ranks) or devices)
        if spent > max(seconds_left / 2, min(seconds_left, _SHORTEST_BATCH_SECONDS)):
            return list(cases[:count])
    return list(cases)
