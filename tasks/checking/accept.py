"""Publishing values that were held back, by adding them to the ledger again as good ones."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from opledger.core.case import Case
from opledger.core.errors import InputError
from opledger.core.finding import Finding
from opledger.core.measurement import new_run_id, timestamp
from opledger.core.method import METHOD_COLUMNS, Method
from opledger.core.stack import Stack, pick_stack
from opledger.storage import ledger
from opledger.storage.columns import with_columns
from opledger.storage.runs import RunDirectory
from opledger.storage.schema import SCHEMA
from opledger.storage.store import Store
from opledger.tasks.checking.history import HeldRow, format_us, held_rows, read_histories


@dataclass(frozen=True)
class Held:
    """A suspect value that nothing good has followed. `row` is its row of the ledger."""

    stack: Stack
    row: pa.Table
    published_us: float | None

    def to_json(self) -> dict[str, Any]:
        row = self.row.drop_columns(["measured_at", "recorded_at"]).to_pylist()[0]
        return {
            "stack": str(self.stack),
            "case": str(Case.from_json(row)),
            **{name: row[name] for name in ("case_id", "kernel_type", "run_id", "reason")},
            "published_us": self.published_us,
            "held_us": row["median_us"],
        }


def held_back(store: Store, stack: str | None, case_ids: Collection[str], kernels: Collection[str]) -> list[Held]:
    """The times that are held back. `stack`, `case_ids` and `kernels` each narrow the list, if they are given."""
    stacks = {str(each): each for each in ledger.stacks(store)}
    if not stacks:
        raise InputError(f"{store.location} holds no measurements")
    stack = pick_stack(stack, stacks, store.location) if stack else None
    held = [each for name, parsed in stacks.items() if stack in (None, name) for each in _held(store, parsed)]
    for column, names in (("case_id", case_ids), ("kernel_type", kernels)):
        spelt = [each.row[column][0].as_py().lower() for each in held]
        if absent := [name for name in names if name.lower() not in spelt]:
            raise InputError(f"nothing is held back for {absent[0]}; `opledger accept` lists what is")
        wanted = {name.lower() for name in names}
        held = [each for each, name in zip(held, spelt, strict=True) if not wanted or name in wanted]
    if case_ids and len({each.stack for each in held}) > 1 and len(held) > len(set(case_ids)):
        raise InputError("that case is held back on several stacks; choose one with --stack")
    return held


def _held(store: Store, stack: Stack) -> list[Held]:
    suspects = set(held_rows(store, stack))
    histories = {cluster: read_histories(store, stack, cluster) for cluster in {each.cluster for each in suspects}}
    held = []
    for run_id in sorted({each.run_id for each in suspects}):
        rows = ledger.read(ledger.parts(store, stack, run_id), SCHEMA.names)
        rows = rows.filter(pc.equal(rows["status"], "suspect"))
        for index, key in enumerate(rows.select(HeldRow._fields).to_pylist()):
            if HeldRow(**key) in suspects:
                history = histories[key["cluster"]].get(key["case_id"])
                row = rows.slice(index, 1)
                alike = history.by(Method.of_row(row.select(METHOD_COLUMNS).to_pylist()[0])) if history else None
                held.append(Held(stack, row, alike.published_us if alike else None))
    return held


def accept(store: Store, held: Sequence[Held]) -> None:
    """Records each stack's held rows again as good ones, in a run of their own. They keep their `measured_at`."""
    for stack in sorted({each.stack for each in held}):
        own, directory = [each for each in held if each.stack == stack], RunDirectory(store.runs / new_run_id())
        rows = pa.concat_tables(each.row for each in own)
        rows = with_columns(
            rows,
            run_id=[directory.id] * len(own),
            status=["ok"] * len(own),
            remark=["accepted"] * len(own),
            accepted_from=rows["run_id"],
            reason=[f"accepted from run {run_id}" for run_id in rows["run_id"].to_pylist()],
            device_seconds=[0.0] * len(own),
        )
        directory.add_findings(map(_finding, own))
        ledger.append(store, stack, directory.id, rows)
        now = timestamp()
        manifest = {"kind": "accept", "state": "finished", "stack": str(stack), "started_at": now, "ended_at": now}
        directory.write("manifest", manifest | {"cases": {"ok": len(own)}})
    store.share()


def _finding(held: Held) -> Finding:
    facts, old = held.to_json(), format_us(held.published_us) if held.published_us else ""
    return Finding(
        "change", "info", f"accepted from run {facts['run_id']}", facts["case"], old, format_us(facts["held_us"])
    )
