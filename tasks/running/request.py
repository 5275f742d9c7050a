"""What a user or a schedule asks of one stack, and the answer."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from opledger.collectors.jobs.leader import Member
from opledger.core.errors import InputError
from opledger.core.finding import Finding, passed
from opledger.documents.durations import seconds
from opledger.simulators.common.interface import Publication
from opledger.storage import ledger
from opledger.storage.location import store_at
from opledger.tasks.config import Configuration
from opledger.tasks.planning.models import ModelChoice
from opledger.tasks.planning.plan import Workload
from opledger.tasks.running.aiming import shortfalls
from opledger.tasks.running.audit import Ending
from opledger.tasks.running.run import Run

_KEEPING = ("suspect", "noisy", "deferred")


class Request:
    """Building one reads and validates every file that it names."""

    # Prefect tries to store a flow's argument through its `__dict__`, and the configuration holds secrets.
    __slots__ = ("configuration", "incremental", "job", "started", "store", "target", "until", "workload")

    def __init__(
        self,
        store: str,
        config: str | Path | None = None,
        cluster: str | None = None,
        stack: str | None = None,
        suites: Sequence[str] | None = None,
        traces: Sequence[str] | None = None,
        operators: Sequence[str] | None = None,
        budget: str | None = None,
        incremental: bool = False,
        started: float | None = None,
        models: ModelChoice | None = None,
        engine: str | None = None,
        launch: str | None = None,
        only_plans: bool = False,
    ) -> None:
        """The budget counts from `started`, a monotonic time, or else from now.

        A request that `only_plans` files nothing, so its `stack` may also be a part of a name in the store.
        """
        self.incremental, self.started = incremental, started or time.monotonic()
        # The name of the scheduler's job that makes this request, if one does.
        self.job = ""
        try:
            self.until = self.started + seconds(budget) if budget else math.inf
        except ValueError as error:
            raise InputError(f"--budget: {error}") from None
        self.store = store_at(store)
        self.configuration = Configuration.load(Path(config) if config else None)
        recorded = ledger.stacks(self.store) if only_plans else ()
        self.target = self.configuration.select_one(cluster, stack, recorded).with_engine(engine, launch)
        self.workload = Workload(self.target, suites or (), traces or (), operators or (), models)

    def give_to_job(self, nodes: Sequence[Member], night: str | None, until_epoch: float | None) -> None:
        """Measures on a job's nodes. A night that submitted it names it, and says by when it must have ended."""
        self.target, self.job = replace(self.target, nodes=nodes), night or "joined"
        if until_epoch:
            self.until = min(self.until, time.monotonic() + until_epoch - time.time())


@dataclass(frozen=True)
class Summary:
    run_id: str
    cluster: str
    stack: str
    database: str | None
    snapshot: str | None
    cases: dict[str, int]
    already_measured: int
    kernels: dict[str, dict[str, int]]
    findings: list[Finding]
    needs: dict[str, int] = field(default_factory=dict)
    audit: dict[str, Any] | None = None
    optimiser: list[str] = field(default_factory=list)
    step_error: dict[str, dict[str, Any]] = field(default_factory=dict)
    audits: list[dict[str, Any]] = field(default_factory=list)
    exports: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        return passed(self.findings)

    def to_json(self) -> dict[str, Any]:
        return {"ok": self.ok} | vars(self) | {"findings": [finding.to_json() for finding in self.findings]}


def conclude(
    run: Run, publication: Publication | None, findings: Sequence[Finding], ending: Ending | None = None
) -> Summary:
    """`findings` are those that the run does not have yet."""
    counts, already = Counter(run.counts()), run.manifest["already_measured"]
    ending = ending or Ending()
    findings = [*findings, *ending.findings, *shortfalls(run)]
    if ending.audits:
        run.directory.update_manifest(**ending.about_audits)
    if publication:
        findings += publication.about(run.stack)
    # A value that was held back or deferred leaves the old one published.
    kept = any(status in _KEEPING and case_id in run.context.times for case_id, status in run.recorded.items())
    if not (counts["ok"] or counts["untimed"] or already or kept):
        why = "; the budget is too short" if counts["deferred"] else ""
        findings.append(Finding("accounting", "error", f"no case gave a time to publish{why}", str(run.stack)))
    run.directory.add_findings(findings)
    run.end("finished")
    kernels: dict[str, Counter[str]] = defaultdict(Counter)
    for planned in run.planned:
        kernels[planned.case.kernel_type][run.recorded[planned.case.id]] += 1
    published = publication is not None and run.stack in publication.rows
    return Summary(
        run_id=run.id,
        cluster=run.manifest["cluster"],
        stack=str(run.stack),
        database=str(run.store.database / str(run.stack)) if published else None,
        snapshot=publication.snapshot if publication else None,
        cases=dict(counts),
        already_measured=already,
        kernels={kernel: dict(statuses) for kernel, statuses in kernels.items()},
        findings=run.directory.findings(),
        needs=run.needs(),
        **ending.about_audits,
        exports=ending.exports,
        optimiser=ending.optimiser,
        step_error=run.manifest.get("step_error", {}),
    )
