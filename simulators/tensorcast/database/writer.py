"""Regenerating every stack's database from the ledger and the rules. The same inputs give the same bytes."""

import csv
import json
import os
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from opledger.collectors.operators.catalogue import load_catalogue
from opledger.core.finding import Finding, passed
from opledger.core.stack import Stack, is_safe_name
from opledger.simulators.tensorcast.database.collective_tables import collective_tables
from opledger.simulators.tensorcast.database.kernel_tables import kernel_tables, ran_as
from opledger.simulators.tensorcast.database.origins import origins_set_aside
from opledger.simulators.tensorcast.mapping.checks import contract_findings, coverage_findings
from opledger.simulators.tensorcast.mapping.generate import (
    FILE_NAME,
    ObservedKernels,
    References,
    mapping_for,
    reference,
    render,
    simulator_grid,
)
from opledger.storage import ledger, snapshots
from opledger.storage.latest import latest
from opledger.storage.store import Store, WriteConflict

# Each lost race is one that another publisher won, so this many publishers can start at once.
_RACES = 20


@dataclass(frozen=True)
class Publication:
    """`snapshot` is None when nothing was published. `rows` counts each stack's own table rows."""

    snapshot: str | None
    rows: dict[Stack, int]
    findings: list[Finding]


def references() -> References:
    declared = {kernel: operator.ascend for kernel, operator in load_catalogue().items()}
    return {kernel: reference(ascend.api, ascend.aclnn) for kernel, ascend in declared.items() if ascend}


def current_mapping(store: Store, stack: Stack) -> dict[str, Any]:
    """The mapping that publishing now would write."""
    return mapping_for(stack, store.rules(stack), references(), evidence_of(stack, latest(store, stack)))


def publish(store: Store, references: References) -> Publication:
    """A publisher that another machine overtakes starts again, with that machine's measurements too."""
    for _ in range(_RACES - 1):
        with suppress(WriteConflict):
            return _attempt(store, references)
    return _attempt(store, references)


def _attempt(store: Store, references: References) -> Publication:
    with snapshots.drafting(store) as draft:
        findings: list[Finding] = []
        counts: dict[Stack, int] = {}
        mappings: dict[Stack, dict[str, Any]] = {}
        # Stacks with one device and one communication library share their collectives.
        pools: dict[tuple[str, str], dict[Stack, pa.Table]] = defaultdict(dict)
        for stack in ledger.stacks(store):
            rows = latest(store, stack)
            if not len(rows):
                continue
            evidence = evidence_of(stack, rows)
            mappings[stack] = mapping_for(stack, store.rules(stack), references, evidence)
            own: list[Finding] = []
            collective = pc.starts_with(rows["kernel_type"], "hcom_")
            pools[stack.device, evidence.communication_library][stack] = rows.filter(collective)
            tables = kernel_tables(rows.filter(pc.invert(collective)), mappings[stack], own)
            counts[stack] = sum(_write(draft / str(stack), kernel, table) for kernel, table in tables)
            findings += _placed(own, stack)
        for members in pools.values():
            pooled = pa.concat_tables(members.values())
            grid = _shared_grid(pooled, [mappings[stack] for stack in members])
            for stack in members:
                mappings[stack]["grid_shape"] = grid
                counts[stack] += _finish(draft / str(stack), mappings[stack], pooled, own := [])
                findings += _placed(own, stack)
        if not counts or not passed(findings):
            return Publication(None, {}, findings)
        return Publication(snapshots.commit(store, draft), counts, findings)


def evidence_of(stack: Stack, rows: pa.Table) -> ObservedKernels:
    """From a stack's latest measurements, oldest first."""
    if not len(rows):
        return ObservedKernels()
    measured = pc.equal(rows["source"], "microbench")
    described = rows.select(["device_name", "driver", "libraries", "grid", "opledger_version"])
    ours = described.filter(measured)
    newest = (ours if len(ours) else described)[-1:].to_pylist()[0]
    libraries = json.loads(newest["libraries"])
    launched: dict[str, Counter[str]] = defaultdict(Counter)
    calls = rows.select(["kernel_type", "launched_kernels"])
    calls = calls.filter(pc.and_(measured, pc.not_equal(rows["launched_kernels"], "")))
    for call in calls.group_by(calls.column_names).aggregate([([], "count_all")]).to_pylist():
        if is_safe_name(ran := ran_as(call["kernel_type"], call["launched_kernels"])):
            launched[call["kernel_type"]][ran] += call["count_all"]
    provenance = {
        "opledger_version": newest["opledger_version"],
        "device_name": newest["device_name"],
        "driver": newest["driver"],
        "libraries": libraries,
        **{name: sorted(filter(None, pc.unique(rows[name]).to_pylist())) for name in ("source", "timing", "cache")},
        "newest_run": rows["run_id"][-1].as_py(),
    }
    return ObservedKernels(
        grid=_grid(newest["grid"]),
        communication_library=f"nccl/v{libraries['nccl']}" if "nccl" in libraries else stack.communication_library,
        collection_date=pc.strftime(rows["measured_at"][-1], "%Y-%m-%d").as_py(),
        kernels=frozenset(pc.unique(rows["kernel_type"]).to_pylist()),
        launched=launched,
        provenance=provenance,
    )


def _grid(text: str) -> tuple[int, ...]:
    return tuple(int(size) for size in text.split(",") if size)


def _shared_grid(pooled: pa.Table, mappings: list[dict[str, Any]]) -> list[int]:
    """Tiers mean the same to all who share a table, so they share the grid of the newest collective."""
    stack = Stack.parse(mappings[0]["provenance"]["stack"])
    measured = pooled.filter(pc.not_equal(pooled["grid"], "")).sort_by("measured_at")
    grid = _grid(measured["grid"][-1].as_py()) if len(measured) else tuple(mappings[0]["grid_shape"])
    return list(simulator_grid(stack, grid))


def _finish(directory: Path, mapping: dict[str, Any], collectives: pa.Table, findings: list[Finding]) -> int:
    """Writes a stack's communication tables and its mapping. Returns the tables' rows."""
    directory.mkdir(parents=True, exist_ok=True)
    shared = Path(os.path.normpath(directory / mapping["communication_data_ref"]))
    tables = collective_tables(collectives, mapping["grid_shape"], mapping.get("dispatch_overhead_us", {}), findings)
    rows = sum(_write(shared, kernel, table, quoting="none") for kernel, table in origins_set_aside(tables, shared))
    (directory / FILE_NAME).write_text(render(mapping), encoding="utf-8")
    findings += contract_findings(mapping, FILE_NAME)
    with_data = {path.stem for folder in (directory, shared) for path in folder.glob("*.csv")}
    findings += coverage_findings(mapping, with_data, FILE_NAME)
    return rows


def _write(directory: Path, kernel: str, table: pa.Table, quoting: str = "needed") -> int:
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / f"{kernel}.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerow(table.column_names)
        file.flush()
        pyarrow.csv.write_csv(table, file.buffer, pyarrow.csv.WriteOptions(include_header=False, quoting_style=quoting))
    return len(table)


def _placed(findings: list[Finding], stack: Stack) -> list[Finding]:
    return [replace(finding, place=f"{stack}/{finding.place}".rstrip("/")) for finding in findings]
