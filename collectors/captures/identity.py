"""Recognising a capture by its content, wherever it lies and whichever of its files is read."""

import hashlib
import json
import math
from collections import Counter
from dataclasses import dataclass

from opledger.collectors.captures.groups import Summary

# Some exporters round a time one way in the CSV and the other way in the database.
_ROUNDING_NS = 2


@dataclass(frozen=True)
class Identity:
    """A capture's fingerprint, by which an import recognises one that it has already recorded.

    The rows that duplicate a collective's time are left out, because the CSV and the database keep different ones.
    """

    # A digest of how often each kernel ran with which inputs.
    kernels: str
    rows: int
    total_us: float
    span_ns: list[int]
    devices: list[int]

    @classmethod
    def of(cls, summary: Summary) -> "Identity":
        groups = [group for group in summary.groups if not group.key.duplicate]
        counts: Counter[tuple[str, ...]] = Counter()
        for group in groups:
            key = group.key
            counts[(key.kernel_type or key.name, *key.tensors[:2])] += group.statistics.sample_count
        digest = hashlib.sha256(json.dumps(sorted(counts.items())).encode()).hexdigest()
        total_us = math.fsum(group.total_us for group in groups)
        return cls(digest, counts.total(), total_us, list(summary.span_ns), sorted(summary.devices))

    def same_as(self, other: "Identity") -> bool:
        slack = max(_ROUNDING_NS, _resolution_ns(self.span_ns) - 1, _resolution_ns(other.span_ns) - 1)
        return (
            self.kernels == other.kernels
            and abs(self.total_us - other.total_us) * 1000 <= self.rows * _ROUNDING_NS
            and all(abs(ours - theirs) <= slack for ours, theirs in zip(self.span_ns, other.span_ns, strict=False))
            and (self.devices == other.devices or not self.devices or not other.devices)
        )


def _resolution_ns(span_ns: list[int]) -> int:
    """The power of ten to which timestamps may have been rounded. A spreadsheet saves from 15 digits down to 3."""
    return next(int(10**power) for power in range(16, -1, -1) if not any(time % 10**power for time in span_ns))
