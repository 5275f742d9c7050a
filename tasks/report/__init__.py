"""One self-contained HTML page on the state of a store. See docs/report.md."""

from collections.abc import Sequence
from pathlib import Path

from opledger.core.finding import Finding
from opledger.storage.store import Store
from opledger.tasks.report.page import Page

__all__ = ["write_report"]


def write_report(store: Store, path: Path, findings: Sequence[Finding] = ()) -> Page:
    """`findings` are those of the present night that no run holds, such as a cluster that was down."""
    page = Page.of(store, findings)
    page.write(path)
    return page
