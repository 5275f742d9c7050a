"""The Python API: latencies from a published database. See docs/api.md."""

import math
import operator
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from opledger.core.collective import KERNEL_TYPES
from opledger.core.errors import InputError
from opledger.core.tensors import dtype_name
from opledger.simulators.tensorcast.lookup.table import Blend, Table
from opledger.simulators.tensorcast.lookup.tables import Tables


@dataclass(frozen=True, slots=True)
class Row:
    """One published measurement. `spread` is the interquartile range as a fraction of the latency."""

    inputs: str
    outputs: str
    attrs: Mapping[str, Any]
    latency_us: float
    spread: float | None
    source: str
    run_id: str | None


@dataclass(frozen=True, slots=True)
class Answer:
    """A latency and the rows behind it: the exact row, or the two that it lies between, the smaller size first."""

    kind: Literal["exact", "interpolated"]
    latency_us: float
    rows: tuple[Row, ...]

    @property
    def spread(self) -> float | None:
        """The largest of the rows' spreads, or None if one is unknown. It leaves out the error of interpolating."""
        spreads = [row.spread for row in self.rows if row.spread is not None]
        return max(spreads) if len(spreads) == len(self.rows) else None

    @property
    def run_ids(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(row.run_id for row in self.rows if row.run_id))


class Database:
    """One stack's database. It stays with the snapshot that it opened, and reads each table on its first use."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self._tables = Tables.at(Path(directory))
        self._origins: dict[str, list[tuple[float | None, str, str | None]]] = {}

    @property
    def kernels(self) -> list[str]:
        """The names of the tables."""
        return sorted(self._tables.paths)

    def kernel(self, name: str, inputs: str, *, outputs: str = "", attrs: Mapping[str, Any] | None = None) -> Answer:
        """The latency of a kernel, for inputs such as `bf16[16,1024]; bf16[512,1024]`.

        Raises NotMeasured outside the measured range, and InputError if the question is malformed or fits several rows.
        """
        table = self._tables[name]
        if attrs:
            attrs = {key: _plain(value) for key, value in attrs.items()}
        return self._answer(table, table.find(inputs, outputs, attrs or {}))

    def collective(
        self, op: str, message_bytes: int, num_devices: int, *, tier: int | None = None, dtype: str | None = None
    ) -> Answer:
        """The latency of `all_reduce`, `all_gather`, `reduce_scatter` or `all_to_all`. Raises as `kernel` does.

        `message_bytes` is one rank's input, except for reduce_scatter, where it is one rank's output.
        """
        if op not in KERNEL_TYPES:
            raise InputError(f"{op!r} is not a collective; choose from {', '.join(KERNEL_TYPES)}")
        attrs = {"message_bytes": message_bytes, "num_devices": num_devices, "topology_tier": tier}
        given = {name: value for name, value in attrs.items() if value is not None}
        return self.kernel(KERNEL_TYPES[op], "", attrs=given | ({"dtype": dtype_name(dtype)} if dtype else {}))

    def _answer(self, table: Table, blend: Blend) -> Answer:
        if table.kernel not in self._origins:
            columns = zip(*(table.rows[name].tolist() for name in ("spread", "source", "run_id")), strict=True)
            self._origins[table.kernel] = [
                (None if math.isnan(spread) else spread, source, run_id or None) for spread, source, run_id in columns
            ]
        origins, latency_us, rows = self._origins[table.kernel], 0.0, []
        for at, weight in blend:
            rows.append(
                Row(table.inputs[at], table.outputs[at], dict(table.attrs[at]), table.latency_us[at], *origins[at])
            )
            latency_us += weight * table.latency_us[at]
        return Answer("exact" if len(rows) == 1 else "interpolated", latency_us, tuple(rows))


def _plain(value: Any) -> Any:
    """Turns numpy's integers and tuples, which callers may pass as attributes, into the ints and lists of a row."""
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return operator.index(value) if hasattr(value, "__index__") and not isinstance(value, bool) else value
