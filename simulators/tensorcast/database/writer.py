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
from opledger.core.collective import is_collective
from opledger.core.finding import Finding, passed
from opledger.core.hardware import grid_of
from opledger.core.method import Method
from opledger.core.stack import Stack, is_safe_name
from opledger.simulators.tensorcast.database import overheads
from opledger.simulators.tensorcast.database.collective_tables import collective_tables
from opledger.simulators.tensorcast.database.copy_tables import published_tables, respelling_for
from opledger.simulators.tensorcast.database.kernel_tables import ran_as
from opledger.simulators.tensorcast.database.origins import origins_set_aside
from opledger.simulators.tensorcast.database.reader import DatabaseDirectory
from opledger.simulators.tensorcast.mapping.checks import contract_findings, coverage_findings
from opledger.simulators.tensorcast.mapping.generate import (
    FILE_NAME,
    ObservedKernels,
    References,
    library_of,
    mapping_for,
    reference,
    render,
)
from opledger.simulators.tensorcast.mapping.respelled import as_measured
from opledger.storage import ledger, methods, snapshots, validations
from opledger.storage.latest import latest, newest
from opledger.storage.store import Store, WriteConflict

# How often to try. Each lost race is one that another publisher won, so this many publishers can start at once.
_RACES = 20


@dataclass(frozen=True)
class Publication:
    """What an attempt to publish came to.

    `snapshot` is None when nothing was published. `rows` counts the rows of each stack's tables.
    """

    snapshot: str | None
    rows: dict[Stack, int]
    findings: list[Finding]


def references() -> References:
    declared = {kernel: operator.ascend for kernel, operator in load_catalogue().items()}
    return {kernel: reference(ascend.api, ascend.aclnn) for kernel, ascend in declared.items() if ascend}


def current_mapping(store: Store, stack: Stack) -> dict[str, Any]:
    """The mapping that publishing now would write."""
    rows = methods.publishable(store, stack)
    return respelling_for(mapping_for(stack, store.rules(stack), references(), evidence_of(stack, rows)), rows).mapping


def measuring_mapping(
    store: Store, stack: Stack, ranges: bool = False, by_engine: frozenset[str] = frozenset()
) -> dict[str, Any]:
    """The current mapping before re-spelling, to plan from.

    With `ranges` it is as it will be once a model is measured, and with `by_engine` once an engine has run those.
    """
    evidence = evidence_of(stack, methods.publishable(store, stack))
    evidence = replace(evidence, by_engine=evidence.by_engine | by_engine)
    return mapping_for(stack, store.rules(stack), references(), evidence, ranges)


def publish(store: Store, references: References) -> Publication:
    """Writes a new snapshot and makes it current.

    If another machine publishes to a shared store first, this starts again, with that machine's measurements too.
    """
    for _ in range(_RACES - 1):
        with suppress(WriteConflict):
            return _attempt(store, references)
    return _attempt(store, references)


@dataclass(frozen=True)
class _Member:
    """A stack whose kernel tables are written, and whose collectives wait for those of the stacks that share them.

    `kernels` are the rows that its tables were made from, and `collectives` its own rows of every method.
    """

    stack: Stack
    mapping: dict[str, Any]
    kernels: pa.Table
    collectives: pa.Table
    choices: dict[str, str]


def _attempt(store: Store, references: References) -> Publication:
    with snapshots.drafting(store) as draft:
        findings: list[Finding] = []
        counts: dict[Stack, int] = {}
        # Stacks with one device and one communication library share their collectives.
        pools: dict[tuple[str, str], list[_Member]] = defaultdict(list)
        for stack in ledger.stacks(store):
            if not len(candidates := latest(store, stack)):
                continue
            choices, own = methods.user_choices(store, stack), list[Finding]()
            rows = methods.of_one_method(candidates, choices, own)
            # The method of a collective is chosen again, for the whole pool.
            own = [finding for finding in own if not is_collective(finding.place)]
            evidence = evidence_of(stack, rows)
            rows = overheads.with_overheads(rows.filter(pc.invert(_are_collectives(rows))), own)
            respelling = respelling_for(mapping_for(stack, store.rules(stack), references, evidence), rows)
            mapping, counts[stack] = respelling.mapping, 0
            mapping |= _about_the_engine(store, stack, rows)
            for name, table, measured in published_tables(rows, respelling, own):
                _write(draft / str(stack), name, table)
                counts[stack] += measured
            findings += _placed(own, stack)
            collectives = candidates.filter(_are_collectives(candidates))
            member = _Member(stack, mapping, rows.select(methods.DESCRIBED_COLUMNS), collectives, choices)
            pools[stack.device, library_of(stack, mapping)].append(member)
        for members in pools.values():
            choices = {name: method for each in members for name, method in each.choices.items() if is_collective(name)}
            shared: list[Finding] = []
            pooled = methods.of_one_method(newest(each.collectives for each in members), choices, shared)
            grid = _shared_grid(pooled, members[0])
            for each in members:
                published = pa.concat_tables([each.kernels, pooled.select(methods.DESCRIBED_COLUMNS)])
                each.mapping["provenance"] |= methods.described(published)
                each.mapping["grid_shape"] = grid
                counts[each.stack] += _finish(draft / str(each.stack), each.mapping, pooled, own := list(shared))
                findings += _placed(own, each.stack)
        if not counts or not passed(findings):
            return Publication(None, {}, findings)
        return Publication(snapshots.commit(store, draft), counts, findings)


