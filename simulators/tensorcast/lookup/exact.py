"""The times of the rows that a database holds for cases themselves, without padding or interpolation."""

from collections.abc import Iterable

from opledger.core.case import Case
from opledger.simulators.tensorcast.database.reader import DatabaseDirectory
from opledger.simulators.tensorcast.lookup.search import find_rows
from opledger.simulators.tensorcast.lookup.tables import Tables


def row_latencies(database: DatabaseDirectory, cases: Iterable[Case]) -> dict[Case, float]:
    """Microseconds, for the cases that have a row."""
    return {case: match.latency_us for case, match in find_rows(Tables(database.directory), cases).items()}
