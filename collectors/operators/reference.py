"""Comparing a kernel's output with a float64 reference, on a sample of it when it is large."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from opledger.collectors.operators.lazy import Tensor, torch

# A few roundings of each float type. Integer and boolean outputs are exact unless a reference says otherwise.
_TOLERANCES = {"torch.bfloat16": 2**-5, "torch.float16": 2**-8, "torch.float32": 2**-13, "torch.float64": 2**-40}


class WrongResult(Exception):
    """A kernel's output differs from the reference."""


def exact(tensor: Tensor) -> Tensor:
    """A float64 copy on the host."""
    return tensor.detach().cpu().to(torch.float64, copy=True)


@dataclass(frozen=True)
class Expected:
    """`values` is what `where(output)` should hold.

    An element passes within `atol + rtol * (|expected| + the root mean square of all expected)`. The last term
    allows for sums that cancel. `rtol` defaults by the output's dtype. `regions` names ranges of the flattened
    `values`, so that a failure can say which part is wrong.
    """

    values: Tensor
    where: Callable[[Tensor], Tensor] = exact
    rtol: float | None = None
    atol: float = 0.0
    regions: Mapping[str, range] = field(default_factory=dict)


class Picker:
    """Chooses which parts of large tensors to check. Within a case, the same question gets the same answer."""

    def __init__(self, seed: int, tiled: Collection[Tensor] = ()) -> None:
        """`tiled` are the tensors in FRACTAL_NZ, from which not every Ascend chip can gather."""
        self._seed, self._tiled = seed, {tensor.untyped_storage().data_ptr() for tensor in tiled}

    def indices(self, size: int, limit: int = 32) -> Tensor:
        """Up to `limit` ascending indices below `size`. The first and last are among them: kernels fail at edges."""
        if size <= limit:
            return torch.arange(size)
        inner = torch.randint(size, (limit - 2,), generator=torch.Generator().manual_seed(self._seed))
        return torch.as_tensor(sorted({0, size - 1, *inner.tolist()}))

    def along(self, tensor: Tensor, axis: int, limit: int = 32) -> Tensor:
        """A sample along one axis, still on the tensor's device."""
        source = tensor.cpu() if self._tiled and tensor.untyped_storage().data_ptr() in self._tiled else tensor
        return source.index_select(axis, self.indices(tensor.shape[axis], limit).to(source.device)).to(tensor.device)

    def rows(self, tensor: Tensor) -> Tensor:
        """Sampled rows of the tensor seen as (rows, last axis), in float64 on the host."""
        return exact(self.along(tensor.reshape(-1, tensor.shape[-1]), 0, 64))


def mismatch(outputs: Any, expected: Sequence[Expected | Tensor | None] | Expected | Tensor) -> str | None:
    """What is wrong with a call's outputs, or None when they are right."""
    outputs = outputs if isinstance(outputs, tuple | list) else [outputs]
    expected = expected if isinstance(expected, Sequence) else [expected]
    if all(item is None for item in expected):
        return "the reference checks no output"
    if len(outputs) < len(expected):
        return f"the call returned {len(outputs)} outputs, and the reference has {len(expected)}"
    for index, (output, item) in enumerate(zip(outputs, expected, strict=False)):
        if item is not None and (fault := _fault(output, item if isinstance(item, Expected) else Expected(item))):
            return f"output {index} {fault}"
    return None


def _fault(output: Tensor, expected: Expected) -> str | None:
    if not isinstance(output, torch.Tensor):
        return f"is {type(output).__name__}, not a tensor; the call must return its outputs"
    if output.is_floating_point() and not bool(torch.isfinite(output).all()):
        return "holds NaN or infinity" + _regions(expected, ~torch.isfinite(expected.where(output)))
    seen, wanted = exact(expected.where(output)), exact(expected.values)
    if seen.shape != wanted.shape:
        return f"has shape {list(seen.shape)} where checked, and the reference has {list(wanted.shape)}"
    rtol = _TOLERANCES.get(str(output.dtype), 0.0) if expected.rtol is None else expected.rtol
    allowed = expected.atol + rtol * (wanted.abs() + wanted.square().mean().sqrt())
    differs = ~((seen - wanted).abs() <= allowed)
    wrong = differs.nonzero()
    if not len(wrong):
        return None
    first, last = wrong[0].tolist(), wrong[-1].tolist()
    return (
        f"differs from the reference in {len(wrong)} of {seen.numel()} checked elements, from {first} to {last}"
        f"{_regions(expected, differs)}: {float(seen[tuple(first)]):.6g} where {float(wanted[tuple(first)]):.6g} "
        f"was expected{'' if seen.any() else '; it is all zeros'}"
    )


def _regions(expected: Expected, wrong: Tensor) -> str:
    hit = [name for name, span in expected.regions.items() if wrong.flatten()[span.start : span.stop].any()]
    return f", in {', '.join(hit[:4])}{f' and {len(hit) - 4} more regions' if hit[4:] else ''}" if hit else ""
