"""Ranks on a device grid. Ranks are laid out row-major, and tier 0 is the outermost axis."""

import math
from collections.abc import Sequence


def coordinates(rank: int, grid: Sequence[int]) -> list[int]:
    if not 0 <= rank < math.prod(grid):
        raise ValueError(f"rank {rank} is outside grid {list(grid)}")
    return [rank // math.prod(grid[axis + 1 :]) % size for axis, size in enumerate(grid)]


def tier_of(group: Sequence[int], grid: Sequence[int]) -> int:
    """A group's tier: the outermost axis on which its ranks differ, or the innermost axis for a single rank."""
    axes = zip(*(coordinates(rank, grid) for rank in group), strict=True)
    return next((axis for axis, positions in enumerate(axes) if len(set(positions)) > 1), len(grid) - 1)


def consecutive_group(size: int, tier: int, grid: Sequence[int], anchor: int = 0) -> list[int]:
    """The first `size` ranks of the block that holds `anchor`.

    A tier's block is the ranks that share their coordinates on all axes outside it. A small group may fit inside an
    inner block, and then its own tier is not `tier`.
    """
    if not 0 <= tier < len(grid):
        raise ValueError(f"grid {list(grid)} has no tier {tier}")
    block = math.prod(grid[tier:])
    if size > block:
        raise ValueError(f"{size} ranks do not fit tier {tier} of grid {list(grid)}, which spans {block}")
    start = anchor - anchor % block
    return list(range(start, start + size))


def spanning_group(size: int, tier: int, grid: Sequence[int], anchor: int = 0) -> list[int]:
    """Chooses `size` ranks in `anchor`'s block that differ on the axis `tier`.

    They are consecutive if that many ranks overflow one inner block, and strided across the inner blocks otherwise.
    """
    group = consecutive_group(size, tier, grid, anchor)
    if size < 2 or grid[tier] < 2:
        raise ValueError(f"{size} ranks cannot cross tier {tier} of grid {list(grid)}")
    inner = math.prod(grid[tier + 1 :])
    if size > inner:
        return group
    # One rank in each inner block, and a second round once every block has one.
    return sorted(group[0] + index % grid[tier] * inner + index // grid[tier] for index in range(size))
