"""What some runs changed: the kernels that got slower or faster, the effect on each workload's step, and the software.

The report and the notifications both say this, and so cannot disagree.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from opledger.core.stack import Stack
from opledger.storage.store import Store
from opledger.storage.workloads import reference_steps
from opledger.storage.workloads.reference_steps import ReferenceStep
from opledger.tasks.comparing.diff import MIN_CHANGE
from opledger.tasks.comparing.timeline import Timeline


@dataclass(frozen=True)
class KernelChange:
    """A case whose published time changed. `case` is its shapes as text, and `basis` one of the timeline's BASES.

    Only a `confirmed` or `accepted` change was judged against the case's history. One with a `new stack` or a
    `new method` has none to be judged by: it is listed if it exceeds both times' spreads, as in `opledger diff`.
    `effect` is the fraction by which it lengthens the `step` that it bears on most, or None if no step has the case.
    It is a fraction of that step's `measured` share.
    """

    run_id: str
    case_id: str
    kernel: str
    case: str
    before_us: float
    after_us: float
    basis: str = "confirmed"
    effect: float | None = None
    step: str = ""
    measured: float = 1.0

    @property
    def ratio(self) -> float:
        return self.after_us / self.before_us


@dataclass(frozen=True)
class StepChange:
    """A reference step's predicted time. A case that had no time before counts on both sides with its first one."""

    workload: str
    step: str
    before_us: float
    after_us: float
    measured: float = 1.0

    @property
    def ratio(self) -> float:
        return self.after_us / self.before_us


@dataclass(frozen=True)
class Changes:
    """`kernels` are `ranked`. `steps` has every step of which a part is measured, whether it moved or not."""

    kernels: list[KernelChange] = field(default_factory=list)
    steps: list[StepChange] = field(default_factory=list)
    software: list[str] = field(default_factory=list)


class PricedStep:
    """A reference step on a timeline: the `launches` of each of its cases, and its predicted `us` after each moment."""

    def __init__(self, step: ReferenceStep, timeline: Timeline) -> None:
        self.workload, self.name, self.unanswered = step.workload, step.name, step.unanswered
        cases = timeline.case_ids.get_indexer(pd.Index([call.case.id for call in step.calls]))
        self.missing = [call for call, case in zip(step.calls, cases, strict=True) if case < 0]
        counts = np.array([call.launches for call in step.calls])
        self.launches = np.bincount(cases[cases >= 0], counts[cases >= 0], len(timeline.case_ids)).astype(np.float64)
        self.us = timeline.total(self.launches)
        # The simulator's estimate of the whole step. Calls that cost nothing are in neither part.
        self.whole = math.fsum([*(call.share for call in step.calls), *step.unanswered.values()]) or 1.0
        timed = (call.share for call, case in zip(step.calls, cases, strict=True) if case >= 0)
        self.measured = math.fsum(timed) / self.whole

    def change(self, before_us: float, after_us: float) -> StepChange:
        return StepChange(self.workload, self.name, float(before_us), float(after_us), self.measured)

    def __str__(self) -> str:
        return f"{self.workload}: {self.name}"


def changes_in(store: Store, stack: Stack, run_ids: Sequence[str]) -> Changes:
    timeline = Timeline(store, stack)
    steps = [PricedStep(step, timeline) for step in reference_steps.read(store, stack)]
    return changes_at(timeline, steps, [at for at, moment in enumerate(timeline.moments) if moment.id in run_ids])


def changes_at(timeline: Timeline, steps: Sequence[PricedStep], moments: Sequence[int]) -> Changes:
    """The changes of some moments, given as ascending positions in the timeline.

    A case that changed in several is listed once, from before the first to the last that no retraction took back. One
    whose change was undone by the last of the moments is not listed.
    """
    if not moments:
        return Changes()
    start, end = max(moments[0] - 1, 0), moments[-1]
    own = timeline.moves[timeline.moves["moment"].isin(moments)]
    counting, kernels = significant(own), []
    pairs = zip(counting["moment"], counting["case"], strict=True)
    gone = np.array([timeline.taken_back(timeline.moments[at].id, case) for at, case in pairs], bool)
    first = counting.drop_duplicates("case").set_index("case")
    last = counting[~gone].drop_duplicates("case", keep="last").set_index("case")
    since = timeline.moves[timeline.moves["moment"].between(moments[0], end)]
    now_us = since.drop_duplicates("case", keep="last").set_index("case")["after_us"]
    merged = last.assign(before_us=first["before_us"].reindex(last.index), now_us=now_us.reindex(last.index))
    for each in merged.reset_index().to_dict("records"):
        before_us, after_us = each["before_us"], each["after_us"]
        size, left = math.log(after_us / before_us), math.log(each["now_us"] / before_us)
        repeated = first["moment"][each["case"]] != each["moment"]
        if size and left / size > 0.5 and not (repeated and abs(size) <= math.log1p(MIN_CHANGE)):
            case, run_id = each["case"], timeline.moments[each["moment"]].id
            names = timeline.case_ids[case], str(timeline.kernels[case]), timeline.shapes(case)
            change = KernelChange(run_id, *names, before_us, after_us, each["basis"])
            kernels.append(with_effect(change, case, ((step, step.us[start]) for step in steps)))
    return Changes(
        ranked(kernels),
        [step.change(step.us[start], step.us[end]) for step in steps if step.us[end]],
        list(dict.fromkeys(text for at in moments for text in timeline.moments[at].software)),
    )


def significant(moves: pd.DataFrame) -> pd.DataFrame:
    """Of a timeline's moves, those that count as changes."""
    moves = moves[moves["basis"] != ""]
    size = np.abs(np.log(moves["after_us"] / moves["before_us"]))
    judged = moves["basis"].isin(["confirmed", "accepted"])
    beyond_noise = np.asarray(size > np.log1p(np.maximum(MIN_CHANGE, moves["noise"])), bool)
    return moves[judged | beyond_noise]


def with_effect(change: KernelChange, case: int, steps: Iterable[tuple[PricedStep, float]]) -> KernelChange:
    """The change of a timeline's case, with its largest effect on some steps. Each comes with its time before."""
    added_us = change.after_us - change.before_us
    effects = [(float(step.launches[case] * added_us / us), step) for step, us in steps if step.launches[case]]
    if not effects:
        return change
    effect, step = max(effects, key=lambda pair: abs(pair[0]))
    return replace(change, effect=effect, step=str(step), measured=step.measured)


def ranked(changes: Iterable[KernelChange]) -> list[KernelChange]:
    """Slowdowns before speed-ups. Within each, the largest effect on a step comes first, and then the largest ratio."""
    return sorted(changes, key=lambda each: (each.ratio < 1, -abs(each.effect or 0), -abs(math.log(each.ratio))))