def _about_the_engine(store: Store, stack: Stack, rows: pa.Table) -> dict[str, Any]:
    """The mapping's keys for the overheads that rows carry, and for each model's error against the real engine."""
    keys = {"engine_overhead": overheads.declared(rows), "engine_validation": validations.newest(store, stack)}
    return {key: value for key, value in keys.items() if value}


def _are_collectives(rows: pa.Table) -> pa.ChunkedArray:
    return pc.starts_with(rows["kernel_type"], "hcom_")


def evidence_of(stack: Stack, rows: pa.Table) -> ObservedKernels:
    """What a stack's mapping should know of its publishable rows, which come oldest first."""
    if not len(rows):
        return ObservedKernels()
    measured = pc.equal(rows["source"], "microbench")
    described = rows.select(["device_name", "driver", "libraries", "grid", "opledger_version"])
    ours = described.filter(measured)
    last = (ours if len(ours) else described)[-1:].to_pylist()[0]
    libraries = json.loads(last["libraries"])
    launched: dict[str, Counter[str]] = defaultdict(Counter)
    calls = rows.select(["kernel_type", "launched_kernels"])
    calls = calls.filter(pc.and_(measured, pc.not_equal(rows["launched_kernels"], "")))
    for call in calls.group_by(calls.column_names).aggregate([([], "count_all")]).to_pylist():
        if is_safe_name(ran := ran_as(call["kernel_type"], call["launched_kernels"])):
            launched[call["kernel_type"]][ran] += call["count_all"]
    provenance = {
        "opledger_version": last["opledger_version"],
        "device_name": last["device_name"],
        "driver": last["driver"],
        "libraries": libraries,
        **{name: sorted(filter(None, pc.unique(rows[name]).to_pylist())) for name in ("source", "timing", "cache")},
        "newest_run": rows["run_id"][-1].as_py(),
        **methods.described(rows),
    }
    engines = pc.not_equal(rows["implementation"], Method.implementation)
    by_engine = frozenset(pc.unique(rows["kernel_type"].filter(engines)).to_pylist())
    library = f"nccl/v{libraries['nccl']}" if "nccl" in libraries else stack.communication_library
    return ObservedKernels(
        grid=_grid(last["grid"]),
        by_engine=by_engine,
        communication_library=library,
        collection_date=pc.strftime(rows["measured_at"][-1], "%Y-%m-%d").as_py(),
        kernels=frozenset(pc.unique(rows["kernel_type"]).to_pylist()),
        launched=launched,
        provenance=provenance,
    )


def _grid(text: str) -> tuple[int, ...]:
    return tuple(int(size) for size in text.split(",") if size)


def _shared_grid(pooled: pa.Table, first: _Member) -> list[int]:
    """Tiers mean the same to all who share a table, so they share the grid of the newest collective."""
    grids = pooled["grid"].filter(pc.not_equal(pooled["grid"], ""))
    grid = _grid(grids[-1].as_py()) if len(grids) else tuple(first.mapping["grid_shape"])
    return list(grid_of(first.stack.device, grid))


def _finish(directory: Path, mapping: dict[str, Any], collectives: pa.Table, findings: list[Finding]) -> int:
    """Writes a stack's communication tables and its mapping. Returns the tables' rows."""
    directory.mkdir(parents=True, exist_ok=True)
    shared = Path(os.path.normpath(directory / mapping["communication_data_ref"]))
    tables = collective_tables(collectives, mapping["grid_shape"], mapping.get("dispatch_overhead_us", {}), findings)
    rows = sum(_write(shared, kernel, table, quoting="none") for kernel, table in origins_set_aside(tables, shared))
    for result in mapping.get("engine_validation", {}).values():
        result["measured_since"] = result.get("database") != DatabaseDirectory(directory, mapping).answers_digest()
    (directory / FILE_NAME).write_text(render(mapping), encoding="utf-8")
    findings += contract_findings(mapping, FILE_NAME)
    with_data = {path.stem for folder in (directory, shared) for path in folder.glob("*.csv")}
    findings += coverage_findings(as_measured(mapping), with_data, FILE_NAME)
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
