"""Lengths of time as people write them."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_LONGEST_DAYS = 36500
_NUMBER = r"\d+(?:\.\d+)?"
_PART = rf"({_NUMBER})\s*(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?)\s*"


def seconds(value: Any) -> float:
    """Reads `90`, `90s`, `30m`, `1h30m` or `7d`."""
    text = str(value).strip().lower()
    text += "s" * bool(re.fullmatch(_NUMBER, text))
    total = sum(float(count) * _SECONDS[unit[0]] for count, unit in re.findall(_PART, text[:100]))
    if len(text) > 100 or not re.fullmatch(f"(?:{_PART})+", text, re.ASCII) or total <= 0:
        raise ValueError(f"{value!r} is not a length of time; write it like 90s, 30m or 2h")
    if total > _LONGEST_DAYS * _SECONDS["d"]:
        raise ValueError(f"{value!r} is too long; the limit is {_LONGEST_DAYS}d")
    return total


def age(value: Any) -> float:
    """Reads a time that is usually days or months long, where `6M` is more likely months than minutes."""
    return _unless_months(value, "M")


def retention(value: Any) -> float:
    """Reads how long data is kept. Its unit is required, because days taken for seconds would delete the data."""
    if re.fullmatch(_NUMBER, str(value).strip()):
        raise ValueError(f"{value} needs a unit; write it like {value}d for days")
    return _unless_months(value, "[Mm]")


def _unless_months(value: Any, unit: str) -> float:
    if re.fullmatch(rf"{_NUMBER}\s*{unit}", str(value).strip()):
        raise ValueError(f"{value!r} could mean months or minutes; write it like 180d or 6min")
    return seconds(value)


Duration = Annotated[float, BeforeValidator(seconds)]
Age = Annotated[float, BeforeValidator(age)]
Retention = Annotated[float, BeforeValidator(retention)]
