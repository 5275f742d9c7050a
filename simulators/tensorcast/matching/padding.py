"""The simulator's padding rule: a row also answers the sizes that its own size rounds up to."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from opledger.simulators.tensorcast.matching.compared import Keys
from opledger.storage.columns import Flags, Integers, run_starts

# Each block that a size is rounded up to a multiple of, with the least size to which it applies.
_BLOCKS = {8: 64, 16: 0, 32: 0, 64: 0}
LARGEST_BLOCK = max(_BLOCKS)


def _rounded_up(size: Any, block: int) -> Any:
    return -(-size // block) * block


def padded_sizes(size: int) -> list[int]:
    """The larger sizes that a row of `size` answers. Padding any of them again gives no new size."""
    return sorted({_rounded_up(size, block) for block, least in _BLOCKS.items() if size >= least} - {size})


def block_of(size: int) -> int:
    """The largest block by which smaller sizes pad to `size`, or 0 if none pads to it."""
    return max((block for block, least in _BLOCKS.items() if size % block == 0 and size > least), default=0)


def pads_to(small: Any, large: Any) -> Any:
    """Whether the simulator takes a row's size `small` for a query's size `large`. Both may be arrays."""
    matches = small == large
    for block, least in _BLOCKS.items():
        matches = matches | ((small >= least) & (_rounded_up(small, block) == large))
    return matches


def is_padded_size(sizes: Integers) -> Flags:
    """Whether each size is a whole number of blocks, which it must be if a smaller one is to pad to it."""
    whole: Flags = (sizes % min(_BLOCKS) == 0) & (sizes > 0)
    return whole


def buckets_of(keys: Keys) -> Integers:
    """A label for each row. Padding never crosses a multiple of the largest block, so only equal labels can meet."""
    return np.column_stack([keys.kind, _rounded_up(np.maximum(keys.dims, 1), LARGEST_BLOCK)])


def passed_over(keys: Keys, level: Integers, position: Integers) -> Iterator[tuple[int, int]]:
    """Finds the padded queries that have no row of their own, and that a table answers with too small a row.

    Yields pairs of the nearest row, which a publication would put first, and the earlier row that answers now.
    The simulator prefers the lowest `level`, which stands for a row's file and duration column, and then the lowest
    `position`.
    """
    buckets = buckets_of(keys)
    descending = np.lexsort((*(-keys.dims.T[::-1]), level, *buckets.T))
    for members in np.split(descending, np.flatnonzero(run_starts(buckets[descending]))[1:]):
        if len(members) < 2 or (np.diff(position[members]) > 0).all():
            continue
        dims, paddable = keys.dims[members], keys.paddable[members]
        varying = (dims != dims[0]).any(axis=0) & (paddable > 0)
        padded = np.concatenate([np.where(varying, _rounded_up(paddable, block), dims) for block in _BLOCKS])
        pairs = set()
        for query in np.unique(padded, axis=0):
            matching = members[((dims == query) | (pads_to(paddable, query) & (paddable > 0))).all(axis=1)]
            if len(matching) > 1 and not (dims == query).all(axis=1).any():
                rivals = matching[level[matching] == level[matching[0]]]
                pairs.add((int(rivals[0]), int(rivals[position[rivals].argmin()])))
        yield from sorted(pair for pair in pairs if pair[0] != pair[1])
