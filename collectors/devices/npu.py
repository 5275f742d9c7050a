"""An Ascend NPU, through torch_npu."""

import importlib.util
import math
import os
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from opledger.collectors.devices.base import EventTimedDevice, Step
from opledger.collectors.operators.lazy import torch_npu
from opledger.core.tensors import NZ, TensorSpec

# CANN's number for the FRACTAL_NZ format.
_NZ_FORMAT_ID = 29
# The side of the fp32 product that keeps the stream busy. It takes some tenths of a millisecond, and 32 MiB.
_BUSY_SIDE = 2048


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

    @staticmethod
    def why_unseen() -> str:
        """On a host where torch finds no NPU: the likely cause if it seems to have one, and otherwise nothing."""
        if not (shutil.which("npu-smi") or any(Path("/dev").glob("davinci[0-9]*"))):
            return ""
        if importlib.util.find_spec("torch_npu") is None:
            return "this interpreter has no torch_npu; set the cluster's `python`"
        if (visible := os.environ.get("ASCEND_RT_VISIBLE_DEVICES")) is not None:
            return f"ASCEND_RT_VISIBLE_DEVICES is {visible!r}, and must list existing ids in ascending order"
        return "source CANN's set_env.sh, and check that this user or container may open /dev/davinci*"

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
            "atb_fault": atb_fault(),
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

    def occupy(self, microseconds: float) -> None:
        """torch_npu 2.9 has no kernel that only waits, so this queues products."""
        product, each_us = self._busy_work
        for _ in range(math.ceil(microseconds / each_us)):
            product()

    @cached_property
    def _busy_work(self) -> tuple[Step, float]:
        """A long kernel, and its time in microseconds."""
        x, out = (self.move(torch.zeros(_BUSY_SIDE, _BUSY_SIDE)) for _ in range(2))
        events = [self.module.Event(enable_timing=True) for _ in range(4)]
        for event in events:
            torch.mm(x, x, out=out)
            event.record()
        self.synchronize()
        return lambda: torch.mm(x, x, out=out), 1000 * events[-2].elapsed_time(events[-1])

    def captured(self, call: Step) -> Step:
        if os.environ.get("TASK_QUEUE_ENABLE") == "2":
            raise NotImplementedError("torch_npu captures no graph with TASK_QUEUE_ENABLE=2; set it to 1")
        return super().captured(call)


def atb_fault() -> str:
    """Why ATB's kernels do not load, if they do not. torch_npu raises that at a call, before it reads the arguments."""
    try:
        with suppress(AttributeError, RuntimeError, TypeError):
            torch_npu._npu_reshape_and_cache()
    except OSError as error:
        # torch and torch_npu each wrap the loader's error, which alone names the missing library or symbol.
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        return str(cause)
    return ""


def _version(files: Iterable[Path]) -> str:
    matches = (re.search(r"^version=(\S+)", path.read_text(), re.IGNORECASE | re.MULTILINE) for path in files)
    return next((match[1] for match in matches if match), "")
