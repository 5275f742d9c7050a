"""Regenerating every stack's database from the ledger and the rules. The same inputs give the same bytes."""

import csv
import os
import shutil
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from opledger.collectors.operators.catalogue import load_catalogue
from opledger.core.collective import TABLE_COLUMNS, is_collective
from opledger.core.errors import InputError
from opledger.core.finding import Finding, passed
from opledger.core.gate import SKEWED, WAITING_KERNELS
from opledger.core.hardware import grid_of
from opledger.core.method import CAPTURED
from opledger.core.stack import Stack, is_safe_name
from opledger.simulators.common.interface import Addition, Publication
from opledger.simulators.tensorcast.database import overheads
from opledger.simulators.tensorcast.database.carrying import carry_over, published_mapping
from opledger.simulators.tensorcast.database.collective_tables import collective_tables, readings_of_collectives
from opledger.simulators.tensorcast.database.copy_tables import published_tables, respelling_for
from opledger.simulators.tensorcast.database.evidence import evidence_of
from opledger.simulators.tensorcast.database.kernel_tables import PROFILING_AVERAGE, cases_in_tables
from opledger.simulators.tensorcast.database.origins import origins_set_aside
from opledger.simulators.tensorcast.database.reader import DatabaseDirectory
from opledger.simulators.tensorcast.mapping.checks import contract_findings, coverage_findings
from opledger.simulators.tensorcast.mapping.generate import (
    FILE_NAME,
    References,
    library_of,
    mapping_for,
    reference,
    render,
)
from opledger.simulators.tensorcast.mapping.respelled import as_measured
from opledger.simulators.tensorcast.mapping.rules.user import stray_files
from opledger.storage import grids, ledger, methods, snapshots
from opledger.storage.columns import with_columns
from opledger.storage.latest import latest, newest
from opledger.storage.retractions import is_retraction
from opledger.storage.store import Store, WriteConflict
from opledger.storage.workloads import validations

# How often to try. Each lost race is one that another publisher won, so this many publishers can start at once.
_RACES = 20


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


def publish(store: Store, references: References, addition: Addition | None = None) -> Publication:
    """Writes a new snapshot and makes it current. `addition` puts further files into each stack's directory.

    If another machine publishes to a shared store first, this starts again, with that machine's measurements too.
    """
    for _ in range(_RACES - 1):
        with suppress(WriteConflict):
            return _attempt(store, references, addition)
    return _attempt(store, references, addition)


def cases_to_publish(store: Store, stack: Stack, run_id: str) -> int:
    """How many of a run's cases the stack's own tables would hold, if it were published now."""
    rows = methods.publishable(store, stack)
    mapping = mapping_for(stack, store.rules(stack), references(), evidence_of(stack, rows))
    collectives = collective_tables(rows.filter(grids.are_collectives(rows)), mapping)
    run_ids = [each for _, table in collectives for each in table["Run ID"].to_pylist()]
    kernels = cases_in_tables(rows.filter(pc.invert(grids.are_collectives(rows))), mapping)
    return run_ids.count(run_id) + sum(own == run_id for own, _ in kernels)


def hold_finding(snapshot: str) -> Finding:
    message = f"the rollback to snapshot {snapshot} holds; `opledger rollback --lift` publishes the ledger again"
    return Finding("rollback", "warning", message)


@dataclass(frozen=True)
class _Member:
    """A stack whose kernel tables are written, and whose collectives wait for those of the stacks that share them.

    `kernels` are the rows that its tables were made from, and `collectives` its own rows of every method and grid.
    `rows` counts the rows of those tables.
    """

    stack: Stack
    mapping: dict[str, Any]
    kernels: pa.Table
    collectives: pa.Table
    choices: methods.Choices
    rows: int


