"""Saying in one line what went wrong in a declaration's code."""

import sys
import traceback
from pathlib import Path

from opledger.core.errors import OpledgerError


def explained(error: BaseException, module: str) -> str:
    """Names the innermost line in the package of `module`, if that is a user's: they never see the traceback."""
    text = (str(error).strip().splitlines() or [""])[0][:500]
    if text and isinstance(error, OpledgerError | NotImplementedError):
        return text
    package = module.partition(".")[0]
    places = [
        f" ({Path(frame.f_code.co_filename).name}, line {line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if package != "opledger" and frame.f_globals.get("__name__", "").partition(".")[0] == package
    ]
    interpreter = f" in {sys.executable}" if isinstance(error, ModuleNotFoundError) else ""
    return f"{type(error).__name__}{f': {text}' if text else ''}{interpreter}{''.join(places[-1:])}"
