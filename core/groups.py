"""Choosing the ranks on which a collective is measured."""

import itertools
import math
from collections.abc import Collection, Sequence

from opledger.core.topology import consecutive_group, spanning_group, tier_of


def group_for(size: int, tier: int, grid: Sequence[int], ranks: Collection[int]) -> tuple[int, ...] | None:
    """`size` of the available `ranks` whose tier really is `tier`, or None if there are none."""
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
        # Part of the block is missing. Deal ranks out over the inner blocks that are there.
        present = [rank for rank in consecutive_group(block, tier, grid, anchor) if rank in ranks]
        blocks = (list(members) for _, members in itertools.groupby(present, key=lambda rank: rank // inner))
        dealt = [rank for turn in itertools.zip_longest(*blocks) for rank in turn if rank is not None]
        for group in (present[:size], sorted(dealt[:size])):
            if len(group) == size and tier_of(group, grid) == tier:
                return tuple(group)
    return None


def group_sizes(count: int) -> list[int]:
    """Powers of two, then half and all of a cluster whose size is none."""
    powers = {2**power for power in range(1, count.bit_length())}
    return sorted(size for size in powers | {count, count // 2 * (count % 2 == 0)} if size >= 2)
