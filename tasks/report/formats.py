"""How the page writes its figures and its anchors."""

import re
from datetime import datetime, timedelta
from urllib.parse import quote


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def number(value: float) -> str:
    """Integers and values from 100 up without decimals, and others to three significant digits."""
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 100 else f"{value:.3g}"


def time(us: float) -> str:
    scale, unit = next(pair for pair in ((1e6, "s"), (1e3, "ms"), (1, "µs")) if abs(us) >= pair[0] or pair[0] == 1)
    return f"{number(us / scale)} {unit}"


def percent(fraction: float, sign: str = "") -> str:
    return f"{round(fraction, 3) or 0:{sign},.{0 if abs(fraction) >= 1 else 1}%}"


def signed(fraction: float) -> str:
    return percent(fraction, "+" if round(fraction, 3) else "")


def change(ratio: float) -> str:
    """A ratio of times, such as `+25.0% slower`."""
    if not round(ratio - 1, 3):
        return "unchanged"
    return f"{signed(ratio - 1)} {'slower' if ratio > 1 else 'faster'}"


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def date(when: datetime) -> str:
    return f"{when:%Y-%m-%d %H:%M}"


def typeset(message: str) -> str:
    """A message for the terminal, with the page's signs for its units and arrows."""
    return re.sub(r"(?<=\d) us\b", " µs", message).replace(" -> ", " → ")


def anchor(*names: object) -> str:
    """An element's id, which is safe in a link whatever the names hold."""
    return "/".join(quote(str(name), errors="replace") for name in names)


def natural(text: str) -> list[tuple[int, str]]:
    """A sort key that puts `Kernel2` before `Kernel10`."""
    return [(int(digits or -1), word.lower()) for digits, word in re.findall(r"([0-9]{1,18})|([^0-9]+)", text)]


FILTERS = {each.__name__: each for each in (counted, number, time, percent, signed, change, duration, date, typeset)}
