"""A case: one operator or collective with its shapes, dtypes and attributes."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from opledger.core.tensors import TensorSpec, from_cells, to_cells


@dataclass(frozen=True)
class Case:
    """One thing to measure: a kernel type with its input and output tensors and its attributes.

    Build one with `Case.of`, which spells the attributes canonically so that equal cases have equal ids. Each attribute
    becomes a `Runtime <name>` column of the database.
    """

    kernel_type: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    attrs_json: str

    @classmethod
    def of(
        cls,
        kernel_type: str,
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec] = (),
        attrs: Mapping[str, Any] | None = None,
    ) -> "Case":
        canonical = json.dumps(dict(attrs or {}), sort_keys=True, separators=(",", ":"))
        return cls(kernel_type, tuple(inputs), tuple(outputs), canonical)

    @cached_property
    def attrs(self) -> Mapping[str, Any]:
        return dict(json.loads(self.attrs_json))

    @cached_property
    def id(self) -> str:
        return hashlib.sha256(json.dumps(list(self.to_json().values())).encode()).hexdigest()[:20]

    def to_json(self) -> dict[str, str]:
        """The case as text, under the names of the ledger's columns."""
        return dict(zip(CASE_COLUMNS, self._cells, strict=True))

    @cached_property
    def _cells(self) -> tuple[str, ...]:
        return self.kernel_type, *to_cells(self.inputs), *to_cells(self.outputs), self.attrs_json

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> "Case":
        kernel_type, *cells, attrs = (record[column] for column in CASE_COLUMNS)
        return cls(kernel_type, from_cells(*cells[:3]), from_cells(*cells[3:]), attrs)

    def __str__(self) -> str:
        slots = [str(spec) for spec in self.inputs if not spec.absent]
        shown = "; ".join(slots if len(slots) <= 8 else [*slots[:7], f"and {len(slots) - 7} more"])
        scalars = (f" {name}={self.attrs[name]}" for name in _SHOWN_ATTRS if name in self.attrs)
        return f"{self.kernel_type} {shown}{''.join(scalars)}"


CASE_COLUMNS = (
    "kernel_type",
    "input_shapes",
    "input_dtypes",
    "input_formats",
    "output_shapes",
    "output_dtypes",
    "output_formats",
    "attrs",
)
_SHOWN_ATTRS = (
    *("num_devices", "topology_tier", "avg_seq_len", "ep_size"),
    *("form", "tile", "cores", "mask", "to", "rounding", "pattern", "order"),
)
