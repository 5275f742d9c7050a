"""Making one collective ready to time, with every element of its result checked."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from opledger.collectors.devices.base import Device, Step
from opledger.collectors.operators import torch_dtype
from opledger.collectors.worker.trial import WrongResult
from opledger.core.collective import Collective

# Buffers repeat a pattern. Its length is prime, so a chunk that lands in the wrong place does not match.
_PERIOD = 1009
# At most this many ranks add to one element, so sums stay exact in int8 and bf16 at any group size.
_CONTRIBUTORS = 16


def pattern(rank: int, size: int, summed: bool) -> torch.Tensor:
    """The values that `rank`, of `size` ranks, repeats through its buffer. `summed` keeps them small enough to add."""
    generator = torch.Generator().manual_seed(rank)
    if not summed:
        return torch.randint(-100, 101, (_PERIOD,), generator=generator)
    contributes = (torch.arange(_PERIOD) + rank) % math.ceil(size / _CONTRIBUTORS) == 0
    return torch.randint(-7, 8, (_PERIOD,), generator=generator) * contributes


def checked_collective(
    collective: Collective, device: Device, rank: int, communicator: Any = None
) -> tuple[Step, Step | None, Callable[[], None]]:
    """The call, what must run before each repetition of it, and the check of its result.

    It goes through an engine's `communicator` if one is given, and otherwise through torch.distributed.
    """
    op, size, dtype = collective.op, collective.num_devices, torch_dtype(collective.dtype)
    chunk = collective.count // size if op == "all_to_all" else collective.count
    summed = op in ("all_reduce", "reduce_scatter")

    def span(values: torch.Tensor, start: int, count: int) -> torch.Tensor:
        return values.to(dtype).roll(-(start % _PERIOD)).repeat(math.ceil(count / _PERIOD))[:count]

    scatters = op in ("reduce_scatter", "all_to_all")
    sent = device.move(span(pattern(rank, size, summed), 0, chunk * size if scatters else chunk))
    received = device.move(torch.zeros(chunk if summed else chunk * size, dtype=dtype))
    patterns = [pattern(peer, size, summed) for peer in range(size)]

    def check() -> None:
        expected = [torch.stack(patterns).sum(0)] if summed else patterns
        for source, (values, part) in enumerate(zip(expected, received.split(chunk), strict=True)):
            if wrong := int((part.cpu() != span(values, rank * chunk if scatters else 0, chunk)).sum()):
                raise WrongResult(f"{wrong} of {chunk} elements{'' if summed else f' from rank {source}'} are wrong")

    if communicator:
        source, method = received if op == "all_reduce" else sent, getattr(communicator, op)
        arguments = (source,) if op == "all_reduce" else (source, 0)

        def through_engine() -> None:
            nonlocal received
            received = method(*arguments)

        return through_engine, (lambda: source.copy_(sent)) if op == "all_reduce" else None, check
    if op == "all_reduce":
        # It works in place: without a fresh copy each time, the values would grow until they overflow.
        return lambda: dist.all_reduce(received), lambda: received.copy_(sent), check
    # torch 2.13 renamed two of these.
    names = {
        "all_gather": ("all_gather_single", "all_gather_into_tensor"),
        "reduce_scatter": ("reduce_scatter_single", "reduce_scatter_tensor"),
        "all_to_all": ("all_to_all_single",),
    }[op]
    function = next(getattr(dist, name) for name in names if hasattr(dist, name))
    # The table is of alltoallv, which torch_npu calls only if it is given the sizes of the parts.
    splits = [[chunk] * size] * 2 if op == "all_to_all" else []
    return lambda: function(received, sent, *splits), None, check
