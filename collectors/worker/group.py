"""The ranks of one job, and how they keep in step."""

import socket
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from opledger.collectors.devices.base import Device


class Group:
    """The ranks of a job. This base class is for a single rank, which has nobody to wait for."""

    rank = 0
    size = 1

    def barrier(self) -> None:
        pass

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's value."""
        return [value]


class Distributed(Group):
    """Several ranks, which form torch.distributed's default process group."""

    def __init__(self, device: Device, spec: dict[str, Any], report: Callable[..., None]) -> None:
        self.rank, self.size = spec["rank"], spec["size"]
        device.join(spec["devices"])
        timeout = timedelta(seconds=spec["timeout_s"])
        store: dist.Store
        if "address" not in spec:
            # On one host the ranks meet in a file, and no port is opened for it.
            store = dist.FileStore(spec["file"], self.size)
        elif self.rank:
            store = dist.TCPStore(spec["address"], spec["port"], self.size, timeout=timeout)
        else:
            # Given only an address, the store would listen on every interface.
            family = socket.AF_INET6 if ":" in spec["address"] else socket.AF_INET
            listener = socket.create_server((spec["address"], 0), family=family)
            port = listener.getsockname()[1]
            options: dict[str, Any] = {"wait_for_workers": False, "master_listen_fd": listener.detach()}
            store = dist.TCPStore(spec["address"], port, self.size, True, timeout, **options)
            report("listening", port=port)
        dist.init_process_group(device.backend, store=store, rank=self.rank, world_size=self.size, timeout=timeout)
        # Barriers and exchanges use gloo, on the host, so that they add no kernels to the device's stream or profile.
        self._control = dist.new_group(backend="gloo", timeout=timeout)
        # HCCL and NCCL connect in their first call. If they cannot, that is a failed start and no case's fault.
        dist.all_reduce(device.move(torch.zeros(1)))
        device.synchronize()

    def barrier(self) -> None:
        dist.barrier(self._control)

    def exchange(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self._control)
        return values
