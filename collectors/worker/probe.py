"""Describing a host: its devices, versions and the environment that bears on timings."""

import os
import platform
import re
import shutil
from contextlib import suppress
from importlib import import_module, metadata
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
_RELEVANT_TO_ENGINE = re.compile(r"VLLM_|LD_PRELOAD")
_SECRET = re.compile(r"KEY|TOKEN|SECRET|PASS|CREDENTIAL|AUTH")


def probe(kind: str, engine: str | None = None) -> dict[str, Any]:
    """Describes this host's devices of one `kind`, which is a key of ADAPTERS or `auto`, and a named engine."""
    adapter = next((each for name, each in ADAPTERS.items() if kind in (name, "auto") and each.available()), None)
    if adapter is None:
        raise SystemExit(f"torch {torch.__version__} finds no {kind} device")
    facts = adapter.describe()
    facts["libraries"] |= {"python": platform.python_version(), "torch": torch.__version__}
    for package in ("vllm", "vllm-ascend", "pyasc", "pypto"):
        with suppress(metadata.PackageNotFoundError):
            facts["libraries"][package] = metadata.version(package)
    relevant = (name for name in os.environ if _RELEVANT.match(name) or (engine and _RELEVANT_TO_ENGINE.match(name)))
    environment = {name: os.environ[name] for name in relevant if not _SECRET.search(name)}
    if engine:
        # Importing it shows a broken installation, and its builds are distributed under several names.
        facts["engine"], facts["libraries"][engine] = engine, import_module(engine).__version__
        platform_kind = import_module(f"{engine}.platforms").current_platform.device_type
        if platform_kind != adapter.kind:
            raise SystemExit(f"its {engine} runs on {platform_kind or 'no device here'}, and not on the {adapter.kind}")
    return facts | {"kind": adapter.kind, "environment": environment, "msprof": shutil.which("msprof") or ""}
