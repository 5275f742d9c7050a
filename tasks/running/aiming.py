"""The rounds that an aimed run adds to its opening, and the error that it states at its end.

Cases are added until the expected error is within the aim. Then the held-out steps are measured. If they show a larger
error, the run aims lower and checks again, but only while that helps: what is left then is noise, or lies between the
grid's sizes. The manifest keeps each model's progress under `step_error`, so that an interrupted run goes on.
"""

import logging
import math
import statistics
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from functools import cached_property

from opledger.core.finding import Finding
from opledger.simulators.common.steps import Curve
from opledger.storage.runs import manifests
from opledger.tasks.planning.aim import Aim, Known, Outlook, opening
from opledger.tasks.planning.held_out import priced_steps, step_errors
from opledger.tasks.planning.plan import PlannedCase
from opledger.tasks.running.run import Run

log = logging.getLogger(__name__)

# The part of the allowed error that interpolating may use up. The rest is for noise, and for sizes off the grid.
_MARGIN = 0.7
# The most rounds that a model may add, and the same under a profiler, where each round starts and exports a capture.
_MOST_ROUNDS, _MOST_PROFILED_ROUNDS = 12, 3
# A round aims to leave at least this part of the expected error, so that the next can learn from what it finds.
_LEFT_BY_A_ROUND = 0.6
# Under a profiler a round aims for this part of the target instead, so that its findings seldom call for another.
_OVERSHOOT = 0.7
# A failed check multiplies the expected error to aim for by this.
_TIGHTENING = 0.6
# The most checks against the held-out steps. Another follows only if the last one's error fell below this part.
_MOST_CHECKS, _PROGRESS = 3, 0.8
# The least part of the held-out steps that gives an error. Those on measured rows need no measuring and have no error,
# so the few that remain of a broken check would flatter the table.
_ENOUGH_STEPS = 0.8
# Under a budget, the most of the remaining time that is kept for the held-out steps.
_KEPT_FOR_CHECKING = 1 / 3
# The standard deviation of a case's log time from one attempt to the next, by a device's timer and by a wall clock.
_DEVICE_NOISE, _WALL_CLOCK_NOISE = 0.02, 0.04


@dataclass
class StepError:
    """What a run says of one model, under `step_error`. Errors are fractions of the step's time.

    A step's error is relative, and the phases and layouts count alike, however long their steps are.
    """

    aim: float
    grid_cases: int
    # The grid's cases that have a time, and the rounds that were added to the opening.
    measured_cases: int = 0
    rounds: int = 0
    # The chooser's own estimate of the error against the full grid.
    expected: float | None = None
    # The errors of the held-out steps, their number, and the device time that they took.
    mean: float | None = None
    worst: float | None = None
    held_out_steps: int = 0
    held_out_seconds: float = 0.0
    # `mean` at each check.
    checks: list[float] = field(default_factory=list)
    # Whether both `mean` and `expected` are within the aim.
    reached: bool = False
    # Why the run stopped adding cases, or empty while it goes on. docs/workloads.md lists the values.
    stopped: str = ""


