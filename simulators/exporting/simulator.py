"""A simulator that reads an export, behind the simulators' interface."""

from collections.abc import Sequence
from dataclasses import asdict

import pyarrow as pa
import pyarrow.compute as pc

from opledger.collectors.operators.catalogue import Catalogue
from opledger.core.finding import Finding
from opledger.core.stack import Stack
from opledger.core.workload import ModelWorkload, Point
from opledger.simulators.common.interface import Export, Incomplete, Installation, Questions, Simulator
from opledger.simulators.common.measured import MeasuredWorkload, options_of
from opledger.simulators.exporting import rows as listing
from opledger.simulators.exporting.audit import uncovered
from opledger.simulators.exporting.decoder import Model
from opledger.simulators.exporting.device import Device
from opledger.simulators.exporting.queries import Queries, attention_of
from opledger.simulators.exporting.questions import ExportQuestions
from opledger.simulators.exporting.reader import Contents, Reader
from opledger.simulators.exporting.rows import Rows
from opledger.simulators.exporting.work import ATTENTION, Kind, describe
from opledger.storage import methods
from opledger.storage.store import Store

# No step can be priced without a row from each of these groups.
_ALWAYS_NEEDED: Sequence[Sequence[Kind]] = (("product",), ("decode", "prefill"))


class ExportedSimulator(Simulator):
    def __init__(self, reader: Reader) -> None:
        self._reader, self.name, self.title = reader, reader.name, reader.title

    def questions(self, where: Installation, catalogue: Catalogue, workloads: Sequence[ModelWorkload]) -> Questions:
        return ExportQuestions(self._reader, where, catalogue, workloads)

    def export(self, store: Store, stack: Stack, in_part: bool = False) -> Export:
        publishable, measured = methods.publishable(store, stack), self._reader.measured(store, stack)
        rows = self._reader.usable(Rows.of_ledger(publishable, stack))
        by_engine, left_out = rows.by_engine, list[Finding]()

        def queries_of(workloads: Sequence[tuple[MeasuredWorkload, Model]]) -> list[Queries]:
            return [self._reader.queries(model, at, by_engine) for each, model in workloads for at in each.layouts]

        if any(each.simulator == self.name for each, _ in measured):
            # Another simulator's rows would make lines that do not span the ranges, and the reader would leave those.
            asked = attention_of(queries_of(measured))
            rows = rows.where(lambda work: work.kind not in ATTENTION or work in asked)
        for pair in list(measured):
            try:
                for own in queries_of([pair]):
                    self._require_tables(pair[0], own, rows)
            except Incomplete as error:
                if not in_part or len(measured) == 1:
                    raise
                measured.remove(pair)
                left_out.append(Finding("export", "warning", f"a workload is left out: {error}"))
        queries = queries_of(measured)
        command = f"opledger run --model DIR --simulator {self.name}"
        command = measured[0][0].command(self.name) if measured else command
        for kinds in _ALWAYS_NEEDED:
            if not any(work.kind in kinds for work in rows):
                lacking = " or ".join(dict.fromkeys(self._reader.tables[kind] for kind in kinds))
                raise Incomplete(f"{stack} has no rows for {self.title}'s {lacking}; `{command}` measures them")
        if not (device := Device.of(store, stack, rows)):
            raise Incomplete(f"no run of {stack} has noted the device's memory; `{command} --resume` does")
        export = self._reader.written(Contents(stack, device, rows, queries))
        export.findings.extend([*left_out, *uncovered(queries, rows, self._reader.habits)])
        used = pc.is_in(publishable["case_id"], pa.array([row.case_id for row in rows.values()]))
        provenance = methods.described(publishable.filter(used)) | {
            "runs": sorted({row.run_id for row in rows.values()}),
            "workloads": [
                {"model": each.workload.name, **options_of(each.workload), "layouts": list(map(asdict, each.layouts))}
                for each, _ in measured
            ],
        }
        files = export.files | {listing.FILE_NAME: rows.to_csv()}
        return Export(files, export.facts | {"provenance": provenance}, export.findings)

    def _require_tables(self, measured: MeasuredWorkload, queries: Queries, rows: Rows) -> None:
        """A simulator would fail on a shape that has no row, or worse, borrow another shape's."""
        workload = queries.workload
        points = (Point(phase, workload.batch.low, workload.context.low) for phase in workload.phases)
        lookups = (lookup for point in points for lookup in queries.step(point) if not lookup.estimated)
        lacking = {work.curve: None for lookup in lookups for work in lookup.works if not rows.curves.get(work.curve)}
        if lacking:
            tables = ", ".join(dict.fromkeys(self._reader.tables[kind] for kind, _ in lacking))
            raise Incomplete(
                f"{self.title}'s {tables} would lack rows that {workload.name} needs at {queries.layout}, such as "
                f"{describe(next(iter(lacking)))}; `{measured.command(self.name)}` measures them"
                f", and deleting {measured.file} drops that workload"
            )
