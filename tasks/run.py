"""A run's state, which its directory holds, so that another process can take it up."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from datetime import datetime, timezone
from typing import Any

from opledger.collectors.attempt import Attempt
from opledger.core.hardware import Peak
from opledger.core.measurement import Measurement, Provenance, new_run_id
from opledger.core.stack import Stack
from opledger.storage import ledger
from opledger.storage.runs import RunDirectory, run_directories
from opledger.storage.store import Store
from opledger.tasks.check import Limits, findings_of, judge, wants_another
from opledger.tasks.plan import Plan, Planned
from opledger.tasks.survey import Site

log = logging.getLogger(__name__)


class Run:
    """Only one process at a time has a run open."""

    def __init__(self, store: Store, directory: RunDirectory, lock: ExitStack) -> None:
        self.store, self.directory, self.close = store, directory, lock.close
        self.manifest: dict[str, Any] = directory.read("manifest")
        self.stack = Stack.parse(self.manifest["stack"])
        limits = self.manifest["limits"]
        self.limits = Limits(**limits | {"peak": limits["peak"] and Peak(**limits["peak"])})
        self.planned = [Planned.from_json(record) for record in directory.read("plan")]
        self.attempts: dict[str, list[Attempt]] = defaultdict(list)
        for record in directory.recover_journal():
            self.attempts[record["case_id"]].append(Attempt(**record))
        rows = ledger.read(ledger.parts(store, self.stack, directory.id), ["case_id", "status"])
        self.worker_seconds = 0.0
        self.recorded: dict[str, str] = dict(zip(*rows.to_pydict().values(), strict=True))

    @classmethod
    def create(cls, store: Store, site: Site, plan: Plan, **notes: Any) -> "Run":
        directory, lock = RunDirectory(store.runs / new_run_id()), ExitStack()
        lock.enter_context(directory.owned())
        directory.write("plan", [planned.to_json() for planned in plan.cases])
        manifest = {
            "kind": "run",
            "state": "running",
            "started_at": _now(),
            "cluster": site.target.name,
            "runnable": sum(not planned.skip for planned in plan.cases),
            "plugins": plan.plugins,
            "unsupported": [asdict(each) for each in plan.unsupported],
        }
        directory.write("manifest", manifest | conditions(site) | notes)
        return cls(store, directory, lock)

    @property
    def id(self) -> str:
        return self.directory.id

    def add(self, attempt: Attempt) -> None:
        self.directory.keep(attempt.case_id, attempt.files)
        attempt = replace(attempt, files={})
        self.directory.append_to_journal(asdict(attempt))
        self.attempts[attempt.case_id].append(attempt)
        self.show_progress()

    def show_progress(self) -> None:
        log.debug("measuring", extra={"progress": (len(self.attempts), self.manifest["runnable"])})

    def wanting(self, cases: Sequence[Planned]) -> list[Planned]:
        """Those of `cases` that are to be measured, for the first or the second time."""
        unrecorded = (planned for planned in cases if planned.case.id not in self.recorded and not planned.skip)
        return [planned for planned in unrecorded if wants_another(self.attempts.get(planned.case.id, []), self.limits)]

    def check(self, cases: Sequence[Planned]) -> list[Measurement]:
        unrecorded = (planned for planned in cases if planned.case.id not in self.recorded)
        return [judge(planned, self.attempts.get(planned.case.id, []), self.limits) for planned in unrecorded]

    def record(self, measurements: Sequence[Measurement]) -> None:
        """Findings go first: if the ledger's write is cut short, both are made again."""
        self.directory.add_findings(finding for each in measurements for finding in findings_of(each, self.limits))
        provenance = Provenance(**self.manifest["provenance"])
        ledger.append(self.store, self.stack, self.id, ledger.to_table(self.stack, self.id, measurements, provenance))
        self.recorded |= {measurement.case.id: measurement.status for measurement in measurements}
        self.store.share()

    def counts(self) -> dict[str, int]:
        return {"ok": 0} | Counter(self.recorded.values())

    def end(self, state: str) -> None:
        self.directory.update_manifest(
            state=state, ended_at=_now(), cases=self.counts(), worker_seconds=round(self.worker_seconds, 3)
        )
        self.store.share()

    def record_journaled(self) -> None:
        """Records what an interrupted run had measured. It can still be resumed afterwards."""
        tried = [
            planned
            for planned in self.planned
            if any(not each.retry for each in self.attempts.get(planned.case.id, ()))
        ]
        self.record(self.check(tried))


def conditions(site: Site) -> dict[str, Any]:
    """The part of a manifest that must not change while a run lasts."""
    measure = site.target.cluster.measure
    limits = Limits(measure.max_spread, measure.max_uncertainty, site.peak, site.facts["cache_bytes"])
    return {
        "stack": str(site.reach.stack),
        "provenance": asdict(site.provenance) | {"grid": list(site.reach.grid)},
        "limits": asdict(limits),
        "measure": measure.model_dump(include={"mode", "profiler", "cache"}),
    }


def interrupted_runs(store: Store, stack: Stack | None = None) -> Iterator[Run]:
    """Opens the runs whose process ended before they did, oldest first."""
    for directory in run_directories(store):
        manifest = directory.read("manifest")
        if manifest["state"] == "running" and manifest["stack"] == str(stack or manifest["stack"]):
            lock = ExitStack()
            with suppress(BlockingIOError):
                lock.enter_context(directory.owned())
                # It may have ended between the first look and the lock.
                if directory.read("manifest")["state"] == "running":
                    yield Run(store, directory, lock)
                else:
                    lock.close()


def _now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")
