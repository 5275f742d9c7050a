"""A checker's verdict."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Literal

Severity = Literal["error", "warning", "info"]


@dataclass(frozen=True)
class Finding:
    check: str
    severity: Severity
    message: str
    place: str = ""
    expected: str = ""
    seen: str = ""

    def to_json(self) -> dict[str, str]:
        return asdict(self)


def passed(findings: Iterable[Finding]) -> bool:
    return all(finding.severity != "error" for finding in findings)
