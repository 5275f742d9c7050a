"""Paths as users type them."""

import difflib
import os
from contextlib import suppress
from pathlib import Path

from opledger.core.errors import InputError


def user_path(text: str | Path) -> Path:
    """The path with `~` expanded. The home of a user who does not exist stays text, where pathlib would raise."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def state_directory() -> Path:
    """Where this machine keeps what belongs to no store's directory."""
    return user_path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").absolute() / "opledger"


def near_miss(path: Path) -> str:
    """For a path that does not exist, advice that names the most similar one beside it. It is empty if none is."""
    with suppress(OSError):
        beside = {each.name.lower(): each.name for each in path.parent.iterdir() if each.name != path.name}
        for close in difflib.get_close_matches(path.name.lower(), beside, n=1, cutoff=0.8):
            return f"; did you mean {path.with_name(beside[close])}?"
    return ""


def unreadable(path: Path, error: OSError) -> InputError:
    advice = near_miss(path) if isinstance(error, FileNotFoundError) else ""
    return InputError(f"cannot read {path}: {error.strerror}{advice}")
