"""Choosing the models that a run measures, and the simulators that they are measured for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from opledger.core.errors import InputError
from opledger.core.workload import ModelWorkload
from opledger.documents.workloads import WorkloadSettings
from opledger.simulators.registry import DATABASE, simulator_named
from opledger.tasks.config import ClusterConfig


@dataclass(frozen=True)
class ModelChoice:
    """The command line's `--model` values, and its options for them by their keys in the configuration.

    `simulators` are the values of `--simulator`, which also holds for the configuration's own workloads.
    """

    names: Sequence[str] = ()
    options: Mapping[str, str] = field(default_factory=dict)
    simulators: Sequence[str] = ()

    def workloads(self, target: ClusterConfig) -> list[ModelWorkload]:
        """A name is one of the configuration's workloads, or else a model's directory."""
        if self.options and not self.names:
            raise InputError(f"--{next(iter(self.options)).replace('_', '-')} describes a model; give --model too")
        chosen = []
        for name in dict.fromkeys(self.names):
            settings = target.workloads.get(name) or WorkloadSettings(model=name)
            workload = settings.with_options(self.options).workload(name)
            named = self.named or [simulator_named(each).name for each in workload.simulators] or [DATABASE.name]
            chosen.append(replace(workload, simulators=tuple(named)))
        return chosen

    @property
    def named(self) -> list[str]:
        return [simulator_named(name).name for names in self.simulators for name in names.split(",")]
