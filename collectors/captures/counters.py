"""Hardware counters: their names, and the values that no kernel can produce."""

import re
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


def _pipes(core: str, *pipes: str) -> list[str]:
    return [f"{core}_{pipe}_{figure}" for pipe in pipes for figure in ("time(us)", "ratio")]


COUNTERS = (
    "aicore_time(us)",
    "aic_total_cycles",
    *_pipes("aic", "mac", "scalar", "mte1", "mte2", "fixpipe"),
    "aic_icache_miss_rate",
    "aiv_time(us)",
    "aiv_total_cycles",
    *_pipes("aiv", "vec", "scalar", "mte2", "mte3"),
    "aiv_icache_miss_rate",
    "cube_utilization(%)",
)

# Other chips and metric groups have other counters.
_COUNTER = re.compile(r"ai[cv]_.*|.*(_time\(us\)|_ratio|_rate|_cycles|_fops|_bw\(gb/s\)|_utilization\(%\)|_bound)")
# The factor by which a counter may exceed its natural limit, such as the kernel's duration or a ratio of 1, before it
# is blanked. Counters and the task timer have different clocks and windows, so sound values overshoot a little.
_SLACK = 1.25
# A further allowance on the duration, which matters for very short kernels.
_SLACK_US = 5.0
# The limit for cycle counters: 256 cores at 4,000 MHz, which is more than any chip has.
_MAX_CYCLES_PER_US = 256 * 4000


def counter_name(header: str) -> str | None:
    """Normalises a counter's column header to the profiler's spelling. Returns None for any other column."""
    name = re.sub(r"\s+", "_", re.sub(r"\s+\(", "(", header.lower()))
    is_counter = _COUNTER.fullmatch(name) and not re.match(r"(task_)?(start|wait)_time", name)
    return name.replace("gb/s", "GB/s") if is_counter else None


def blank_impossible(counters: Mapping[str, Floats], duration_us: Floats) -> dict[str, int]:
    """Sets impossible values to NaN, in place, and counts them for each counter that has any."""
    longest_us = duration_us * _SLACK + _SLACK_US
    blanked = {}
    for name, values in counters.items():
        impossible = (values < 0) | (values > _limit(name, longest_us))
        if count := int(np.count_nonzero(impossible)):
            values[impossible] = np.nan
            blanked[name] = count
    return blanked


def _limit(name: str, longest_us: Floats) -> Floats | float:
    if name.endswith("(us)"):
        return longest_us
    if name.endswith("_cycles"):
        return longest_us * _MAX_CYCLES_PER_US
    if name.endswith("(%)"):
        return 100 * _SLACK
    if name.endswith(("_ratio", "_rate")):
        return _SLACK
    return float(np.finfo(np.float64).max)
