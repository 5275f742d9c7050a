"""What is known about hardware without asking it: the simulator's name and grid, and peak rates."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Peak:
    """Upper bounds for one device. `tera_ops` is for its fastest dtype, dense."""

    tera_ops: float
    memory_gb_s: float
    link_gb_s: float | None = None


@dataclass(frozen=True)
class Hardware:
    """`chips` matches the name that torch reports. Where a chip fits several entries, the first is the default."""

    name: str
    chips: str
    peak: Peak
    grid: tuple[int, ...] = ()
    devices_per_host: int = 0


_A2, _A3 = (128, 8), (48, 8, 2)

# Ascend names, grids and rates are those of TensorCast's device profiles, with links counted in both directions.
_KNOWN = (
    Hardware("ATLAS_800_A3_752T_128G_DIE", r"Ascend910_93[89]\d", Peak(752, 1760, 448), _A3, 16),
    Hardware("ATLAS_800_A3_560T_128G_DIE", r"Ascend910_93[67]\d", Peak(560, 1760, 448), _A3, 16),
    Hardware("ATLAS_800_A3_560T_128G_DIE_ROCE", r"Ascend910_93[67]\d", Peak(560, 1760, 448), (2, 8, 2), 16),
    Hardware("ATLAS_800_A2_376T_64G", r"Ascend910B2C?", Peak(752, 1760, 392), _A2, 8),
    Hardware("ATLAS_800_A2_313T_64G", r"Ascend910B3", Peak(626, 1760, 392), _A2, 8),
    Hardware("ATLAS_800_A2_280T_64G", r"Ascend910B4-1", Peak(560, 1760, 392), _A2, 8),
    Hardware("ATLAS_800_A2_280T_64G_PCIE", r"Ascend910B4-1", Peak(560, 1760, 128), (8,), 8),
    Hardware("ATLAS_800_A2_280T_32G_PCIE", r"Ascend910B4", Peak(560, 880, 128), (8,), 8),
)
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


def names_for_chip(chip: str) -> list[str]:
    return [hardware.name for hardware in _KNOWN if re.fullmatch(hardware.chips, chip)]


def declared_peak(device: str) -> Peak | None:
    if known := hardware_named(device):
        return known.peak
    if device.upper().startswith("CPU"):
        return _CPU_CORE_PEAK
    return next((peak for family, peak in _FAMILY_PEAKS.items() if re.search(family, device.replace("_", " "))), None)
