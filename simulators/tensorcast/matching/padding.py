"""Padded queries without a row of their own, whose answer depends on the order of the rows."""

from collections.abc import Iterator

import numpy as np

from opledger.simulators.tensorcast.matching.keys import Keys, pads_to
from opledger.storage.columns import Integers, run_starts


def passed_over(keys: Keys, level: Integers, position: Integers) -> Iterator[tuple[int, int]]:
    """Each row that a publication would give some padded query, with the smaller, earlier row that gets it now.

    `level` stands for what outranks a row's `position`: its file and its duration column.
    """
    buckets = np.column_stack([keys.kind, -(-np.maximum(keys.dims, 1) // 64)])
    descending = np.lexsort((*(-keys.dims.T[::-1]), level, *buckets.T))
    for members in np.split(descending, np.flatnonzero(run_starts(buckets[descending]))[1:]):
        if len(members) < 2 or (np.diff(position[members]) > 0).all():
            continue
        dims, paddable = keys.dims[members], keys.paddable[members]
        varying = (dims != dims[0]).any(axis=0) & (paddable > 0)
        padded = np.concatenate([np.where(varying, -(-paddable // block) * block, dims) for block in (8, 16, 32, 64)])
        pairs = set()
        for query in np.unique(padded, axis=0):
            matching = members[((dims == query) | (pads_to(paddable, query) & (paddable > 0))).all(axis=1)]
            if len(matching) > 1 and not (dims == query).all(axis=1).any():
                rivals = matching[level[matching] == level[matching[0]]]
                pairs.add((int(rivals[0]), int(rivals[position[rivals].argmin()])))
        yield from sorted(pair for pair in pairs if pair[0] != pair[1])
