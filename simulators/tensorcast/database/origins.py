"""The origin of each published collective: its spread, sample count, source and run.

The collectives' CSVs have a fixed header, so these columns go into origins.json beside them.
"""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import pandas as pd
import pyarrow as pa

from opledger.core.errors import InputError

ORIGIN_COLUMNS = ("Spread", "Samples", "Source", "Run ID")
_FILE_NAME = "origins.json"


def origins_set_aside(tables: Iterable[tuple[str, pa.Table]], directory: Path) -> Iterator[tuple[str, pa.Table]]:
    """Writes the whole tables to the directory's origins.json, and yields them without their origin columns."""
    whole = dict(tables)
    if whole:
        directory.mkdir(parents=True, exist_ok=True)
        records = {kernel: table.to_pylist() for kernel, table in whole.items()}
        (directory / _FILE_NAME).write_text(json.dumps(records, indent=1) + "\n", encoding="utf-8")
    for kernel, table in whole.items():
        yield kernel, table.select([name for name in table.column_names if name not in ORIGIN_COLUMNS])


def with_origins(cells: pd.DataFrame, table: Path) -> pd.DataFrame:
    """Adds the origin columns to a table's cells. They are blank for a row that was edited after it was published."""
    path = table.with_name(_FILE_NAME)
    if not path.exists():
        return cells
    try:
        origins = pd.DataFrame(json.loads(path.read_bytes()).get(table.stem, []), dtype=str).fillna("")
    except (ValueError, AttributeError) as error:
        raise InputError(f"{path} is damaged ({error}); pull or publish the database again") from None
    shared = list(cells.columns.intersection(origins.columns))
    return cells.merge(origins.drop_duplicates(shared), how="left", on=shared).fillna("") if shared else cells


def run_ids_in(table: Path) -> set[str]:
    """The runs whose rows a table of ours holds."""
    cells = with_origins(pd.read_csv(table, dtype=str, keep_default_na=False), table)
    return set(cells.get("Run ID", ()))
