"""What the worker needs from a device."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch

from opledger.core.stack import DeviceKind
from opledger.core.tensors import NZ, TensorSpec

Step = Callable[[], Any]

# The stream is held for each call by the first of these and twice the call's launch time. A launch that takes longer
# than the second waits for the device, and no holding helps it.
_SHORTEST_HOLD_US, _LONGEST_HOLD_US = 250.0, 5000.0


class Device:
    """An adapter for one kind of device.

    `backend` is torch.distributed's name for its collective library, and `timing` the ledger's name for its timer.
    """

    kind: ClassVar[DeviceKind]
    backend: ClassVar[str]
    timing: ClassVar[str]

    def __init__(self, index: int) -> None:
        """Selects the device with this index for all of the process's work."""
        self.index = index
        self._eviction: torch.Tensor | None = None
        # How long the host takes to launch the call that is being timed, with what runs before it.
        self.launch_us = 0.0

    @classmethod
    def available(cls) -> bool:
        raise NotImplementedError

    @classmethod
    def describe(cls) -> dict[str, Any]:
        """Facts about this host's devices: `chip`, `driver`, `libraries`, `memory_bytes`, `cache_bytes` and `devices`.

        `devices` has a name for each visible device, which is the same for every process on the host.
        """
        raise NotImplementedError

    def join(self, indices: list[int]) -> None:
        """Prepares to be one rank of a group. `indices` are the group's devices on this host."""

    def place(self, tensor: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
        if spec.format == NZ:
            raise NotImplementedError(f"{NZ} exists only on Ascend")
        return self.move(tensor)

    def move(self, tensor: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def cache_bytes(self) -> int:
        raise NotImplementedError

    def evict_cache(self) -> None:
        """Reads a buffer of twice the last-level cache's size. Writing would leave the timed call dirty lines."""
        if self._eviction is None:
            self._eviction = self.move(torch.ones(self.cache_bytes() // 2))
        self._eviction.sum()

    def time(self, call: Step, count: int, before: Step | None) -> list[float]:
        """`count` samples in microseconds. `before` runs ahead of each call, untimed."""
        raise NotImplementedError

    def captured(self, call: Step) -> Step:
        """A replay of the call as a graph. It returns the tensors that the call returned while it was captured."""
        raise NotImplementedError(f"a {self.kind} device has no graphs")

    def synchronize(self) -> None:
        raise NotImplementedError

    def release(self) -> None:
        """Gives back the memory that the allocator has kept for reuse."""


class EventTimedDevice(Device):
    """A device with a stream, timed by events on it."""

    timing = "event"
    module: Any
    # The name of the graph's class in `module`.
    graph_class: ClassVar[str]

    def hold_stream(self, count: int) -> None:
        """Keeps the stream busy while the host queues `count` calls, so that samples hold no launch gaps."""
        self.occupy(count * min(_LONGEST_HOLD_US, _SHORTEST_HOLD_US + 2 * self.launch_us))

    def occupy(self, microseconds: float) -> None:
        """Queues work that takes the device at least so long, and the host much less."""
        raise NotImplementedError

    def time(self, call: Step, count: int, before: Step | None) -> list[float]:
        samples = []
        # Twenty calls at a time, because a full launch queue would block the host until the stream had caught up.
        for done in range(0, count, 20):
            events = [[self.module.Event(enable_timing=True) for _ in range(2)] for _ in range(min(20, count - done))]
            self.hold_stream(len(events))
            for start, end in events:
                if before:
                    before()
                start.record()
                call()
                end.record()
            self.synchronize()
            samples += [start.elapsed_time(end) * 1000 for start, end in events]
        return samples

    def captured(self, call: Step) -> Step:
        graph, stream = getattr(self.module, self.graph_class)(), self.module.Stream()
        # Libraries allocate their workspace for a stream at its first call, which a capture does not allow.
        self.synchronize()
        with self.module.stream(stream):
            call()
        self.synchronize()
        with self.module.graph(graph, stream=stream):
            outputs = call()
        return lambda: (graph.replay(), outputs)[1]

    def synchronize(self) -> None:
        self.module.synchronize()

    def release(self) -> None:
        self.module.empty_cache()

    def cache_bytes(self) -> int:
        return int(self.module.get_device_properties(self.index).L2_cache_size)