class Aiming:
    """Adds the cases that a run's models ask for. `devices` measure side by side, and `profiled` rounds are dear."""

    def __init__(self, run: Run, devices: int, profiled: bool) -> None:
        self._run, self._devices, self._profiled = run, devices, profiled
        kept = run.manifest.get("step_error", {})
        self._states = {
            aim.name: StepError(**kept[aim.name]) if aim.name in kept else StepError(aim.step_error, len(aim.ids))
            for aim in run.aims
        }

    def refine(self, seconds_left: float) -> bool:
        """Adds a round of cases to the plan. Returns whether any model asked for some."""
        if not (aims := self._open_aims()):
            return False
        known, reserve, added = self._known(), self._run.reserve, dict[str, PlannedCase]()
        for aim in aims:
            state, outlook = self._states[aim.name], Outlook(aim, known)
            if self._may_add(state) and (wanted := self._wanted(aim, outlook, known, seconds_left / len(aims))):
                state.rounds += 1
                precisions = aim.precisions(known.times_us)
                added |= {each: added.get(each, reserve[each]).within(precisions[each]) for each in wanted}
        if added:
            log.info("aiming at the step with %d more cases", len(added))
            self._run.extend(list(added.values()))
            self._save()
        return bool(added)

    def to_check(self, seconds_left: float) -> list[PlannedCase]:
        """The cases of held-out steps that have no time yet, for as many whole steps as the time left allows."""
        run, cases, affordable = self._run, dict[str, PlannedCase](), seconds_left * self._devices
        times_us = self._times_us()
        for aim in filter(self._is_to_check, self._open_aims()):
            precisions = aim.precisions(times_us)
            by_case = {each.case_id: aim.model.curves[each.curve].ids[0] for own in aim.model.held_out for each in own}
            for step in priced_steps(aim.model, times_us, run.device_seconds()):
                new = {each.case_id: each.seconds for each in step if self._is_untried(each.case_id)}
                if (cost := sum(seconds for case_id, seconds in new.items() if case_id not in cases)) < affordable:
                    cases |= {each: run.held_out[each].within(precisions[by_case[each]]) for each in new}
                    affordable -= cost
        return list(cases.values())

    def judge(self, seconds_left: float) -> bool:
        """Sets each model's held-out steps against its table. Returns whether any model should now aim lower."""
        if not (aims := self._open_aims()):
            return False
        run, known = self._run, self._known()
        for aim in aims:
            state, outlook = self._states[aim.name], Outlook(aim, known)
            is_cut_short = bool(outlook.wanted(self._target(state)))
            state.expected, state.measured_cases = round(outlook.error, 4), len(aim.ids & known.times_us.keys())
            own = {each.case_id for step in aim.model.held_out for each in step} & run.held_out_us.keys()
            spent = (attempt.device_seconds for case_id in own for attempt in run.attempts.get(case_id, ()))
            state.held_out_seconds = round(math.fsum(spent), 3)
            if errors := self._held_out_errors(aim, known):
                state.mean, state.worst = round(statistics.fmean(errors), 4), round(max(errors), 4)
                state.held_out_steps, state.checks = len(errors), [*state.checks, state.mean]
            state.stopped = self._reason_to_stop(aim, outlook, known, seconds_left, is_cut_short)
            state.reached = state.stopped == "reached"
            if state.stopped == "unchanged":
                last = self._stated_before[aim.name, len(aim.ids)]
                state.mean, state.worst = last.mean, last.worst
                state.held_out_steps = last.held_out_steps
                state.reached = max(last.mean or 0, outlook.error) <= state.aim
        self._save()
        return bool(self._open_aims())

    def _open_aims(self) -> list[Aim]:
        return [aim for aim in self._run.aims if not self._states[aim.name].stopped]

    def _reason_to_stop(self, aim: Aim, outlook: Outlook, known: Known, seconds_left: float, is_cut_short: bool) -> str:
        """`is_cut_short` says that the chooser still wanted cases when the check came."""
        state, limit = self._states[aim.name], "budget" if seconds_left < math.inf else "rounds"
        if any(case_id not in known.times_us for case_id in self._covering(aim, known)):
            return "uncovered"
        if any(_lacks_an_end(curve, known) for curve in aim.model.curves):
            return "incomplete"
        # A few steps can be right by luck, so the chooser's own estimate must agree with them.
        if state.mean is not None and max(state.mean, outlook.error) <= state.aim:
            return "reached"
        if is_cut_short:
            return limit
        if state.mean is None:
            return "unchanged" if not self._is_to_check(aim) else "budget" if limit == "budget" else "unmeasured"
        has_helped = len(state.checks) < 2 or state.mean <= _PROGRESS * state.checks[-2]
        has_stalled = len(state.checks) >= _MOST_CHECKS or not has_helped
        if has_stalled or state.mean <= state.aim + outlook.noise or not outlook.wanted(self._target(state)):
            return "noise"
        return "" if seconds_left > 0 and self._may_add(state) else limit

    def _covering(self, aim: Aim, known: Known) -> list[str]:
        """The opening of each curve, less the cases that have failed, whose neighbours take their place."""
        deferred = {case_id for case_id, status in self._run.recorded.items() if status == "deferred"}
        possible = {*known.times_us, *known.offered, *deferred}
        # A kernel that gave no time at all would only fail at every other size too.
        alive = (
            curve for curve in aim.model.curves if any(each in known.times_us or each in deferred for each in curve.ids)
        )
        return [case_id for curve in alive for case_id in opening(curve, possible)]

    def _wanted(self, aim: Aim, outlook: Outlook, known: Known, seconds_left: float) -> list[str]:
        if lacking := [case_id for case_id in self._covering(aim, known) if case_id in known.offered]:
            # The next size may fail too, and stepping down one size in each round would use the rounds up.
            short = (curve for curve in aim.model.curves if not set(lacking).isdisjoint(curve.ids))
            return [*lacking, *(case_id for curve in short for case_id in _beyond_its_times(curve, known))]
        target = self._target(self._states[aim.name])
        if outlook.error <= target:
            return []
        seconds = seconds_left * self._devices
        if seconds < math.inf:
            steps = priced_steps(aim.model, known.times_us, known.seconds)
            checking = sum(each.seconds for step in steps for each in step if self._is_untried(each.case_id))
            # Half is spent at a time, so that the round ends even if its cases cost more than expected.
            seconds = (seconds - min(checking, seconds * _KEPT_FOR_CHECKING)) / 2
        this_round = target * _OVERSHOOT if self._profiled else max(target, outlook.error * _LEFT_BY_A_ROUND)
        return outlook.wanted(this_round, seconds)

    def _target(self, state: StepError) -> float:
        """The expected error to aim for. After a failed check, it is below what was expected then."""
        first = state.aim * _MARGIN
        return min(first, state.expected * _TIGHTENING) if state.checks and state.expected is not None else first

    def _may_add(self, state: StepError) -> bool:
        return state.rounds < (_MOST_PROFILED_ROUNDS if self._profiled else _MOST_ROUNDS)

    def _is_to_check(self, aim: Aim) -> bool:
        """Whether no earlier run states the model's error, or this one has measured more of it than a canary."""
        run = self._run
        planned = (each.case.id for each in run.planned if each.need not in ("canary", "suspect"))
        has_news = any(case_id in aim.ids and run.recorded.get(case_id) == "ok" for case_id in planned)
        last = self._stated_before.get((aim.name, len(aim.ids)))
        return has_news or not last or last.held_out_steps < len(aim.model.held_out)

    @cached_property
    def _stated_before(self) -> dict[tuple[str, int], StepError]:
        """What the last run of each model found, if it had no more to do, by the model's name and its grid's size."""
        stated: dict[tuple[str, int], StepError] = {}
        for directory, manifest in manifests(self._run.store):
            is_alike = all(manifest.get(key) == self._run.manifest[key] for key in ("stack", "cluster"))
            if is_alike and directory.id != self._run.id:
                for name, own in manifest.get("step_error", {}).items():
                    stated[name, own["grid_cases"]] = StepError(**own)
        return {key: last for key, last in stated.items() if last.stopped in ("reached", "noise", "unchanged")}

    def _is_untried(self, case_id: str) -> bool:
        run = self._run
        tried = case_id in run.context.times or case_id in run.held_out_us or case_id in run.recorded
        return case_id in run.held_out and not tried

    def _held_out_errors(self, aim: Aim, known: Known) -> list[float]:
        """A step that the table answers from rows of its own sizes counts too: its error is none."""
        if not self._is_to_check(aim):
            return []
        true_us = {case_id: us for case_id, us in self._run.held_out_us.items() if us} | dict(known.times_us)
        errors = step_errors(priced_steps(aim.model, known.times_us, known.seconds), true_us)
        return errors if len(errors) >= _ENOUGH_STEPS * len(aim.model.held_out) else []

    def _times_us(self) -> dict[str, float]:
        """The times that the table will have. One by another method gives way to this run's, even where that failed."""
        run = self._run
        changed = (each.case.id for each in run.planned if each.need == "changed")
        outdated = {case_id for case_id in changed if run.recorded.get(case_id) != "ok"}
        return {case_id: us for case_id, us in run.context.times.items() if case_id not in outdated}

    def _known(self) -> Known:
        run = self._run
        offered = {case_id for case_id, planned in run.reserve.items() if planned.need == "refined"}
        by_the_clock = any(attempts[0].timing == "wall_clock" for attempts in run.attempts.values() if attempts)
        by_the_clock |= any(history.method.timing == "wall_clock" for history in run.context.histories.values())
        noise = _WALL_CLOCK_NOISE if by_the_clock else _DEVICE_NOISE
        return Known(self._times_us(), run.device_seconds(), offered, run.earlier_us, noise, by_the_clock)

    def _save(self) -> None:
        self._run.note(step_error={name: asdict(state) for name, state in self._states.items()})


