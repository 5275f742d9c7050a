"""Publishing a store, and pruning what it no longer needs."""

import logging
from typing import Any

from opledger.collectors.operators.catalogue import load_catalogue
from opledger.core.finding import Finding
from opledger.core.stack import Stack
from opledger.storage import publish as writer
from opledger.storage import snapshots
from opledger.storage.latest import latest
from opledger.storage.mapping import References, mapping_for, reference
from opledger.storage.store import Overtaken, Store, StoreUnreachable
from opledger.tasks.config import Keep

log = logging.getLogger(__name__)


def references() -> References:
    declared = {kernel: operator.ascend for kernel, operator in load_catalogue().items()}
    return {kernel: reference(ascend.api, ascend.aclnn) for kernel, ascend in declared.items() if ascend}


def current_mapping(store: Store, stack: Stack) -> dict[str, Any]:
    """The mapping that publishing now would write."""
    return mapping_for(stack, store.rules(stack), references(), writer.evidence_of(stack, latest(store, stack)))


def publish(store: Store, keep: Keep | None = None) -> writer.Publication:
    """An unreachable store is a finding, so that a run that meets one still ends in order."""
    try:
        publication = writer.publish(store, references())
    except StoreUnreachable as error:
        return writer.Publication(None, {}, [Finding("store", "error", f"nothing was published: {error}")])
    if keep:
        try:
            store.prune_captures(keep.captures)
            snapshots.prune(store, keep.snapshots)
        except (StoreUnreachable, Overtaken) as error:
            log.info("pruning is left to the next publication: %s", error)
    return publication
