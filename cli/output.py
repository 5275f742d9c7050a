"""What commands print. Results go to stdout, and logs and progress to stderr."""

import json
import logging
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from opledger.core.finding import Finding, passed

# What a terminal would obey instead of showing: control characters, and those that change the text's direction.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def _printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


class _Terminal(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(_printable(text), **options)


class PrintableRecord(logging.LogRecord):
    def getMessage(self) -> str:
        return _printable(super().getMessage())


# Markup is off, and control characters are spelled out, because names and messages come from users' files.
out = _Terminal(markup=False, emoji=False, highlight=False, soft_wrap=True)
log = _Terminal(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)

_STYLES = {"error": "red", "warning": "yellow", "info": "dim"}


def print_json(value: dict[str, Any]) -> None:
    typer.echo(json.dumps(value, allow_nan=False))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    out.print(table, soft_wrap=False)


def print_findings(findings: Sequence[Finding], per_check: int | None = None) -> None:
    """Errors first. `per_check` limits how many of one check and severity are shown."""
    counts: Counter[tuple[str, str]] = Counter()
    for finding in sorted(findings, key=lambda finding: list(_STYLES).index(finding.severity)):
        counts[finding.severity, finding.check] += 1
        if per_check is None or counts[finding.severity, finding.check] <= per_check:
            place = f"{finding.place}: " if finding.place else ""
            out.print(f"{finding.severity} [{finding.check}] {place}{finding.message}", style=_STYLES[finding.severity])
    for (severity, check), count in counts.items():
        if per_check is not None and count > per_check:
            out.print(f"{severity} [{check}] and {count - per_check} more; --json lists them", style=_STYLES[severity])


def print_audit(audit: dict[str, Any]) -> None:
    shares = (f"{share:.1%} {name.removesuffix('_share')}" for name, share in audit.items() if name.endswith("_share"))
    out.print(f"audit of {audit['steps']} steps in {audit['simulator']}: {', '.join(shares)}")


def print_step_error(name: str, error: dict[str, Any]) -> None:
    """`error` is one model's part of a run's `step_error`."""
    cases = f"{name}: {error['measured_cases']} of the grid's {error['grid_cases']} cases are measured"
    if error["mean"] is None:
        out.print(f"{cases}; the step's error is not known, since too few held-out steps were measured")
    else:
        seen = f"{error['mean']:.1%} (worst {error['worst']:.1%}) at {error['held_out_steps']} held-out steps"
        when = " of an earlier run" * (error["stopped"] == "unchanged")
        out.print(f"{cases}; the step's error is {seen}{when}, and the aim is {error['aim']:.1%}")


def report_findings(findings: Sequence[Finding], as_json: bool, audit: dict[str, Any] | None = None) -> None:
    """Prints a checking command's findings, and exits with 1 if any is an error and otherwise with 0."""
    ok = passed(findings)
    if as_json:
        print_json(
            {"ok": ok, "findings": [finding.to_json() for finding in findings]} | ({"audit": audit} if audit else {})
        )
    else:
        print_findings(findings)
        if audit:
            print_audit(audit)
        counts = Counter(finding.severity for finding in findings)
        out.print(f"{'ok' if ok else 'failed'}: {counts['error']} errors, {counts['warning']} warnings")
    raise typer.Exit(0 if ok else 1)
