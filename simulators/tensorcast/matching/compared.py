"""The parts of a table's rows that the simulator compares with a query."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from opledger.storage.columns import Flags, Integers


@dataclass(frozen=True)
class Keys:
    """One entry for each row. Rows with equal `dims` and `kind` answer the same queries.

    `dims` holds the compared shapes without a leading 1, each filled with zeros on the left. Sorting by it in
    descending order puts a row before the smaller rows that pad to it.
    `paddable` holds the size from which the simulator pads each dimension, or 0 where it does not pad.
    `kind` is a code for all else that must be equal: dtypes, attributes and the number of inputs.
    `eager` marks the rows that answer a padded query even if an exact row comes later.
    """

    dims: Integers
    paddable: Integers
    kind: Integers
    eager: Flags

    @property
    def whole(self) -> Integers:
        return np.column_stack([self.dims, self.kind])

    def take(self, indices: Any) -> "Keys":
        return Keys(self.dims[indices], self.paddable[indices], self.kind[indices], self.eager[indices])
