"""Why a published number is what it is: the ledger's row behind it, and the rows that it beat."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from opledger.core.case import CASE_COLUMNS, Case
from opledger.core.collective import is_collective
from opledger.core.errors import InputError
from opledger.core.gate import LONGEST_US, SHORTEST_US, waits
from opledger.core.measurement import SOURCES
from opledger.core.method import CAPTURED, METHOD_COLUMNS, Method
from opledger.core.stack import Stack
from opledger.simulators.tensorcast.database.reader import COLLECTIVE_KEY
from opledger.simulators.tensorcast.lookup.api import Row
from opledger.simulators.tensorcast.lookup.rows import spelled
from opledger.simulators.tensorcast.matching.keys import Lookup, keys_of, readable
from opledger.storage import ledger, retractions
from opledger.storage.runs import RunDirectory
from opledger.storage.store import Store

_SHOWN = ("run_id", "case_id", "stack", "source", "method", "cluster", "grid", "place", "status", "reason")
_FIGURES = ("median_us", "mean_us", "sample_count", "spread", "uncertainty", "attempts")
_COLUMNS = list(
    dict.fromkeys([*_SHOWN, *_FIGURES, *CASE_COLUMNS, *METHOD_COLUMNS, *retractions.COLUMNS, "sequence", "measured_at"])
)
_Record = dict[str, Any]


def explain(store: Store, stack: Stack, lookup: Lookup, published: Row) -> _Record:
    """The ledger's row behind a published one, with its `checks`, its run's `findings`, and the rows it `beat`."""
    shared = is_collective(lookup.kernels[0])
    stacks = [each for each in ledger.stacks(store) if each == stack or (shared and each.device == stack.device)]
    rows = [row for each in stacks for row in _rows_of(store, each, lookup)]
    own = [row for row in rows if (row["run_id"], row["source"]) == (published.run_id, published.source)]
    own = [row for row in own if row["status"] == "ok" and _is_spelled_as(row, published)]
    if not own:
        raise InputError(f"the ledger of {store.location} has no such row of run {published.run_id}; name its --store")
    winner = min(own, key=lambda row: abs(row["median_us"] - published.latency_us))
    rivals = sorted(_rivals(rows, winner, lookup), key=lambda row: (row["sequence"], row["measured_at"]), reverse=True)
    directory, case = RunDirectory(store.runs / winner["run_id"]), str(Case.from_json(winner))
    return _described(winner) | {
        "case": case,
        "published_us": published.latency_us,
        "method_parts": Method.of_row(winner).to_json() if winner["source"] == "microbench" else None,
        "retracted": winner["retracted"],
        "checks": _checks(winner, directory),
        "findings": [each.to_json() for each in directory.findings() if each.place == case],
        "beat": [_described(row) | {"because": _defeat(row, winner)} for row in rivals],
    }


def _checks(row: _Record, directory: RunDirectory) -> list[str]:
    """The checks in docs/checks.md that the row has been through, as far as its run's manifest tells."""
    manifest = directory.read("manifest") if (directory.path / "manifest.json").exists() else {}
    if row["source"] == "microbench":
        peak, history = manifest.get("limits", {}).get("peak"), manifest.get("history", {}).get("check")
        return ["values", "bounds", *["peaks"] * bool(peak), "noise", *["history"] * bool(history)]
    # An import of an earlier release has no count of what it published, and did not pass the gate.
    if "published" not in manifest:
        return ["bounds"]
    peak = not any(each["check"] == "plausibility" for each in manifest["findings"])
    waiting = row["method"] == CAPTURED and waits(row["kernel_type"])
    return ["spelling", "bounds", *["peaks"] * peak, *["waiting"] * waiting]


def _rows_of(store: Store, stack: Stack, lookup: Lookup) -> Iterator[_Record]:
    """Every row of the lookup's kernels, or launched as one. `retracted` is the reason of its retraction, or None."""
    parts, kernels = ledger.parts(store, stack), pa.array(lookup.kernels)
    standing = retractions.standing(parts)
    for batch in ledger.batches(parts, [*_COLUMNS, "launched_kernels"]):
        launched = pc.list_element(pc.split_pattern(batch["launched_kernels"], ";"), 0)
        batch = batch.filter(pc.or_(pc.is_in(batch["kernel_type"], kernels), pc.is_in(launched, kernels)))
        covered = [(each.reason, each.covers(batch).to_pylist()) for each in standing]
        seconds = pc.strftime(batch["measured_at"].cast(pa.timestamp("s", "UTC"), safe=False), "%Y-%m-%dT%H:%M:%SZ")
        for at, row in enumerate(batch.drop_columns("measured_at").to_pylist()):
            reason = next((reason for reason, marks in covered if marks[at]), None)
            yield row | {"measured_at": seconds[at].as_py(), "retracted": reason}


def _is_spelled_as(row: _Record, published: Row) -> bool:
    case = Case.from_json(row)
    same_attrs = all(
        str(case.attrs.get(name, value)) == str(value)
        for name, value in published.attrs.items()
        if not isinstance(value, list | float)
    )
    shaped = [spec for spec in case.inputs if spec.shape]
    return same_attrs and published.inputs in ("", spelled(case.inputs), spelled(shaped))


def _rivals(rows: Sequence[_Record], winner: _Record, lookup: Lookup) -> list[_Record]:
    """The other rows that the simulator would take for the same query."""
    rows = [winner, *(row for row in rows if row is not winner)]
    if is_collective(winner["kernel_type"]):
        keys: list[object] = [tuple(map(json.loads(row["attrs"]).get, COLLECTIVE_KEY)) for row in rows]
    else:
        cases = pa.Table.from_pylist([{name: row[name] for name in CASE_COLUMNS} for row in rows])
        usable = readable(cases[f"{lookup.side}_shapes"]) & readable(cases["input_shapes"])
        rows = [row for row, fine in zip(rows, usable, strict=True) if fine]
        keys = [key.tobytes() for key in keys_of(cases.filter(usable), lookup).whole]
    return [row for row, key in zip(rows[1:], keys[1:], strict=True) if key == keys[0]]


def _defeat(row: _Record, winner: _Record) -> str:
    if row["retracted"] is not None:
        return f"retracted: {row['retracted']}"
    if row["status"] != "ok":
        return f"{row['status']}: {row['reason']}"
    if not SHORTEST_US <= row["median_us"] <= LONGEST_US:
        return "implausible: outside the bounds of a time"
    if SOURCES.index(row["source"]) > SOURCES.index(winner["source"]):
        return f"a {winner['source']} row outranks a {row['source']} row"
    for column, what in (("method", "method"), ("cluster", "cluster"), ("case_id", "case that answers the same query")):
        if row[column] != winner[column] and row["source"] == winner["source"]:
            return f"another {what}" + f": {row[column]}" * (column != "case_id")
    if is_collective(row["kernel_type"]) and row["grid"] != winner["grid"]:
        return f"another grid: {row['grid']}"
    order = "measured_at" if row["method"] == CAPTURED == winner["method"] else "sequence"
    if row[order] == winner[order] and row["run_id"] == winner["run_id"]:
        return "the same case again, in the same run"
    return "older" if row[order] <= winner[order] and row["source"] == winner["source"] else "not in this snapshot"


def _described(row: Mapping[str, Any]) -> _Record:
    return {name: row[name] for name in (*_SHOWN, "measured_at", *_FIGURES)}
