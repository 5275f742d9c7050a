"""Describing a host: its devices, versions and the environment that bears on timings."""

import os
import platform
import re
import shutil
from contextlib import suppress
from importlib import metadata
from typing import Any

import torch

from opledger.collectors.devices.base import Device
from opledger.collectors.devices.cpu import Cpu
from opledger.collectors.devices.cuda import Cuda
from opledger.collectors.devices.npu import Npu

# The kind `auto` takes the first of these that is available.
ADAPTERS: dict[str, type[Device]] = {"npu": Npu, "cuda": Cuda, "cpu": Cpu}

# Environment variables that can affect timings are recorded, unless their names suggest a secret.
_RELEVANT = re.compile(r"(ASCEND|ATB|CUBLAS|CUDA|DNNL|GLOO|HCCL|MKL|NCCL|OMP|ONEDNN|PYTORCH|TASK_QUEUE|TORCH)_")
_SECRET = re.compile(r"KEY|TOKEN|SECRET|PASS|CREDENTIAL|AUTH")


def probe(kind: str) -> dict[str, Any]:
    """Describes this host's devices of one `kind`, which is a key of ADAPTERS or `auto`."""
    adapter = next((each for name, each in ADAPTERS.items() if kind in (name, "auto") and each.available()), None)
    if adapter is None:
        raise SystemExit(f"torch {torch.__version__} finds no {kind} device")
    facts = adapter.describe()
    facts["libraries"] |= {"python": platform.python_version(), "torch": torch.__version__}
    for package in ("vllm", "vllm-ascend", "pyasc", "pypto"):
        with suppress(metadata.PackageNotFoundError):
            facts["libraries"][package] = metadata.version(package)
    environment = {
        name: value for name, value in os.environ.items() if _RELEVANT.match(name) and not _SECRET.search(name)
    }
    return facts | {"kind": adapter.kind, "environment": environment, "msprof": shutil.which("msprof") or ""}
