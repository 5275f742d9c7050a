"""Whole-column operations on Arrow tables, which keep publishing from looping over rows."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]


def distinct(*columns: pa.ChunkedArray) -> tuple[list[tuple[str, ...]], Integers]:
    """Returns the distinct combinations of values in some text columns, and each row's index into that list."""
    joined = pc.binary_join_element_wise(*columns, "\x1f") if len(columns) > 1 else columns[0]
    encoded = joined.combine_chunks().dictionary_encode()
    return [tuple(text.split("\x1f")) for text in encoded.dictionary.to_pylist()], encoded.indices.to_numpy()


def mapped(function: Callable[..., Any], *columns: pa.ChunkedArray, kind: pa.DataType = None) -> pa.Array:
    """Applies `function` to each row's cells, calling it only once for each distinct combination."""
    combinations, which = distinct(*columns)
    return pa.array([function(*cells) for cells in combinations], kind or pa.string()).take(which)


def codes(function: Callable[..., Any], *columns: pa.ChunkedArray) -> Integers:
    """Like `mapped`, but returns each result's index among the sorted distinct results, for use as a sort key."""
    combinations, which = distinct(*columns)
    results = [function(*cells) for cells in combinations]
    ranks = {result: rank for rank, result in enumerate(sorted(set(results)))}
    return np.array([ranks[result] for result in results], np.int64)[which]


def with_columns(table: pa.Table, /, **columns: Any) -> pa.Table:
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | columns)


def flags(column: Any) -> Flags:
    return np.asarray(column.to_numpy(zero_copy_only=False), bool)


def run_starts(ordered: Integers) -> Flags:
    """Marks the first row of each run of equal rows in a sorted two-dimensional array."""
    return np.concatenate([[True], (ordered[1:] != ordered[:-1]).any(axis=1)])[: len(ordered)]