def _attempt(store: Store, references: References, addition: Addition | None) -> Publication:
    with snapshots.drafting(store) as draft:
        if held := snapshots.held(snapshots.history(store)):
            return _while_held(store, held)
        written = write(store, references, draft)
        if not written.rows:
            return written
        for stack in ledger.stacks(store):
            written.findings.extend(_placed(list(addition(stack, draft / str(stack))), stack) if addition else ())
        return replace(written, snapshot=snapshots.commit(store, draft))


def write(store: Store, references: References, draft: Path) -> Publication:
    """Writes every stack's database into an empty directory. The result names no snapshot."""
    findings = list(stray_files(store.root / "rules", (methods.FILE_NAME, validations.FILE_NAME)))
    counts: dict[Stack, int] = {}
    # Stacks with one device and one communication library share their collectives.
    pools: dict[tuple[str, str], list[_Member]] = defaultdict(list)
    stopped: dict[Stack, InputError | None] = {}
    for stack in ledger.stacks(store):
        own: list[Finding] = []
        try:
            if member := _begin(store, stack, references, draft / str(stack), own):
                pools[stack.device, library_of(stack, member.mapping)].append(member)
        except InputError as error:
            stopped[stack] = error
            own.append(Finding("stack", "error", str(error)))
        if not passed(own):
            stopped.setdefault(stack)
            shutil.rmtree(draft / str(stack), ignore_errors=True)
        findings += _placed(own, stack)
    if not pools:
        for cause in filter(None, stopped.values()):
            raise cause
        return Publication(None, {}, findings)
    for key, members in pools.items():
        others = list(_collectives_of_stopped(store, stopped, key, findings))
        counts |= _finish_pool(members, others, draft, findings)
    findings += (finding for stack in stopped for finding in carry_over(store, stack, draft))
    return Publication(None, counts, findings)


def _while_held(store: Store, snapshot: str) -> Publication:
    findings = [hold_finding(snapshot)]
    for file in snapshots.altered_files(store.snapshots / snapshot)[:1]:
        message = f"{file} of the held snapshot does not match its checksum; roll back to another, or lift the hold"
        findings.append(Finding("checksum", "error", message))
    return Publication(snapshot, {}, findings)


def _begin(
    store: Store, stack: Stack, references: References, directory: Path, findings: list[Finding]
) -> _Member | None:
    """Writes a stack's kernel tables. Returns None if it has an error, or has never had anything to publish."""
    candidates, choices = _standing_for_calls(latest(store, stack)), methods.user_choices(store, stack)
    # A stack whose rows were all taken back is still published, so that its old tables go.
    if not len(candidates) and not any(is_retraction(part.name) for part in ledger.parts(store, stack)):
        return None
    candidates, chosen = methods.of_one_cluster(candidates, choices.cluster, findings), list[Finding]()
    rows = methods.of_one_method(candidates, choices.methods, chosen)
    # The method of a collective is chosen again, for the whole pool.
    findings += (finding for finding in chosen if not is_collective(finding.place))
    mapping = mapping_for(stack, store.rules(stack), references, evidence_of(stack, rows))
    rows = overheads.with_overheads(rows.filter(pc.invert(grids.are_collectives(rows))), findings)
    respelling, count = respelling_for(mapping, rows), 0
    mapping = respelling.mapping
    about_the_engine = {
        "engine_overhead": overheads.declared(rows),
        "engine_validation": validations.newest(store, stack),
    }
    mapping |= {key: value for key, value in about_the_engine.items() if value}
    for name, table, measured in published_tables(rows, respelling, findings):
        _write(directory, name, table)
        count += measured
    findings += contract_findings(mapping, FILE_NAME)
    collectives = candidates.filter(grids.are_collectives(candidates))
    member = _Member(stack, mapping, rows.select(methods.DESCRIBED_COLUMNS), collectives, choices, count)
    return member if passed(findings) else None


