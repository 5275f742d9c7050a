"""All that the page shows of one stack."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from opledger.core.finding import Finding
from opledger.core.hardware import Peak, declared_peak
from opledger.core.measurement import FAILURES
from opledger.core.stack import Stack
from opledger.simulators.tensorcast.lookup.tables import Tables
from opledger.simulators.tensorcast.mapping.generate import kernels_of, queried_entries
from opledger.simulators.tensorcast.traces import Trace
from opledger.storage.columns import Flags
from opledger.storage.store import Store
from opledger.storage.workloads import reference_steps
from opledger.tasks.comparing.changes import KernelChange, PricedStep, changes_at
from opledger.tasks.comparing.timeline import Timeline
from opledger.tasks.report.comparison import Baseline, Comparison
from opledger.tasks.report.formats import anchor, natural
from opledger.tasks.report.history import History
from opledger.tasks.report.kernels import KernelView
from opledger.tasks.report.rows import cases_behind
from opledger.tasks.report.runs import ONE_NIGHT, PastRun, Unsettled, newest_start, unsettled_cases
from opledger.tasks.report.throughput import best_rates, rates_of, roofline
from opledger.tasks.report.workloads import StepView, kernel_times, traced_step

# What became of a case, by its status. A good one is "published" or "in no table", and any other is "not timed".
_OUTCOMES = {"noisy": "held back", "suspect": "held back", **dict.fromkeys(FAILURES, "failed")}


class StackReport:
    """The figures and charts of one stack. `published` is None if the current snapshot lacks the stack.

    `tonight` are its measuring runs in the store's latest night, whose last began at `newest`. If it has none, its
    `changes` are those of its own last night.
    """

    def __init__(
        self,
        store: Store,
        stack: Stack,
        runs: list[PastRun],
        newest: datetime,
        published: Tables | None,
        baseline: Baseline | None,
        traces: Sequence[Trace],
    ) -> None:
        self.id, self.stack, self.runs, self.published = anchor(stack), stack, runs, published
        self.tonight = [run for run in runs if run.kind == "run" and newest - run.started < ONE_NIGHT]
        self.last_run = next((run for run in reversed(runs) if run.kind != "validation"), None)
        self.unsettled = list(unsettled_cases(runs))
        self.timeline = timeline = Timeline(store, stack)
        self.history = History(timeline)
        self._tables = [published[kernel] for kernel in published.paths] if published else []
        self._behind = cases_behind(self._tables, timeline)
        # Which of the timeline's cases have a row in a table.
        self.in_tables = np.isin(np.arange(len(timeline.case_ids)), np.concatenate([[-1], *self._behind.values()]))
        self.rows = sum(map(len, self._behind.values()))

        given = [traced_step(trace, published, timeline, self._behind) for trace in traces] if published else []
        kept = [each for each in reference_steps.read(store, stack) if each.workload not in {g.workload for g in given}]
        steps = [PricedStep(step, timeline) for step in (*given, *kept)]
        last = newest if self.tonight else newest_start(runs) or (runs[-1].started if runs else newest)
        night = [at for at, each in enumerate(timeline.moments) if last - each.at < ONE_NIGHT and not each.earlier]
        self.night_moves = timeline.moves[timeline.moves["moment"].isin(night)]
        self.changes = changes_at(timeline, steps, night)
        self.comparison = None
        if baseline and published:
            self.comparison = Comparison(baseline, str(stack), published, timeline, self._behind, steps)

        self.steps = [self._step_view(step) for step in steps]
        self.kernels = self._kernel_views()
        current = {name: kernel.current for name, kernel in self.kernels.items()}
        self.charts = list(filter(None, [self.history.steps_chart(steps), self.history.kernels_chart(current)]))
        declared = (run.manifest["limits"]["peak"] for run in reversed(runs) if "limits" in run.manifest)
        self.peak = Peak(**peak) if (peak := next(declared, None)) else declared_peak(stack.device)
        rates = rates_of(timeline, self.in_tables)
        self.best, self.roofline = best_rates(rates, timeline, self._tables), roofline(rates, timeline, self.peak)
        # The page fills this in, from the nights' own findings.
        self.failed_clusters: list[Finding] = []

    def _step_view(self, step: PricedStep) -> StepView:
        moved = self.night_moves[self.night_moves["before_us"].notna()]
        ratios = (each.ratio for each in self.changes.steps if (each.workload, each.step) == (step.workload, step.name))
        ratio = next(ratios, None) if step.launches[moved["case"]].any() else None
        return StepView(
            id=anchor(self.stack, "step", step),
            step=step,
            ratio=ratio,
            judged=self.explains(ratio, step.launches > 0),
            kernels=kernel_times(step, self.timeline),
            history=self.history.steps_chart([step]),
            engine=self.engine_errors.get(step.workload, {}),
        )

    def explains(self, ratio: float | None, cases: Flags) -> bool:
        """Whether one of some cases has a listed change in the direction of a total's `ratio`."""
        alike = [each.case_id for each in self.changes.kernels if ratio and (each.ratio - 1) * (ratio - 1) > 0]
        return bool(cases[self.timeline.case_ids.get_indexer(pd.Index(alike))].any())

    def _kernel_views(self) -> dict[str, KernelView]:
        unsettled: dict[str, list[Unsettled]] = defaultdict(list)
        for each in self.unsettled:
            unsettled[each.case.kernel_type].append(each)
        views = {}
        for name in sorted({*self._behind, *self.timeline.kernels.categories, *unsettled}, key=natural):
            own = anchor(self.stack, "kernel", name)
            views[name] = KernelView(own, name, self.timeline, self.history, self.night_moves, unsettled[name])
        for table in self._tables:
            old_us = self.comparison.old_us.get(table.kernel) if self.comparison else None
            views[table.kernel].add_table(table, self._behind[table.kernel], old_us)
        return views

    @property
    def ahead(self) -> bool:
        """Whether the ledger, which the steps and the history follow, has times that the snapshot lacks."""
        made_from = self.published.mapping.get("provenance", {}).get("newest_run") if self.published else None
        return self.timeline.newest_run not in (None, made_from)

    @property
    def compared(self) -> list[tuple["StackReport", KernelChange]]:
        """The comparison's changes, in the form of the page's."""
        return [(self, change) for change in self.comparison.changes] if self.comparison else []

    @property
    def engine_errors(self) -> dict[str, dict[str, Any]]:
        """Each model's error against the real engine, as the snapshot states it."""
        return dict(self.published.mapping.get("engine_validation", {})) if self.published else {}

    @property
    def only_validated(self) -> list[str]:
        """The models that have an error against the engine, and no reference step."""
        known = {each.step.workload for each in self.steps}
        return [name for name in self.engine_errors if name not in known]

    @property
    def operators_without_table(self) -> list[str]:
        entries = queried_entries(self.published.mapping) if self.published else {}
        having = {kernel for kernel, rows in self._behind.items() if len(rows)}
        return [op for op, entry in entries.items() if kernels_of(entry) and having.isdisjoint(kernels_of(entry))]

    @property
    def outcomes(self) -> Counter[str]:
        """What became of tonight's cases. One that several runs measured counts once, by the last."""
        if not self.tonight:
            return Counter()
        runs = [run for run in self.runs if run.id >= self.tonight[0].id and run.kind in ("run", "accept")]
        rows = pa.concat_tables(run.rows for run in runs).to_pydict()
        statuses = dict(zip(rows["case_id"], rows["status"], strict=True))
        new = pc.is_in(self.timeline.rows["run_id"], pa.array([run.id for run in runs])).to_numpy()
        published = set(self.timeline.case_ids[self.in_tables & new])
        return Counter(
            _OUTCOMES.get(status, "not timed")
            if status != "ok"
            else "published"
            if case in published
            else "in no table"
            for case, status in statuses.items()
        )

    def published_us(self, case_id: str) -> float | None:
        """The case's time, if a table has it."""
        case = self.timeline.position(case_id)
        return float(self.timeline.today_us[case]) if case is not None and self.in_tables[case] else None

    def link(self, finding: Finding) -> str:
        """The address at which the page says more of a finding, or an empty one."""
        sections = {"diff": "comparison", "mapping": "comparison", "engine-error": "engine" * bool(self.engine_errors)}
        if section := sections.get(finding.check):
            return f"#{self.id}/{section}"
        if step := next((each for each in self.steps if str(each.step) == finding.place), None):
            return f"#{step.id}"
        name = finding.place.removeprefix(f"{self.stack}/").partition(" ")[0].removesuffix(".csv")
        return self.kernels[name].link(self._case_ids.get(finding.place, "")) if name in self.kernels else ""

    @cached_property
    def _case_ids(self) -> dict[str, str]:
        return {str(each.case): each.case_id for each in self.unsettled}
