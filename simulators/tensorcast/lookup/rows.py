"""Reading a published CSV into rows that say what was measured, with tensors written as in suites: `bf16[16,8]`."""

import json
import re
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from opledger.core.collective import is_collective
from opledger.core.errors import InputError
from opledger.core.tensors import NZ, TensorSpec, dtype_name, from_cells
from opledger.simulators.tensorcast.database.collective_tables import SPLIT_COLUMNS, uneven_splits
from opledger.simulators.tensorcast.database.kernel_tables import PROFILING_AVERAGE
from opledger.simulators.tensorcast.database.origins import with_origins
from opledger.simulators.tensorcast.database.reader import DURATIONS, Sheet, numbers, without_descriptions
from opledger.simulators.tensorcast.matching.keys import readable
from opledger.storage.columns import mapped

# The columns that say what was measured. Two rows that agree in them are the same measurement.
MEASURED_KEY = ["inputs", "outputs", "attrs"]

_TENSOR = re.compile(r"([\w.]+)\[((?:\d{1,15},)*\d{1,15})?\](:nz)?", re.ASCII)
_SIZES = re.compile(r"\[([\d,]+)\]")


def measured_rows(sheet: Sheet, other_columns: bool = False) -> pd.DataFrame:
    """The sheet's usable rows, microbenchmarks before profiles. Of rows with one measured key, the first is kept.

    The columns are MEASURED_KEY, `latency_us`, `spread`, `source`, `run_id` and `sheet_position`. With
    `other_columns`, the columns that mean nothing to opledger count as attributes, since they may tell rows apart.
    """
    collective = is_collective(sheet.path.stem)
    cells = with_origins(sheet.cells, sheet.path) if collective else sheet.cells
    rows = _collectives(cells) if collective else _kernels(sheet)
    if other_columns and (names := [name for name in sheet.other_columns() if name not in SPLIT_COLUMNS]):
        others = ({name: text for name, text in line.items() if text} for line in cells[names].to_dict("records"))
        pairs = zip(rows["attrs"], others, strict=True)
        rows["attrs"] = [attrs and to_json(json.loads(attrs) | more) for attrs, more in pairs]
    profiled = sheet.preference == DURATIONS.index(PROFILING_AVERAGE)
    spread = numbers(cells, "Spread")
    rows = rows.assign(
        latency_us=sheet.latency,
        spread=np.where(np.isfinite(spread) & (spread >= 0), spread, np.nan),
        source=cells.get("Source", ""),
        run_id=cells.get("Run ID", ""),
        sheet_position=np.arange(len(cells)),
    )
    rows["source"] = rows["source"].where(rows["source"] != "", np.where(profiled, "profile", "database"))
    rows = rows.iloc[np.argsort(sheet.preference, kind="stable")]
    return rows.dropna(subset=[*MEASURED_KEY, "latency_us"]).drop_duplicates(MEASURED_KEY).reset_index(drop=True)


def _collectives(cells: pd.DataFrame) -> pd.DataFrame:
    def attrs(size: float, ranks: float, tier: float, dtype: str, *splits: str) -> str | None:
        if not (0 < size < 2**63 and 0 < ranks < 2**63):
            return None
        known = {"dtype": dtype_name(dtype) or None, "topology_tier": int(tier) if np.isfinite(tier) else None}
        counts = {"message_bytes": int(size), "num_devices": int(ranks)}
        uneven = uneven_splits(dict(zip(SPLIT_COLUMNS, splits, strict=True)), int(ranks), int(size), dtype_name(dtype))
        return to_json(counts | uneven | {name: value for name, value in known.items() if value is not None})

    counts = (numbers(cells, name) for name in ("message_bytes", "num_devices", "topology_tier"))
    described = list(map(attrs, *counts, *(cells.get(name, [""] * len(cells)) for name in ("dtype", *SPLIT_COLUMNS))))
    return pd.DataFrame({"attrs": described}, cells.index, dtype=object).assign(inputs="", outputs="")


def _kernels(sheet: Sheet) -> pd.DataFrame:
    cells = sheet.kernel_rows()
    columns: dict[str, Any] = {}
    # The simulator's name for float16 is DT_BF16, so what was measured is in columns of its own.
    for side, heading in (("input", "Measured Data Types"), ("output", "Measured Output Data Types")):
        shapes, dtypes, formats = (cells[f"{side}_{name}"].to_pylist() for name in ("shapes", "dtypes", "formats"))
        if heading in sheet.cells:
            dtypes = [true or told for true, told in zip(sheet.cells[heading].tolist(), dtypes, strict=True)]
        unreadable = None if side == "input" else ""
        rows = zip(readable(cells[f"{side}_shapes"]).tolist(), shapes, dtypes, formats, strict=True)
        columns[f"{side}s"] = [(fine and _spelled(*row)) or unreadable for fine, *row in rows]
    columns["attrs"] = mapped(
        lambda attrs: to_json(without_descriptions(json.loads(attrs))), cells["attrs"]
    ).to_pylist()
    return pd.DataFrame(columns, dtype=object)


def _spelled(shapes: str, dtypes: str, formats: str) -> str:
    """A row's shape, dtype and format cells in the notation of suites. It is empty if some shape has no dtype."""
    if shapes.rstrip(";").count(";") > dtypes.count(";"):
        return ""
    if NZ in formats:
        return spelled(from_cells(shapes, dtypes, formats))
    slots = shapes.split(";")
    return _template(len(slots), dtypes).format(*slots)


@cache
def _template(slots: int, dtypes: str) -> str:
    """A format string such as `bf16[{0}];int8[{2}]`, to be filled with a row's shapes. Absent inputs are left out."""
    specs = from_cells(";" * (slots - 1), dtypes, "")
    names = (re.sub(r"[^\w.]", "_", spec.dtype) for spec in specs[:slots])
    return ";".join(f"{name}[{{{slot}}}]" for slot, name in enumerate(names) if name != "undefined")


def spelled(specs: Iterable[TensorSpec]) -> str:
    """Tensors as a row's `inputs` and `outputs` write them."""
    return ";".join(str(spec) for spec in specs if not spec.absent)


def canonical(tensors: str) -> str:
    """Rewrites the tensors that a user typed as rows write them. Any dtype is accepted, measurable here or not."""
    parts = []
    for text in "".join(tensors.split()).split(";"):
        if text not in ("", "-"):
            match = _TENSOR.fullmatch(text.replace(":NZ", ":nz"))
            if not match:
                raise InputError(f"{text!r} is not a tensor; write it like bf16[16,1024], and separate tensors with ;")
            sizes = ",".join(str(int(size)) for size in match[2].split(",")) if match[2] else ""
            parts.append(f"{dtype_name(match[1])}[{sizes}]{match[3] or ''}")
    return ";".join(parts)


def outline(tensors: str) -> tuple[str, list[int]]:
    """Splits tensors into their form and their sizes: `bf16[16,8]` gives `bf16[{},{}]` and [16, 8]."""
    parts = _SIZES.split(tensors)
    shapes = parts[1::2]
    parts[1::2] = ["[{}" + ",{}" * shape.count(",") + "]" for shape in shapes]
    return "".join(parts), list(map(int, ",".join(shapes).split(","))) if shapes else []


def to_json(attrs: Mapping[str, Any]) -> str:
    return json.dumps(attrs, sort_keys=True)


def label(inputs: str, attrs: Mapping[str, Any]) -> str:
    return " ".join([inputs.replace(";", "; "), *(f"{name}={value}" for name, value in attrs.items())]).strip()
