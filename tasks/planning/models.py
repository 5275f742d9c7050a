"""The models that a run measures: choosing them, asking the simulator about them, and the cases that they need."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from opledger.collectors.operators.catalogue import Catalogue
from opledger.core.case import Case
from opledger.core.errors import InputError
from opledger.core.workload import Layout, ModelWorkload, Point
from opledger.documents.workloads import WorkloadSettings
from opledger.simulators.tensorcast.process.model import ModelConfig, SimulatedModel, Step
from opledger.simulators.tensorcast.process.simulator import Simulator
from opledger.simulators.tensorcast.traces import Demand, Unsupported, demand_of
from opledger.simulators.tensorcast.workloads.layouts import Layouts, layouts_of
from opledger.simulators.tensorcast.workloads.points import every_point, probes
from opledger.simulators.tensorcast.workloads.ranges import demand_over
from opledger.simulators.tensorcast.workloads.sampled import step_model
from opledger.tasks.cluster.survey import ClusterShape
from opledger.tasks.config import ClusterConfig
from opledger.tasks.planning.aim import Aim


@dataclass(frozen=True)
class ModelChoice:
    """The command line's `--model` values, and its options for them by their keys in the configuration."""

    names: Sequence[str] = ()
    options: Mapping[str, str] = field(default_factory=dict)

    def workloads(self, target: ClusterConfig) -> list[ModelWorkload]:
        """A name is one of the configuration's workloads, or else a model's directory."""
        if self.options and not self.names:
            raise InputError(f"--{next(iter(self.options)).replace('_', '-')} describes a model; give --model too")
        chosen = []
        for name in dict.fromkeys(self.names):
            settings = target.workloads.get(name) or WorkloadSettings(model=name)
            chosen.append(settings.with_options(self.options).workload(name))
        return chosen


def simulator_of(target: ClusterConfig) -> Simulator:
    return Simulator.find(target.tensorcast.path, target.tensorcast.python)


@dataclass(frozen=True)
class Asked:
    """What a model or the traces ask for. With an `aim`, a run chooses among the demand's cases that lie on its curves.

    `held_out` are the cases of the aim's held-out steps.
    """

    demand: Demand
    aim: Aim | None = None
    held_out: Sequence[Case] = ()


@dataclass(frozen=True)
class Model:
    """A workload whose model the simulator has been able to build."""

    workload: ModelWorkload
    simulated: SimulatedModel

    @classmethod
    def load_all(cls, target: ClusterConfig, workloads: Sequence[ModelWorkload]) -> list["Model"]:
        """Refuses what config.json alone shows to be wrong before it starts the simulator, which takes seconds."""
        if not workloads:
            return []
        asked = []
        for workload in workloads:
            config = ModelConfig.read(workload.directory)
            for tp in workload.tp.degrees:
                config.check_heads(tp)
            asked.append((workload, config, workload.quantization or config.quantization))
        simulator = simulator_of(target)
        models = [cls(each, SimulatedModel.build(simulator, config, kind, each.image)) for each, config, kind in asked]
        for model in models:
            model.simulated.check_prompts(model.workload.context.low)
            # Layouts that no cluster could have are refused now, before one is surveyed.
            model.layouts_on("", sys.maxsize)
        return models

    def layouts(self, shape: ClusterShape) -> Layouts:
        return self.layouts_on(shape.stack.device, len(shape.ranks), shape.memory_bytes / shape.ranks_sharing_memory)

    def layouts_on(self, device: str, count: int, memory_bytes: float = math.inf) -> Layouts:
        """`memory_bytes` counts only for a device that the simulator does not know."""
        return layouts_of(self.workload, self.simulated, count, self.simulated.device_memory.get(device, memory_bytes))

    def steps(self, layouts: Sequence[Layout], points: Sequence[Point]) -> list[Step]:
        return self.simulated.steps([(layout, point) for layout in layouts for point in points])

    def demand(self, shape: ClusterShape, mapping: Mapping[str, Any], catalogue: Catalogue) -> Asked:
        layouts, stack = self.layouts(shape), (mapping, catalogue, shape.stack.kind, shape.grid)
        aim, held_out = None, list[Case]()
        if exact := every_point(self.workload):
            demand = demand_of([step.trace for step in self.steps(layouts.simulated, exact)], *stack)
        else:
            experts = self.simulated.experts
            wanted = [(each, probe) for each in layouts.simulated for probe in probes(self.workload, each, experts)]
            steps = self.simulated.steps([(layout, probe.point) for layout, probe in wanted])
            probed = [(probe, step) for (_, probe), step in zip(wanted, steps, strict=True)]
            demand, lookups = demand_over(self.workload, probed, *stack)
            if self.workload.is_aimed and steps:
                model, held_out = step_model(self.workload, steps, lookups)
                aim = Aim(self.workload.name, self.workload.step_error, model)
        for layout in layouts.too_wide:
            reason = f"needs {layout.devices} devices, and the cluster has {len(shape.ranks)}"
            demand.unsupported.append(Unsupported(f"{self.workload.name} at {layout}", reason))
        return Asked(demand, aim, held_out)
