"""Gathering the page from a store, and writing it."""

import base64
import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import cache, partial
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
from opledger.tasks.comparing.changes import KernelChange, ranked
from opledger.tasks.comparing.diff_sides import Side
from opledger.tasks.report import formats, nights
from opledger.tasks.report.attention import Concern, change_finding, concerns_of, stack_findings
from opledger.tasks.report.comparison import baseline_of
from opledger.tasks.report.runs import PastRun, newest_start, past_runs
from opledger.tasks.report.stack import StackReport
from opledger.tasks.report.workloads import StepView

_PACKAGE = "opledger.tasks.report"
_SCRIPTS = ("page.js", "tables.js", "charts.js")
# The most rows of one table, which bounds the page's size.
_MOST_ROWS = 1000


@dataclass(frozen=True)
class Page:
    """Everything that the report shows.

    `concerns` hold all findings. The page shows those of `changes` as ranked tables, and the rest as `others`.
    """

    snapshot: str | None
    stacks: list[StackReport]
    changes: list[tuple[StackReport, KernelChange]]
    concerns: list[Concern]
    others: list[Concern]

    @classmethod
    def of(
        cls, store: Store, findings: Sequence[Finding], against: Side | None = None, traces: Sequence[Trace] = ()
    ) -> "Page":
        """`findings` are those of the present night that no run holds. Earlier nights' are in the store."""
        snapshot = snapshots.current(store)
        directories = stack_directories(store.snapshots / snapshot) if snapshot else {}
        runs = _runs_by_stack(store, list(directories))
        newest = newest_start([run for own in runs.values() for run in own]) or datetime.now(timezone.utc)
        stacks = {}
        for name in sorted(runs, key=lambda name: [run.id for run in runs[name][-1:]], reverse=True):
            published = Tables(directories[name]) if name in directories else None
            baseline = baseline_of(store, name, published, against) if published else None
            stacks[name] = StackReport(store, Stack.parse(name), runs[name], newest, published, baseline, traces)
        found = {"": list[Finding]()} | {name: list(stack_findings(store, stacks[name], newest)) for name in stacks}
        known = {finding for own in found.values() for finding in own}
        for name, finding in nights.standing(store, runs, [each for each in findings if each not in known]):
            found[name].append(finding)
            if name:
                stacks[name].failed_clusters.append(finding)
        if (held := snapshots.held(snapshots.history(store))) and not any(f.check == "rollback" for f in findings):
            found[""].append(hold_finding(held))
        if not snapshot:
            found[""].append(Finding("unpublished", "error", "the store has no published database"))
        others = concerns_of(found)
        owners = {each: name for name, report in stacks.items() if report.tonight for each in report.changes.kernels}
        changes = [(stacks[owners[each]], each) for each in ranked(owners)]
        for report, change in changes:
            found[str(report.stack)].append(change_finding(change))
        # The first stack is the one that the page opens on.
        ordered = sorted(stacks.values(), key=lambda each: bool(against) and not each.comparison)
        return cls(snapshot, ordered, changes, concerns_of(found), others)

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
            return f"Needs attention: {formats.counted(errors, 'error')}"
        warnings = sum(concern.severity == "warning" for concern in self.concerns)
        return f"No errors, {formats.counted(warnings, 'thing')} to look at" if warnings else "All clear"

    @property
    def workloads(self) -> list[tuple[StackReport, StepView | str]]:
        """Each step, or the name of a model that has only been validated. Steps that a change slowed come first."""
        steps = [(each, view) for each in self.stacks for view in each.steps]
        steps.sort(key=lambda line: -max(line[1].ratio or 1, 1) if line[0].tonight and line[1].judged else -1)
        return [*steps, *((each, name) for each in self.stacks for name in each.only_validated)]

    @property
    def runs(self) -> list[PastRun]:
        """The measuring runs of the latest night."""
        return sorted((run for each in self.stacks for run in each.tonight), key=lambda run: run.id)

    @property
    def outcomes(self) -> Counter[str]:
        return sum((each.outcomes for each in self.stacks), Counter[str]())

    def write(self, path: Path) -> None:
        style, *scripts = (files(_PACKAGE).joinpath(name).read_text("utf-8") for name in ("page.css", *_SCRIPTS))
        script = "\n".join(scripts)
        html = (
            _templates()
            .get_template("page.html")
            .render(
                page=self,
                by_name={str(each.stack): each for each in self.stacks},
                several=len(self.stacks) > 1,
                FAILURES=FAILURES,
                MOST_ROWS=_MOST_ROWS,
                script=script,
                script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
                style=style,
                written=datetime.now(timezone.utc),
                version=version("opledger"),
            )
        )
        with replacing(path) as scratch:
            # A worker's error message may quote bytes that are no text.
            scratch.write_text(html, encoding="utf-8", errors="replace")


def _runs_by_stack(store: Store, published: Sequence[str]) -> dict[str, list[PastRun]]:
    described: dict[Stack, dict[str, Any]] = defaultdict(dict)
    for directory, manifest in manifests(store):
        described[Stack.parse(manifest["stack"])][directory.id] = manifest
    stacks = sorted({*ledger.stacks(store), *described, *map(Stack.parse, published)})
    return {str(stack): past_runs(store, stack, described[stack]) for stack in stacks}


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(_PACKAGE, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_function"] = partial(json.dumps, default=_stated, separators=(",", ":"))
    environment.filters |= formats.FILTERS
    return environment


def _stated(value: object) -> dict[str, Any]:
    """A dataclass for the page's JSON, without its empty lists."""
    return {name: part for name, part in vars(value).items() if part not in ((), [])}
