"""Telling a slow card, link or rank from a real change: a change shows wherever the case is measured."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from opledger.core.groups import group_for
from opledger.core.topology import tier_of
from opledger.tasks.checking.history import CaseHistory
from opledger.tasks.checking.verdict import ChangeTest

# One device, or a group's devices, as ranks on the grid.
Place = tuple[int, ...]

# A place is slow when this many cases show it, and they are this share of those that could have.
_LEAST_SLOW_CASES, _SHARE = 3, 0.25


@dataclass(frozen=True)
class Trial:
    """The median that each rank of a place gave for a case."""

    place: Place
    rank_us: tuple[float, ...]

    @property
    def time_us(self) -> float:
        return max(self.rank_us)


@dataclass(frozen=True)
class CaseTrials:
    case_id: str
    trials: list[Trial]
    history: CaseHistory | None
    change_test: ChangeTest

    def above_history(self, time_us: float) -> bool:
        return self.history is not None and self.change_test.slower(time_us, self.history.level_us, self.history.runs)


@dataclass(frozen=True)
class SlowCase:
    """A case that took `seen_us` at a slow place, and should have taken `expected_us`."""

    case_id: str
    expected_us: float
    seen_us: float


def slow_places(cases: Iterable[CaseTrials]) -> dict[Place, list[SlowCase]]:
    """The places that are slower than others at the same cases, and than history where there is one."""
    slow_cases: dict[Place, list[SlowCase]] = defaultdict(list)
    compared, faster = Counter[Place](), Counter[Place]()
    for case in cases:
        times = {
            place: min(trial.time_us for trial in case.trials if trial.place == place)
            for place in dict.fromkeys(trial.place for trial in case.trials)
        }
        compared.update(list(times) if case.history or len(times) > 1 else ())
        for place, time_us in times.items() if len(times) > 1 else ():
            elsewhere = statistics.median(each for other, each in times.items() if other != place)
            faster[place] += case.change_test.slower(elsewhere, time_us)
            if case.change_test.slower(time_us, elsewhere) and (case.history is None or case.above_history(time_us)):
                slow_cases[place].append(SlowCase(case.case_id, elsewhere, time_us))
    return {place: found for place, found in slow_cases.items() if _enough(len(found) - faster[place], compared[place])}


def slow_ranks(cases: Iterable[CaseTrials]) -> dict[Place, list[SlowCase]]:
    """The ranks that alone have slowed down, or that alone have not: the others then wait for them."""
    slow_cases: dict[Place, list[SlowCase]] = defaultdict(list)
    compared = Counter[int]()
    for case in cases:
        if case.history and case.trials and len(case.trials[0].place) > 1:
            compared.update(case.trials[0].place)
            odd, *others = {_odd_rank(trial, case) for trial in case.trials}
            if odd is not None and not others and len(case.trials) > 1:
                slow_cases[(odd,)].append(SlowCase(case.case_id, case.history.level_us, case.trials[-1].time_us))
    return {place: found for place, found in slow_cases.items() if _enough(len(found), compared[place[0]])}


def _odd_rank(trial: Trial, case: CaseTrials) -> int | None:
    slowed = [case.above_history(time_us) for time_us in trial.rank_us]
    if sum(slowed) == 1:
        return trial.place[slowed.index(True)]
    return trial.place[slowed.index(False)] if len(slowed) > 2 and sum(slowed) == len(slowed) - 1 else None


def _enough(slow_cases: int, compared: int) -> bool:
    return slow_cases >= max(_LEAST_SLOW_CASES, _SHARE * compared)


def avoids(place: Place, slow: Iterable[Place]) -> bool:
    return not any(set(each) <= set(place) for each in slow)


def groups_like(group: Place, grid: Sequence[int], ranks: Collection[int], slow: Collection[Place]) -> list[Place]:
    """Where to measure a group's cases, and then a second group that shares no rank with it, if there is one."""
    size, tier = len(group), tier_of(group, grid)
    healthy = set(ranks).difference(*slow)
    first = group if avoids(group, slow) else group_for(size, tier, grid, healthy) or group
    second = group_for(size, tier, grid, healthy.difference(first))
    return [first, second] if second else [first]


def narrowed(
    slow: Place, healthy: Place, grid: Sequence[int], is_slow: Callable[[Place], bool | None]
) -> tuple[Place, Place | None]:
    """Bisects a slow group by putting half of it at a time into a healthy one.

    Returns the fewest ranks known to hold the fault, and the mixed group to try next, if one is left. `is_slow` gives
    None for a group that has not been tried.
    """
    suspects = slow
    while len(suspects) > 1:
        found = []
        for half in (suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]):
            mixed = tuple(sorted(rank if rank in half else other for rank, other in zip(slow, healthy, strict=True)))
            # A group that lies differently on the grid takes another time anyway.
            if _layout(mixed, grid) != _layout(slow, grid):
                return suspects, None
            if (answer := is_slow(mixed)) is None:
                return suspects, mixed
            found += [half] * answer
        if len(found) != 1:
            break
        suspects = found[0]
    return suspects, None


def _layout(group: Place, grid: Sequence[int]) -> Mapping[int, int]:
    return Counter(tier_of(group[index : index + 2], grid) for index in range(len(group) - 1))
