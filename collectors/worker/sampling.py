"""Warming a call up and sampling it, in step with the job's other ranks."""

import gc
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

import torch

from opledger.collectors.devices.base import Device, Step
from opledger.collectors.worker.group import Group
from opledger.collectors.worker.markers import marker_shape
from opledger.core.statistics import without_waiting
from opledger.core.stopping import StoppingRule

# The most calls that a warm-up makes.
_WARM_UP_CALLS = 20
# A warm-up ends early after this long. A group of ranks gets ten times as long.
_WARM_UP_SECONDS = 0.005
# A call that takes longer than this needs no warm-up of its own.
_SLOW_CALL_US = 10_000


class Sampler:
    """Times one call. `reset` runs untimed before each repetition."""

    def __init__(self, device: Device, group: Group, call: Step, reset: Step | None) -> None:
        self._device, self._group, self._call = device, group, call
        steps = [reset] if reset else []
        # On a CPU there is no stream to keep ranks together, so an early rank would time its wait for the others.
        if group.size > 1 and device.kind == "cpu":
            steps.append(group.barrier)
        self._before: Step | None = (lambda: [step() for step in steps]) if steps else None

    def timed(self, rule: StoppingRule) -> list[list[float]]:
        """Each rank's samples. The stopping rule sees each call's least time, which is published."""
        samples: list[list[float]] = [[] for _ in range(self._group.size)]
        elapsed, start = 0.0, perf_counter()
        with _without_garbage_collection():
            # The call that was checked has warmed a slow kernel up, so the next one counts.
            if self._group.size == 1 and (first := self._device.time(self._call, 1, self._before))[0] > _SLOW_CALL_US:
                samples, elapsed = [first], perf_counter() - start
                # Nothing is known of its launch, except that it took no longer.
                self._device.launch_us = first[0]
            else:
                self._warm_up()
                start = perf_counter()
            while count := rule.more(without_waiting(samples), elapsed):
                own = self._device.time(self._call, count, self._before)
                batches = self._group.exchange((own, perf_counter() - start))
                for rank_samples, (batch, _) in zip(samples, batches, strict=True):
                    rank_samples.extend(batch)
                elapsed = max(seconds for _, seconds in batches)
        return samples

    def marked(self, serial: int, count: int) -> None:
        """Runs `count` calls between markers, for a profiler to time. Warm-up and flushes fall outside them."""
        opening, closing = (self._device.move(torch.ones(marker_shape(serial, edge))) for edge in (False, True))
        self._warm_up()
        for _ in range(count):
            if self._before:
                self._before()
            opening.neg()
            self._call()
            closing.neg()
        self._device.synchronize()

    def _warm_up(self) -> None:
        """Up to 20 calls, fewer when they are slow. It tells the device how long the host takes to launch one."""
        # Connections and protocols take longer to settle than caches do.
        allowed, start = _WARM_UP_SECONDS * (10 if self._group.size > 1 else 1), perf_counter()
        launches = []
        for _ in range(_WARM_UP_CALLS):
            launched = perf_counter()
            if self._before:
                self._before()
            self._call()
            launches.append(perf_counter() - launched)
            self._device.synchronize()
            if min(self._group.exchange(perf_counter() - start)) > allowed:
                break
        self._device.launch_us = 1e6 * min(launches)


def drawn(samples: Iterator[float], rule: StoppingRule) -> list[float]:
    """As many of an endless supply of samples as the rule asks for. The clock starts after the first."""
    taken = [next(samples)]
    start = perf_counter()
    while count := rule.more(taken, perf_counter() - start):
        taken += itertools.islice(samples, count)
    return taken


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
