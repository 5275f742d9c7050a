"""The end of a run of models or traces: auditing what was published in each real simulator."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opledger.core.errors import InputError
from opledger.core.finding import Finding
from opledger.core.stack import Stack
from opledger.core.topology import ClusterShape
from opledger.core.workload import Layout
from opledger.simulators.common.driver import SimulatorFailed
from opledger.simulators.common.interface import LayoutsByModel
from opledger.simulators.registry import DATABASE, SIMULATORS
from opledger.storage.store import Store
from opledger.tasks.config import ClusterConfig, Configuration
from opledger.tasks.planning.models import ModelChoice
from opledger.tasks.planning.plan import Workload


@dataclass(frozen=True)
class Ending:
    """`audits` has one for each simulator that was there and had something to audit.

    `optimiser` has the commands that use the database, and `exports` each export's `directory` and `commands`.
    """

    audits: list[dict[str, Any]] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    optimiser: list[str] = field(default_factory=list)
    exports: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def about_audits(self) -> dict[str, Any]:
        """The keys of a manifest or a command's JSON."""
        return {"audit": self.audits[0], "audits": self.audits} if self.audits else {}


def measured_layouts(manifest: Mapping[str, Any]) -> dict[str, list[Layout]]:
    """The layouts of each model of a run."""
    return {name: [Layout(**layout) for layout in own] for name, own in manifest.get("layouts", {}).items()}


def prepare_audit(workload: Workload, layouts: LayoutsByModel) -> float:
    """Returns the seconds to keep for the audit."""
    return sum(workload.questions[name].prepare_audit(layouts) for name in workload.simulators)


def audit_stack(store: Store, stack: Stack, workload: Workload, layouts: LayoutsByModel) -> Ending:
    """Audits the stack's published files against the ledger. A simulator that cannot be run is only a warning."""
    ending = Ending()
    for name in workload.simulators:
        if name != DATABASE.name and not (store.database / str(stack) / name).is_dir():
            message = f"there is no export for {SIMULATORS[name].title}; the warning `export` says why"
            ending.findings.append(Finding("export", "error", message, str(stack)))
            continue
        try:
            audit, findings = workload.questions[name].audit(store, stack, layouts)
        except SimulatorFailed as error:
            ending.findings.append(Finding("reader-crash", "error", str(error), str(stack)))
        except InputError as error:
            ending.findings.append(_not_audited(error, stack, name))
        else:
            ending.audits.extend([audit.to_json()] if audit else [])
            ending.findings.extend([*(audit.findings if audit else ()), *findings])
    return ending


def add_commands(ending: Ending, store: Store, shape: ClusterShape, workload: Workload) -> None:
    for name in workload.simulators:
        if name == DATABASE.name:
            ending.optimiser.extend(workload.questions[name].commands(store, shape))
        elif (directory := store.database / str(shape.stack) / name).is_dir():
            commands = workload.questions[name].commands(store, shape)
            ending.exports[name] = {"directory": str(directory), "commands": commands}


def audit_configured(store: Store, stack: Stack, target: ClusterConfig, layouts: LayoutsByModel) -> Ending:
    """The same audit for a night, whose publishing machine knows only the configuration and the run's layouts."""
    if not layouts and not (target.cluster.traces and DATABASE.is_named(target.installations[DATABASE.name])):
        return Ending()
    try:
        return audit_stack(store, stack, Workload(target, (), (), ()), layouts)
    except InputError as error:
        return Ending(findings=[_not_audited(error, stack, DATABASE.name)])


def _not_audited(error: InputError, stack: Stack, simulator: str) -> Finding:
    what = "database" if simulator == DATABASE.name else f"export for {SIMULATORS[simulator].title}"
    return Finding("audit", "warning", f"the {what} was not audited: {error}", str(stack))


def audit_directory(directory: Path, config: Path | None, traces: Sequence[str], models: ModelChoice) -> Ending:
    """Audits any directory of one simulator's files against its own rows."""
    name, *others = dict.fromkeys(models.named or [DATABASE.name])
    if others or (traces and name != DATABASE.name):
        raise InputError(f"a directory holds one simulator's files, and traces are {DATABASE.title}'s; name only one")
    choice = ModelChoice(models.names, models.options, [name])
    audit = Workload(Configuration.load(config).targets[0], (), traces, (), choice).questions[name].verify(directory)
    return Ending([audit.to_json()], audit.findings)
