"""What a simulator that reads an export will ask about some models, and the audit of its answers."""

import logging
import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from opledger.collectors.operators.catalogue import Catalogue
from opledger.core.case import Case
from opledger.core.collective import is_collective
from opledger.core.errors import InputError, InvalidCase
from opledger.core.finding import Finding
from opledger.core.stack import Stack
from opledger.core.topology import ClusterShape
from opledger.core.workload import Layout, ModelWorkload, Point, published_name
from opledger.simulators.common import measured
from opledger.simulators.common.demand import Demand, DemandedCase
from opledger.simulators.common.driver import SimulatorFailed
from opledger.simulators.common.interface import Asked, Audit, Installation, LayoutsByModel, Questions, Setting
from opledger.simulators.common.layouts import Layouts, layouts_of
from opledger.simulators.common.model_config import ModelConfig
from opledger.simulators.common.points import reference_points
from opledger.simulators.common.reference import blend, step_name
from opledger.simulators.exporting.audit import judge, points_to_check
from opledger.simulators.exporting.decoder import Model
from opledger.simulators.exporting.queries import Lookup, attention_of
from opledger.simulators.exporting.reader import Reader
from opledger.simulators.exporting.rows import Rows
from opledger.simulators.exporting.work import Curve, case_of, work_of
from opledger.storage.store import Store
from opledger.storage.workloads.reference_steps import Call, ReferenceStep

log = logging.getLogger(__name__)

# The time that a simulator takes to start and to answer the steps of one layout.
_LAYOUT_SECONDS = 10.0
# For a first guess at each case's share of a step: a device does about so many operations while it moves one byte.
_FLOPS_PER_BYTE = 100

# The measured cases of each curve, by batch and size.
_Curves = defaultdict[Curve, dict[tuple[float, float], Case]]


