"""The end of a run that has traces or models: their audit in the real simulator, and the optimiser's command."""

import json
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opledger.core.case import CASE_COLUMNS, Case
from opledger.core.collective import is_collective
from opledger.core.errors import InputError
from opledger.core.finding import Finding
from opledger.core.hardware import grid_of
from opledger.core.stack import Stack
from opledger.core.workload import Layout
from opledger.simulators.tensorcast.database.overheads import with_overheads
from opledger.simulators.tensorcast.lookup.tables import Tables
from opledger.simulators.tensorcast.process.simulator import Simulator, SimulatorFailed
from opledger.simulators.tensorcast.traces import Trace
from opledger.simulators.tensorcast.workloads.audit import askable, audit
from opledger.simulators.tensorcast.workloads.optimiser import Rates, device_script, optimiser_command
from opledger.simulators.tensorcast.workloads.points import audit_points
from opledger.storage.files import replacing
from opledger.storage.latest import latest
from opledger.storage.methods import publishable
from opledger.storage.store import Store
from opledger.tasks.cluster.survey import ClusterShape
from opledger.tasks.config import ClusterConfig, Configuration
from opledger.tasks.planning.models import ModelChoice, simulator_of
from opledger.tasks.planning.plan import Workload

log = logging.getLogger(__name__)

# The time that the simulator takes to start, and to answer the calls of one step.
_START_SECONDS, _STEP_SECONDS = 10.0, 1.0
# The most traces of a suite's sweep that are audited. The simulator reads a whole table for each call.
_MOST_TRACES = 24


@dataclass(frozen=True)
class Ending:
    """`audit` is None if there was nothing to audit, or no simulator. `optimiser` has the models' commands."""

    audit: dict[str, Any] | None = None
    findings: list[Finding] = field(default_factory=list)
    optimiser: list[str] = field(default_factory=list)


def measured_layouts(manifest: Mapping[str, Any]) -> dict[str, list[Layout]]:
    """The layouts of each model of a run."""
    return {name: [Layout(**layout) for layout in own] for name, own in manifest.get("layouts", {}).items()}


def steps_to_audit(workload: Workload, layouts: Mapping[str, Sequence[Layout]]) -> list[Trace]:
    """The workload's traces, and steps of its models in the given layouts. Those that the cache lacks are simulated."""
    traces = [askable(trace) for trace in workload.traces[:: math.ceil(len(workload.traces) / _MOST_TRACES) or 1]]
    for model in workload.models:
        steps = model.steps(layouts.get(model.workload.name, ()), audit_points(model.workload))
        traces += (askable(step.trace, f"{model.workload.name}'s {step.point}, {step.layout}") for step in steps)
    return list(filter(None, traces))


def audit_seconds(steps: Sequence[Trace]) -> float:
    """The time to keep for the audit."""
    return _START_SECONDS + _STEP_SECONDS * len(steps) if steps else 0.0


def will_audit(target: ClusterConfig, workload: Workload) -> bool:
    return bool(workload.models or (workload.traces and Simulator.is_named(target.tensorcast.path)))


def audit_stack(
    store: Store, stack: Stack, target: ClusterConfig, workload: Workload, steps: Sequence[Trace]
) -> Ending:
    """Audits the stack's published database against the ledger. A simulator that cannot be run is only a warning."""
    if not steps:
        return Ending(findings=_unaskable(workload))
    log.info("auditing %d steps in TensorCast", len(steps))
    rows = with_overheads(publishable(store, stack), []).select([*CASE_COLUMNS, "source", "median_us"]).to_pylist()
    # A collective is published with its dispatch overhead and from a pool of stacks, so its table is the reference.
    measured = (row for row in rows if row["source"] == "microbench" and not is_collective(row["kernel_type"]))
    times = [(Case.from_json(row), row["median_us"]) for row in measured]
    try:
        result = audit(simulator_of(target), store.database / str(stack), steps, workload.catalogue, times)
    except SimulatorFailed as error:
        return Ending(findings=[Finding("reader-crash", "error", str(error), str(stack))])
    except InputError as error:
        return _not_audited(error, stack)
    return Ending(result.to_json(), [*result.findings, *_unaskable(workload)])


def _unaskable(workload: Workload) -> list[Finding]:
    message = "was not audited, because it lacks the whole calls: it holds only queries, or lengths are cut short"
    return [Finding("audit", "warning", message, trace.name) for trace in workload.traces if not askable(trace)]


