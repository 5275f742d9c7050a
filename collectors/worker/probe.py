"""Describing a host: its devices, versions and network, and the environment that bears on timings."""

import array
import fcntl
import os
import platform
import re
import shutil
import socket
import struct
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module, metadata
from ipaddress import IPv6Address
from pathlib import Path
from typing import Any

import torch

from opledger.collectors.devices.base import Device
from opledger.collectors.devices.cpu import Cpu
from opledger.collectors.devices.cuda import Cuda
from opledger.collectors.devices.npu import Npu
from opledger.collectors.worker.locks import machine
from opledger.core.method import SECRET_NAME

# The kind `auto` takes the first of these that is available.
ADAPTERS: dict[str, type[Device]] = {"npu": Npu, "cuda": Cuda, "cpu": Cpu}

# Environment variables that can affect timings are recorded, unless their names suggest a secret.
_RELEVANT = re.compile(r"(ASCEND|ATB|CUBLAS|CUDA|DNNL|GLOO|HCCL|MKL|NCCL|OMP|ONEDNN|PYTORCH|TASK_QUEUE|TORCH|VLLM)_")
# The user and password of a URL, and its query, which may hold a token.
_URL_LOGIN, _URL_QUERY = re.compile(r"(?<=://)\S*@"), re.compile(r"(://[^\s?#]*)[?#]\S*")
# Linux's request for all IPv4 addresses, and one record of its answer: the interface's name, and the address.
_SIOCGIFCONF = 0x8912
_RECORD = struct.Struct("16s4x4s16x")
_MOST_ADDRESSES = 4096


def probe(kind: str, engine: str | None = None) -> dict[str, Any]:
    """Describes this host's devices of one `kind`, which is a key of ADAPTERS or `auto`, and a named engine."""
    adapter = next((each for name, each in ADAPTERS.items() if kind in (name, "auto") and each.available()), None)
    unseen = Npu.why_unseen() if kind in ("npu", "auto") and adapter is not Npu else ""
    if adapter is None:
        raise SystemExit(f"torch {torch.__version__} finds no {kind} device" + f": {unseen}" * bool(unseen))
    facts: dict[str, Any] = adapter.describe() | {"unseen_npu": unseen, "machine": machine()}
    facts["libraries"] |= {"python": platform.python_version(), "torch": torch.__version__}
    for package in ("vllm", "vllm-ascend", "pyasc", "pypto"):
        with suppress(metadata.PackageNotFoundError):
            facts["libraries"][package] = metadata.version(package)
    relevant = (name for name in os.environ if _RELEVANT.match(name) or (engine and name == "LD_PRELOAD"))
    environment = {name: _without_credentials(os.environ[name]) for name in relevant if not SECRET_NAME.search(name)}
    if engine:
        # Importing it shows a broken installation, and its builds are distributed under several names.
        facts["engine"], facts["libraries"][engine] = engine, import_module(engine).__version__
        platform_kind = import_module(f"{engine}.platforms").current_platform.device_type
        if platform_kind != adapter.kind:
            raise SystemExit(f"its {engine} runs on {platform_kind or 'no device here'}, and not on the {adapter.kind}")
    return facts | {"kind": adapter.kind, "environment": environment, "msprof": shutil.which("msprof") or ""}


def _without_credentials(value: str) -> str:
    return _URL_QUERY.sub(r"\1", _URL_LOGIN.sub("", value))


def describe_network(names: Sequence[str]) -> dict[str, Any]:
    """`interfaces` gives the interface of each of this host's addresses. `resolved` is what the names mean here."""
    with ThreadPoolExecutor(16) as pool:
        return {"interfaces": _interfaces(), "resolved": dict(zip(names, pool.map(_resolved, names), strict=True))}


def _resolved(name: str) -> list[str]:
    with suppress(OSError):
        found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
        return [str(address[0]) for *_, address in sorted(found, key=lambda each: each[0] != socket.AF_INET)]
    return []


def _interfaces() -> dict[str, str]:
    buffer = array.array("B", bytes(_RECORD.size * _MOST_ADDRESSES))
    with socket.socket() as probe:
        size, _ = struct.unpack("iP", fcntl.ioctl(probe, _SIOCGIFCONF, struct.pack("iP", *buffer.buffer_info()[::-1])))
    records = _RECORD.iter_unpack(buffer.tobytes()[:size])
    found = {socket.inet_ntoa(address): name.partition(b"\0")[0].decode() for name, address in records}
    with suppress(FileNotFoundError):
        lines = map(str.split, Path("/proc/net/if_inet6").read_text().splitlines())
        found |= {str(IPv6Address(int(words[0], 16))): words[-1] for words in lines}
    return found
