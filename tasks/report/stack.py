"""All that the page says about one stack."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

import pandas as pd

from opledger.core.finding import Finding, Severity
from opledger.core.hardware import Peak, declared_peak
from opledger.core.stack import Stack
from opledger.simulators.tensorcast.lookup.tables import Tables
from opledger.simulators.tensorcast.mapping.generate import kernels_of, queried_entries
from opledger.simulators.tensorcast.pricing import priced_calls
from opledger.simulators.tensorcast.traces import Trace
from opledger.storage.methods import publishable
from opledger.storage.store import Store
from opledger.tasks.comparing.diff import Diff, compare
from opledger.tasks.report.baseline import Baseline
from opledger.tasks.report.curves import charts_of, curves_of
from opledger.tasks.report.failures import failure_groups
from opledger.tasks.report.history import PastRun, history_charts
from opledger.tasks.report.throughput import best_rates, rates_of, roofline


@dataclass(frozen=True)
class KernelCoverage:
    """One kernel's line in the coverage table: its rows, their median spread, and its statuses in the last run."""

    kernel: str
    rows: int
    spread: float | None
    oldest: datetime | None
    statuses: Counter[str]


@dataclass(frozen=True)
class LoneRow:
    kernel: str
    case: str
    latency_us: float
    spread: float | None


