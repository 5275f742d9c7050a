"""TensorCast behind the simulators' interface."""

import posixpath
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import yaml

from opledger.collectors.operators.catalogue import Catalogue
from opledger.core.case import Case
from opledger.core.errors import OpledgerError
from opledger.core.stack import Stack
from opledger.core.workload import ModelWorkload
from opledger.simulators.common.interface import (
    Addition,
    DatabaseSimulator,
    Export,
    Incomplete,
    Installation,
    Publication,
    Setting,
)
from opledger.simulators.tensorcast import traces as tracing
from opledger.simulators.tensorcast.database import writer
from opledger.simulators.tensorcast.mapping.generate import FILE_NAME, kernels_of, queried_entries
from opledger.simulators.tensorcast.mapping.rules.user import ADOPTED
from opledger.simulators.tensorcast.process.simulator import Simulator
from opledger.simulators.tensorcast.questions import NAME, TensorCastQuestions
from opledger.simulators.tensorcast.remeasure import database_cases
from opledger.simulators.tensorcast.traces import Trace
from opledger.simulators.tensorcast.traces.padding import padded_cases
from opledger.storage.store import Store


class TensorCast(DatabaseSimulator):
    name, title = NAME, "TensorCast"
    marker, adopted_rules = FILE_NAME, ADOPTED

    def questions(
        self, where: Installation, catalogue: Catalogue, workloads: Sequence[ModelWorkload], traces: Sequence[Any] = ()
    ) -> TensorCastQuestions:
        return TensorCastQuestions(where, catalogue, workloads, traces)

    def export(self, store: Store, stack: Stack, in_part: bool = False) -> Export:
        """The stack's part of the database that publishing now would write."""
        with tempfile.TemporaryDirectory(prefix="opledger-") as scratch:
            draft = Path(scratch)
            written = writer.write(store, writer.references(), draft)
            findings = list(written.about(stack))
            for error in (finding for finding in findings if finding.severity == "error"):
                raise OpledgerError(f"{stack} cannot be written: {error.message}")
            if not written.rows.get(stack):
                raise Incomplete(f"{stack} has no good time; `opledger run` measures some")
            folders = (str(stack), posixpath.normpath(f"{stack}/{self.shared_folder(draft / str(stack))}"))
            paths = (path for folder in folders for path in sorted((draft / folder).glob("*")))
            files = {path.relative_to(draft).as_posix(): path.read_bytes() for path in paths}
        return Export(files, {"database": str(stack)}, findings)

    def is_named(self, where: Installation) -> bool:
        return Simulator.is_named(where.path)

    def read_trace(self, path: Path | str) -> Trace:
        return tracing.read_trace(path)

    def resized(self, trace: Trace, tokens: int | None, context: int | None, catalogue: Catalogue | None) -> Trace:
        return tracing.resized(trace, tokens, context, catalogue)

    def cases_in(
        self, database: Path, catalogue: Catalogue, setting: Setting
    ) -> tuple[list[Case], list[tuple[str, str]]]:
        return database_cases(database, catalogue, setting.store, setting.shape)

    def companions(self, cases: Iterable[Case], catalogue: Catalogue, setting: Setting) -> Iterable[Case]:
        """The sizes that a row pads to, for the kernels that are matched by their shapes."""
        entries = queried_entries(writer.measuring_mapping(setting.store, setting.shape.stack)).values()
        matched = {kernel for entry in entries for kernel in kernels_of(entry)} & catalogue.keys()
        for case in cases:
            if case.kernel_type in matched and "avg_seq_len" not in case.attrs:
                yield from padded_cases(case, catalogue[case.kernel_type])

    def publish(self, store: Store, addition: Addition) -> Publication:
        return writer.publish(store, writer.references(), addition)

    def shared_folder(self, directory: Path) -> str:
        return str(yaml.load((directory / FILE_NAME).read_bytes(), yaml.CSafeLoader)["communication_data_ref"])
