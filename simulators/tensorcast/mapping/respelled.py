"""How a published mapping declares its re-spelled tables, and how to read the mapping without them.

A re-spelled table holds copies of measured rows in the form that the simulator can interpolate. The mapping lists
each under `respelled`, and an entry that was changed to use one keeps its earlier self under `measured_as`.
Measurements that no spelling keeps apart from others are named under `withheld`.
"""

from collections.abc import Mapping
from typing import Any

DECLARATION, MEASURED_AS, WITHHELD = "respelled", "measured_as", "withheld"
# The key under which a table's declaration sums the times of its copies, and of the rows that they stand in for.
TOTAL = "total_us"
# The column that only the simulator's interpolator reads, and its exact look-up does not.
MEDIAN = "Median Duration(us)"
# The column for the time of a measured row that only its copies may answer for. The simulator does not read it.
MEASURED = "Measured Duration(us)"
# The column that marks a row as a copy, with the kernel whose measurements it comes from.
COPY = "Respelled"


def copy_tables(mapping: Mapping[str, Any]) -> set[str]:
    """The tables that hold nothing but copies."""
    return {table for table, about in (mapping.get(DECLARATION) or {}).items() if table not in about["from"]}


def as_measured(mapping: Mapping[str, Any]) -> dict[str, Any]:
    """The mapping as it was before re-spelling, in which every entry names the kernels that were measured."""
    plain = {key: value for key, value in mapping.items() if key not in (DECLARATION, WITHHELD)}
    entries = mapping["operator_mappings"]
    plain["operator_mappings"] = {op: entry.get(MEASURED_AS) or entry for op, entry in entries.items()}
    if copies := copy_tables(mapping):
        policy = mapping.get("interpolation_policy") or {}
        own = {table: rule for table, rule in policy.get("kernel_overrides", {}).items() if table not in copies}
        plain["interpolation_policy"] = policy | {"kernel_overrides": own}
    return plain
