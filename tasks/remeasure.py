"""A database's rows as a suite."""

from pathlib import Path

from opledger.collectors.operators.catalogue import Catalogue
from opledger.core.case import Case
from opledger.storage.store import Store
from opledger.tasks.survey import Reach


def database_cases(
    directory: Path, catalogue: Catalogue, store: Store, reach: Reach
) -> tuple[list[Case], list[tuple[str, str]]]:
    """The completed cases, and each kernel whose rows cannot be measured with the reason."""
    raise NotImplementedError
