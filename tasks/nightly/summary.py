"""The outcome of a nightly run, and its rendering as a message, an event payload and Markdown pages."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from opledger.core.finding import Finding
from opledger.core.measurement import timestamp

# The most findings on the findings page, which Prefect keeps in its database and shows whole. The store has them all.
_LISTED_FINDINGS = 200
# How the fault of a night begins that started too late to be carried out.
SKIPPED = "The night is skipped"


@dataclass(frozen=True)
class Collection:
    """The outcome of measuring one stack of one cluster in one night.

    `stack` is empty until it is known. `fault` says why the collection failed, and is empty if it did not. `runs` holds
    run ids, and `cases` counts the cases by status.
    """

    cluster: str
    stack: str
    fault: str = ""
    attempts: int = 0
    runs: tuple[str, ...] = ()
    cases: dict[str, int] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)

    @property
    def only_failed_checks(self) -> bool:
        """Whether the cluster worked, and its `fault` only repeats an error of its run, such as a case that failed."""
        errors = [each for each in self.findings if each.severity == "error"]
        return any(each.message in self.fault for each in errors) and all(each.check != "host" for each in errors)

    def __str__(self) -> str:
        return f"{self.cluster} ({self.stack})" if self.stack else self.cluster


@dataclass
class Night:
    """The outcome of one nightly run over all clusters.

    `faults` and `notes` are the failures and findings that belong to no cluster. `previous` and `snapshot` name the
    current snapshot before and after publishing. `rows` counts the published rows by stack.
    """

    collections: list[Collection] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    notes: list[Finding] = field(default_factory=list)
    store: str = ""
    previous: str | None = None
    snapshot: str | None = None
    rows: dict[str, int] = field(default_factory=dict)
    report: str | None = None
    started_at: str = field(default_factory=timestamp)

    @property
    def failed_clusters(self) -> list[str]:
        return list(dict.fromkeys(each.cluster for each in self.collections if each.fault))

    @property
    def ok(self) -> bool:
        return not self.failed_clusters and not self.faults

    @property
    def message(self) -> str:
        failures = [f"{each} failed: {each.fault}" for each in self.collections if each.fault]
        published = f"Published snapshot {self.snapshot}" if self.snapshot else "Nothing was published"
        published = next(
            (f"Nothing was published: {n.message}" for n in self.notes if n.check == "rollback"), published
        )
        return " ".join(f"{sentence.rstrip('.')}." for sentence in (*failures, *self.faults, published))

    @property
    def own_findings(self) -> list[Finding]:
        """The findings about the night itself, such as a failed cluster, which no run's directory holds."""
        down = (each for each in self.collections if each.fault and not each.only_failed_checks)
        failures = (Finding("cluster", "error", each.fault, str(each)) for each in down)
        return [*failures, *(Finding("night", "error", fault) for fault in self.faults), *self.notes]

    def _findings(self) -> list[Finding]:
        placed = (
            replace(finding, place=f"{each.cluster}: {finding.place}".rstrip(": "))
            for each in self.collections
            for finding in each.findings
        )
        found = (finding for finding in (*self.own_findings, *placed) if finding.severity != "info")
        return sorted(found, key=lambda finding: finding.severity != "error")

    def event_payload(self) -> dict[str, Any]:
        severities = Counter(finding.severity for finding in self._findings())
        return {
            "message": self.message,
            "failed_clusters": self.failed_clusters,
            "snapshot": self.snapshot,
            "errors": severities["error"],
            "warnings": severities["warning"],
            "report": self.report,
        }

    def summary_page(self) -> str:
        rows = [
            (
                each.cluster,
                each.stack,
                "failed" if each.fault else "collected",
                ", ".join(f"{count} {status}" for status, count in each.cases.items()),
                each.attempts,
                ", ".join(each.runs),
            )
            for each in self.collections
        ]
        table = _table(("Cluster", "Stack", "Result", "Cases", "Attempts", "Runs"), rows)
        return "\n\n".join([_text(self.message), table, f"Report: {_text(self.report or 'none')}"])

    def findings_page(self) -> str:
        if not (findings := self._findings()):
            return "No errors and no warnings."
        rows = ((each.severity, each.check, each.place, each.message) for each in findings[:_LISTED_FINDINGS])
        more = len(findings) - _LISTED_FINDINGS
        rest = f"\n\n{more} more are in the runs' findings.json." if more > 0 else ""
        return _table(("Severity", "Check", "Place", "Message"), rows) + rest

    def database_page(self) -> str:
        if not self.snapshot:
            return f"Nothing was published to {_text(self.store)}. Simulators keep the database that they had."
        change = "is unchanged" if self.snapshot == self.previous else f"follows {self.previous or 'none'}"
        heading = f"Snapshot **{self.snapshot}** of {_text(self.store)} {change}."
        return f"{heading}\n\n{_table(('Stack', 'Rows'), self.rows.items())}"


def _table(columns: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    heading, *body = ([_text(cell) for cell in row] for row in (columns, *rows))
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (heading, ["---"] * len(heading), *body))


def _text(value: object) -> str:
    """Escapes a value for Markdown. Names and messages come from users' files and hosts, and must not become markup."""
    return re.sub(r"([\\`*_\[\]<>|&~#!])", r"\\\1", " ".join(str(value).split()))
