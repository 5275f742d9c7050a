"""Validating a database against its real engine from start to end, for a command and for a night.

A night's cluster times the engine and leaves the steps in its run. They are judged where the night publishes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from opledger.core.errors import OpledgerError
from opledger.core.finding import Finding
from opledger.core.stack import Stack
from opledger.simulators.tensorcast.questions import TensorCastQuestions
from opledger.simulators.tensorcast.workloads.model import Model
from opledger.storage.store import Store
from opledger.storage.workloads import validations
from opledger.tasks.cluster.survey import ProbedCluster
from opledger.tasks.comparing.engine_error import Comparison, compare, database_of, results_of
from opledger.tasks.comparing.engine_steps import RealStep, conditions_of, served_layouts, time_steps
from opledger.tasks.config import ClusterConfig
from opledger.tasks.planning.plan import Workload
from opledger.tasks.publishing.publish import publish
from opledger.tasks.running.run import Run

# The key of a run's manifest under which a night's cluster leaves the engine's steps.
_STEPS = "engine_steps"


@dataclass(frozen=True)
class EngineValidation:
    """`run_id` names the run that holds the results. It is None for a database outside the store."""

    database: Path
    comparisons: list[Comparison]
    findings: list[Finding]
    run_id: str | None


def predicted_models(workload: Workload) -> Sequence[Model]:
    """The models that are measured for TensorCast, whose prediction from the database is what is validated."""
    return [
        model for each in workload.questions.values() if isinstance(each, TensorCastQuestions) for model in each.models
    ]


def validate_models(
    store: Store, site: ProbedCluster, models: Sequence[Model], database: Path | None, seconds: float, tolerance: float
) -> EngineValidation:
    """Runs the engine, and compares its steps with `database`, or with the store's and then publishes the error."""
    stack, findings = site.shape.stack, [each for each in site.findings if each.check == "engine"]
    # What can be refused is refused before the engine starts.
    for model in models:
        served_layouts(model, site.shape, [])
    directory = database or store.database / str(stack)
    database_of(directory, stack)
    steps = time_steps(site, models, seconds, findings)
    conditions = conditions_of(site) | {"tolerance": tolerance}
    return _judged(None if database else store, stack, directory, models, steps, conditions, findings)


def time_for_night(run: Run, site: ProbedCluster, workload: Workload) -> None:
    """Times the engine, if the cluster has one and models. A failure is an error of the run, and costs it no row."""
    settings, findings = site.target.validation, list[Finding]()
    if not (site.target.cluster.engine and (models := predicted_models(workload))):
        return
    try:
        steps = list(map(asdict, time_steps(site, models, settings.duration, findings)))
        run.directory.update_manifest(**{_STEPS: {"conditions": conditions_of(site), "steps": steps}})
    except OpledgerError as error:
        findings.append(Finding("engine-error", "error", f"the database was not validated: {error}", str(run.stack)))
    run.directory.add_findings(findings)


def judge_night(store: Store, target: ClusterConfig, manifest: Mapping[str, Any]) -> list[Finding]:
    """Judges the steps in a run's manifest, if it has any, and publishes the error."""
    if _STEPS not in manifest:
        return []
    stack, steps = Stack.parse(manifest["stack"]), list(map(RealStep.from_json, manifest[_STEPS]["steps"]))
    conditions = manifest[_STEPS]["conditions"] | {"tolerance": target.validation.tolerance}
    try:
        models = predicted_models(Workload(target, (), (), ()))
        return _judged(store, stack, store.database / str(stack), models, steps, conditions, []).findings
    except OpledgerError as error:
        return [Finding("engine-error", "error", f"the database was not validated: {error}", str(stack))]


def _judged(
    store: Store | None,
    stack: Stack,
    directory: Path,
    models: Sequence[Model],
    steps: Sequence[RealStep],
    conditions: Mapping[str, Any],
    findings: list[Finding],
) -> EngineValidation:
    tables, run_id = database_of(directory, stack), None
    comparisons = compare(tables, models, steps)
    findings += (finding for each in comparisons for finding in each.findings(conditions["tolerance"]))
    if store:
        run_id = validations.record(store, stack, results_of(comparisons, tables, conditions), findings)
        findings += (each for each in publish(store).findings if each.check == "rollback")
    return EngineValidation(directory, comparisons, findings, run_id)