def _lacks_an_end(curve: Curve, known: Known) -> bool:
    return any(case_id not in known.times_us for case_id in opening(curve, set(curve.ids)))


def _beyond_its_times(curve: Curve, known: Known) -> Iterator[str]:
    """The cases on offer that lie below the smallest or above the largest measured size of a line."""
    for line in curve.case_ids:
        if timed := [at for at, case_id in enumerate(line) if case_id in known.times_us]:
            outside = (*line[: timed[0]], *line[timed[-1] :])
            yield from (case_id for case_id in outside if case_id and case_id in known.offered)


# What a warning says for each reason to stop short of the aim.
_ADVICE = {
    "uncovered": "the run ended before the ranges were covered; `--resume` goes on",
    "incomplete": "cases of its opening gave no time, so some steps have no true answer; `--resume` tries them again",
    "budget": "the budget ran out; `--resume` goes on",
    "rounds": "the run took its most rounds; `--resume` goes on",
    "noise": "the rest is noise or lies between the grid's sizes, so more of its cases would not help",
    "unchanged": "an earlier run found so, and more of the grid's cases would not help",
    "unmeasured": "too few of the held-out steps gave times",
}


def shortfalls(run: Run) -> Iterator[Finding]:
    """A warning for each model whose step is not known to be within its aim."""
    for name, record in run.manifest.get("step_error", {}).items():
        state = StepError(**record)
        if state.stopped and not state.reached:
            seen = "not known" if state.mean is None else f"{state.mean:.1%} at {state.held_out_steps} held-out steps"
            message = (
                f"the step's error is {seen}, and the aim of {state.aim:.1%} was not reached: {_ADVICE[state.stopped]}"
            )
            yield Finding("step-error", "warning", message, name, f"{state.aim:.1%}", seen)
