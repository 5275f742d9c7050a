"""Publishing a store, and pruning what it no longer needs."""

import shutil
import time
from typing import Any

from opledger.collectors.operators.catalogue import load_catalogue
from opledger.core.stack import Stack
from opledger.storage import publish as writer
from opledger.storage import snapshots
from opledger.storage.latest import latest
from opledger.storage.mapping import References, mapping_for, reference
from opledger.storage.store import Store
from opledger.tasks.config import Keep


def references() -> References:
    declared = {kernel: operator.ascend for kernel, operator in load_catalogue().items()}
    return {kernel: reference(ascend.api, ascend.aclnn) for kernel, ascend in declared.items() if ascend}


def current_mapping(store: Store, stack: Stack) -> dict[str, Any]:
    """The mapping that publishing now would write."""
    return mapping_for(stack, store.rules(stack), references(), writer.evidence_of(stack, latest(store, stack)))


def publish(store: Store, keep: Keep | None = None) -> writer.Publication:
    publication = writer.publish(store, references())
    if keep:
        snapshots.prune(store, keep.snapshots)
        for captures in store.runs.glob("*/captures"):
            if time.time() - captures.stat().st_mtime > keep.captures:
                shutil.rmtree(captures, ignore_errors=True)
    return publication
