"""A stack's reference steps: for each measured workload, a few of its steps as sums over the ledger's cases.

A step's time at any date is the sum of its calls' launches times the cases' times of that date. So the report and the
notifications can say what a kernel's change does to a model, with no simulator at hand. The steps hold no time.
"""

import hashlib
import json
import logging
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from opledger.core.case import Case
from opledger.core.errors import OpledgerError
from opledger.core.stack import Stack
from opledger.storage.files import write_json
from opledger.storage.store import Store

log = logging.getLogger(__name__)

# The folder in a stack's rules that has one file for each workload.
_FOLDER = "steps"


@dataclass(frozen=True)
class Call:
    """A step's use of one case. `share` is the simulator's own estimate of its part of the step.

    A size between two measured ones is a call of each, with a fraction of the `launches`.
    """

    case: Case
    launches: float
    share: float


@dataclass(frozen=True)
class ReferenceStep:
    """One step of a model or a trace. `unanswered` has the share of each operator that no case can answer."""

    workload: str
    name: str
    calls: list[Call]
    unanswered: dict[str, float]


def save(store: Store, stack: Stack, steps: Iterable[ReferenceStep]) -> None:
    """Replaces the steps of these workloads, and leaves those of others."""
    records: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for step in steps:
        calls = [vars(call) | {"case": call.case.to_json()} for call in step.calls]
        records[step.workload].append(vars(step) | {"calls": calls})
    for workload, own in records.items():
        name = hashlib.sha256(workload.encode(errors="replace")).hexdigest()[:12]
        write_json(store.rules(stack) / _FOLDER / f"{name}.json", own, indent=None)


def read(store: Store, stack: Stack) -> list[ReferenceStep]:
    """The steps by their workloads' names. A damaged file is only named, since the workload's next run replaces it."""
    steps = []
    for path in (store.rules(stack) / _FOLDER).glob("[!.]*.json"):
        try:
            steps += [_step(**each) for each in json.loads(path.read_bytes())]
        except (ValueError, TypeError, KeyError, AttributeError, OpledgerError) as error:
            log.warning("%s is damaged (%s), and its workload is left out until it is run again", path, error)
    return sorted(steps, key=lambda step: step.workload)


def _step(workload: str, name: str, calls: list[dict[str, Any]], unanswered: dict[str, float]) -> ReferenceStep:
    read = [Call(Case.from_json(call["case"]), float(call["launches"]), float(call["share"])) for call in calls]
    return ReferenceStep(str(workload), str(name), read, {op: float(share) for op, share in unanswered.items()})
