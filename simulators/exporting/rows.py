"""The ledger's times that an export is made from, by the work that each one is of."""

import csv
import io
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from opledger.core.case import CASE_COLUMNS, Case
from opledger.core.errors import InputError
from opledger.core.measurement import SOURCES
from opledger.core.stack import Stack
from opledger.simulators.exporting.work import KERNELS, Curve, Work, work_of

# In an export, this lists the ledger's rows that it holds.
FILE_NAME = "opledger-rows.csv"
_HEADER = (
    "Work",
    "Shape",
    "Size",
    "Batch",
    "Median(us)",
    "Kernel",
    "Case ID",
    "Run ID",
    "Source",
    "Method",
    "Implementation",
    "Distribution",
)
_ORIGIN = ("median_us", "kernel_type", "case_id", "run_id", "source", "method", "implementation", "distribution")


@dataclass(frozen=True)
class Row:
    """A time, and where it is from. The fields are the ledger's columns in `_ORIGIN`."""

    us: float
    kernel_type: str
    case_id: str
    run_id: str
    source: str
    method: str
    implementation: str
    distribution: str


class Rows(dict[Work, Row]):
    """Rows in the order of their work."""

    def __init__(self, rows: Mapping[Work, Row]) -> None:
        super().__init__(sorted(rows.items(), key=lambda item: item[0]))
        self.curves: dict[Curve, list[Work]] = defaultdict(list)
        for work in self:
            self.curves[work.curve].append(work)

    @classmethod
    def of_ledger(cls, publishable: pa.Table, stack: Stack) -> "Rows":
        """Of several sources' times for one case, that of the first source counts, as in the database."""
        table = publishable.filter(pc.is_in(publishable["kernel_type"], pa.array(KERNELS)))
        records = table.select([*dict.fromkeys((*CASE_COLUMNS, *_ORIGIN, "grid"))]).to_pylist()
        rows = {}
        for record in sorted(records, key=lambda record: -SOURCES.index(record["source"])):
            grid = tuple(int(size) for size in (record["grid"] or "").split(",") if size)
            if work := work_of(Case.from_json(record), stack, grid):
                rows[work] = Row(*(record[name] for name in _ORIGIN))
        return cls(rows)

    @classmethod
    def of_export(cls, directory: Path) -> "Rows":
        path = directory / FILE_NAME
        try:
            with path.open(encoding="utf-8-sig", newline="") as file:
                records: list[Any] = list(csv.reader(file))[1:]
            return cls(
                {
                    Work(kind, tuple(map(int, shape.split("x"))), int(size), int(batch)): Row(float(us), *origin)
                    for kind, shape, size, batch, us, *origin in records
                }
            )
        except OSError:
            raise InputError(
                f"{directory} is no export, since it lacks {FILE_NAME}; `opledger export` makes one"
            ) from None
        except (ValueError, TypeError, csv.Error) as error:
            raise InputError(f"{path} is damaged ({error}); export it again") from None

    def to_csv(self) -> bytes:
        return csv_bytes(
            _HEADER,
            ([w.kind, "x".join(map(str, w.shape)), w.size, w.batch, *astuple(row)] for w, row in self.items()),
        )

    def where(self, wanted: Callable[[Work], object]) -> "Rows":
        return Rows({work: row for work, row in self.items() if wanted(work)})

    @property
    def by_engine(self) -> bool:
        """Whether attention was timed through an engine's layer, which also writes the cache."""
        return any(
            row.implementation != "catalogue" for work, row in self.items() if work.kind in ("decode", "prefill")
        )

    def around(self, work: Work, reach: float) -> list[float]:
        """The times of the nearest rows on each side of the work, or none if it lies beyond them.

        It also lies beyond them if on some axis even the nearer one is over `reach` times as large or as small.

        Attention's rows lie on lines: a decode's for each batch, and a prefill's for each length.
        """
        place = (lambda w: (w.size, w.batch)) if work.kind == "prefill" else (lambda w: (w.batch, w.size))
        lines: dict[int, dict[int, float]] = defaultdict(dict)
        for other in self.curves.get(work.curve, ()):
            lines[place(other)[0]][place(other)[1]] = self[other].us
        line, along = place(work)
        found = [
            [lines[each][at] for at in _nearest(lines[each], along, reach)] for each in _nearest(lines, line, reach)
        ]
        return [us for own in found for us in own] if all(found) else []


def _nearest(known: Iterable[int], size: int, reach: float) -> list[int]:
    """The size itself, or those on either side of it, or none."""
    below = max((each for each in known if each <= size), default=-math.inf)
    above = min((each for each in known if each >= size), default=math.inf)
    is_near = math.isfinite(above - below) and min(size / below, above / size) <= reach
    return sorted({int(below), int(above)}) if is_near else []


def csv_bytes(header: Iterable[str], rows: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([header, *rows])
    return text.getvalue().encode()
