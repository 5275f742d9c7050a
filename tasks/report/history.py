"""A stack's history on the page: what happened in each run, and the charts of times over the runs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pandas as pd

from opledger.storage.columns import Flags
from opledger.tasks.comparing.changes import PricedStep, significant
from opledger.tasks.comparing.timeline import Floats, Moment, Timeline
from opledger.tasks.report import formats
from opledger.tasks.report.charts import SHOWN_TOGETHER, Axis, Chart, Series, rounded, thinned

_RUNS, _TIME = Axis("runs", "run", log=False), Axis("time", "us")
# The most cases with a change whose own history a kernel's chart offers.
_MOST_CHANGED = 30

EventKind = Literal["software", "accepted", "retraction", "slower", "faster"]
# The kinds of event that charts mark. A change shows in the line itself.
_MARKED = ("software", "accepted", "retraction")


@dataclass(frozen=True)
class Event:
    """Something that a run did. `kernel` and `case_id` are those of the case that it names, if any."""

    kind: EventKind
    text: str
    kernel: str = ""
    case_id: str = ""


@dataclass(frozen=True)
class Entry:
    """One moment of the timeline, as the charts and the table of events show it."""

    id: str
    date: str
    events: list[Event]


class History:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        changes = significant(timeline.moves)
        self._changes = changes.assign(size=np.log(changes["after_us"] / changes["before_us"]))
        by_moment = dict(iter(self._changes.groupby("moment")))
        self.entries: list[Entry] = []
        said: list[str] = []
        for at, moment in enumerate(timeline.moments):
            # Runs that each measure a part meet the same new version, night after night.
            software = [text for text in moment.software if text not in said]
            said = [text for text in moment.software if " -> " in text]
            events = [*_notes(moment, software), *self._worst(by_moment.get(at, self._changes[:0]))]
            self.entries.append(Entry(moment.id, formats.date(moment.at), events))
        self._marked = [at for at, entry in enumerate(self.entries) if any(e.kind in _MARKED for e in entry.events)]

    @property
    def events(self) -> list[tuple[Entry, Event]]:
        """All events, the newest first."""
        return [(entry, event) for entry in reversed(self.entries) for event in entry.events]

    def _worst(self, changes: pd.DataFrame) -> Iterator[Event]:
        """Names the largest of a moment's changes of each kind, and counts the others."""
        accepted, slower = changes["basis"] == "accepted", changes["size"] > 0
        kinds: dict[EventKind, pd.DataFrame] = {
            "accepted": changes[accepted],
            "slower": changes[slower & ~accepted],
            "faster": changes[~slower & ~accepted],
        }
        for kind, own in kinds.items():
            if len(own):
                worst = own.iloc[int(own["size"].abs().argmax())]
                case, others = self._timeline.case(worst["case"]), formats.counted(len(own) - 1, "other case")
                text = f"{case}: {formats.change(np.exp(worst['size']))}" + f", and {others}" * (len(own) > 1)
                yield Event(kind, text, case.kernel_type, case.id)

    def typical(self, cases: Flags) -> Floats:
        """After each moment, the geometric mean of some cases' times, as a ratio to that of their first times."""
        logs = self._timeline.total(cases / max(cases.sum(), 1), np.log)
        return np.exp(logs - logs[:1])

    def steps_chart(self, steps: Sequence[PricedStep]) -> Chart | None:
        """It shows one step at a time, and opens on the one that has moved most."""
        if not (steps := [step for step in steps if step.us.any()]):
            return None
        series = [self._dense(str(step), step.us, step.launches > 0) for step in steps]
        chosen = int(np.argmax([step.us.max() / step.us.min() for step in steps])) if steps[1:] else None
        note = "A case counts with its first time until it is measured, so only a changed time moves the line."
        chart = Chart("step", "Predicted step", _RUNS, _TIME, series, note, chosen)
        return self._finished(chart, np.any([step.launches > 0 for step in steps], axis=0))

    def kernels_chart(self, kernels: Mapping[str, Flags]) -> Chart | None:
        """The `typical` time of the kernels that have moved most. Each is given with the cases to count."""
        lines = {name: self.typical(cases) for name, cases in kernels.items() if cases.any()}
        if not (names := sorted(lines, key=lambda name: lines[name].min() / lines[name].max())[:SHOWN_TOGETHER]):
            return None
        series = [self._dense(name, lines[name], kernels[name]) for name in names]
        title = "Kernels that moved most" if len(kernels) > 1 else "Typical time"
        note = "The geometric mean over a kernel's cases. Those with a stale time are left out."
        chart = Chart("typical", title, _RUNS, Axis("against the first times", "ratio"), series, note)
        return self._finished(chart, np.any([kernels[name] for name in names], axis=0))

    def cases_chart(self, cases: Flags) -> tuple[Chart | None, list[int]]:
        """The times of one kernel's cases, and which these are: those that changed last, and an even sample."""
        changes = self._changes[cases[self._changes["case"]]]
        changed = changes.iloc[np.lexsort((-changes["size"].abs(), -changes["moment"]))]["case"].unique().tolist()
        sample = thinned(np.flatnonzero(cases).tolist(), SHOWN_TOGETHER)
        shown = list(dict.fromkeys([*changed[:_MOST_CHANGED], *sample]))
        moves = self._timeline.moves[self._timeline.moves["case"].isin(shown)]
        series = [
            Series(self._timeline.shapes(case), own["moment"].tolist(), rounded(own["after_us"]), style="steps")
            for case, own in ((case, moves[moves["case"] == case]) for case in shown)
        ]
        note = f"{len(shown)} of {cases.sum():,} cases: those that changed last, and an even sample."
        chosen = 0 if len(shown) > SHOWN_TOGETHER else None
        chart = Chart(
            "case", "Times over the runs", _RUNS, _TIME, series, note * (len(shown) < int(cases.sum())), chosen
        )
        return self._finished(chart, cases), shown

    def _dense(self, name: str, values: Floats, cases: Flags) -> Series:
        """A point for each moment that gave one of the cases a time."""
        moments = self._timeline.moments_of(cases)
        return Series(name, moments.tolist(), rounded(values[moments].tolist()), style="steps")

    def _finished(self, chart: Chart, cases: Flags) -> Chart | None:
        """Adds the marks of the moments that bear on the cases. There is no chart of a single moment."""
        moments = self._timeline.moments_of(cases)
        return (
            replace(chart, marked=np.intersect1d(moments, self._marked).astype(int).tolist())
            if moments[1:].size
            else None
        )


def _notes(moment: Moment, software: Sequence[str]) -> Iterator[Event]:
    if moment.earlier:
        yield Event("software", f"the last times of the stack before, {moment.earlier.version}")
    if software:
        yield Event("software", formats.typeset("; ".join(software)))
    for each in moment.retracted:
        yield Event("retraction", f"run {each.run_id} is taken back: {each.reason}")
    for run_id in dict.fromkeys(each.run_id for each in moment.restored):
        yield Event("retraction", f"run {run_id} is put back")
