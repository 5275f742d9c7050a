"""Lengths of time as people write them."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def seconds(value: Any) -> float:
    """Reads `90`, `90s`, `30m`, `1h30m` or `7d`."""
    text = re.sub(r"(?<=[smhd])(ec|in|r|our|ay|econd|inute)s?|\s", "", str(value).lower())
    text += "s" * bool(re.fullmatch(r"[\d.]+", text))
    number = r"(\d+(?:\.\d+)?)([smhd])"
    total = sum(float(count) * _SECONDS[unit] for count, unit in re.findall(number, text))
    if not re.fullmatch(f"({number})+", text) or total <= 0:
        raise ValueError(f"{value!r} is not a length of time; write it like 90s, 30m or 2h")
    return total


Duration = Annotated[float, BeforeValidator(seconds)]
