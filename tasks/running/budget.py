"""Ending on time, with the most valuable cases measured."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import get_args

from opledger.storage.store import Store
from opledger.tasks.planning.plan import MeasureReason, PlannedCase

_LEAST_ENDING_SECONDS, _MOST_ENDING_SECONDS, _MOST_EXPORT_SECONDS = 4.0, 60.0, 300.0
_SECONDS_PER_CASE, _DATABASE_BYTES_PER_SECOND = 0.001, 2e6
_UNKNOWN_CASE_SECONDS = 0.1
# Below this, starting workers for two waves would cost more than a wrong estimate does.
_SHORTEST_BATCH_SECONDS = 5.0


def ending_seconds(store: Store, cases: int, starting_seconds: float) -> float:
    """The time to keep for recording, publishing and leaving. A machine that was slow to start is slow to end."""
    published = sum(path.stat().st_size for path in store.database.glob("**/*.csv"))
    fixed = min(max(_LEAST_ENDING_SECONDS, starting_seconds / 2), _MOST_ENDING_SECONDS)
    return fixed + _SECONDS_PER_CASE * cases + published / _DATABASE_BYTES_PER_SECOND


def export_seconds(budget_seconds: float) -> float:
    """The time to keep for a profiler, which exports its capture after the last case."""
    return min(budget_seconds / 10, _MOST_EXPORT_SECONDS)


def by_value(cases: Sequence[PlannedCase]) -> list[PlannedCase]:
    """The most pressing need first; within a need, the largest share of model time; then every kernel in turn, its
    smallest and largest case ahead of ever finer ones between, so that whatever is measured can be interpolated."""
    kernels: dict[tuple[str, str], list[PlannedCase]] = defaultdict(list)
    for planned in cases:
        kernels[planned.case.kernel_type, planned.need].append(planned)
    turns: dict[str, int] = {}
    for members in kernels.values():
        members.sort(key=lambda planned: sum(spec.nbytes for spec in planned.case.inputs))
        # An index with many trailing zero bits halves a long stretch.
        coarse_first = sorted(range(len(members)), key=lambda i: (0 < i < len(members) - 1, -(i & -i) if i else -1e9))
        turns |= {members[index].case.id: turn for turn, index in enumerate(coarse_first)}
    pressing = get_args(MeasureReason)
    return sorted(cases, key=lambda each: (pressing.index(each.need), -(each.share or 0), turns[each.case.id]))


def next_batch(
    cases: Sequence[PlannedCase], seconds: Mapping[str, float], devices: int, seconds_left: float
) -> list[PlannedCase]:
    """The leading cases that should take half of the time that is left. `seconds` are the device times known so far.

    A wave is measured shard by shard, out of order. The other half is there so that it ends even if it runs long.
    """
    usual = statistics.fmean(seconds.values()) if seconds else _UNKNOWN_CASE_SECONDS
    spent = 0.0
    for count, planned in enumerate(cases, 1):
        spent += seconds.get(planned.case.id, usual) / (len(planned.ranks) or devices)
        if spent > max(seconds_left / 2, min(seconds_left, _SHORTEST_BATCH_SECONDS)):
            return list(cases[:count])
    return list(cases)
