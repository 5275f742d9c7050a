"""Seeded input tensors."""

from collections.abc import Callable, Hashable
from typing import Any

from opledger.collectors.operators.lazy import Tensor, torch
from opledger.core.tensors import DTYPES, TensorSpec

# Larger tensors repeat this many random values. It is prime, so the rows of a tensor still differ.
_FRESH_VALUES = 1_048_573


def torch_dtype(name: str) -> Any:
    return getattr(torch, DTYPES[name].torch_name)


class Weights:
    """The read-only inputs of the last case, kept for the next ones of a sweep.

    A case that needs another first drops those that it has not used, so no more memory is held than one case takes.
    """

    def __init__(self) -> None:
        self._kernel_type = ""
        self._kept: dict[Hashable, Tensor] = {}
        self._used: dict[Hashable, Tensor] = {}

    def begin(self, kernel_type: str) -> None:
        """Announces the next case."""
        self._kept, self._used = self._used if kernel_type == self._kernel_type else {}, {}
        self._kernel_type = kernel_type

    def clear(self) -> None:
        self.begin("")

    def get(self, key: Hashable, build: Callable[[], Tensor]) -> Tensor:
        if key not in self._kept:
            self._kept.clear()
        self._used[key] = self._kept.pop(key) if self._kept else build()
        return self._used[key]


class Maker:
    """Builds a case's inputs on its device, at their logical shapes. The same seed gives the same values anywhere."""

    def __init__(
        self, seed: int, place: Callable[[Tensor, TensorSpec], Tensor], weights: Weights | None = None
    ) -> None:
        self.generator = torch.Generator().manual_seed(seed)
        self._place, self._weights, self._weights_made = place, weights or Weights(), 0

    def weight(self, spec: TensorSpec, std: float = 1.0) -> Tensor:
        """Normal or quantised values that nothing may write to, because the cases of a sweep share the tensor."""
        self._weights_made += 1
        maker, floating = Maker(self._weights_made, self._place), torch_dtype(spec.dtype).is_floating_point
        key = self._weights_made, spec, std
        return self._weights.get(key, lambda: maker.normal(spec, std=std) if floating else maker.like(spec))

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
        if spec.numel <= len(fresh):
            return self.values(spec, fresh[: spec.numel])
        # Repeating them on the device spares the host from building and sending the whole tensor. The tensor is made in
        # its own shape, because torch_npu takes a format's tiles from the storage's shape and not from a view's.
        fresh = self._place(fresh, TensorSpec((len(fresh),), spec.dtype))
        whole = fresh.new_empty(spec.logical_shape)
        for part in whole.view(-1).split(len(fresh)):
            part.copy_(fresh[: len(part)])
        return self._place(whole, spec)
