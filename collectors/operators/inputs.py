"""Seeded input tensors."""

import math
from collections.abc import Callable
from typing import Any

from opledger.collectors.operators.lazy import Tensor, torch
from opledger.core.tensors import DTYPES, TensorSpec

# Larger tensors repeat this many random values. It is prime, so the rows of a tensor still differ.
_FRESH_VALUES = 1_048_573


def torch_dtype(name: str) -> Any:
    return getattr(torch, DTYPES[name].torch_name)


class Maker:
    """Builds a case's inputs on its device, at their logical shapes. The same seed gives the same values anywhere."""

    def __init__(self, seed: int, place: Callable[[Tensor, TensorSpec], Tensor]) -> None:
        self.generator = torch.Generator().manual_seed(seed)
        self._place = place

    def like(self, spec: TensorSpec) -> Any:
        """Activations for a float slot, quantised values for an integer one, and None for an absent one."""
        if spec.absent:
            return None
        if spec.dtype == "bool":
            return self.integers(spec, 0, 2)
        return self.normal(spec) if torch_dtype(spec.dtype).is_floating_point else self.integers(spec, -127, 128)

    def normal(self, spec: TensorSpec, mean: float = 0.0, std: float = 1.0) -> Tensor:
        return self._filled(spec, lambda count: torch.randn(count, generator=self.generator) * std + mean)

    def uniform(self, spec: TensorSpec, low: float, high: float) -> Tensor:
        return self._filled(spec, lambda count: torch.rand(count, generator=self.generator) * (high - low) + low)

    def integers(self, spec: TensorSpec, low: int, high: int) -> Tensor:
        """Uniform over low <= value < high."""
        return self._filled(spec, lambda count: torch.randint(low, high, (count,), generator=self.generator))

    def distinct(self, spec: TensorSpec, below: int) -> Tensor:
        """Different integers from the whole of 0 <= value < below, in random order."""
        return self.values(spec, torch.randperm(below, generator=self.generator)[: spec.numel])

    def values(self, spec: TensorSpec, values: Any) -> Tensor:
        """The given values, in the slot's shape, dtype and format."""
        return self._place(torch.as_tensor(values).to(torch_dtype(spec.dtype)).reshape(spec.logical_shape), spec)

    def _filled(self, spec: TensorSpec, draw: Callable[[int], Tensor]) -> Tensor:
        fresh = draw(min(spec.numel or 1, _FRESH_VALUES)).to(torch_dtype(spec.dtype))
        return self.values(spec, fresh.repeat(math.ceil(spec.numel / len(fresh)))[: spec.numel])
