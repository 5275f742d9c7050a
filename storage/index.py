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
from opledger.storage.retractions import is_retraction

# Its number rises when the rules for making an index change, so that those of earlier releases are made again.
_COVERED = b"opledger.covered_parts.2"


def read_index(path: Path, parts: Collection[str], empty: pa.Table) -> tuple[pa.Table, set[str]]:
    """Its rows and the parts that they cover, or `empty` if it is of no use.

    That is so if it is absent or damaged, covers a part that is gone, or was made before a retraction.
    """
    with (
        suppress(OSError, ValueError, KeyError, TypeError, pa.ArrowException),
        pq.ParquetFile(path, page_checksum_verification=True) as file,
    ):
        covered = set(json.loads((file.schema_arrow.metadata or {})[_COVERED]))
        sound = covered <= set(parts) and not any(map(is_retraction, set(parts) - covered))
        if sound and file.schema_arrow.names == empty.column_names:
            return file.read().replace_schema_metadata(), covered
    return empty, set()


def write_index(path: Path, table: pa.Table, parts: Collection[str]) -> None:
    # A reader may have no right to write here, or no room.
    with suppress(OSError, OpledgerError), replacing(path) as scratch:
        described = table.replace_schema_metadata({_COVERED: json.dumps(sorted(parts))})
        pq.write_table(described, scratch, write_page_checksum=True)
