"""Telling a slow card, link or rank from a real change.

A real change shows wherever a case is measured, and faulty hardware slows it in one place only.
"""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from opledger.core.topology import group_for, tier_of
from opledger.tasks.checking.history import CaseHistory
from opledger.tasks.checking.verdict import ChangeTest

# Where a case ran: the rank of one device, or the ranks of a collective's group.
Place = tuple[int, ...]

# A place counts as slow only if at least this many cases were slow there.
_LEAST_SLOW_CASES = 3
# Those cases must also be at least this fraction of the cases that could have shown the fault.
_LEAST_SLOW_SHARE = 0.25


@dataclass(frozen=True)
class Trial:
    """One measurement of a case at one place. `rank_us` holds each rank's median time."""

    place: Place
    rank_us: tuple[float, ...]

    @property
    def time_us(self) -> float:
        return max(self.rank_us)


@dataclass(frozen=True)
class CaseTrials:
    """This run's trials of one case, with the history and the test by which they are judged."""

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
    """Finds the slow devices and groups by comparing the same cases across places. Returns each one's slow cases.

    A case is slow at a place if its best time there is significantly above the median of its best times elsewhere, and
    also above its history if it has one. Each case that is significantly faster there cancels a slow one, so that a
    place that is merely noisy is not blamed.
    """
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
    """Finds the slow ranks from the times within one group, which needs no spare group. Returns each one's slow cases.

    A case counts against a rank if it has a history and two or more trials, all of which single out that rank.
    """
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
    """The rank that a trial singles out, if there is one.

    That is the only rank that is slower than the case's history or, among three or more, the only one that is not: a
    rank that arrives late at a collective records a normal time, while the others wait for it.
    """
    slowed = [case.above_history(time_us) for time_us in trial.rank_us]
    if sum(slowed) == 1:
        return trial.place[slowed.index(True)]
    return trial.place[slowed.index(False)] if len(slowed) > 2 and sum(slowed) == len(slowed) - 1 else None


def _enough(slow_cases: int, compared: int) -> bool:
    return slow_cases >= max(_LEAST_SLOW_CASES, _LEAST_SLOW_SHARE * compared)


def avoids(place: Place, slow: Iterable[Place]) -> bool:
    """Whether `place` is clear of the slow places. It may overlap a slow group, but not contain all of it."""
    return not any(set(each) <= set(place) for each in slow)


def groups_like(group: Place, grid: Sequence[int], ranks: Collection[int], slow: Collection[Place]) -> list[Place]:
    """Chooses one or two groups with the size and tier of `group`, on which to measure its cases.

    The first is `group` itself, unless that contains a slow place or a rank that is not among `ranks`, and a substitute
    exists. The second, if there is one, is a healthy spare that shares no rank with the first.
    """
    size, tier = len(group), tier_of(group, grid)
    healthy = set(ranks).difference(*slow)
    usable = avoids(group, slow) and set(group) <= set(ranks)
    first = group if usable else group_for(size, tier, grid, healthy) or group
    second = group_for(size, tier, grid, healthy.difference(first))
    return [first, second] if second else [first]


def narrowed(
    slow: Place, healthy: Place, grid: Sequence[int], is_slow: Callable[[Place], bool | None]
) -> tuple[Place, Place | None]:
    """Locates the fault in a slow group by bisection.

    Each step swaps half of the suspect ranks into the healthy group, and asks `is_slow` about that mixed group, which
    answers None if it has not been measured. The search ends at one rank, or when neither half or both are slow.

    Returns the smallest set of ranks known to hold the fault, and the mixed group to measure next, or None if the
    search has ended.
    """
    suspects = slow
    while len(suspects) > 1:
        found = []
        for half in (suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]):
            mixed = tuple(sorted(rank if rank in half else other for rank, other in zip(slow, healthy, strict=True)))
            # A group that crosses other links takes a different time even when healthy, so it would prove nothing.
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
    """Counts the hops between consecutive ranks of a group, by tier."""
    return Counter(tier_of(group[index : index + 2], grid) for index in range(len(group) - 1))
