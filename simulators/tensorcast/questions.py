"""What TensorCast will ask about some models and traces, and the audit of its answers."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from opledger.collectors.operators.catalogue import Catalogue, served_by_plugins
from opledger.collectors.operators.engine import ENGINE_KERNELS, STEP_OVERHEAD
from opledger.core.case import CASE_COLUMNS, Case
from opledger.core.collective import is_collective
from opledger.core.errors import InputError
from opledger.core.finding import Finding
from opledger.core.stack import Stack
from opledger.core.topology import ClusterShape
from opledger.core.workload import ModelWorkload, published_name
from opledger.simulators.common import measured
from opledger.simulators.common.interface import Asked, Audit, Installation, LayoutsByModel, Questions, Setting
from opledger.simulators.common.points import audit_points, reference_points
from opledger.simulators.common.reference import step_name
from opledger.simulators.tensorcast.database.copy_tables import foreign_kernels
from opledger.simulators.tensorcast.database.overheads import CARRIERS, with_overheads
from opledger.simulators.tensorcast.database.writer import measuring_mapping
from opledger.simulators.tensorcast.lookup.tables import Tables
from opledger.simulators.tensorcast.mapping.generate import ENGINE_RULES
from opledger.simulators.tensorcast.mapping.rules.user import overridden_ops, save_answers_ranges, save_served
from opledger.simulators.tensorcast.process.simulator import Simulator
from opledger.simulators.tensorcast.traces import Trace, demand_of
from opledger.simulators.tensorcast.workloads.audit import askable, audit
from opledger.simulators.tensorcast.workloads.model import Model
from opledger.simulators.tensorcast.workloads.optimiser import optimiser_command, write_device_script
from opledger.simulators.tensorcast.workloads.overheads import requests_in, requests_like, with_overhead_cases
from opledger.simulators.tensorcast.workloads.reference import StepWriter
from opledger.simulators.tensorcast.workloads.shadows import shadow_findings
from opledger.storage.methods import publishable
from opledger.storage.store import Store
from opledger.storage.workloads.reference_steps import ReferenceStep

log = logging.getLogger(__name__)

NAME = "tensorcast"

# The time that the simulator takes to start, and to answer the calls of one step.
_START_SECONDS, _STEP_SECONDS = 10.0, 1.0
# The most traces of a suite's sweep that are audited and reported. The simulator reads a whole table for each call.
_MOST_TRACES = 24


class TensorCastQuestions(Questions):
    def __init__(
        self, where: Installation, catalogue: Catalogue, workloads: Sequence[ModelWorkload], traces: Sequence[Trace]
    ) -> None:
        self._where, self._catalogue, self._served = where, catalogue, served_by_plugins(catalogue)
        self.models, self.traces = Model.load_all(where, workloads), traces

    def layouts(self, shape: ClusterShape) -> LayoutsByModel:
        return {model.workload.name: model.layouts(shape).simulated for model in self.models}

    def demands(self, setting: Setting) -> list[Asked]:
        """Each model's demand, and that of the traces. With an engine they include its time outside kernels."""
        shape, launching, catalogue, mapping = setting.shape, setting.launching, self._catalogue, self._mapping(setting)
        asked = [(model.demand(shape, mapping, catalogue), requests_in(model.workload)) for model in self.models]
        if self.traces:
            demand = demand_of(self.traces, mapping, catalogue, shape.stack.kind, shape.grid)
            asked.append((Asked(demand), requests_like(self.traces)))
        if not launching.engine:
            return [each for each, _ in asked]
        # The embedding's rows carry the engine's time outside its kernels, which no curve describes.
        whole = [CARRIERS[STEP_OVERHEAD]]
        return [
            replace(each, demand=with_overhead_cases(each.demand, requests, launching.launch, catalogue), whole=whole)
            for each, requests in asked
        ]

    def _mapping(self, setting: Setting) -> dict[str, Any]:
        """The mapping that will be published once the plugins' kernels have good times. Overrides still win."""
        store, stack = setting.store, setting.shape.stack
        by_engine = self._engine_kernels() if setting.launching.engine else frozenset()
        mapping = measuring_mapping(store, stack, bool(self.models), by_engine)
        entries, overridden = mapping["operator_mappings"], overridden_ops(store.rules(stack))
        for op, kernel in self._served.items():
            operator = self._catalogue[kernel]
            # A kernel that this device cannot time will never take a mapped operator over.
            timed = stack.kind == "npu" or not (operator.ascend_only or operator.runs_dry)
            if op not in overridden and (timed or op not in entries):
                entries[op] = {"kernel_type": kernel}
        return mapping

    def _engine_kernels(self) -> frozenset[str]:
        """The kernels that are measured through an engine. Only unquantised experts give it a whole layer of them."""
        experts = any(model.simulated.experts and model.simulated.quantization == "none" for model in self.models)
        experts |= any(call.name == "grouped_matmul_swiglu" for trace in self.traces for call in trace.calls)
        return ENGINE_KERNELS if experts else ENGINE_KERNELS - {ENGINE_RULES["engine-experts"]}

    def doubts(self, setting: Setting, asked: Sequence[Case], planned: Sequence[Case]) -> Iterable[Finding]:
        """Holds the cases that the simulator will ask for against the plan's others, and those measured before."""
        rows = publishable(setting.store, setting.shape.stack).select([*CASE_COLUMNS, "source"])
        earlier = (Case.from_json(row) for row in rows.to_pylist() if row["source"] == "microbench")
        mapping = self._mapping(setting)
        return shadow_findings(asked, [*planned, *earlier], foreign_kernels(mapping, rows), mapping, self._catalogue)

    def remember(self, setting: Setting) -> list[str]:
        rules, layouts = setting.store.rules(setting.shape.stack), self.layouts(setting.shape)
        save_served(rules, self._served)
        if any(layouts.values()):
            save_answers_ranges(rules)
        return [
            measured.remember(setting, NAME, model.workload, model.simulated.config, layouts[model.workload.name])
            for model in self.models
        ]

    def reference_steps(self, setting: Setting, timed: Sequence[Case]) -> Iterable[ReferenceStep]:
        """A file of queries is no step, since it does not say how often each is asked."""
        named = []
        for model in self.models:
            steps = model.steps(model.layouts(setting.shape).simulated, reference_points(model.workload))
            workload = published_name(model.workload.name)
            named += [(workload, step_name(step.point, step.layout), step.trace) for step in steps]
        files = Counter(Path(trace.name).name for trace in self._some_traces)
        for trace in (trace for trace in self._some_traces if len(trace.order)):
            file = Path(trace.name).name
            named.append((file if files[file] == 1 else trace.name, "the traced step", trace))
        writer, shape = StepWriter(timed, self._catalogue, setting.launching), setting.shape
        stack = (self._mapping(setting), self._catalogue, shape.stack.kind, shape.grid)
        return [writer.step(workload, name, demand_of([trace], *stack)) for workload, name, trace in named]

    @property
    def _some_traces(self) -> Sequence[Trace]:
        return self.traces[:: math.ceil(len(self.traces) / _MOST_TRACES) or 1]

    def prepare_audit(self, layouts: LayoutsByModel) -> float:
        steps = self._steps(layouts) if self._will_audit else []
        return _START_SECONDS + _STEP_SECONDS * len(steps) if steps else 0.0

    @property
    def _will_audit(self) -> bool:
        return bool(self.models or (self.traces and Simulator.is_named(self._where.path)))

    def _steps(self, layouts: LayoutsByModel) -> list[Trace]:
        """The traces, and steps of the models in the given layouts. Those that the cache lacks are simulated."""
        traces = [askable(trace) for trace in self._some_traces]
        for model in self.models:
            steps = model.steps(layouts.get(model.workload.name, ()), audit_points(model.workload))
            traces += (askable(step.trace, f"{model.workload.name}'s {step.point}, {step.layout}") for step in steps)
        return list(filter(None, traces))

    def _unaskable(self) -> list[Finding]:
        message = "was not audited, because it lacks the whole calls: it holds only queries, or lengths are cut short"
        return [Finding("audit", "warning", message, trace.name) for trace in self.traces if not askable(trace)]

    def audit(self, store: Store, stack: Stack, layouts: LayoutsByModel) -> tuple[Audit | None, list[Finding]]:
        if not self._will_audit:
            return None, []
        if not (steps := self._steps(layouts)):
            return None, self._unaskable()
        log.info("auditing %d steps in TensorCast", len(steps))
        rows = with_overheads(publishable(store, stack), []).select([*CASE_COLUMNS, "source", "median_us"]).to_pylist()
        # A collective is published with its dispatch overhead and from a pool of stacks, so its table is the reference.
        own = (row for row in rows if row["source"] == "microbench" and not is_collective(row["kernel_type"]))
        times = [(Case.from_json(row), row["median_us"]) for row in own]
        simulator = Simulator.find(self._where.path, self._where.python)
        return audit(simulator, store.database / str(stack), steps, self._catalogue, times), self._unaskable()

    def verify(self, directory: Path) -> Audit:
        """Audits any database against its own rows, in the layouts that its device's grid can hold."""
        tables, simulator = Tables.at(directory), Simulator.find(self._where.path, self._where.python)
        device, devices = str(tables.mapping.get("device")), math.prod(tables.grid)
        layouts = {model.workload.name: model.layouts_on(device, devices) for model in self.models}
        findings = [
            Finding("audit", "warning", f"needs {each.devices} devices, and the grid has fewer", f"{name} at {each}")
            for name, own in layouts.items()
            for each in own.too_wide
        ]
        if not (steps := self._steps({name: own.simulated for name, own in layouts.items()})):
            raise InputError("there is no step to audit: no layout fits the grid, or the traces lack the whole calls")
        result = audit(simulator, tables.directory, steps, self._catalogue)
        return replace(result, findings=[*findings, *result.findings, *self._unaskable()])

    def commands(self, store: Store, shape: ClusterShape) -> list[str]:
        """The optimiser's command for each model and number of devices, since it compares the layouts of one number.

        It reads the model and the device from files that are written here, in the store.
        """
        stack, directory, commands = shape.stack, store.root.resolve() / NAME, []
        # The link to the current snapshot stays in the path, so that the command reads each later publication.
        database = store.root.resolve() / store.database.name / str(stack)
        for model in self.models:
            simulated, script = model.simulated, None
            if not (layouts := model.layouts(shape).searched):
                continue
            if stack.device not in simulated.device_memory:
                script = write_device_script(directory, store, shape)
            paths = (simulated.config.copy_to(directory / f"model-{simulated.config.digest}"), database)
            for devices in sorted({layout.devices for layout in layouts}, reverse=True):
                alike = [layout for layout in layouts if layout.devices == devices]
                commands.append(optimiser_command(model.workload, simulated, alike, stack.device, paths, script))
        return commands
