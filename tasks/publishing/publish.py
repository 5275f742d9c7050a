"""Publishing a store, and pruning what it no longer needs."""

import logging
from functools import partial

from opledger.core.finding import Finding
from opledger.simulators.common.interface import Publication
from opledger.simulators.registry import DATABASE
from opledger.storage import snapshots
from opledger.storage.store import Store, StoreUnreachable, WriteConflict
from opledger.tasks.config_schema import Keep
from opledger.tasks.publishing.export import add_to_snapshot

log = logging.getLogger(__name__)


def publish(store: Store, keep: Keep | None = None) -> Publication:
    """Publishes every stack's database and exports and, if `keep` is given, prunes old snapshots and captures.

    An unreachable store is returned as a finding and not raised, so that the calling run still ends cleanly.
    """
    try:
        publication = DATABASE.publish(store, partial(add_to_snapshot, store))
    except StoreUnreachable as error:
        return Publication(None, {}, [Finding("store", "error", f"nothing was published: {error}")])
    if keep:
        try:
            store.prune_captures(keep.captures)
            snapshots.prune(store, keep.snapshots)
        except (StoreUnreachable, WriteConflict) as error:
            log.info("pruning is left to the next publication: %s", error)
    return publication