class ExportQuestions(Questions):
    def __init__(
        self, reader: Reader, where: Installation, catalogue: Catalogue, workloads: Sequence[ModelWorkload]
    ) -> None:
        self._reader, self._where, self._catalogue = reader, where, catalogue
        self._models = [reader.model(each, ModelConfig.read(each.directory)) for each in workloads]
        for model in self._models:
            for layout in _layouts(model, sys.maxsize, sys.maxsize).simulated:
                model.require_divisible(layout)

    def layouts(self, shape: ClusterShape) -> LayoutsByModel:
        return {model.workload.name: _layouts_on(model, shape).simulated for model in self._models}

    def demands(self, setting: Setting) -> list[Asked]:
        """The first model's also has the rows that join these models' attention with that of earlier workloads."""
        demands, shape = [self._demand(model, setting) for model in self._models], setting.shape
        own = [(model, _layouts_on(model, shape).simulated) for model in self._models]
        is_measured = measured.is_measured_for(setting.store, shape.stack, self._reader.name)
        earlier = self._reader.measured(setting.store, shape.stack) if is_measured else []
        by_engine = bool(setting.launching.engine)
        queries = [
            self._reader.queries(model, layout, by_engine)
            for model, layouts in (*own, *((model, each.layouts) for each, model in earlier))
            for layout in layouts
        ]
        shapes = {model.decoder.attention(layout.tp) for model, layouts in own for layout in layouts}
        joining = attention_of(queries).difference(*(attention_of([each]) for each in queries))
        cases = (case_of(work, shape.stack, shape.grid) for work in sorted(joining) if work.shape in shapes)
        demands[0].needs.extend(DemandedCase(case, 0, 0.0, ()) for case in cases)
        return list(map(Asked, demands))

    def _demand(self, model: Model, setting: Setting) -> Demand:
        """Each phase of each layout weighs the same. A curve's share is divided among its cases."""
        shape, workload, layouts = setting.shape, model.workload, _layouts_on(model, setting.shape)
        if model.decoder.experts and shape.stack.kind == "npu" and not setting.launching.engine:
            raise InputError(
                f"on an NPU only the engine has {workload.name}'s experts as one block; give --engine vllm"
            )
        if model.decoder.experts and setting.launching.distributions["routing"] != "uniform":
            raise InputError(f"{self._reader.title} takes only experts that are measured with `routing: uniform`")
        shares: dict[Case, float] = defaultdict(float)
        ops: dict[Case, set[str]] = defaultdict(set)
        for layout in layouts.simulated:
            queries = self._reader.queries(model, layout, bool(setting.launching.engine))
            for phase in workload.phases:
                cases: dict[Curve, list[Case]] = defaultdict(list)
                costs: dict[Curve, float] = defaultdict(float)
                try:
                    for work in queries.grid(phase):
                        cases[work.curve].append(case_of(work, shape.stack, shape.grid))
                except InvalidCase as error:
                    raise InputError(f"{workload.name} cannot be measured at {layout}: {error}") from None
                batch = workload.batch.high if phase == "decode" else 1
                for lookup in queries.step(Point(phase, batch, workload.context.high)):
                    work = lookup.works[0]
                    costs[work.curve] += lookup.calls * self._cost(case_of(work, shape.stack, shape.grid))
                    for case in cases[work.curve]:
                        ops[case].add(lookup.op)
                whole = sum(costs.values()) * len(layouts.simulated) * len(workload.phases)
                for curve, own in cases.items():
                    for case in own:
                        shares[case] += costs[curve] / whole / len(own)
        needs = (DemandedCase(case, 0, share, tuple(sorted(ops[case]))) for case, share in shares.items())
        refusals = layouts.refusals(workload.name, len(shape.ranks))
        return Demand(sorted(needs, key=lambda need: -need.share), refusals, 0.0)

    def _cost(self, case: Case) -> float:
        if is_collective(case.kernel_type):
            return case.inputs[0].nbytes + case.outputs[0].nbytes
        operator = self._catalogue[case.kernel_type]
        return operator.flops(case) / _FLOPS_PER_BYTE + operator.bytes_moved(case)

    def remember(self, setting: Setting) -> list[str]:
        layouts, name = self.layouts(setting.shape), self._reader.name
        return [measured.remember(setting, name, m.workload, m.config, layouts[m.workload.name]) for m in self._models]

    def reference_steps(self, setting: Setting, timed: Sequence[Case]) -> Iterable[ReferenceStep]:
        shape, curves = setting.shape, _Curves(dict)
        for case in timed:
            if work := work_of(case, shape.stack, shape.grid):
                curves[work.curve][work.batch, work.size] = case
        for model in self._models:
            for layout in _layouts_on(model, shape).simulated:
                queries = self._reader.queries(model, layout, bool(setting.launching.engine))
                for point in reference_points(model.workload):
                    name = f"{step_name(point, layout)}, for {self._reader.title}"
                    calls = self._calls(queries.step(point), curves, shape)
                    yield ReferenceStep(published_name(model.workload.name), name, *calls)

    def _calls(
        self, lookups: Sequence[Lookup], curves: _Curves, shape: ClusterShape
    ) -> tuple[list[Call], dict[str, float]]:
        """A step's calls of measured cases, and the shares of the operators that the simulator only estimates."""
        launches, costs = defaultdict[Case, float](float), defaultdict[Case, float](float)
        estimated: dict[str, float] = defaultdict(float)
        for lookup in lookups:
            for work in lookup.works:
                exact, calls = case_of(work, shape.stack, shape.grid), lookup.calls / len(lookup.works)
                if lookup.estimated:
                    estimated[lookup.op] += calls * self._cost(exact)
                    continue
                for case, weight in (blend(work.batch, work.size, curves[work.curve]) or {exact: 1}).items():
                    launches[case] += weight * calls
                    costs[case] += weight * calls * self._cost(exact)
        whole = sum(costs.values()) + sum(estimated.values())
        calls_of_cases = [Call(case, launches[case], costs[case] / whole) for case in launches]
        return calls_of_cases, {op: cost / whole for op, cost in estimated.items()}

    def prepare_audit(self, layouts: LayoutsByModel) -> float:
        return _LAYOUT_SECONDS * sum(len(layouts.get(model.workload.name, ())) for model in self._models)

    def audit(self, store: Store, stack: Stack, layouts: LayoutsByModel) -> tuple[Audit | None, list[Finding]]:
        wanted = [(model, layout) for model in self._models for layout in layouts.get(model.workload.name, ())]
        return self._audit(store.database / str(stack) / self._reader.name, wanted) if wanted else None, []

    def verify(self, directory: Path) -> Audit:
        """In each layout that the options name. One that the export lacks is an error."""
        layouts = [(model, _layouts(model, sys.maxsize, 0).simulated) for model in self._models]
        return self._audit(directory, [(model, layout) for model, own in layouts for layout in own])

    def _audit(self, directory: Path, wanted: Sequence[tuple[Model, Layout]]) -> Audit:
        reader, rows, steps, answers = self._reader, Rows.of_export(directory), [], []
        log.info("auditing %d layouts in %s", len(wanted), reader.title)
        for model, layout in wanted:
            queries = reader.queries(model, layout, rows.by_engine)
            points = points_to_check(queries, rows)
            try:
                answers += reader.answers(self._where, directory.resolve(), model, layout, points)
                if not all(0 < sum(answer.us.values()) < math.inf for answer in answers):
                    raise SimulatorFailed("its answer is no finite time, as for more ranks than have rows")
            except SimulatorFailed as error:
                raise SimulatorFailed(
                    f"{reader.title} cannot price {model.workload.name} at {layout}: {error}"
                ) from None
            steps += [(queries, point) for point in points]
        return judge(steps, answers, rows, reader.habits)

    def commands(self, store: Store, shape: ClusterShape) -> list[str]:
        # The link to the current snapshot stays in the path, so that a command reads each later publication.
        directory = store.root.resolve() / store.database.name / str(shape.stack) / self._reader.name
        commands = []
        for model in self._models:
            # The export may have left the model out.
            with suppress(SimulatorFailed):
                widest = _layouts_on(model, shape).simulated[-1:]
                commands += [self._reader.command(self._where, directory, model, layout) for layout in widest]
        return commands


def _layouts(model: Model, devices: int, memory_bytes: float) -> Layouts:
    return layouts_of(model.workload, model.decoder.experts, devices, model.decoder.weight_bytes <= memory_bytes)


def _layouts_on(model: Model, shape: ClusterShape) -> Layouts:
    return _layouts(model, len(shape.ranks), shape.memory_bytes / shape.ranks_sharing_memory)
