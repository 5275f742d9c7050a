"""An NVIDIA GPU."""

import re
from pathlib import Path
from typing import Any

import torch

from opledger.collectors.devices.base import EventTimedDevice

# At 2 GHz, which is about the fastest clock of a data-centre GPU.
_CYCLES_PER_US = 2000


class Cuda(EventTimedDevice):
    kind = "cuda"
    backend = "nccl"
    module = torch.cuda
    graph_class = "CUDAGraph"

    def __init__(self, index: int) -> None:
        super().__init__(index)
        torch.cuda.set_device(index)

    @classmethod
    def available(cls) -> bool:
        return torch.version.cuda is not None and torch.cuda.is_available()

    @classmethod
    def describe(cls) -> dict[str, Any]:
        cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
        module = Path("/proc/driver/nvidia/version")
        driver = re.search(r"\d+\.\d+(\.\d+)?", module.read_text()) if module.exists() else None
        return {
            "chip": " and ".join(sorted({card.name for card in cards})),
            "mixed": len({card.name for card in cards}) > 1,
            "driver": driver[0] if driver else "",
            "libraries": {"cuda": torch.version.cuda, "nccl": ".".join(map(str, torch.cuda.nccl.version()))},
            "memory_bytes": cards[0].total_memory,
            "cache_bytes": cards[0].L2_cache_size,
            "devices": [str(card.uuid) for card in cards],
        }

    def move(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.cuda(self.index)

    def occupy(self, microseconds: float) -> None:
        torch.cuda._sleep(int(microseconds * _CYCLES_PER_US))
