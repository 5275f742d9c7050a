"""Fractions as people write them."""

import math
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

# What `off` stands for: a limit that nothing reaches, and that JSON can hold.
OFF = 1000.0


def fraction(value: Any) -> float:
    """Reads `0.25` or `25%`. A number above 1 is refused, because it is mostly a percentage without its sign."""
    text = str(value).strip()
    try:
        number = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        number = math.nan
    if not 0 <= number <= 1:
        raise ValueError(f"{text!r} is not a fraction from 0 to 1; write it like 0.25 or 25%")
    return number


def limit(value: Any) -> float:
    """Reads a fraction that a check allows, or `off`."""
    try:
        return OFF if str(value).strip().lower() == "off" else fraction(value)
    except ValueError as error:
        raise ValueError(f"{error}, or `off` for no limit") from None


Fraction = Annotated[float, BeforeValidator(fraction)]
PositiveFraction = Annotated[Fraction, Field(gt=0)]
Limit = Annotated[float, BeforeValidator(limit)]
