"""A model that is measured for TensorCast: asking the simulator about it, and the cases that it needs."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opledger.collectors.operators.catalogue import Catalogue
from opledger.core.case import Case
from opledger.core.topology import ClusterShape
from opledger.core.workload import Layout, ModelWorkload, Point
from opledger.simulators.common.interface import Asked, Installation
from opledger.simulators.common.layouts import Layouts, layouts_of
from opledger.simulators.common.model_config import ModelConfig
from opledger.simulators.common.points import every_point
from opledger.simulators.tensorcast.process.model import SimulatedModel, Step
from opledger.simulators.tensorcast.process.simulator import Simulator
from opledger.simulators.tensorcast.traces import demand_of
from opledger.simulators.tensorcast.workloads.points import listed_points, probes
from opledger.simulators.tensorcast.workloads.ranges import demand_over
from opledger.simulators.tensorcast.workloads.sampled import step_model
from opledger.simulators.tensorcast.workloads.unreadable import answers_one_step


@dataclass(frozen=True)
class Model:
    """A workload whose model the simulator has been able to build."""

    workload: ModelWorkload
    simulated: SimulatedModel

    @classmethod
    def load_all(cls, where: Installation, workloads: Sequence[ModelWorkload]) -> list["Model"]:
        """Refuses what config.json alone shows to be wrong before it starts the simulator, which takes seconds."""
        if not workloads:
            return []
        asked = []
        for workload in workloads:
            config = ModelConfig.read(workload.directory)
            for tp in workload.tp.degrees:
                config.check_heads(tp)
            asked.append((workload, config, workload.quantization or config.quantization))
        simulator = Simulator.find(where.path, where.python)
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
        fits_one = self.simulated.weight_bytes <= self.simulated.device_memory.get(device, memory_bytes)
        return layouts_of(self.workload, self.simulated.experts, count, fits_one)

    def steps(self, layouts: Sequence[Layout], points: Sequence[Point]) -> list[Step]:
        return self.simulated.steps([(layout, point) for layout in layouts for point in points])

    def demand(self, shape: ClusterShape, mapping: Mapping[str, Any], catalogue: Catalogue) -> Asked:
        layouts, stack = self.layouts(shape), (mapping, catalogue, shape.stack.kind, shape.grid)
        model, held_out = None, list[Case]()
        if exact := every_point(self.workload):
            demand = demand_of([step.trace for step in self.steps(layouts.simulated, exact)], *stack)
        else:
            experts = self.simulated.experts
            wanted = [(each, probe) for each in layouts.simulated for probe in probes(self.workload, each, experts)]
            steps = self.simulated.steps([(layout, probe.point) for layout, probe in wanted])
            probed = [(probe, step) for (_, probe), step in zip(wanted, steps, strict=True)]
            one_by_one = any(answers_one_step(call) for step in steps for call in step.trace.calls)
            points = listed_points(self.workload) if one_by_one else []
            listed = self.steps(layouts.simulated, points) if points else []
            demand, lookups = demand_over(self.workload, probed, listed, *stack)
            if self.workload.is_aimed and steps:
                model, held_out = step_model(self.workload, steps, lookups)
        demand.unsupported.extend(layouts.refusals(self.workload.name, len(shape.ranks)))
        return Asked(demand, self.workload, model, held_out)
