"""A run's state, which its directory holds, so that another process can take it up."""

import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from opledger.collectors.launch.attempt import Attempt
from opledger.core.collective import is_collective
from opledger.core.errors import InputError
from opledger.core.finding import Finding
from opledger.core.hardware import Peak
from opledger.core.measurement import FAILURES, Measurement, Provenance, new_run_id, timestamp
from opledger.core.method import settings_of
from opledger.core.stack import Stack
from opledger.storage import ledger
from opledger.storage.latest import latest
from opledger.storage.runs import RunDirectory, manifests
from opledger.storage.store import Store
from opledger.tasks.checking.attempts import Limits, findings_of
from opledger.tasks.checking.curves import Curves
from opledger.tasks.checking.history import CaseHistory, read_histories
from opledger.tasks.checking.review import Review, ReviewContext, history_finding
from opledger.tasks.cluster.survey import ProbedCluster
from opledger.tasks.config_schema import HistorySettings
from opledger.tasks.planning.aim import Aim
from opledger.tasks.planning.plan import COLLECTIVE_VERSION, Plan, PlannedCase
from opledger.tasks.planning.sweeps import Family
from opledger.tasks.running.stopwatch import Stopwatch

log = logging.getLogger(__name__)


class Run:
    """One run of one stack on one cluster: its plan, its attempts so far, and what it has recorded.

    Only one process at a time has a run open, and `close` gives it up.
    """

    def __init__(
        self, store: Store, directory: RunDirectory, lock: ExitStack, histories: Mapping[str, CaseHistory] | None = None
    ) -> None:
        self.store, self.directory, self.close = store, directory, lock.close
        self.manifest: dict[str, Any] = directory.read("manifest")
        self.stack = Stack.parse(self.manifest["stack"])
        limits = self.manifest["limits"]
        self.limits = Limits(**limits | {"peak": limits["peak"] and Peak(**limits["peak"])})
        self.planned: list[PlannedCase] = directory.read(
            "plan", lambda records: list(map(PlannedCase.from_json, records))
        )
        self.attempts: dict[str, list[Attempt]] = defaultdict(list)
        # An earlier release's run goes on by the method that its plan names.
        collectives = (each for each in self.planned if is_collective(each.case.kernel_type))
        self._by_slowest_rank = {each.case.id for each in collectives if each.operator_version < COLLECTIVE_VERSION}
        for attempt in directory.recover_journal(Attempt):
            self._keep(attempt)
        rows = ledger.read(ledger.parts(store, self.stack, directory.id), ["case_id", "status", "remark"]).to_pylist()
        self.recorded: dict[str, str] = {row["case_id"]: row["status"] for row in rows}
        self.changed = {row["case_id"] for row in rows if row["remark"] == "changed"}
        histories = read_histories(store, self.stack, self.manifest["cluster"]) if histories is None else histories
        self.context = ReviewContext(
            settings=HistorySettings(**self.manifest["history"]),
            limits=self.limits,
            grid=self.manifest["provenance"]["grid"],
            ranks=self.manifest["devices"],
            histories=histories,
            curves=Curves(lambda: (each.case for each in (*self.planned, *self._reserved.reserve))),
            times={case_id: history.published_us for case_id, history in histories.items()},
            slow_cards=list(map(tuple, self.manifest["slow_cards"])),
            slow_groups=list(map(tuple, self.manifest["slow_groups"])),
            environment=settings_of(self.manifest["provenance"]["environment"]),
        )
        # The devices and groups to keep off: those that earlier shards, or the present one so far, showed to be slow.
        self.avoided = list(self.context.slow_cards)

    @classmethod
    def create(
        cls,
        store: Store,
        site: ProbedCluster,
        plan: Plan,
        histories: Mapping[str, CaseHistory] | None = None,
        **notes: Any,
    ) -> "Run":
        directory, lock = RunDirectory(store.runs / new_run_id()), ExitStack()
        lock.enter_context(directory.owned())
        directory.write("plan", [planned.to_json() for planned in plan.cases])
        if plan.reserve or plan.aims:
            cases, held_out = ([each.to_json() for each in own] for own in (plan.reserve, plan.held_out))
            families, aims = [vars(each) for each in plan.families], list(map(asdict, plan.aims))
            directory.write("reserve", {"cases": cases, "families": families, "aims": aims, "held_out": held_out})
        manifest = {
            "kind": "run",
            "state": "running",
            "started_at": timestamp(),
            "runnable": sum(not planned.skip for planned in plan.cases),
            "repeats": site.target.repeats(site.shape.stack.kind, plan.size),
            "history": site.target.history.model_dump(),
            "devices": {str(slot): rank for rank, slot in site.slots.items() if slot.host not in site.lost},
            **dict.fromkeys(Stopwatch().totals(), 0.0),
            "device_memory_bytes": site.shape.memory_bytes // site.shape.ranks_sharing_memory,
            "devices_per_host": max(Counter(slot.host for slot in site.slots.values()).values()),
            "slow_cards": [],
            "slow_groups": [],
            "plugins": plan.plugins,
            "layouts": {name: list(map(asdict, layouts)) for name, layouts in plan.layouts.items()},
            "unsupported": [asdict(each) for each in plan.unsupported],
        }
        directory.write("manifest", manifest | conditions(site) | notes)
        return cls(store, directory, lock, histories)

    @property
    def id(self) -> str:
        return self.directory.id

    def add(self, attempt: Attempt) -> None:
        self.directory.keep(attempt.case_id, attempt.files)
        attempt = replace(attempt, files={})
        self.directory.append_to_journal(vars(attempt))
        self._keep(attempt)
        self.show_progress("measuring again" if len(self.attempts[attempt.case_id]) > 1 else "measuring")

    def _keep(self, attempt: Attempt) -> None:
        by_slowest_rank = attempt.case_id in self._by_slowest_rank
        self.attempts[attempt.case_id].append(self._undisturbed(replace(attempt, by_slowest_rank=by_slowest_rank)))

    def note_devices(self, since_ns: int, findings: Sequence[Finding], clocks_mhz: Mapping[str, int]) -> None:
        """Keeps what the devices showed after measuring. The times that a faulty one took since then are void."""
        if clocks_mhz:
            seen = self.manifest.get("clocks_mhz", {})
            both = {name: [*seen.get(name, ()), clock] for name, clock in clocks_mhz.items()}
            self.note(clocks_mhz=seen | {name: [min(clocks), max(clocks)] for name, clocks in both.items()})
        if findings:
            self.directory.add_findings(replace(finding, severity="warning") for finding in findings)
        if faults := {finding.place: finding.message for finding in findings if finding.severity == "error"}:
            self.note(disturbances=[*self.manifest.get("disturbances", ()), [since_ns, time.time_ns(), faults]])
            for attempts in self.attempts.values():
                attempts[:] = map(self._undisturbed, attempts)

    def _undisturbed(self, attempt: Attempt) -> Attempt:
        """The attempt, or a failed one in its place if it was timed on a device that was then found faulty."""
        for since_ns, until_ns, faults in self.manifest.get("disturbances", ()):
            if attempt.status == "ok" and since_ns <= attempt.at_ns <= until_ns:
                # A fault may be about a whole host.
                places = (place for device in attempt.place.split() for place in (device, device.rpartition(":")[0]))
                if place := next((each for each in places if each in faults), None):
                    reason = f"just after it was timed, {place}: {faults[place]}"
                    return replace(attempt, status="missing", reason=reason, retry=True, rank_samples_us=[])
        return attempt

    def place_on(self, site: ProbedCluster) -> None:
        """Takes note of the devices that the run has now. Hosts get lost, and a resumed job may have other nodes."""
        present = {str(slot): rank for rank, slot in site.slots.items() if slot.host not in site.lost}
        if present.keys() - self.manifest["devices"].keys():
            self.note(devices=self.manifest["devices"] | present)
        self.context.ranks = self.manifest["devices"]
        self.context.lost = set(self.context.ranks.values()) - set(present.values())

    def show_progress(self, doing: str = "measuring") -> None:
        log.debug(doing, extra={"progress": (len(self.attempts), max(self.manifest["runnable"], len(self.attempts)))})

    @property
    def _reserve_file(self) -> Path:
        return self.directory.path / "reserve.json"

    @cached_property
    def _reserved(self) -> Plan:
        """The parts of the plan that are not yet among its cases. An earlier release's run has no aims."""
        kept = self.directory.read("reserve") if self._reserve_file.exists() else {}
        return Plan(
            plugins=[],
            reserve=list(map(PlannedCase.from_json, kept.get("cases", ()))),
            families=[Family(**each) for each in kept.get("families", ())],
            aims=list(map(Aim.from_json, kept.get("aims", ()))),
            held_out=list(map(PlannedCase.from_json, kept.get("held_out", ()))),
        )

    @property
    def reserve(self) -> dict[str, PlannedCase]:
        """The cases that may yet be added to the plan, by id."""
        planned = {each.case.id for each in self.planned}
        return {each.case.id: each for each in self._reserved.reserve if each.case.id not in planned}

    @property
    def families(self) -> list[Family]:
        return self._reserved.families

    @property
    def aims(self) -> list[Aim]:
        return self._reserved.aims

    @cached_property
    def held_out(self) -> dict[str, PlannedCase]:
        """The cases of the aims' held-out steps, by id. They are measured outside the plan and the ledger."""
        return {each.case.id: each for each in self._reserved.held_out}

    @property
    def held_out_us(self) -> dict[str, float | None]:
        """The time of each held-out case that has had its turn, or None if it gave none."""
        times: dict[str, float | None] = self.manifest.get("held_out_us", {})
        return times

    @cached_property
    def earlier_us(self) -> dict[str, float]:
        """The newest time of each case on the device's other stacks. They only show where a curve is likely to bend."""
        stacks = (each for each in ledger.stacks(self.store) if each.device == self.stack.device and each != self.stack)
        tables = (latest(self.store, stack).select(["measured_at", "case_id", "median_us"]) for stack in stacks)
        rows = sorted((row for table in tables for row in table.to_pylist()), key=lambda row: row["measured_at"])
        return {row["case_id"]: row["median_us"] for row in rows}

    def device_seconds(self) -> dict[str, float]:
        """What measuring each case took, in this run or else in the last one that measured it."""
        seconds = {case_id: history.device_seconds for case_id, history in self.context.histories.items()}
        return seconds | {case_id: own[0].device_seconds for case_id, own in self.attempts.items() if own}

    def extend(self, cases: Sequence[PlannedCase]) -> None:
        """Moves cases from the reserve to the plan."""
        self.planned += cases
        self.directory.write("plan", [planned.to_json() for planned in self.planned])
        self.note(
            runnable=sum(not planned.skip for planned in self.planned),
            already_measured=sum(planned.need == "fresh" for planned in self.reserve.values()),
        )

    @contextmanager
    def timed(self) -> Iterator[Stopwatch]:
        """Adds the block's wall time to the manifest, however the block ends, so a resumed run goes on counting."""
        stopwatch = Stopwatch()
        try:
            yield stopwatch
        finally:
            totals = stopwatch.totals().items()
            self.note(**{name: round(self.manifest.get(name, 0) + seconds, 3) for name, seconds in totals})

    def note(self, **changes: Any) -> None:
        """Changes keys of the manifest."""
        self.manifest |= changes
        self.directory.update_manifest(**changes)

    def unrecorded(self, cases: Sequence[PlannedCase]) -> list[PlannedCase]:
        return [planned for planned in cases if planned.case.id not in self.recorded]

    def rounds(self, cases: Sequence[PlannedCase], until: float = math.inf) -> Iterator[list[PlannedCase]]:
        """Yields the cases to measure in each round: first all of them, then those whose attempts leave a doubt."""
        # Under a budget, a repeat would take the time of a case that has had no turn.
        attempts, repeats = -1, self.manifest.get("repeats", 1) if until == math.inf else 1
        # A round that added no attempt would only be repeated.
        while time.monotonic() < until and attempts < (attempts := sum(map(len, self.attempts.values()))):
            review = Review(self.unrecorded(cases), self.attempts, self.context)
            self.avoided = review.avoided
            if wanted := review.wanted(repeats):
                yield wanted

    def check(self, cases: Sequence[PlannedCase], until: float = math.inf) -> list[Measurement]:
        """Turns the cases' attempts into rows for the ledger. After `until`, a case that had no turn is deferred."""
        alike: dict[tuple[int, ...], list[PlannedCase]] = defaultdict(list)
        for planned in self.unrecorded(cases):
            alike[planned.ranks].append(planned)
        measurements: list[Measurement] = []
        for ranks, same in alike.items():
            review = Review(same, self.attempts, self.context)
            measurements += map(review.measurement, same)
            if slow := review.slow():
                self.directory.add_findings(slow.values())
                (self.context.slow_groups if ranks else self.context.slow_cards).extend(slow)
                self.note(slow_cards=self.context.slow_cards, slow_groups=self.context.slow_groups)
        late, widened = time.monotonic() >= until, {planned.case.id for planned in cases if planned.need == "widened"}
        return [
            _deferred(each, each.case.id in widened)
            if late and each.status == "missing" and not each.attempts
            else each
            for each in measurements
        ]

    def record(self, measurements: Sequence[Measurement]) -> None:
        """Appends to the ledger. The findings are saved first, so that a write that is cut short loses neither.

        The times of held-out steps go to the manifest instead.
        """
        if self.held_out and not (measurements := self._without_held_out(measurements)):
            return
        findings = [finding for each in measurements for finding in findings_of(each, self.limits)]
        findings += filter(None, (history_finding(each, self.context) for each in measurements))
        self.directory.add_findings(findings)
        provenance = Provenance(**self.manifest["provenance"])
        rows = ledger.to_table(self.stack, self.id, measurements, provenance, self.manifest["cluster"])
        ledger.append(self.store, self.stack, self.id, rows)
        self.recorded |= {measurement.case.id: measurement.status for measurement in measurements}
        self.changed |= {each.case.id for each in measurements if each.remark == "changed"}
        good = [each for each in measurements if each.status == "ok"]
        self.context.times |= {each.case.id: each.statistics.median_us for each in good if each.statistics}
        self.store.share()

    def _without_held_out(self, measurements: Sequence[Measurement]) -> list[Measurement]:
        """Notes the times of the cases that are not in the plan, and any failures among them. Returns the others."""
        planned = {each.case.id for each in self.planned}
        if outside := [each for each in measurements if each.case.id not in planned]:
            failed = (each for each in outside if each.status in FAILURES)
            self.directory.add_findings(finding for each in failed for finding in findings_of(each, self.limits))
            times = {
                each.case.id: each.statistics.median_us if each.statistics and each.status == "ok" else None
                for each in outside
            }
            self.note(held_out_us=self.held_out_us | times)
        return [each for each in measurements if each.case.id in planned]

    def counts(self) -> dict[str, int]:
        return {"ok": 0} | Counter(self.recorded.values())

    def needs(self) -> dict[str, int]:
        return dict(Counter(planned.need for planned in self.planned))

    def end(self, state: str) -> None:
        self.directory.update_manifest(
            state=state,
            ended_at=timestamp(),
            cases=self.counts(),
            needs=self.needs(),
        )
        # The reserve repeats most of the plan each night, and only an unfinished run has a use for it.
        self._reserve_file.unlink(missing_ok=True)
        self.store.share()

    def record_journaled(self) -> None:
        """Records what an interrupted run had measured. It can still be resumed afterwards."""
        tried = [
            planned
            for planned in self.planned
            if any(not each.retry for each in self.attempts.get(planned.case.id, ()))
        ]
        self.record(self.check(tried))


