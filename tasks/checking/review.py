"""Reviewing a shard's attempts: which cases to measure again, and which times to believe.

A time is set against the case's history, against its neighbouring sizes if it has none, and against the times of other
devices. docs/history.md describes the outcomes.
"""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

from opledger.collectors.launch.attempt import Attempt
from opledger.core.finding import Finding
from opledger.core.measurement import Measurement, Remark
from opledger.core.method import Method
from opledger.core.statistics import Statistics
from opledger.tasks.checking.attempts import Limits, judge, wants_another
from opledger.tasks.checking.curves import Curves
from opledger.tasks.checking.history import CaseHistory, format_us
from opledger.tasks.checking.places import (
    CaseTrials,
    Place,
    SlowCase,
    Trial,
    avoids,
    groups_like,
    narrowed,
    slow_places,
    slow_ranks,
)
from opledger.tasks.checking.verdict import ChangeTest, Verdict, scatter
from opledger.tasks.config_schema import HistorySettings
from opledger.tasks.planning.plan import PlannedCase

# How often a case is measured in one run, at most.
_MOST_ATTEMPTS = 5
# The least noise, as a standard deviation of log time from run to run, to assume while history cannot tell.
_DEVICE_NOISE = 0.03
# The same for a wall clock, which also times the host's other work.
_WALL_CLOCK_NOISE = 0.07
# A time is a spike if it is this many times above both of its neighbours on a curve, or as far below both. Smaller
# steps and dips are common on real curves.
_SPIKE = 1.5
# A rank stands apart if its time and the nearest other rank's differ by this factor.
_APART = 1.5


@dataclass
class ReviewContext:
    """What a run knows besides the attempts of the shard under review."""

    settings: HistorySettings
    limits: Limits
    grid: Sequence[int]
    # Each device's rank on the grid, by the device's name.
    ranks: Mapping[str, int]
    histories: Mapping[str, CaseHistory]
    curves: Curves
    # Each case's newest good time, from this run or an earlier one.
    times: dict[str, float] = field(default_factory=dict)
    # The devices, and the groups of them, that earlier shards showed to be slow.
    slow_cards: list[Place] = field(default_factory=list)
    slow_groups: list[Place] = field(default_factory=list)
    # The `settings` of this run's method.
    environment: str = Method.settings
    # The ranks whose hosts were lost after the run began.
    lost: set[int] = field(default_factory=set)

    def history_for(self, case_id: str, timed: Attempt | Measurement, operator_version: int) -> CaseHistory | None:
        """The case's history by the method of a time that this run took."""
        history = self.histories.get(case_id)
        launching = (timed.launch, timed.implementation, timed.distribution)
        method = Method(timed.timing, timed.cache, operator_version, self.environment, *launching)
        return history.by(method) if history else None

    def place(self, attempt: Attempt) -> Place:
        return tuple(self.ranks[name] for name in attempt.place.split() if name in self.ranks)

    def named(self, place: Place) -> str:
        return " ".join(name for name, rank in self.ranks.items() if rank in place)


@dataclass(frozen=True)
class _Timed(Trial):
    """An attempt that gave a time. `rank_us` is scaled down by its usual waiting, to compare with the history."""

    attempt: Attempt
    seen: Statistics

    @property
    def time_us(self) -> float:
        """The time that would be published. If one rank stands apart from the others, it is the slowest's."""
        ordered = sorted(self.rank_us)
        apart = len(ordered) > 1 and max(ordered[1] / ordered[0], ordered[-1] / ordered[-2]) > _APART
        return ordered[-1] if apart else self.seen.median_us


class _Conclusion(NamedTuple):
    """What to make of a case: the attempts that may give its time, whether that is held back, and why."""

    among: list[_Timed]
    held: bool = False
    remark: Remark = ""
    reason: str = ""