def audit_configured(
    store: Store, stack: Stack, target: ClusterConfig, layouts: Mapping[str, Sequence[Layout]]
) -> Ending:
    """The same audit for a night, whose publishing machine knows only the configuration and the run's layouts."""
    if not layouts and not (target.cluster.traces and Simulator.is_named(target.tensorcast.path)):
        return Ending()
    try:
        workload = Workload(target, (), (), ())
        return audit_stack(store, stack, target, workload, steps_to_audit(workload, layouts))
    except InputError as error:
        return _not_audited(error, stack)


def _not_audited(error: InputError, stack: Stack) -> Ending:
    return Ending(findings=[Finding("audit", "warning", f"the database was not audited: {error}", str(stack))])


def audit_database(directory: Path, config: Path | None, traces: Sequence[str], models: ModelChoice) -> Ending:
    """Audits any database against its own rows, in the layouts that its device's grid can hold."""
    tables, target = Tables.at(directory), Configuration.load(config).targets[0]
    workload, simulator = Workload(target, (), traces, (), models), simulator_of(target)
    device = str(tables.mapping.get("device"))
    layouts = {model.workload.name: model.layouts_on(device, math.prod(tables.grid)) for model in workload.models}
    findings = [
        Finding("audit", "warning", f"needs {layout.devices} devices, and the grid has fewer", f"{name} at {layout}")
        for name, own in layouts.items()
        for layout in own.too_wide
    ]
    steps = steps_to_audit(workload, {name: own.simulated for name, own in layouts.items()})
    if not steps:
        raise InputError("there is no step to audit: no layout fits the grid, or the traces lack the whole calls")
    result = audit(simulator, tables.directory, steps, workload.catalogue)
    return Ending(result.to_json(), [*findings, *result.findings, *_unaskable(workload)])


def optimiser_commands(store: Store, shape: ClusterShape, workload: Workload) -> Iterator[str]:
    """A command for each model and number of devices, since the optimiser compares the layouts of one number.

    It reads the model and the device from files that are written here, in the store.
    """
    stack, directory = shape.stack, store.root.resolve() / "tensorcast"
    for model in workload.models:
        simulated, script = model.simulated, None
        if not (layouts := model.layouts(shape).searched):
            continue
        if stack.device not in simulated.device_memory:
            script = _write_device_script(directory, store, shape)
        paths = (simulated.config.copy_to(directory / f"model-{simulated.config.digest}"), _database(store, stack))
        for devices in sorted({layout.devices for layout in layouts}, reverse=True):
            alike = [layout for layout in layouts if layout.devices == devices]
            yield optimiser_command(model.workload, simulated, alike, stack.device, paths, script)


def _database(store: Store, stack: Stack) -> Path:
    # The link to the current snapshot stays in the path, so that the command reads each later publication.
    return store.root.resolve() / store.database.name / str(stack)


def _write_device_script(directory: Path, store: Store, shape: ClusterShape) -> Path:
    rows = latest(store, shape.stack).to_pandas()
    message_bytes = rows["attrs"].map(lambda attrs: json.loads(attrs).get("message_bytes", 0))
    seconds, collective = rows["median_us"] / 1e6, rows["kernel_type"].map(is_collective)
    operations_s, memory_s = ((rows[work] / seconds)[~collective].max() for work in ("flops", "bytes_moved"))
    # Without a collective there is no layout of two devices, and nothing asks for a link.
    link = ((message_bytes / seconds).max(), seconds[collective].min()) if collective.any() else (memory_s, 0)
    # A rate that nothing has measured is 0 or NaN, and the simulator divides by it.
    operations_s, memory_s, link_s = (float(rate) if rate >= 1 else 1.0 for rate in (operations_s, memory_s, link[0]))
    rates = Rates(operations_s, memory_s, link_s, float(link[1]))
    memory = int(shape.usable_bytes(len(shape.ranks)))
    path = directory / f"device_{''.join(c if c.isalnum() else '_' for c in shape.stack.device)}.py"
    with replacing(path) as scratch:
        text = device_script(shape.stack.device, grid_of(shape.stack.device, shape.grid), memory, rates)
        scratch.write_text(text, encoding="utf-8")
    return path
