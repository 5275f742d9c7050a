"""A method: how a time was taken. Two times of one case are comparable only if their methods are equal."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from typing import Any

# The ledger's `method` for rows that opledger did not time: those of a profiler capture, and of an adopted database.
CAPTURED, ADOPTED = "captured", "adopted"

# An environment variable with one of these words in its name differs from job to job, and does not bear on a time.
# Changing the list would give the rows of ledger format 1 other methods.
_INCIDENTAL = re.compile(r"(^|_)(VISIBLE|PORTS?|IP|ADDR|RANKS?|S?LOGS?|DEBUG|PATH|DIR|HOME)(_|$)")


@dataclass(frozen=True)
class Method:
    """Each field is also a column of the ledger.

    The driver and the libraries are not part of a method. They are what is being measured, so a time after an upgrade
    is compared with the one before it, and replaces it.
    """

    # The timer: `wall_clock`, `event` on the device's stream, or `kernel` from a profiler.
    timing: str
    # `cold` if the cache was flushed before each call, and otherwise `hot`.
    cache: str
    # The declaration's version, or the checksum of a plugin's source.
    operator_version: int
    # The environment variables that bear on a time, as `settings_of` spells them.
    settings: str = "{}"
    # `eager` if the host launched each call, and `graph` if a captured graph replayed them.
    launch: str = "eager"
    # Whose code launched the kernel: `catalogue` for an operator's own declaration, or else an engine's name.
    implementation: str = "catalogue"
    # How the work was spread: `uneven` KV lengths, or `balanced`, `uniform` or `skewed` routing to experts.
    distribution: str = ""

    @classmethod
    def of_row(cls, row: Mapping[str, Any]) -> "Method":
        return cls(*(row[name] for name in METHOD_COLUMNS))

    @cached_property
    def id(self) -> str:
        """A name such as `event-cold-3f9c0d1e`, which ledgers store.

        Fields at their defaults are left out of the hash, so a new field with a default changes no stored name.
        """
        stated = {
            each.name: getattr(self, each.name) for each in fields(self) if getattr(self, each.name) != each.default
        }
        digest = hashlib.sha256(json.dumps(stated, sort_keys=True).encode()).hexdigest()[:8]
        return f"{self.timing}-{self.cache}-{digest}"

    def to_json(self) -> dict[str, Any]:
        """For published databases, which name the variables and leave their values in the ledger."""
        parts = asdict(self) | {"settings": sorted(json.loads(self.settings))}
        return {name: part for name, part in parts.items() if name != "distribution" or part}

    def contrast(self, other: "Method") -> str:
        """Says how this method differs from another, as in `cache hot, not cold`."""
        differing = (name for name in METHOD_COLUMNS if getattr(self, name) != getattr(other, name))
        parts = [
            f"{name} {getattr(self, name)}, not {getattr(other, name)}" for name in differing if name != "settings"
        ]
        ours, theirs = json.loads(self.settings), json.loads(other.settings)
        if variables := sorted({name for name, _ in ours.items() ^ theirs.items()}):
            parts.append(f"another value of {', '.join(variables)}")
        return "; ".join(parts)


METHOD_COLUMNS = tuple(each.name for each in fields(Method))


def settings_of(environment: Mapping[str, str]) -> str:
    """The variables of a worker's recorded environment that bear on a time, as a JSON object."""
    bearing = {name: value for name, value in environment.items() if not _INCIDENTAL.search(name)}
    return json.dumps(bearing, sort_keys=True)
