"""Reading the kernels in a capture's SQLite database, without writing to the capture's directory."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from opledger.collectors.captures.batch import SCHEMA, Batch
from opledger.collectors.captures.counters import counter_name
from opledger.collectors.captures.sheets import Unreadable, require_content
from opledger.core.gate import LONGEST_US

_BATCH_ROWS = 20_000
_COMPUTE_TEXT = {
    "name": "name",
    "kernel_type": "opType",
    "core_type": "taskType",
    "op_state": "opState",
    "input_shapes": "inputShapes",
    "input_dtypes": "inputDataTypes",
    "input_formats": "inputFormats",
    "output_shapes": "outputShapes",
    "output_dtypes": "outputDataTypes",
    "output_formats": "outputFormats",
}
# The exporter leaves these out of op_summary, except for a collective's AivKernel.
_NOT_KERNELS = "('WRITE_BACK', 'INVALID', 'HCCL_AI_CPU', 'COMMUNICATION', 'HCCL')"
_RENAMED = {"aic_total_time": "aicore_time", "aiv_total_time": "aiv_time", "total_time": "aicore_time"}


def quoted(identifier: str) -> str:
    return '"' + identifier.replace('"', '""') + '"'


@dataclass(frozen=True)
class CaptureDatabase:
    path: Path
    connection: sqlite3.Connection

    def columns(self, table: str) -> list[str]:
        """A table's column names, or an empty list if there is no such table."""
        return [name for (name,) in self.rows("SELECT name FROM pragma_table_info(?)", [table])]

    def rows(self, query: str, values: Sequence[object] = ()) -> list[Any]:
        return self.connection.execute(query, values).fetchall()

    def column(self, table: str, name: str) -> str:
        """SQL that selects a column, or NULL if this version of the schema lacks it."""
        return f"{table}.{name}" if name in self.columns(table) else "NULL"

    def text(self, table: str, name: str) -> str:
        """SQL that looks up a column's string id in STRING_IDS, and gives empty text if there is none."""
        return f"COALESCE((SELECT value FROM STRING_IDS WHERE id = {self.column(table, name)}), '')"


@contextmanager
def open_database(path: Path) -> Iterator[CaptureDatabase]:
    require_content(path)
    log = path.with_name(path.name + "-wal")
    if log.exists() and log.stat().st_size:
        raise Unreadable(
            path, f"is still being written, or its writer was killed ({log.name} holds rows); export again"
        )
    try:
        # Without `immutable`, even a reader may create journal files in the capture.
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro&immutable=1", uri=True)) as connection:
            yield CaptureDatabase(path, connection)
    except sqlite3.Error as error:
        raise Unreadable(path, f"is truncated, damaged or not a profiler's database: {error}") from error


def database_batches(path: Path, counters: bool = True, strict: bool = True) -> Iterator[Batch]:
    with open_database(path) as database:
        if not database.columns("STRING_IDS"):
            raise Unreadable(path, "has no STRING_IDS table; name msprof_*.db or ascend_pytorch_profiler_*.db")
        if database.columns("COMPUTE_TASK_INFO"):
            yield from _batches(database, _compute_query(database, counters), strict)
        if database.columns("COMMUNICATION_OP"):
            yield from _batches(database, _collective_query(database), strict)


def chips_in(path: Path) -> set[str]:
    """The names that the profiler gives the job's NPUs, such as Ascend910B."""
    with open_database(path) as database:
        named = "name" in database.columns("NPU_INFO")
        return {str(name) for (name,) in database.rows("SELECT name FROM NPU_INFO") if name} if named else set()


def _compute_query(database: CaptureDatabase, counters: bool) -> str:
    text = {name: database.text("COMPUTE_TASK_INFO", column) for name, column in _COMPUTE_TEXT.items()}
    pivot = _counter_columns(database) if counters else {}
    selected = [f"{sql} AS {name}" for name, sql in text.items()] + [f"pmu.{quoted(name)}" for name in pivot]
    averages = "".join(f", {sql} AS {quoted(name)}" for name, sql in pivot.items())
    pmu = f"LEFT JOIN (SELECT globalTaskId AS task{averages} FROM TASK_PMU_INFO GROUP BY 1) AS pmu"
    # Each replay of a graph's kernel is a row of TASK, and all share one globalTaskId. Only the first row of
    # COMPUTE_TASK_INFO with that id is joined, because joining them all would count each replay several times.
    # CROSS JOIN keeps TASK outermost. Left to itself, SQLite reads all of it again for each kernel.
    return f"""
        SELECT {", ".join(selected)}, TASK.deviceId AS device_id, TASK.streamId AS stream_id, TASK.taskId AS task_id,
               TASK.startNs AS start_ns, (TASK.endNs - TASK.startNs) / 1000.0 AS duration_us
        FROM TASK
        CROSS JOIN (SELECT globalTaskId, MIN(rowid) AS first FROM COMPUTE_TASK_INFO GROUP BY 1) USING (globalTaskId)
        CROSS JOIN COMPUTE_TASK_INFO ON COMPUTE_TASK_INFO.rowid = first
        {f"{pmu} ON pmu.task = TASK.globalTaskId" if pivot else ""}
        WHERE {text["core_type"]} NOT IN {_NOT_KERNELS} OR {text["name"]} GLOB '*AivKernel'
    """


def _counter_columns(database: CaptureDatabase) -> dict[str, str]:
    """SQL for each counter, under its name and in its unit in op_summary. The database has times in nanoseconds."""
    if not database.columns("TASK_PMU_INFO"):
        return {}
    columns = {}
    for key, stored in database.rows("SELECT id, value FROM STRING_IDS WHERE id IN (SELECT name FROM TASK_PMU_INFO)"):
        stored = _RENAMED.get(stored, str(stored))
        is_time = stored.endswith("_time")
        name = counter_name(stored + "(us)" * is_time)
        # A vector core has no such pipes: the database stores zeros that op_summary leaves out.
        if name and not name.startswith(("aiv_mac_", "aiv_mte1_")):
            columns[name] = f"AVG(CASE name WHEN {int(key)} THEN value END) / {1000.0 if is_time else 1.0}"
    return columns


def _collective_query(database: CaptureDatabase) -> str:
    table = "COMMUNICATION_OP"
    return f"""
        SELECT {database.text(table, "opName")} AS name, {database.text(table, "opType")} AS kernel_type,
               'COMMUNICATION' AS core_type, {database.column(table, "deviceId")} AS device_id,
               startNs AS start_ns, (endNs - startNs) / 1000.0 AS duration_us
        FROM {table}
    """


def _batches(database: CaptureDatabase, query: str, strict: bool) -> Iterator[Batch]:
    cursor = database.connection.execute(query)
    names = [description[0] for description in cursor.description]
    while rows := cursor.fetchmany(_BATCH_ROWS):
        cells = dict(zip(names, zip(*rows, strict=True), strict=True))
        for name, duration in zip(cells["name"], cells["duration_us"], strict=True):
            if strict and (duration is None or not 0 <= duration <= LONGEST_US):
                raise Unreadable(database.path, f"endNs - startNs of {name} is {duration} us, which is not a duration")
        try:
            columns = {name: pa.array(cells[name], SCHEMA.field(name).type) for name in names if name in SCHEMA.names}
        except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
            raise Unreadable(database.path, f"holds a value of the wrong type: {error}") from error
        yield Batch.of(columns, {name: pa.array(cells[name], pa.float64()) for name in names if name not in columns})
