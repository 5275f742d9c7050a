"""A capture's kernels: from its CSV if it has one, and otherwise from its database."""

from collections.abc import Callable, Iterator
from typing import TypeVar

import pyarrow as pa

from opledger.collectors.captures.batch import SCHEMA, Batch
from opledger.collectors.captures.counters import COUNTERS
from opledger.collectors.captures.database import database_batches
from opledger.collectors.captures.kernel_csv import open_kernel_sheet, read_block
from opledger.collectors.captures.layout import Capture
from opledger.collectors.captures.sheets import Unreadable, map_blocks

__all__ = ["COUNTERS", "map_kernels", "read_kernels"]

_Result = TypeVar("_Result")


def read_kernels(capture: Capture) -> pa.Table:
    """Every kernel row, in order of start. Ids, `start_ns` and counters are null where the capture has none.

    A duration is finite and not negative, but may be zero. Raises InputError for a missing or damaged table.
    """
    tables = [SCHEMA.empty_table(), *map_kernels(capture, Batch.to_table)]
    return pa.concat_tables(tables, promote_options="default").sort_by("start_ns")


def map_kernels(capture: Capture, work: Callable[[Batch], _Result], strict: bool = True) -> Iterator[_Result]:
    """Applies `work` to each batch of kernels, possibly on several threads. Yields the results in the file's order.

    If `strict`, a missing or impossible duration raises Unreadable.
    """
    table = capture.kernel_table
    if table.missing_slices:
        missing = ", ".join(map(str, table.missing_slices[:10]))
        raise Unreadable(table.files[0], f"is one of several slices, and slice {missing} is missing; copy them all")
    if table.files:
        sheets = [open_kernel_sheet(path) for path in table.files]
        return map_blocks(lambda block: work(read_block(block, strict)), sheets)
    if capture.database:
        return map(work, database_batches(capture.database, strict=strict))
    raise Unreadable(capture.root, _why_no_table(capture))


def _why_no_table(capture: Capture) -> str:
    lacks = "has no op_summary_*.csv, kernel_details.csv or database"
    if capture.timeline.files or capture.table("api_statistic").files:
        return f"{lacks}, though other files were exported: no kernel was recorded on the device, or parsing failed"
    if capture.raw_directories:
        session = capture.raw_directories[0].parent
        return f"{lacks}: it was not exported; run `msprof --export=on --output={session}`, which needs no NPU"
    return f"{lacks}: the profiler recorded nothing, or its export did not run"
