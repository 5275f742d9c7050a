"""What is known about hardware without asking it: the simulator's name and grid, and peak rates."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from opledger.core.stack import Stack


@dataclass(frozen=True)
class Peak:
    """Upper bounds for one device. `tera_ops` is for its fastest dtype, dense."""

    tera_ops: float
    memory_gb_s: float
    link_gb_s: float | None = None

    def exceeded(self, time_us: float, flops: int, memory_bytes: int = 0, bus_gb_s: float = 0) -> str:
        """Why the device cannot have done that much work in that time, or an empty string if it can.

        `memory_bytes` must come from memory, and not from a cache. `bus_gb_s` is a collective's bus bandwidth.
        """
        rates = (
            (flops / time_us / 1e6, self.tera_ops, "TOP/s"),
            (memory_bytes / time_us / 1e3, self.memory_gb_s, "GB/s"),
            (bus_gb_s, self.link_gb_s or math.inf, "GB/s of bus bandwidth"),
        )
        for rate, limit, unit in rates:
            if rate > limit:
                return f"{time_us:.3g} us would be {rate:.4g} {unit}, above the device's declared peak of {limit:g}"
        return ""


@dataclass(frozen=True)
class Hardware:
    """A device that the simulator knows by name.

    `chips` is a pattern for the name that torch reports. Where a chip fits several entries, the first is the default.
    """

    name: str
    chips: str
    peak: Peak
    grid: tuple[int, ...] = ()
    devices_per_host: int = 0


_A2, _A3 = (128, 8), (48, 8, 2)
_FAMILY_GRIDS = {"ATLAS_800_A2": _A2, "ATLAS_800_A3": _A3}

# Ascend names, grids and rates are those of TensorCast's device profiles, with links counted in both directions.
# Where an entry also takes a chip with a faster clock, its arithmetic peak is that chip's.
_KNOWN = (
    Hardware("ATLAS_800_A3_752T_128G_DIE", r"Ascend910_93[89]\d", Peak(752, 1760, 448), _A3, 16),
    Hardware("ATLAS_800_A3_560T_128G_DIE", r"Ascend910_93[67]\d", Peak(672, 1760, 448), _A3, 16),
    Hardware("ATLAS_800_A3_560T_128G_DIE_ROCE", r"Ascend910_93[67]\d", Peak(672, 1760, 448), (2, 8, 2), 16),
    Hardware("ATLAS_800_A2_376T_64G", r"Ascend910B(1|2C?)", Peak(773, 1760, 392), _A2, 8),
    Hardware("ATLAS_800_A2_313T_64G", r"Ascend910B3", Peak(626, 1760, 392), _A2, 8),
    Hardware("ATLAS_800_A2_280T_64G", r"Ascend910B4-1", Peak(560, 1760, 392), _A2, 8),
    Hardware("ATLAS_800_A2_280T_64G_PCIE", r"Ascend910B4-1", Peak(560, 1760, 128), (8,), 8),
    Hardware("ATLAS_800_A2_280T_32G_PCIE", r"Ascend910B4", Peak(560, 880, 128), (8,), 8),
)
# The chips that no entry describes exactly, from the clocks in CANN's platform files.
_FASTER = {
    r"Ascend910B1": "runs at 1850 MHz, and {} is the 910B2 at 1800",
    r"Ascend910_937\d": "runs at 1800 MHz, and {} is the 910_9362 at 1500",
}
# How the names of devices and chips give their generation. The profiler calls both an A2 and an A3 Ascend910B.
_GENERATIONS = {
    "A2": r"(?i)_A2(_|$)|910B",
    "A3": r"(?i)_A3(_|$)|910_93|910C|Ascend910B$",
    "910A": r"(?i)910(A|Pro|Premium|$)",
    "950": r"(?i)_A5(_|$)|950|910_95",
    "310B": r"(?i)310B",
    "310P": r"(?i)310P|300I",
}
# The fastest variant of each family, so that the bound holds for all of them.
_FAMILY_PEAKS = {
    r"\bH100\b": Peak(1979, 3940, 900),
    r"\bH200\b": Peak(1979, 4920, 900),
    r"\bA100\b": Peak(624, 2040, 600),
}
# One core with a matrix unit at 5 GHz, fed from its first-level cache.
_CPU_CORE_PEAK = Peak(10.3, 1000)


def hardware_named(name: str) -> Hardware | None:
    return next((hardware for hardware in _KNOWN if hardware.name == name), None)


def grid_of(device: str, stated: Sequence[int] | None = None, default: Sequence[int] = (2,)) -> tuple[int, ...]:
    """The grid on which the simulator lays out a device's ranks.

    A device that it knows has its own, whatever is stated. Any other has the `stated` grid or else the `default`, with
    axes of 1 raised to 2, because the simulator refuses those.
    """
    known = hardware_named(device)
    return known.grid if known else tuple(max(2, size) for size in stated or default)


def family_grid(device: str) -> tuple[int, ...]:
    """The grid that all devices of an Atlas 800 family usually have, or () for any other device."""
    return next((grid for family, grid in _FAMILY_GRIDS.items() if device.startswith(family)), ())


def grid_conflict(device: str, stated: Sequence[int] | None) -> str:
    """Why a user's grid cannot be a known device's, or an empty string. Only the number of hosts may differ."""
    known = hardware_named(device)
    if known and stated and tuple(stated[1:]) != known.grid[1:]:
        return f"the simulator lays {device} out as {list(known.grid)}"
    return ""


def may_be(device: str, chip: str) -> bool:
    """Whether a stack's device can be the Ascend chip that a profiler names. It can, if either name is not known."""
    if hardware_named(device) and names_for_chip(chip):
        return device in names_for_chip(chip)
    ours, theirs = generations(device), generations(chip)
    return not ours or not theirs or bool(ours & theirs)


def generations(name: str) -> set[str]:
    """The Ascend generations, such as A3, that a device's or a chip's name can mean. An unknown name has none."""
    return {generation for generation, said in _GENERATIONS.items() if re.search(said, name)}


def misfit(device: str, chip: str, chosen: bool) -> str:
    """How a chip differs, or may differ, from the simulator's device that it is filed under. A user has `chosen` it."""
    if faster := next((text for pattern, text in _FASTER.items() if re.fullmatch(pattern, chip)), ""):
        return f"the {chip} {faster.format(device)}"
    if device.endswith("_PCIE") and not chosen:
        return f"the name {chip} does not say which board it is on, and {device} is one host of PCIe cards"
    return ""


def expansion_mode(stack: Stack) -> str:
    """The processor that carries out the stack's HCCL collectives unless the user says otherwise, if that is known.

    vllm-ascend's guides serve with AIV. Without it, HCCL has a default for each generation.
    """
    defaults = {"A2": "HOST", "A3": "AI_CPU", "950": "AICPU_TS"}
    if stack.kind != "npu" or not (known := sorted(generations(stack.device) & defaults.keys())):
        return ""
    return "AIV" if stack.framework == "vllm_ascend" else defaults[known[0]]


def names_for_chip(chip: str) -> list[str]:
    return [hardware.name for hardware in _KNOWN if re.fullmatch(hardware.chips, chip)]


def declared_peak(device: str) -> Peak | None:
    if known := hardware_named(device):
        return known.peak
    if device.upper().startswith("CPU"):
        return _CPU_CORE_PEAK
    return next((peak for family, peak in _FAMILY_PEAKS.items() if re.search(family, device.replace("_", " "))), None)
