"""What has been announced for a store, so that a known problem is not announced again."""

import hashlib
import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from pydantic import BaseModel

from opledger.core.errors import OpledgerError
from opledger.documents.paths import state_directory
from opledger.storage.files import locked, write_json
from opledger.storage.location import is_url
from opledger.tasks.notifying.problems import Problem, Sighting

log = logging.getLogger(__name__)

# A problem that has not been seen for so many seconds is news again.
_FORGOTTEN_S = 30 * 86400


class Memory(BaseModel):
    """`known` has, for each scope, when each of its open problems was last seen, in Unix time.

    `owed` are the messages that no service has taken yet, oldest first.
    """

    known: dict[str, dict[str, float]] = {}
    owed: list[str] = []

    def news(self, sightings: Iterable[Sighting]) -> tuple[list[Problem], int]:
        """Takes the sightings in. Returns the problems that are new, and counts those that were known."""
        now, new, old = time.time(), [], 0
        for sighting in sightings:
            before = {key: at for key, at in self.known.pop(sighting.scope, {}).items() if now - at < _FORGOTTEN_S}
            new += [problem for problem in sighting.problems if problem.key not in before]
            old += sum(problem.key in before for problem in sighting.problems)
            solved = before.keys() if sighting.solved is None else sighting.solved
            still = {key: at for key, at in before.items() if key not in solved}
            if open_ := still | {problem.key: now for problem in sighting.problems}:
                self.known[sighting.scope] = open_
        return new, old


@contextmanager
def remembering(store: str) -> Iterator[Memory]:
    """A directory holds its own memory. A bucket's is on this machine, since the bucket may be what has failed.

    A memory that cannot be read or written costs only a repeated message, so that is a warning.
    """
    own = state_directory() / "notified" / f"{hashlib.sha256(store.encode()).hexdigest()[:12]}.json"
    path, memory = own if is_url(store) else Path(store, "notified.json"), Memory()
    with ExitStack() as turn:
        try:
            turn.enter_context(locked(path.with_name(f".{path.stem}.lock")))
            memory = Memory.model_validate_json(path.read_bytes()) if path.exists() else memory
        except (OpledgerError, OSError, ValueError):
            log.warning("%s cannot be read, so known problems are announced again", path)
        yield memory
        try:
            write_json(path, memory.model_dump())
        except (OpledgerError, OSError) as error:
            log.warning("what was announced cannot be remembered: %s", error)