def _standing_for_calls(rows: pa.Table) -> pa.Table:
    """The rows with the median in place of a mean that waiting or a few stalled calls have raised.

    The simulator reads a whole-model timing's mean. The ledger keeps the raw one.
    """
    waited = pc.and_(pc.equal(rows["method"], CAPTURED), pc.match_substring_regex(rows["kernel_type"], WAITING_KERNELS))
    skewed = pc.greater(rows["mean_us"], pc.multiply(rows["median_us"], SKEWED))
    return with_columns(rows, mean_us=pc.if_else(pc.or_(waited, skewed), rows["median_us"], rows["mean_us"]))


def _collectives_of_stopped(
    store: Store, stopped: Collection[Stack], pool: tuple[str, str], findings: list[Finding]
) -> Iterator[pa.Table]:
    """A fault in one stack's rules must not take its collectives from the stacks that share them."""
    for stack in stopped:
        if (mapping := published_mapping(store, stack)) and (stack.device, library_of(stack, mapping)) == pool:
            try:
                rows = _standing_for_calls(latest(store, stack))
            except InputError:
                message = f"the collectives of {stack} are missing from the stacks that share them, until it is mended"
                findings.append(Finding("stack", "warning", message))
            else:
                yield rows.filter(grids.are_collectives(rows))


def _finish_pool(
    members: Sequence[_Member], others: Sequence[pa.Table], draft: Path, findings: list[Finding]
) -> dict[Stack, int]:
    """Writes the collectives and the mappings of stacks that share their collectives. Returns each stack's rows.

    A stack's tables are for the largest grid on which it has collectives, or else for the pool's largest.
    """
    device, counts = members[0].stack.device, {}
    everything = newest([*(each.collectives for each in members), *others])
    choices = {name: chosen for each in members for name, chosen in each.choices.methods.items() if is_collective(name)}
    usual = grids.largest(device, everything) or tuple(members[0].mapping["grid_shape"])
    readings = [readings_of_collectives(each.mapping) for each in members]
    for each, reading in zip(members, readings, strict=True):
        own: list[Finding] = []
        grid = grid_of(device, each.choices.grid or grids.largest(device, each.collectives) or usual)
        chosen = methods.of_one_cluster(everything, each.choices.cluster, [])
        pooled = methods.of_one_method(grids.on_grid(device, chosen, grid, own), choices, own)
        published = pa.concat_tables([each.kernels, pooled.select(methods.DESCRIBED_COLUMNS)])
        each.mapping["provenance"] |= methods.described(published)
        each.mapping["grid_shape"] = list(grid)
        apart = f"+grid_{'x'.join(map(str, grid))}" * (grid != usual)
        apart += f"+cluster_{each.choices.cluster}" * (len(chosen) < len(everything))
        if len(set(readings)) > 1 and any(one.as_written for one in reading):
            # Its tables have rows by dtype or by splits, which the other stacks' reader would mix up.
            apart += f"+matched_{each.stack.framework}_{each.stack.version}"
        each.mapping["communication_data_ref"] = each.mapping["communication_data_ref"].rstrip("/") + apart + "/"
        counts[each.stack] = each.rows + _finish(draft / str(each.stack), each.mapping, pooled, own)
        findings += _placed(own, each.stack)
    return counts


def _finish(directory: Path, mapping: dict[str, Any], collectives: pa.Table, findings: list[Finding]) -> int:
    """Writes a stack's communication tables and its mapping. Returns the tables' rows."""
    directory.mkdir(parents=True, exist_ok=True)
    shared = Path(os.path.normpath(directory / mapping["communication_data_ref"]))
    rows = 0
    for kernel, table in origins_set_aside(collective_tables(collectives, mapping), shared):
        plain = set(table.column_names) <= {*TABLE_COLUMNS, PROFILING_AVERAGE}
        plain = plain and all(map(is_safe_name, table["dtype"].to_pylist()))
        rows += _write(shared, kernel, table, quoting="none" if plain else "needed")
    for result in mapping.get("engine_validation", {}).values():
        result["measured_since"] = result.get("database") != DatabaseDirectory(directory, mapping).answers_digest()
    (directory / FILE_NAME).write_text(render(mapping), encoding="utf-8")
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
