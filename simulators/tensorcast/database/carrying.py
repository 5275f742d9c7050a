"""Keeping the published database of a stack that cannot be regenerated, so that the other stacks can go on."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from opledger.core.errors import OpledgerError
from opledger.core.finding import Finding
from opledger.core.stack import Stack
from opledger.simulators.tensorcast.database.origins import run_ids_in
from opledger.simulators.tensorcast.database.reader import DatabaseDirectory
from opledger.simulators.tensorcast.mapping.generate import FILE_NAME, render
from opledger.storage import ledger
from opledger.storage.retractions import Retraction, standing
from opledger.storage.store import Store


def published_mapping(store: Store, stack: Stack) -> dict[str, Any] | None:
    """The stack's mapping in the current snapshot, unless it has none there or its files are damaged."""
    with suppress(OpledgerError):
        return DatabaseDirectory.open(store.database / str(stack)).mapping
    return None


def carry_over(store: Store, stack: Stack, draft: Path) -> Iterator[Finding]:
    """Copies a stack from the current snapshot into a draft, and says so.

    Its communication tables get a directory of their own, because those that it shared are being written again.
    """
    if not (mapping := published_mapping(store, stack)):
        yield Finding("stack", "warning", "has no database until its error is mended", str(stack))
        return
    source, shared = (store.database / str(stack)).resolve(), mapping["communication_data_ref"]
    kept = f"+kept_{stack.framework}_{stack.version}/"
    mapping["communication_data_ref"] = shared.removesuffix(kept).rstrip("/") + kept
    for theirs, ours in ((".", "."), (shared, mapping["communication_data_ref"])):
        if (source / theirs).is_dir():
            target = os.path.normpath(draft / str(stack) / ours)
            shutil.copytree(source / theirs, target, copy_function=shutil.copyfile, ignore=_folders)
            for retraction, table in list(retracted_in(store, Path(target))):
                table.unlink(missing_ok=True)
                message = f"is left out meanwhile, since it holds rows of run {retraction.run_id}, which is retracted"
                yield Finding("retracted", "warning", message, f"{stack}/{table.name}")
    (draft / str(stack) / FILE_NAME).write_text(render(mapping), encoding="utf-8")
    yield Finding("stack", "warning", "keeps the tables of the last snapshot until its error is mended", str(stack))


def _folders(directory: str, names: list[str]) -> list[str]:
    """A stack's folders are other simulators' exports, which are made anew."""
    return [name for name in names if Path(directory, name).is_dir()]


def retracted_in(store: Store, directory: Path) -> Iterator[tuple[Retraction, Path]]:
    """The published tables below a directory that hold rows of a run with a retraction, be it of other rows."""
    retractions: dict[str, Retraction] = {}
    for stack in ledger.stacks(store):
        with suppress(OpledgerError):
            retractions |= {each.run_id: each for each in standing(ledger.parts(store, stack))}
    for table in sorted(directory.rglob("*.csv")) if retractions else ():
        yield from ((retractions[run_id], table) for run_id in sorted(run_ids_in(table) & retractions.keys()))
