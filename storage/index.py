"""Digests of the ledger under STORE/index. Each names the parts that it covers, so that only newer ones need reading.

They are caches: deleting or damaging one changes nothing.
"""

import json
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from opledger.core.errors import OpledgerError
from opledger.storage.files import replacing

_COVERED = b"opledger.covered_parts"


def read_index(path: Path, parts: Collection[str], empty: pa.Table) -> tuple[pa.Table, set[str]]:
    """Its rows and the parts that they cover, or `empty` if it is absent, damaged or covers a part that is gone."""
    with suppress(OSError, ValueError, KeyError), pq.ParquetFile(path, page_checksum_verification=True) as file:
        covered = set(json.loads((file.schema_arrow.metadata or {})[_COVERED]))
        if covered <= set(parts) and file.schema_arrow.names == empty.column_names:
            return file.read().replace_schema_metadata(), covered
    return empty, set()


def write_index(path: Path, table: pa.Table, parts: Collection[str]) -> None:
    # A reader may have no right to write here, or no room.
    with suppress(OSError, OpledgerError), replacing(path) as scratch:
        described = table.replace_schema_metadata({_COVERED: json.dumps(sorted(parts))})
        pq.write_table(described, scratch, write_page_checksum=True)
