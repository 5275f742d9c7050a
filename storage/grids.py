"""Choosing the grid on which a stack's collectives are published. See docs/storage.md.

A tier names a kind of link only on its own grid, so times from different grids do not lie on one curve.
"""

import json
import math
from collections import Counter
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from opledger.core.finding import Finding
from opledger.core.hardware import grid_of
from opledger.core.topology import tier_of
from opledger.storage.columns import flags

Grid = tuple[int, ...]


def parsed(cell: str) -> Grid:
    return tuple(int(size) for size in cell.split(",") if size)


def are_collectives(rows: pa.Table) -> pa.ChunkedArray:
    return pc.starts_with(rows["kernel_type"], "hcom_")


def largest(device: str, rows: pa.Table) -> Grid:
    """The grid with the most devices on which a collective among the rows ran, or () if there is none.

    Of equal ones it is the newest, for rows that come oldest first.
    """
    cells = rows["grid"].filter(are_collectives(rows)).to_pylist()
    grids = [grid_of(device, parsed(cell)) for cell in dict.fromkeys(reversed(cells)) if cell]
    return max(grids, key=math.prod, default=())


def on_grid(device: str, table: pa.Table, grid: Grid, findings: list[Finding]) -> pa.Table:
    """Some rows, without the collectives that a database for that grid cannot hold.

    A curve is one collective in one size of group and one tier. It is taken whole from this grid or, if that has none,
    from the largest grid whose ranks have the same tier on this one.
    """
    collective = flags(are_collectives(table))
    rows = table.select(["kernel_type", "attrs", "ranks", "grid"]).filter(collective).to_pylist()
    ran_on = [grid_of(device, parsed(row["grid"]), grid) for row in rows]
    curves: list[tuple[str, int, int] | None] = []
    for row, own in zip(rows, ran_on, strict=True):
        size, tier = map(json.loads(row["attrs"]).get, ("num_devices", "topology_tier"))
        fits = _has_tier(row["ranks"], tier, grid) if row["ranks"] else len(own) == len(grid)
        curves.append((row["kernel_type"], size, tier) if fits else None)
    ranked = sorted(zip(curves, ran_on, strict=True), key=lambda pair: (pair[1] == grid, math.prod(pair[1])))
    sources = dict(ranked)
    kept = [curve is not None and sources[curve] == own for curve, own in zip(curves, ran_on, strict=True)]
    for (other, keep), count in sorted(Counter(zip(ran_on, kept, strict=True)).items()):
        named = f"{count} collectives that ran on the grid {list(other)}"
        if not keep:
            message = (
                f"{named} are left out: on {list(grid)} their ranks are in another tier, or their curve has rows of "
                f"its own; `grid: {','.join(map(str, other))}` in the stack's methods.yaml publishes that grid instead"
            )
            findings.append(Finding("grid-changed", "warning", message))
        elif other != grid:
            findings.append(Finding("grid-mix", "warning", f"{named} fill the curves that {list(grid)} lacks"))
    staying = ~collective
    staying[collective] = kept
    return table if staying.all() else table.filter(staying)


def _has_tier(ranks: Sequence[int], tier: int, grid: Grid) -> bool:
    try:
        return tier_of(ranks, grid) == tier
    except ValueError:
        return False
