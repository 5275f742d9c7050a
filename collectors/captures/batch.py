"""Kernel rows in one form, whichever file they came from."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from opledger.collectors.captures.counters import Floats, blank_impossible
from opledger.collectors.captures.sheets import MISSING
from opledger.core.gate import LONGEST_US

TENSOR_COLUMNS = ("input_shapes", "input_dtypes", "input_formats", "output_shapes", "output_dtypes", "output_formats")
TEXT_COLUMNS = ("name", "kernel_type", "core_type", "op_state", *TENSOR_COLUMNS)
ID_COLUMNS = ("device_id", "stream_id", "task_id")
SCHEMA = pa.schema(
    [
        *((name, pa.string()) for name in TEXT_COLUMNS[:4]),
        *((name, pa.int64()) for name in (*ID_COLUMNS, "start_ns")),
        ("duration_us", pa.float64()),
        *((name, pa.string()) for name in TENSOR_COLUMNS),
        ("duplicate", pa.bool_()),
    ]
)
COLLECTIVE_CORES = ("COMMUNICATION", "HCCL")

# The kernels that carry out a collective, whose time the collective's own row already holds.
_DUPLICATE = r"(Aiv|Aicpu)Kernel$"
# On an Ascend 950 that row's own name and type say where it ran, as in hcom_allGather_AicpuKernel_015_0_1.
_EXPANDED_ON_CPU = r"^(hcom_[A-Za-z]+_)AicpuKernel.*"


@dataclass(frozen=True)
class Text:
    """A dictionary-encoded text column, so that each distinct value is cleaned and tested only once."""

    values: pa.Array
    codes: NDArray[np.int32]

    @classmethod
    def of(cls, cells: pa.Array | None, rows: int, keep_missing: bool = False) -> "Text":
        """Encodes a column, stripping quotes and padding. N/A becomes empty text, unless `keep_missing` is set.

        If the file lacks the column, `cells` is None and the result is `rows` empty cells.
        """
        if cells is None:
            return cls(pa.array([""]), np.zeros(rows, np.int32))
        encoded = pc.dictionary_encode(cells)
        values = pc.utf8_trim(encoded.dictionary, ' \t"\xa0')
        if not keep_missing:
            values = pc.if_else(pc.is_in(values, pa.array(MISSING)), "", values)
        return cls(values, encoded.indices.to_numpy())

    def matches(self, regex: str) -> NDArray[np.bool_]:
        found: NDArray[np.bool_] = pc.match_substring_regex(self.values, regex).to_numpy(zero_copy_only=False)
        return found[self.codes]

    def take(self, rows: NDArray[np.intp] | slice = slice(None)) -> pa.Array:
        return self.values.take(self.codes[rows])


@dataclass(frozen=True)
class Batch:
    """Consecutive kernel rows of a capture, as columns.

    Missing ids and start times are -1, and missing counters are NaN. `duplicate` marks the rows whose time is already
    in a collective's own row. `untimed` marks those whose duration is missing or impossible, and was set to 0.
    `blanked` counts, for each counter, the impossible values that were set to NaN.
    """

    text: Mapping[str, Text]
    integers: Mapping[str, NDArray[np.int64]]
    duration_us: Floats
    duplicate: NDArray[np.bool_]
    untimed: NDArray[np.bool_]
    counters: Mapping[str, Floats]
    blanked: Mapping[str, int]

    @classmethod
    def of(cls, columns: Mapping[str, pa.Array], counters: Mapping[str, pa.Array]) -> "Batch":
        duration_us = columns["duration_us"].to_numpy(zero_copy_only=False)
        if (untimed := impossible(duration_us)).any():
            duration_us = np.where(untimed, 0.0, duration_us)
        rows = len(duration_us)
        text = {name: Text.of(columns.get(name), rows) for name in TEXT_COLUMNS}
        for name in ("input_formats", "output_formats"):
            text[name] = Text(pc.ascii_upper(text[name].values), text[name].codes)
        types = pc.replace_substring_regex(text["kernel_type"].values, _EXPANDED_ON_CPU, r"\1")
        text["kernel_type"] = Text(types, text["kernel_type"].codes)
        integers = {name: _integers(columns.get(name), rows) for name in (*ID_COLUMNS, "start_ns")}
        values = {name: _floats(cells) for name, cells in counters.items()}
        blanked = blank_impossible(values, duration_us)
        return cls(text, integers, duration_us, text["name"].matches(_DUPLICATE), untimed, values, blanked)

    def to_table(self) -> pa.Table:
        columns = {name: column.take() for name, column in self.text.items()}
        columns |= {name: pa.array(values, mask=values < 0) for name, values in self.integers.items()}
        columns |= {"duration_us": self.duration_us, "duplicate": self.duplicate}
        counters = {name: pa.array(values, mask=np.isnan(values)) for name, values in self.counters.items()}
        return pa.table({name: columns[name] for name in SCHEMA.names} | counters)


def impossible(duration_us: Floats) -> NDArray[np.bool_]:
    """A timer that wrapped around or never stopped gives a negative or a huge duration. Zero is the profiler's own."""
    return ~((duration_us >= 0) & (duration_us <= LONGEST_US))


def _integers(cells: pa.Array | None, rows: int) -> NDArray[np.int64]:
    if cells is None:
        return np.full(rows, -1)
    values = pc.fill_null(cells, -1).to_numpy()
    return np.where((values >= 0) & (values < 2**63), values, -1).astype(np.int64, copy=False)


def _floats(cells: pa.Array) -> Floats:
    """Converts a counter's column, with NaN for its missing values.

    A NaN in the file itself becomes infinity, so that it is later counted as impossible and not as missing.
    """
    values: Floats = cells.to_numpy(zero_copy_only=False, writable=True)
    if np.count_nonzero(np.isnan(values)) > cells.null_count:
        values[pc.fill_null(pc.is_nan(cells), False).to_numpy(zero_copy_only=False)] = np.inf
    return values
