"""Marker kernels. One runs before and one after each profiled call, and its shape says which case that is.

They need nothing but the profiler's kernel table. torch_npu's mstx ranges would record nothing under msprof.
"""

import re

# A case's position is written as two digits of this base, each of which is the size of one axis.
_BASE = 32
MAX_CASES = _BASE**2
_PATTERN = re.compile(r"3,1,(\d+),(\d+),([12]),1,5")


def marker_shape(serial: int, closing: bool) -> tuple[int, ...]:
    """The shape of the marker before a call, or with `closing` after it. `serial` is the case's position in its job."""
    return (3, 1, serial // _BASE + 1, serial % _BASE + 1, 2 if closing else 1, 1, 5)


def read_marker(input_shapes: str) -> tuple[int, bool] | None:
    """The `serial` and `closing` that a profiler row's shapes encode, or None if the row is no marker."""
    match = _PATTERN.fullmatch(input_shapes)
    return ((int(match[1]) - 1) * _BASE + int(match[2]) - 1, match[3] == "2") if match else None
