"""Finding what needs attention in a night's outcome. An `opledger run` is treated as a night of one cluster."""

import re
from collections.abc import Iterator, Set
from dataclasses import dataclass, field

from opledger.core.case import CASE_COLUMNS, Case
from opledger.core.measurement import FAILURES
from opledger.core.stack import Stack
from opledger.storage import ledger
from opledger.storage.store import Store
from opledger.tasks.comparing.changes import Changes
from opledger.tasks.nightly.summary import SKIPPED, Collection, Night

# The kinds of problem, which head a message's sections in this order.
NIGHT, CLUSTER, UNPUBLISHED = "The run did not go through", "Failed clusters", "Not published"
ENGINE, FAILURE, SLOWER = "Predictions miss the real engine", "New failures", "Slower than the cluster's own history"
KINDS = (NIGHT, CLUSTER, UNPUBLISHED, ENGINE, FAILURE, SLOWER)


@dataclass(frozen=True)
class Problem:
    """`key` is the same each time that the problem is seen, whatever the numbers in its `text`."""

    kind: str
    key: str
    text: str


@dataclass(frozen=True)
class Sighting:
    """The problems that were found in one `scope`, such as one cluster's cases.

    `solved` has the keys of the problems that are now known to be gone. None means all of the scope's others.
    """

    scope: str
    problems: list[Problem]
    solved: Set[str] | None = None


@dataclass
class Cases:
    """What became of a collection's cases: the failed ones by their text, and the ids of those that gave a time."""

    failed: dict[str, Problem] = field(default_factory=dict)
    good: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, store: Store, collection: Collection) -> "Cases":
        cases, stack = cls(), Stack.parse(collection.stack)
        for run_id in collection.runs:
            rows = ledger.read(ledger.parts(store, stack, run_id), [*CASE_COLUMNS, "case_id", "status", "reason"])
            for row in rows.to_pylist():
                if row["status"] in FAILURES:
                    case = str(Case.from_json(row))
                    text = f"{collection.cluster}: {case}: {row['status']}, {row['reason']}"
                    cases.failed[case] = Problem(FAILURE, row["case_id"], text)
                elif row["status"] == "ok":
                    cases.good.add(row["case_id"])
        return cases


def of_night(night: Night, origin: str) -> Sighting:
    """The problems that belong to no cluster. `origin` names what ran, such as a deployment."""
    cost = "" if night.snapshot else "Nothing was published. "
    problems = [Problem(NIGHT, _fault_key(fault), cost + fault) for fault in night.faults]
    if held := next((note.message for note in night.notes if note.check == "rollback"), None):
        problems.append(Problem(UNPUBLISHED, "rollback", held))
    elif not (night.snapshot or night.faults):
        problems.append(Problem(UNPUBLISHED, "nothing", "Nothing was published"))
    return Sighting(origin, problems)


def of_collection(collection: Collection, cases: Cases, scope: str) -> Iterator[Sighting]:
    """A case's failure stands until the case gives a time, and any other until a run of this `scope` lacks it."""
    errors = [finding for finding in collection.findings if finding.severity == "error"]
    # A run's errors fail its collection too, and say more than the fault does.
    down = [Problem(CLUSTER, "down", f"{collection}: {collection.fault}")] if collection.fault and not errors else []
    yield Sighting(f"{scope} reached", down)
    if not collection.runs:
        return
    failed = [problem for problem in cases.failed.values() if problem.key not in cases.good]
    yield Sighting(f"{collection.cluster} {collection.stack} cases", failed, cases.good)
    others = [
        Problem(
            {"engine-error": ENGINE, "host": CLUSTER}.get(finding.check, FAILURE),
            f"{finding.check} {finding.place}",
            ": ".join(filter(None, (collection.cluster, finding.place, finding.message))),
        )
        for finding in errors
        if finding.place not in cases.failed
    ]
    yield Sighting(f"{scope} findings", others)


def of_unranked(collection: Collection, changes: Changes, scope: str) -> Sighting:
    """The confirmed slowdowns that `changes` lack: no table takes their time, or it replaces another cluster's."""
    ranked = {f"{each.kernel} {each.case}" for each in changes.kernels if each.ratio > 1}
    slower = [
        Problem(SLOWER, f"{collection.runs[-1]} {each.place}", f"{collection.cluster}: {each.place}: {each.message}")
        for each in collection.findings
        if each.check == "change" and each.message.startswith("+") and each.place not in ranked
    ]
    return Sighting(f"{scope} slowdowns", slower)


def _fault_key(fault: str) -> str:
    """A night that was skipped for lateness is the problem that `opledger serve` announces as overdue."""
    return SKIPPED if fault.startswith(SKIPPED) else re.sub(r"\w*\d[\w.]*", "", fault)
