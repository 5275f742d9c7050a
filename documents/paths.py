"""Paths as users type them."""

import os
from pathlib import Path


def user_path(text: str | Path) -> Path:
    """The path with `~` expanded. The home of a user who does not exist stays text, where pathlib would raise."""
    return Path(os.path.expanduser(text))  # noqa: PTH111