def conditions(site: ProbedCluster) -> dict[str, Any]:
    """The part of a manifest that must not change while a run lasts."""
    measure = site.target.cluster.measure
    limits = Limits(measure.max_spread, measure.max_uncertainty, site.peak, site.facts["cache_bytes"])
    # A run that is launched in the default way says nothing of it, as none did before there was a choice.
    chosen = measure.model_dump(include={"launch", "kv_lengths", "routing"}, exclude_defaults=True)
    chosen |= site.target.cluster.model_dump(include={"engine"}, exclude_defaults=True)
    return {
        "stack": str(site.shape.stack),
        "cluster": site.target.name,
        "provenance": asdict(site.provenance) | {"grid": list(site.shape.grid)},
        "limits": asdict(limits),
        "measure": measure.model_dump(include={"mode", "profiler", "cache"}) | chosen,
    }


def interrupted_runs(store: Store, stack: Stack | None = None) -> Iterator[Run]:
    """Opens the runs whose process ended before they did, oldest first."""
    for directory, manifest in manifests(store):
        if manifest["state"] == "running" and manifest["stack"] == str(stack or manifest["stack"]):
            lock = ExitStack()
            with suppress(BlockingIOError):
                lock.enter_context(directory.owned())
                # It may have ended between the first look and the lock.
                if directory.read("manifest")["state"] == "running" and (run := _reopened(store, directory, lock)):
                    yield run
                else:
                    lock.close()


def _reopened(store: Store, directory: RunDirectory, lock: ExitStack) -> Run | None:
    """An interrupted run, or None if its files are damaged. That must not stop every later run and publication."""
    try:
        run = Run(store, directory, lock)
        directory.findings()
    except InputError as error:
        log.warning("the interrupted run %s is left as it is: %s", directory.id, error)
        return None
    return run


def _deferred(measurement: Measurement, in_doubt: bool) -> Measurement:
    reason = "the budget ran out before its turn" + ", and a canary near it has moved" * in_doubt
    return replace(measurement, status="deferred", remark="in_doubt" if in_doubt else "", reason=reason)