class StackReport:
    """The figures, charts and findings of one stack. `published` is None if the current snapshot lacks the stack."""

    def __init__(
        self,
        store: Store,
        stack: Stack,
        runs: list[PastRun],
        published: Tables | None,
        baseline: Baseline | None,
        traces: Sequence[Trace],
    ) -> None:
        self.stack, self.runs, self.published, self.baseline = stack, runs, published, baseline
        self._latest = publishable(store, stack)
        self._tables = [published[kernel] for kernel in sorted(published.paths)] if published else []
        self.rows = sum(len(table.rows) for table in self._tables)
        self.last_run = next((run for run in reversed(runs) if run.manifest.get("kind") != "validation"), None)
        old = Tables(baseline.directory) if baseline else None
        self.diff = compare(old, published, (baseline.name, str(stack)), traces) if baseline and published else None
        self.calls = priced_calls(published, traces) if published and traces else []
        self.charts, self.lone_rows = [], []
        for table in self._tables:
            curves = curves_of(table)
            self.charts += charts_of(table, curves, old[table.kernel] if old and table.kernel in old.paths else None)
            spreads = table.rows["spread"].tolist()
            self.lone_rows += [
                LoneRow(table.kernel, table.label(at), table.latency_us[at], _known(spreads[at]))
                for at in (int(curve.positions[0]) for curve in curves if len(curve.positions) == 1)
            ]
        declared = (run.manifest["limits"]["peak"] for run in reversed(runs) if "limits" in run.manifest)
        self.peak = Peak(**peak) if (peak := next(declared, None)) else declared_peak(stack.device)
        rates = rates_of(self._latest)
        self.best, self.roofline = best_rates(rates, self._tables), roofline(rates, self.peak)
        self.history = history_charts(runs, self._latest)
        self.failures = failure_groups(runs, self._latest)

    @cached_property
    def coverage(self) -> list[KernelCoverage]:
        statuses: dict[str, Counter[str]] = defaultdict(Counter)
        if self.last_run and self.last_run.rows:
            counted = self.last_run.rows.group_by(["kernel_type", "status"]).aggregate([([], "count_all")])
            for each in counted.to_pylist():
                statuses[each["kernel_type"]][each["status"]] = each["count_all"]
        dates = self._latest.group_by("kernel_type").aggregate([("measured_at", "min")])
        oldest = dict(zip(dates["kernel_type"].to_pylist(), dates["measured_at_min"].to_pandas(), strict=True))
        tables = {table.kernel: table.rows["spread"] for table in self._tables}
        return [
            KernelCoverage(
                kernel,
                len(tables.get(kernel, ())),
                _known(tables[kernel].median()) if kernel in tables and tables[kernel].count() else None,
                oldest.get(kernel),
                statuses[kernel],
            )
            for kernel in sorted({*tables, *statuses})
        ]

    @property
    def engine_errors(self) -> dict[str, dict[str, Any]]:
        """Each model's error against the real engine, as the snapshot states it."""
        return dict(self.published.mapping.get("engine_validation", {})) if self.published else {}

    @cached_property
    def operators(self) -> dict[str, bool]:
        """For each simulator operator that needs a table, whether there is one."""
        entries = queried_entries(self.published.mapping) if self.published else {}
        having = {table.kernel for table in self._tables if len(table.rows)}
        return {op: not having.isdisjoint(kernels_of(entry)) for op, entry in entries.items() if kernels_of(entry)}

    @cached_property
    def unanswered(self) -> list[tuple[str, float]]:
        """The traces' operators that lack a time, each with its share of their time."""
        shares: dict[str, float] = defaultdict(float)
        for call in self.calls:
            if call.launches is None:
                shares[call.op] += call.share
        return sorted(shares.items(), key=lambda pair: -pair[1])

    def findings(self, reported_runs: Sequence[str], tonight: Sequence[str]) -> Iterator[Finding]:
        """The findings that no single run can make. Those of `reported_runs` are on the page already."""
        if len(self._latest):
            made_from = self.published.mapping.get("provenance", {}).get("newest_run") if self.published else None
            if made_from != self._latest["run_id"][-1].as_py():
                message = "its newest measurements are not in the current snapshot; `opledger publish` adds them"
                yield Finding("unpublished", "warning", message)
        earlier = (each for each in self.failures if each.run_id not in reported_runs)
        if standing := [each for each in earlier if each.failed or each.status == "suspect"]:
            count, example = sum(each.count for each in standing), f"{standing[0].kernel}: {standing[0].reason}"
            severity: Severity = (
                "error" if any(each.failed and each.run_id in tonight for each in standing) else "warning"
            )
            yield Finding("standing", severity, f"cases still failed or suspect: {count:,}, such as {example}")
        for model, result in self.engine_errors.items():
            if result.get("guessed") or result["worst_error"] > result["tolerance"]:
                message = f"the worst step is {result['worst_error']:.1%} off, and {result['tolerance']:.0%} is allowed"
                message += "".join(f"; the prediction lacks {op}" for op in result.get("guessed", ()))
                yield Finding("engine-error", "warning" if result["measured_since"] else "error", message, model)
        if self.unanswered:
            share = sum(share for _, share in self.unanswered)
            message = f"{share:.1%} of the traces' time has no answer, most of it in {self.unanswered[0][0]}"
            yield Finding("coverage", "warning", message)
        if self.diff and self.baseline:
            replaced_at, last = self.baseline.replaced_at, self.last_run
            if replaced_at is None:
                yield from _diff_findings(self.diff, "warning")
            elif last and last.id in reported_runs and replaced_at >= last.started:
                # A run judges each value against its whole history, and has warned of the changes that it confirmed.
                # It cannot do so for values that were measured in another way before.
                yield from _diff_findings(
                    self.diff, "warning" if "changed" in last.manifest.get("needs", ()) else "info"
                )


def _diff_findings(diff: Diff, severity_of_changes: Severity) -> Iterator[Finding]:
    totals = diff.totals
    if moved := ", ".join(f"{totals[name]:,} {name}" for name in ("slower", "faster", "lost") if totals[name]):
        yield Finding(
            "diff", "warning" if totals["lost"] else severity_of_changes, f"rows: {moved}, against {diff.old}"
        )
    if diff.mapping:
        keys = ", ".join(change.key for change in diff.mapping[:3])
        yield Finding("mapping", "warning", f"entries changed: {len(diff.mapping)}, such as {keys}")


def _known(value: float) -> float | None:
    return None if pd.isna(value) else float(value)
