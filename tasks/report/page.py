"""Gathering the page from a store, and writing it."""

import base64
import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import partial
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from opledger.core.finding import Finding, passed
from opledger.core.measurement import FAILURES
from opledger.core.stack import Stack
from opledger.simulators.tensorcast.database.writer import hold_finding
from opledger.simulators.tensorcast.lookup.tables import Tables, stack_directories
from opledger.simulators.tensorcast.traces import Trace
from opledger.storage import ledger, snapshots
from opledger.storage.files import replacing
from opledger.storage.runs import manifests
from opledger.storage.store import Store
from opledger.tasks.comparing.diff_sides import Side
from opledger.tasks.report.attention import Concern, concerns_of, reported_runs, same_night, stack_findings
from opledger.tasks.report.baseline import baseline_of
from opledger.tasks.report.history import PastRun, past_runs
from opledger.tasks.report.stack import StackReport

_PACKAGE = "opledger.tasks.report"


@dataclass(frozen=True)
class Page:
    """Everything that the report shows. `runs` are the runs of the latest night that its verdict is based on."""

    snapshot: str | None
    stacks: list[StackReport]
    runs: list[PastRun]
    concerns: list[Concern]

    @classmethod
    def of(
        cls, store: Store, findings: Sequence[Finding], against: Side | None = None, traces: Sequence[Trace] = ()
    ) -> "Page":
        described: dict[Stack, dict[str, Any]] = defaultdict(dict)
        for directory, manifest in manifests(store):
            described[Stack.parse(manifest["stack"])][directory.id] = manifest
        snapshot = snapshots.current(store)
        directories = stack_directories(store.snapshots / snapshot) if snapshot else {}
        stacks = []
        for stack in sorted({*ledger.stacks(store), *described, *map(Stack.parse, directories)}):
            published = Tables(directories[str(stack)]) if str(stack) in directories else None
            baseline = baseline_of(store, str(stack), published, against) if published else None
            runs = past_runs(store, stack, described[stack])
            stacks.append(StackReport(store, stack, runs, published, baseline, traces))
        stacks.sort(key=lambda each: each.last_run.id if each.last_run else "", reverse=True)
        started = (run.started for each in stacks for run in each.runs if run.manifest.get("kind") == "run")
        newest = max(started, default=datetime.now(timezone.utc))
        by_stack, reported = {}, []
        for each in stacks:
            runs = reported_runs(each.runs, newest)
            ids, tonight = ([run.id for run in some] for some in (runs, same_night(each.runs, newest)))
            by_stack[str(each.stack)] = [*stack_findings(store, each.runs, newest), *each.findings(ids, tonight)]
            reported += runs
        known = {finding for own in by_stack.values() for finding in own}
        by_stack[""] = [finding for finding in findings if finding not in known]
        if (held := snapshots.held(snapshots.history(store))) and not any(f.check == "rollback" for f in findings):
            by_stack[""].append(hold_finding(held))
        if not snapshot:
            by_stack[""].append(Finding("unpublished", "error", "the store has no published database"))
        return cls(snapshot, stacks, reported, concerns_of(by_stack))

    @property
    def findings(self) -> list[Finding]:
        return [finding for concern in self.concerns for finding in concern.findings]

    @property
    def ok(self) -> bool:
        return passed(self.findings)

    @property
    def level(self) -> str:
        """The worst severity."""
        return self.concerns[0].severity if self.concerns else "info"

    @property
    def verdict(self) -> str:
        if errors := sum(finding.severity == "error" for finding in self.findings):
            return f"Needs attention: {_counted(errors, 'error')}"
        warnings = sum(concern.severity == "warning" for concern in self.concerns)
        return f"No errors, {_counted(warnings, 'thing')} to look at" if warnings else "All clear"

    @property
    def statuses(self) -> Counter[str]:
        return sum((run.statuses for run in self.runs), Counter[str]())

    def write(self, path: Path) -> None:
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader(_PACKAGE, "."),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
        )
        environment.policies["json.dumps_function"] = partial(json.dumps, default=vars, separators=(",", ":"))
        environment.filters |= {"number": _number, "percent": _percent, "counted": _counted, "duration": _duration}
        environment.globals["FAILURES"] = FAILURES
        script, style = (
            files(_PACKAGE).joinpath(name).read_text(encoding="utf-8") for name in ("charts.js", "page.css")
        )
        html = environment.get_template("page.html").render(
            page=self,
            script=script,
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
            style=style,
            written=datetime.now(timezone.utc),
            version=version("opledger"),
        )
        with replacing(path) as scratch:
            # A worker's error message may quote bytes that are no text.
            scratch.write_text(html, encoding="utf-8", errors="replace")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _number(value: float | None) -> str:
    """Formats integers and values from 100 up without decimals, and others to three significant digits."""
    if value is None:
        return ""
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 100 else f"{value:.3g}"


def _percent(fraction: float | None, sign: str = "") -> str:
    return "" if fraction is None else f"{round(fraction, 3) or 0:{sign},.1%}"


def _duration(seconds: float) -> str:
    return (
        f"{seconds:.0f} s"
        if seconds < 120
        else f"{seconds / 60:.0f} min"
        if seconds < 7200
        else f"{seconds / 3600:.1f} h"
    )
