"""One CPU core, with one thread, as a device."""

import math
import os
import platform
import re
from pathlib import Path
from time import perf_counter_ns
from typing import Any

import torch

from opledger.collectors.devices.base import Device, Step

# Calls shorter than this are timed in groups, so that reading the clock is a small part of a sample.
_SHORTEST_SAMPLE_NS = 20_000


class Cpu(Device):
    kind = "cpu"
    backend = "gloo"
    timing = "wall_clock"

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {self._cores[index]})
        torch.set_num_threads(1)

    def join(self, indices: list[int]) -> None:
        # gloo's socket thread spins while another thread holds its lock. If it takes that thread's core, a collective
        # lasts a scheduler tick of 4 ms instead of 0.4 ms. So the ranks share their cores, and SCHED_BATCH keeps a
        # waking thread from preempting a running one.
        os.sched_setaffinity(0, {self._cores[index] for index in indices})
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

    @classmethod
    def available(cls) -> bool:
        return True

    @classmethod
    def describe(cls) -> dict[str, Any]:
        model = re.search(r"^model name\s*:\s*(.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
        return {
            "chip": model[1] if model else platform.machine(),
            "driver": f"Linux {platform.release()}",
            "libraries": {"cpu_capability": torch.backends.cpu.get_cpu_capability()},
            "memory_bytes": _memory_bytes(),
            "cache_bytes": _cache_bytes(),
            "devices": [str(core) for core in sorted(os.sched_getaffinity(0))],
        }

    def move(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def cache_bytes(self) -> int:
        return _cache_bytes()

    def time(self, call: Step, count: int, before: Step | None) -> list[float]:
        samples: list[float] = []
        calls = 1
        while len(samples) < count:
            if before:
                before()
            start = perf_counter_ns()
            for _ in range(calls):
                call()
            elapsed = perf_counter_ns() - start
            if before or elapsed >= _SHORTEST_SAMPLE_NS:
                samples.append(elapsed / calls / 1000)
            else:
                calls = math.ceil(1.5 * calls * _SHORTEST_SAMPLE_NS / max(elapsed, 1))
        return samples

    def synchronize(self) -> None:
        pass


def _memory_bytes() -> int:
    """The host's available memory, or the container's limit if that is lower."""
    free = re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())
    files = (Path("/sys/fs/cgroup", name) for name in ("memory.max", "memory/memory.limit_in_bytes"))
    limits = [text for path in files if path.exists() and (text := path.read_text().strip()).isdigit()]
    return min([int(free[0]) * 1024, *map(int, limits)])


def _cache_bytes() -> int:
    sizes = (path.read_text().strip() for path in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"))
    return max((int(size.removesuffix("K")) * 1024 for size in sizes), default=64 * 2**20)
