"""Ending on time, with the most valuable cases measured."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import get_args

from opledger.storage.store import Store
from opledger.tasks.plan import Need, Planned

# What recording, publishing and leaving take, with room for a slower machine.
_ENDING_SECONDS, _SECONDS_PER_CASE, _DATABASE_BYTES_PER_SECOND = 3.0, 0.001, 2e6
# A profiler exports its capture after the last case.
_EXPORT_SHARE, _EXPORT_SECONDS = 0.1, 300.0
_UNKNOWN_CASE_SECONDS = 0.1
# Below this, starting workers for two waves would cost more than a wrong estimate does.
_SHORTEST_WAVE_SECONDS = 5.0


def ending_seconds(store: Store, cases: int, seconds_left: float, profiled: bool) -> float:
    """The time to keep for what comes after measuring."""
    published = sum(path.stat().st_size for path in store.database.glob("**/*.csv"))
    export = min(_EXPORT_SHARE * seconds_left, _EXPORT_SECONDS) if profiled else 0
    return _ENDING_SECONDS + _SECONDS_PER_CASE * cases + published / _DATABASE_BYTES_PER_SECOND + export


def by_value(cases: Sequence[Planned]) -> list[Planned]:
    """The most pressing need first; within a need, the largest share of model time; then every kernel in turn, its
    smallest and largest case ahead of ever finer ones between, so that whatever is measured can be interpolated."""
    kernels: dict[tuple[str, str], list[Planned]] = defaultdict(list)
    for planned in cases:
        kernels[planned.case.kernel_type, planned.need].append(planned)
    turns = {}
    for members in kernels.values():
        members.sort(key=lambda planned: sum(spec.nbytes for spec in planned.case.inputs))
        # An index with many trailing zero bits halves a long stretch.
        coarse_first = sorted(range(len(members)), key=lambda i: (0 < i < len(members) - 1, -(i & -i) if i else -1e9))
        turns |= {members[index].case.id: turn for turn, index in enumerate(coarse_first)}
    pressing = get_args(Need)
    return sorted(cases, key=lambda each: (pressing.index(each.need), -(each.share or 0), turns[each.case.id]))


def wave(cases: Sequence[Planned], seconds: Mapping[str, float], devices: int, seconds_left: float) -> list[Planned]:
    """The leading cases that should take half of the time that is left. `seconds` are the device times known so far.

    A wave is measured shard by shard, out of order. The other half is there so that it ends even if it runs long.
    """
    usual = statistics.fmean(seconds.values()) if seconds else _UNKNOWN_CASE_SECONDS
    spent = 0.0
    for count, planned in enumerate(cases, 1):
        spent += seconds.get(planned.case.id, usual) / (len(planned.ranks) or devices)
        if spent > max(seconds_left / 2, min(seconds_left, _SHORTEST_WAVE_SECONDS)):
            return list(cases[:count])
    return list(cases)
