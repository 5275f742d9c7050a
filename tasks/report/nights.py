"""Keeping the findings of a night that no run holds, such as a cluster that was down, for later reports.

A night that has any leaves them in STORE/nights/<id>.json. The files never change: later runs show what is over.
"""

import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timezone

from opledger.core.finding import Finding
from opledger.core.measurement import new_run_id
from opledger.storage import snapshots
from opledger.storage.files import write_json
from opledger.storage.store import Store
from opledger.tasks.comparing.timeline import started_at
from opledger.tasks.report.runs import RETIRED, PastRun

log = logging.getLogger(__name__)

# The place of a cluster's failure: the cluster, and its stack if the night got as far as knowing it.
_PLACE = re.compile(r"(?P<cluster>.*?)(?: \((?P<stack>[^\s/]+/[^\s/]+/[^\s/]+)\))?", re.DOTALL)

RunsByStack = Mapping[str, Sequence[PastRun]]


def keep(store: Store, findings: Sequence[Finding]) -> None:
    # The report sees a rollback's hold by itself, and sees when it is lifted.
    if kept := [finding.to_json() for finding in findings if finding.check != "rollback"]:
        write_json(store.nights / f"{new_run_id()}.json", kept)
        store.share()


def standing(store: Store, runs: RunsByStack, tonight: Sequence[Finding]) -> Iterator[tuple[str, Finding]]:
    """Tonight's findings and those of earlier nights that still stand, each after its stack's name, or an empty one.

    A cluster's failure stands until a run of that cluster finishes, or until it is `RETIRED`. Any other finding
    stands until the next night, the next finished run or the next publication.
    """
    yield from ((_stack_of(finding, runs), finding) for finding in tonight)
    said = {finding.place for finding in tonight if finding.check == "cluster"}
    finished = [run for own in runs.values() for run in own if run.kind == "run" and _is_finished(run)]
    published = [datetime.fromisoformat(entry["published_at"]) for entry in snapshots.history(store)]
    nights = sorted(store.nights.glob("[!.]*.json"), reverse=True)
    for path in nights:
        try:
            at, findings = started_at(path.stem), [Finding(**each) for each in json.loads(path.read_bytes())]
        except (ValueError, TypeError) as error:
            log.warning("%s is damaged (%s), and that night's findings are left out", path, error)
            continue
        later = [run for run in finished if run.id > path.stem or _ended(run) > at]
        if any(run.started - at > RETIRED for run in later):
            break
        superseded = bool(tonight or later) or path != nights[0] or any(when > at for when in published)
        for finding in findings:
            if finding.check == "cluster":
                over = finding.place in said or any(_mends(run, finding, runs, path.stem) for run in later)
                said.add(finding.place)
            else:
                over = superseded
            if not over:
                message = f"{finding.message} (night of {at:%Y-%m-%d})"
                yield _stack_of(finding, runs), replace(finding, message=message)


def _parsed(failure: Finding) -> tuple[str, str | None]:
    match = _PLACE.fullmatch(failure.place)
    assert match
    return match["cluster"], match["stack"]


def _stack_of(finding: Finding, runs: RunsByStack) -> str:
    """The stack of a failed cluster. If the night never learnt it, that is the one which the cluster measured last."""
    if finding.check != "cluster":
        return ""
    cluster, stack = _parsed(finding)
    own = ((run.id, name) for name, some in runs.items() for run in some if run.manifest.get("cluster") == cluster)
    name = stack or max(own, default=("", ""))[1]
    return name if name in runs else ""


def _mends(run: PastRun, failure: Finding, runs: RunsByStack, night: str) -> bool:
    """Whether a later run shows that the cluster works. One of another stack does only if that is new since."""
    cluster, stack = _parsed(failure)
    own = run.manifest["stack"]
    return run.manifest.get("cluster") == cluster and (stack in (None, own) or runs[own][0].id > night)


def _is_finished(run: PastRun) -> bool:
    return bool(run.manifest["state"] == "finished")


def _ended(run: PastRun) -> datetime:
    """A run that was resumed ends long after the time in its id."""
    ended = run.manifest.get("ended_at")
    return datetime.fromisoformat(ended) if ended else datetime.min.replace(tzinfo=timezone.utc)
