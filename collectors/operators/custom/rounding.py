"""The vector unit's rounding modes, in float64."""

from opledger.collectors.operators.inputs import torch_dtype
from opledger.collectors.operators.lazy import Tensor, torch


def spacing(values: Tensor, dtype: str) -> Tensor:
    """The distance between the two numbers of a float type that enclose each value."""
    limits = torch.finfo(torch_dtype(dtype))
    _, exponents = torch.frexp(values.abs().clamp(min=limits.smallest_normal))
    return torch.ldexp(torch.full_like(values, limits.eps), exponents - 1)


def rounded(values: Tensor, mode: str) -> Tensor:
    """To whole numbers."""
    if mode == "round":
        return values.sign() * (values.abs() + 0.5).floor()
    if mode == "odd":
        return torch.where((values == values.floor()) | (values.floor() % 2 == 1), values.floor(), values.ceil())
    return {"floor": torch.floor, "ceil": torch.ceil, "trunc": torch.trunc}.get(mode, torch.round)(values)