class Review:
    """Decides which of a shard's cases to measure again, and which times to believe.

    All cases must run on the same ranks. `avoided` lists the devices and groups found slow so far.
    """

    def __init__(
        self, cases: Sequence[PlannedCase], attempts: Mapping[str, list[Attempt]], context: ReviewContext
    ) -> None:
        self._cases, self._context = {planned.case.id: planned for planned in cases}, context
        self._attempts = {case_id: attempts.get(case_id, []) for case_id in self._cases}
        # A slow card may hold a group up, but a slow link says nothing against the cards at its ends.
        self._slow = context.slow_cards + (context.slow_groups if cases and cases[0].ranks else [])
        self._available = set(context.ranks.values()) - context.lost
        self._groups = cache(lambda ranks: groups_like(ranks, context.grid, self._available, self._slow))
        self._timed = {case_id: list(self._timed_attempts(planned)) for case_id, planned in self._cases.items()}
        self._scatter = scatter(
            [
                (timed[0].time_us, history)
                for each, timed in self._timed.items()
                if timed and (history := self._history(each, timed[0].attempt))
            ]
        )
        self._evidence = {case_id: self._weigh(case_id) for case_id, timed in self._timed.items() if timed}
        checked = list(self._evidence.values()) if context.settings.check else []
        self._found = slow_places(checked) or slow_ranks(checked)
        self.avoided = [*self._slow, *self._found]
        self._spikes = dict(self._find_spikes()) if checked else {}

    def wanted(self, repeats: int = 1) -> list[PlannedCase]:
        """The cases to measure next, or none once all are settled and have had `repeats` attempts.

        A case that is content with a coarser precision is spared the repeats.
        They all have the same ranks: their own group's, or those of another that is tried in its place.
        """
        wanted = [self._placed(planned) for planned in self._cases.values() if self._wants(planned, repeats)]
        for place, slow_cases in self._found.items():
            if probe := self._narrowed(place, slow_cases)[1]:
                wanted.append(probe)
        return [planned for planned in wanted if planned.ranks == wanted[0].ranks]

    def slow(self) -> dict[Place, Finding]:
        """A finding for each device or group that this shard shows to be slow."""
        findings = {}
        for place, slow_cases in self._found.items():
            culprit = self._narrowed(place, slow_cases)[0]
            middle = sorted(slow_cases, key=_lag)[len(slow_cases) // 2]
            card = not self._cases[middle.case_id].ranks
            what = "this device" if card else f"rank {culprit[0]}"
            if len(culprit) > 1:
                what = f"one of ranks {', '.join(map(str, culprit))} or a link between them"
            message = (
                f"{what} is slow: {len(slow_cases)} cases take {_lag(middle) - 1:.0%} longer with it, and its times "
                "are not published; check its clock, links and other users"
            )
            times = format_us(middle.expected_us), format_us(middle.seen_us)
            findings[culprit] = Finding("slow-device", "warning", message, self._context.named(culprit), *times)
        return findings

    def measurement(self, planned: PlannedCase) -> Measurement:
        """The row for the ledger, from the case's attempts so far."""
        case_id = planned.case.id
        attempts, limits, trusted = self._attempts[case_id], self._context.limits, self._trusted(case_id)
        if not trusted:
            return judge(planned, attempts, limits)
        among, held, remark, reason = self._conclusion(planned, trusted)
        chosen = min(among, key=lambda timed: timed.seen.uncertainty or 0)
        ranks = (chosen.place or planned.ranks) if planned.ranks else ()
        measurement = judge(replace(planned, ranks=ranks), attempts, limits, chosen.attempt)
        if measurement.status != "ok" or not (held or remark):
            return measurement
        return replace(measurement, status="suspect" if held else "ok", remark=remark, reason=reason)

    def _conclusion(self, planned: PlannedCase, trusted: list[_Timed]) -> _Conclusion:
        case, verdict = self._evidence[planned.case.id], self._verdict(planned.case.id)
        took = " and ".join(format_us(timed.time_us) for timed in trusted)
        # A slow card need not slow a collective down, so a group's time is doubted only if history doubts it too.
        if self._only_slow(case.case_id) and (not planned.ranks or case.above_history(trusted[-1].time_us)):
            slow = next(place for place in self.avoided if not avoids(trusted[-1].place, [place]))
            reason = f"held back: took {took}, but only with the slow {self._context.named(slow)}"
            return _Conclusion(trusted, held=True, reason=reason)
        if case.history and verdict.finding == "suspect":
            level = case.history.level_us
            why = "which disagree" if trusted[1:] else "and could not be measured again"
            furthest = max(trusted, key=lambda timed: abs(math.log(timed.time_us / level)))
            reason = f"held back: usually {format_us(level)}, it took {took}, {why}"
            return _Conclusion([furthest], held=True, reason=reason)
        middle = _middle(trusted)
        if case.history and verdict.finding == "changed":
            reason = f"changed: usually {format_us(case.history.level_us)}, it took {took}"
            return _Conclusion(middle, remark="changed", reason=reason)
        if beside := self._spikes.get(case.case_id):
            outside = f"took {took}, between neighbours of {format_us(beside[0])} and {format_us(beside[1])}"
            if not trusted[1:]:
                return _Conclusion(trusted, held=True, reason=f"held back: {outside}, and could not be measured again")
            fitting = [timed for timed in trusted if not _is_spike(timed.time_us, beside)]
            return _Conclusion(_middle(fitting)) if fitting else _Conclusion(middle, remark="spike", reason=outside)
        return _Conclusion(middle)

    def _timed_attempts(self, planned: PlannedCase) -> Iterator[_Timed]:
        """The attempts that gave a time, leaving out those on mixed groups, which only served to locate a fault."""
        for attempt in self._attempts[planned.case.id]:
            place, seen = self._context.place(attempt), attempt.statistics
            if seen and (not planned.ranks or not place or self._is_like(place, planned.ranks)):
                # Without a history, nothing says how much of the ranks' difference is usual.
                history, ranks = self._history(planned.case.id, attempt), attempt.rank_samples_us
                medians = (statistics.median(own) / history.waiting if history else seen.median_us for own in ranks)
                yield _Timed(place, tuple(medians), attempt, seen)

    def _is_like(self, place: Place, ranks: Place) -> bool:
        """Whether a case that is planned on `ranks` may take its time from `place`. Losing a host undoes no time."""
        return place in self._groups(ranks) or not self._context.lost.isdisjoint((*place, *ranks))

    def _history(self, case_id: str, attempt: Attempt) -> CaseHistory | None:
        return self._context.history_for(case_id, attempt, self._cases[case_id].operator_version)

    def _weigh(self, case_id: str) -> CaseTrials:
        """Gathers a case's times, the history that they can be compared with, and the test to compare them by."""
        timed = self._timed[case_id]
        firmest = min(timed, key=lambda each: each.seen.uncertainty or 0)
        history = self._history(case_id, firmest.attempt) if self._context.settings.check else None
        assumed = _WALL_CLOCK_NOISE if firmest.attempt.timing == "wall_clock" else _DEVICE_NOISE
        noise = history.noise if history and history.noise is not None else max(assumed, (firmest.seen.spread or 0) / 2)
        # How busy a host is differs from run to run, so its history may understate today's noise.
        noise = max(noise, self._scatter) if firmest.attempt.timing == "wall_clock" else noise
        change_test = ChangeTest(max(noise, (firmest.seen.uncertainty or 0) / 2), self._context.settings.min_change)
        return CaseTrials(case_id, [each for each in timed if avoids(each.place, self._slow)], history, change_test)

    def _trusted(self, case_id: str) -> list[_Timed]:
        """The attempts to judge a case by. Those on a slow place, and then noisy ones, count only if no others do."""
        timed = self._timed[case_id]
        healthy = [each for each in timed if avoids(each.place, self.avoided)] or timed
        return [each for each in healthy if (each.seen.spread or 0) <= self._context.limits.max_spread] or healthy

    def _only_slow(self, case_id: str) -> bool:
        return not any(avoids(timed.place, self.avoided) for timed in self._timed[case_id])

    def _verdict(self, case_id: str) -> Verdict:
        case, times = self._evidence[case_id], [timed.time_us for timed in self._trusted(case_id)]
        # Among many repeats, one that was disturbed is no disagreement.
        times = sorted(times)[1:-1] if len(times) > 3 else times
        return case.change_test.verdict(times, case.history) if case.history else Verdict("steady")

    def _find_spikes(self) -> Iterator[tuple[str, tuple[float, float]]]:
        """Each case that has no history and gave a time far outside its neighbours', with those two times."""
        own = {case_id: [each.time_us for each in self._trusted(case_id)] for case_id in self._evidence}
        times = self._context.times | {case_id: each[-1] for case_id, each in own.items()}
        for case_id in (case_id for case_id, case in self._evidence.items() if not case.history):
            for beside in self._context.curves.beside(case_id, times):
                if any(_is_spike(each, beside) for each in own[case_id]):
                    yield case_id, beside

    def _wants(self, planned: PlannedCase, repeats: int) -> bool:
        case_id = planned.case.id
        attempts = self._attempts[case_id]
        if planned.skip or wants_another(attempts, self._context.limits):
            return not planned.skip
        # A failure in a later try is not worth repeating: the case has shown all that it will.
        if not self._timed[case_id] or attempts[-1].status != "ok":
            return False
        if len(attempts) < repeats and planned.precision is None:
            return True
        if self._only_slow(case_id):
            elsewhere = self._groups(planned.ranks) if planned.ranks else [(rank,) for rank in self._available]
            return any(avoids(place, self.avoided) for place in elsewhere) and len(attempts) < _MOST_ATTEMPTS
        lone_spike = case_id in self._spikes and len(self._trusted(case_id)) == 1
        return (lone_spike or self._verdict(case_id).again) and len(attempts) < _MOST_ATTEMPTS

    def _placed(self, planned: PlannedCase) -> PlannedCase:
        """The case with the ranks to try next. One that has slowed down moves, to show if its group is to blame."""
        if not planned.ranks:
            return planned
        groups, case = self._groups(planned.ranks), self._evidence.get(planned.case.id)
        groups = [group for group in groups if avoids(group, self.avoided)] or groups
        slowed = case and any(trial.place == groups[0] and case.above_history(trial.time_us) for trial in case.trials)
        return replace(planned, ranks=groups[-1] if slowed else groups[0])

    def _narrowed(self, place: Place, slow_cases: list[SlowCase]) -> tuple[Place, PlannedCase | None]:
        """The fewest ranks known to hold a place's fault, and the measurement that would narrow them further."""
        slow_case = max(slow_cases, key=_lag)
        planned = self._cases[slow_case.case_id]
        others = [group for group in self._groups(planned.ranks) if group != place] if len(place) > 1 else []
        if not others:
            return place, None
        tried = {self._context.place(attempt): attempt.statistics for attempt in self._attempts[slow_case.case_id]}

        def is_slow(group: Place) -> bool | None:
            if group not in tried:
                return None if self._attempts[slow_case.case_id][-1].status == "ok" else False
            seen = tried[group]
            return bool(seen and seen.median_us**2 > slow_case.expected_us * slow_case.seen_us)

        culprit, mixed = narrowed(place, others[0], self._context.grid, is_slow)
        return culprit, replace(planned, ranks=mixed) if mixed else None


def history_finding(measurement: Measurement, context: ReviewContext) -> Finding | None:
    """The finding for a time that was held back, has changed or is a spike, and None for any other."""
    if not (measurement.statistics and (measurement.remark or measurement.status == "suspect")):
        return None
    history = context.history_for(measurement.case.id, measurement, measurement.operator_version)
    place, reason, seen_us = str(measurement.case), measurement.reason, measurement.statistics.median_us
    if measurement.status == "suspect":
        kept = "the old value stays, and " if history else ""
        message = f"{reason}; {kept}`opledger accept {measurement.case.id}` publishes {format_us(seen_us)}"
        return Finding(
            "suspect", "warning", message, place, format_us(history.published_us) if history else "", format_us(seen_us)
        )
    if history and measurement.remark == "changed":
        direction = "slower" if seen_us > history.level_us else "faster"
        message = f"{seen_us / history.level_us - 1:+.0%} {direction}, {reason}"
        return Finding("change", "warning", message, place, format_us(history.level_us), format_us(seen_us))
    return Finding("neighbours", "info", f"{reason}; kept, because it repeated", place, seen=format_us(seen_us))


def _middle(timed: list[_Timed]) -> list[_Timed]:
    """The attempt with the middle time. Of two, neither is in the middle, and both stay."""
    return [sorted(timed, key=lambda each: each.time_us)[len(timed) // 2]] if timed[2:] else timed


def _is_spike(time_us: float, beside: tuple[float, float]) -> bool:
    return not min(beside) / _SPIKE <= time_us <= max(beside) * _SPIKE


def _lag(slow_case: SlowCase) -> float:
    return slow_case.seen_us / slow_case.expected_us
