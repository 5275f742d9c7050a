"""Ranks on a device grid, and groups of them. Ranks are laid out row-major, and tier 0 is the outermost axis."""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from opledger.core.stack import Stack

MAX_RANKS = 2**20
_MAX_AXES = 8
# The share of a device's memory that one case may take.
_USABLE_MEMORY = 0.8


@dataclass(frozen=True)
class ClusterShape:
    """What planning needs to know about a cluster.

    `ranks` are the positions on `grid` for which the cluster has a device. `memory_bytes` is one device's memory,
    except that CPU ranks share their host's, `ranks_sharing_memory` at a time.
    """

    stack: Stack
    grid: tuple[int, ...]
    ranks: frozenset[int]
    memory_bytes: float = math.inf
    ranks_sharing_memory: int = 1

    def usable_bytes(self, group_size: int) -> float:
        """The memory that each rank of a group may take."""
        return _USABLE_MEMORY * self.memory_bytes / min(group_size, self.ranks_sharing_memory)


def require_bounded(grid: Sequence[int]) -> None:
    """Raises ValueError for a grid that is larger than any cluster."""
    if len(grid) > _MAX_AXES or math.prod(grid) > MAX_RANKS:
        raise ValueError(f"is too large; the limit is {_MAX_AXES} axes and {MAX_RANKS:,} devices")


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


def group_for(size: int, tier: int, grid: Sequence[int], ranks: Collection[int]) -> tuple[int, ...] | None:
    """Chooses `size` of the available `ranks` so that the outermost axis on which they differ is `tier`.

    Returns None if there is no such group.
    """
    if tier >= len(grid) or size > len(ranks):
        return None
    block, inner = math.prod(grid[tier:]), math.prod(grid[tier + 1 :])
    for anchor in sorted({rank - rank % block for rank in ranks}):
        try:
            usual = spanning_group(size, tier, grid, anchor)
        except ValueError:
            return None
        if all(rank in ranks for rank in usual):
            return tuple(usual)
        # Some of the usual ranks are unavailable. Try the block's first available ranks, and then ranks taken
        # round-robin from its inner blocks.
        present = [rank for rank in consecutive_group(block, tier, grid, anchor) if rank in ranks]
        blocks = (list(members) for _, members in itertools.groupby(present, key=lambda rank: rank // inner))
        dealt = [rank for turn in itertools.zip_longest(*blocks) for rank in turn if rank is not None]
        for group in (present[:size], sorted(dealt[:size])):
            if len(group) == size and tier_of(group, grid) == tier:
                return tuple(group)
    return None


def nearest_group(size: int, grid: Sequence[int], ranks: Collection[int]) -> tuple[int, ...] | None:
    """The ranks for an operator that `size` processes launch together, in the innermost tier that has so many.

    It is () for an operator of one process, which may run on any device, and None if there are too few ranks.
    """
    groups = (group_for(size, tier, grid, ranks) for tier in reversed(range(len(grid))))
    return next(filter(None, groups), None) if size > 1 else ()


def group_sizes(count: int) -> list[int]:
    """The group sizes to measure among `count` devices: the powers of two, `count`, and its half if it is even."""
    powers = {2**power for power in range(1, count.bit_length())}
    return sorted(size for size in powers | {count, count // 2 * (count % 2 == 0)} if size >= 2)
