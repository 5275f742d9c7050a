"""An Ascend NPU, through torch_npu."""

import importlib.util
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from opledger.collectors.devices.base import EventTimedDevice
from opledger.collectors.operators.lazy import torch_npu
from opledger.core.tensors import NZ, TensorSpec

# CANN's number for the FRACTAL_NZ format.
_NZ_FORMAT_ID = 29


class Npu(EventTimedDevice):
    kind = "npu"
    backend = "hccl"
    graph_class = "NPUGraph"

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self.module = torch_npu.npu
        self.module.set_device(index)
        # Use prebuilt kernels, as vllm-ascend does. Without internal formats, a cast to FRACTAL_NZ would only warn.
        self.module.set_compile_mode(jit_compile=False)
        self.module.config.allow_internal_format = True

    @classmethod
    def available(cls) -> bool:
        return importlib.util.find_spec("torch_npu") is not None and bool(torch_npu.npu.is_available())

    @classmethod
    def describe(cls) -> dict[str, Any]:
        count = torch_npu.npu.device_count()
        visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES", "")
        card = torch_npu.npu.get_device_properties(0)
        toolkit = Path(os.environ.get("ASCEND_HOME_PATH", "/usr/local/Ascend/ascend-toolkit/latest"))
        cann = torch_npu.npu.utils.get_cann_version("CANN") or _version(toolkit.glob("*/ascend_toolkit_install.info"))
        return {
            "chip": torch_npu.npu.get_device_name(0),
            "driver": _version(Path("/usr/local/Ascend/driver").glob("version.info")),
            "libraries": {"torch_npu": importlib.import_module("torch_npu").__version__, "cann": cann},
            "memory_bytes": card.total_memory,
            "cache_bytes": card.L2_cache_size,
            "devices": re.findall(r"\d+", visible)[:count] or [str(index) for index in range(count)],
        }

    def place(self, tensor: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
        placed: torch.Tensor = self.move(tensor)
        if spec.format == NZ:
            placed = torch_npu.npu_format_cast(placed, _NZ_FORMAT_ID)
            if torch_npu.get_npu_format(placed) != _NZ_FORMAT_ID:
                raise RuntimeError(f"torch_npu left {spec} in its base format")
        return placed

    def move(self, tensor: Any) -> Any:
        return tensor.npu(self.index)


def _version(files: Iterable[Path]) -> str:
    matches = (re.search(r"^version=(\S+)", path.read_text(), re.IGNORECASE | re.MULTILINE) for path in files)
    return next((match[1] for match in matches if match), "")
