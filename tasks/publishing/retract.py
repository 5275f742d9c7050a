"""Taking a run's rows out of every later publication, and putting them back."""

from collections.abc import Collection
from dataclasses import dataclass

import pyarrow.compute as pc

from opledger.core.collective import KERNEL_TYPES
from opledger.core.errors import InputError
from opledger.core.finding import Finding
from opledger.core.stack import Stack, is_safe_name
from opledger.documents.strict_yaml import suggest
from opledger.simulators.registry import DATABASE
from opledger.storage import ledger, retractions
from opledger.storage.retractions import Retraction
from opledger.storage.store import Store


@dataclass(frozen=True)
class Outcome:
    """`rows` counts the good rows that were taken back, or put back. `retraction` is None if they had been already."""

    stack: Stack
    run_id: str
    retraction: str | None
    rows: int
    findings: list[Finding]


def retract(store: Store, run_id: str, reason: str, case_ids: Collection[str], kernels: Collection[str]) -> Outcome:
    """Takes back the named cases and kernels of a run, or all of it if there are none."""
    if not reason.strip():
        raise InputError("say why the run is taken back, with --reason")
    stack, run_id = _run_named(store, run_id)
    rows = ledger.read(ledger.parts(store, stack, run_id), ["case_id", "kernel_type", "method"]).to_pylist()
    chosen: set[str] = set()
    for column, names in (("case_id", case_ids), ("kernel_type", [KERNEL_TYPES.get(name, name) for name in kernels])):
        for name in names:
            if not (own := {row["case_id"] for row in rows if row[column].lower() == name.strip().lower()}):
                known = {row[column] for row in rows}
                advice = suggest(name, known) if column == "kernel_type" else "`opledger query --why` gives a case's id"
                raise InputError(f"run {run_id} has no {name}; {advice}")
            chosen |= own
    earlier = _standing_for(store, stack, run_id)
    if any(not each.case_ids for each in earlier) or (
        chosen and chosen <= {c for each in earlier for c in each.case_ids}
    ):
        return Outcome(stack, run_id, None, 0, [])
    findings = []
    if not chosen and any(row["method"] == "adopted" for row in rows):
        message = "keeps the mapping entries that were adopted; delete it if they are wrong too"
        findings.append(Finding("rules", "info", message, str(store.rules(stack) / DATABASE.adopted_rules)))
    return _record(store, stack, Retraction(run_id, reason.strip(), sorted(chosen)), findings)


def undo(store: Store, run_id: str, reason: str) -> Outcome:
    """Lifts every retraction of a run."""
    stack, run_id = _run_named(store, run_id)
    if not (lifts := [each.id for each in _standing_for(store, stack, run_id)]):
        return Outcome(stack, run_id, None, 0, [])
    return _record(store, stack, Retraction(run_id, reason.strip(), lifts=lifts), [])


def _standing_for(store: Store, stack: Stack, run_id: str) -> list[Retraction]:
    return [each for each in retractions.standing(ledger.parts(store, stack)) if each.run_id == run_id]


def _record(store: Store, stack: Stack, retraction: Retraction, findings: list[Finding]) -> Outcome:
    def good_rows() -> int:
        standing = _standing_for(store, stack, retraction.run_id)
        batches = retractions.unretracted(ledger.parts(store, stack, retraction.run_id), ["status"], standing)
        return sum(len(batch.filter(pc.equal(batch["status"], "ok"))) for batch in batches)

    before = good_rows()
    retractions.append(store, stack, retraction)
    store.share()
    return Outcome(stack, retraction.run_id, retraction.id, abs(good_rows() - before), findings)


def _run_named(store: Store, text: str) -> tuple[Stack, str]:
    runs = {
        ledger.run_of(part): stack
        for stack in ledger.stacks(store)
        for part in ledger.parts(store, stack)
        if not retractions.is_retraction(part.name)
    }
    if (run_id := text.strip()) not in runs:
        known = is_safe_name(run_id) and (store.runs / run_id).is_dir()
        fault = f"run {run_id} has no rows" if known else f"{store.location} has no run {run_id!r}"
        raise InputError(f"{fault}; `opledger runs` lists them")
    return runs[run_id], run_id
