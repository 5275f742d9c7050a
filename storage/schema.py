"""The ledger's columns, its formats, and the value that a column has in parts from before it existed.

docs/storage.md describes each column. To add one, list it in SCHEMA and give it a value in _ABSENT.
"""

import json
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from opledger.core.case import CASE_COLUMNS
from opledger.core.collective import is_collective
from opledger.core.method import ADOPTED, CAPTURED, Method, settings_of
from opledger.core.stack import Stack
from opledger.storage.columns import mapped

# Readers accept every format listed here. A new column needs no new format: readers ignore those that they do not
# know. Raise the version only when an older reader would publish a wrong number.
# 1: a row replaces one of the same case and source that has an earlier `measured_at`.
# 2: it replaces one that was recorded earlier, and only if both have the same method and cluster.
# 3: a part can retract rows, an engine's rows are published with its overheads, and grids stay apart.
FORMAT_VERSION = 3
VERSION_KEY = b"opledger.format_version"


def _columns(kind: pa.DataType, *names: str) -> list[pa.Field]:
    return [pa.field(name, kind) for name in names]


SCHEMA = pa.schema(
    [
        *_columns(pa.string(), "run_id", "case_id", "stack", *CASE_COLUMNS, "source", "status", "reason"),
        *_columns(pa.timestamp("ns", "UTC"), "measured_at"),
        *_columns(pa.int64(), "sample_count"),
        *_columns(pa.float64(), "median_us", "mean_us", "std_us", "min_us", "spread", "uncertainty"),
        *_columns(pa.list_(pa.float64()), "samples_us", "rank_median_us"),
        *_columns(pa.list_(pa.int64()), "ranks"),
        *_columns(pa.int64(), "message_bytes", "num_devices", "topology_tier"),
        *_columns(pa.float64(), "algorithm_bandwidth_gb_s", "bus_bandwidth_gb_s", "device_seconds"),
        *_columns(pa.int64(), "flops", "bytes_moved", "attempts", "operator_version"),
        *_columns(pa.string(), "timing", "cache", "place", "launched_kernels", "core_type", "op_state", "counters"),
        *_columns(pa.string(), "device_name", "driver", "libraries", "environment", "grid", "opledger_version"),
        # Since format 2.
        *_columns(pa.string(), "cluster", "method", "settings", "launch", "implementation", "distribution"),
        *_columns(pa.string(), "remark", "accepted_from", "counted_in"),
        *_columns(pa.timestamp("ns", "UTC"), "recorded_at"),
        *_columns(pa.int64(), "sequence", "precedence"),
    ],
    metadata={VERSION_KEY: str(FORMAT_VERSION)},
)


def method_name(source: str, timing: str, timed_by: Callable[[], Method]) -> str:
    """A row's `method`. Of imported rows, only those of a capture know their timer."""
    if source == "microbench":
        return timed_by().id
    return CAPTURED if timing else ADOPTED


class _Derived(NamedTuple):
    """A value that follows from other columns of the same row. `function` gets their cells as text."""

    function: Callable[..., str]
    columns: tuple[str, ...]


def _settings(environment: str) -> str:
    return settings_of(json.loads(environment))


def _method(stack: str, source: str, kernel_type: str, timing: str, cache: str, version: str, environment: str) -> str:
    """The method that a row recorded, with the default for whatever it left blank."""
    timer = timing or {"cpu": "wall_clock", "cuda": "event", "npu": "kernel"}[Stack.parse(stack).kind]
    cache = cache or ("hot" if is_collective(kernel_type) else "cold")
    return method_name(source, timing, lambda: Method(timer, cache, int(version) or 1, _settings(environment)))


def _remark(status: str, reason: str) -> str:
    """Format 1 kept the remark in the words of the reason."""
    if status == "deferred" and reason.endswith(", and a canary near it has moved"):
        return "in_doubt"
    if status != "ok" or not reason:
        return ""
    return next((remark for remark in ("changed", "accepted") if reason.startswith(remark)), "spike")


def _accepted_from(reason: str) -> str:
    return reason.removeprefix("accepted from run ") if reason.startswith("accepted from run ") else ""


_ABSENT: dict[str, Any] = {
    # An empty cluster matches every cluster.
    "cluster": "",
    "method": _Derived(
        _method, ("stack", "source", "kernel_type", "timing", "cache", "operator_version", "environment")
    ),
    "settings": _Derived(_settings, ("environment",)),
    "launch": Method.launch,
    "implementation": Method.implementation,
    "distribution": Method.distribution,
    "remark": _Derived(_remark, ("status", "reason")),
    "accepted_from": _Derived(_accepted_from, ("reason",)),
    "counted_in": "",
    "recorded_at": None,
    # These rows come before all that have a sequence. Among themselves they go by `measured_at`, as they always did.
    "sequence": 0,
    "precedence": 0,
}


def stored_columns(wanted: Sequence[str], present: Collection[str]) -> list[str]:
    """Which columns to read of a part that has the `present` ones, for `completed` to give those that are wanted."""
    derived = (_ABSENT.get(name) for name in wanted if name not in present)
    sources = (name for each in derived if isinstance(each, _Derived) for name in each.columns)
    # A table without any column would not know its number of rows.
    return list(dict.fromkeys([*(name for name in wanted if name in present), *sources])) or ["run_id"]


def completed(rows: pa.Table, wanted: Sequence[str]) -> pa.Table:
    """The wanted columns of some stored rows. Raises KeyError if they lack one that every format has."""

    def column(name: str) -> Any:
        if name in rows.column_names:
            return rows[name]
        if isinstance(value := _ABSENT[name], _Derived):
            return mapped(value.function, *(pc.cast(rows[each], pa.string()).fill_null("") for each in value.columns))
        return pa.repeat(pa.scalar(value, SCHEMA.field(name).type), len(rows))

    return pa.table({name: column(name) for name in wanted})
