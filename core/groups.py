"""Choosing the ranks on which a collective is measured."""

import itertools
import math
from collections.abc import Collection, Sequence

from opledger.core.topology import consecutive_group, spanning_group, tier_of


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
