"""What is particular to a simulator that reads an export: its look-ups, its files, and how it is run."""

import json
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from opledger.core.errors import InputError
from opledger.core.stack import Stack
from opledger.core.workload import Layout, ModelWorkload, Point
from opledger.documents.paths import user_path
from opledger.simulators.common.interface import EXPORT_RECORD, Export, Incomplete, Installation
from opledger.simulators.common.measured import MeasuredWorkload, measured_workloads
from opledger.simulators.common.model_config import ModelConfig
from opledger.simulators.exporting.audit import Answer, Habits
from opledger.simulators.exporting.decoder import Model
from opledger.simulators.exporting.device import Device
from opledger.simulators.exporting.queries import Queries
from opledger.simulators.exporting.rows import Rows
from opledger.simulators.exporting.work import Kind
from opledger.storage.store import Store


@dataclass(frozen=True)
class Contents:
    """What an export is written from. `queries` has one for each layout of each model that was measured."""

    stack: Stack
    device: Device
    rows: Rows
    queries: Sequence[Queries]


class Reader(ABC):
    """`name` is the simulator's word in options and settings, and `title` how it is written."""

    name: str
    title: str
    queries: ClassVar[type[Queries]]
    habits: ClassVar[Habits]
    # The file that holds each kind of work.
    tables: ClassVar[Mapping[Kind, str]]

    @abstractmethod
    def require_known(self, model: Model) -> None:
        """Raises InputError for a model that the simulator cannot be given rows for."""

    def usable(self, rows: Rows) -> Rows:
        """The rows that the simulator's tables can hold."""
        return rows.where(lambda work: work.kind in self.tables)

    @abstractmethod
    def written(self, contents: Contents) -> Export: ...

    @abstractmethod
    def answers(
        self, where: Installation, directory: Path, model: Model, layout: Layout, points: Sequence[Point]
    ) -> list[Answer]:
        """The real simulator's answer for each point, from the export in the directory."""

    @abstractmethod
    def command(self, where: Installation, directory: Path, model: Model, layout: Layout) -> str:
        """A shell command that simulates the model from the export in the directory."""

    def model(self, workload: ModelWorkload, config: ModelConfig) -> Model:
        self.require_known(model := Model.of(workload, config, self.title))
        return model

    def measured(self, store: Store, stack: Stack) -> list[tuple[MeasuredWorkload, Model]]:
        """The workloads that the export must answer. Another simulator's count only if this one can take them."""
        found, refusals = [], []
        for each in measured_workloads(store, stack, self.name):
            try:
                found.append((each, self.model(each.workload, each.config)))
            except InputError as error:
                refusals.append(error)
        if refusals and not found:
            raise Incomplete(f"no model that was measured on {stack} can be exported: {refusals[0]}")
        return found

    def interpreter(self, where: Installation, default: str) -> str:
        """The one that the environment names, or else the configuration."""
        variable = f"OPLEDGER_{self.name.upper()}_PYTHON"
        wanted = os.environ.get(variable) or where.python or default
        if not (found := shutil.which(user_path(wanted))):
            raise InputError(f"there is no interpreter {wanted}; set {variable} to the one that runs {self.title}")
        return str(Path(found).absolute())


def facts_of(directory: Path, *names: str) -> dict[str, Any]:
    """Some of what an export says of itself."""
    try:
        record = json.loads((directory / EXPORT_RECORD).read_bytes())
        return {name: record[name] for name in names}
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{directory} is not this simulator's export; `opledger export` makes one") from None
