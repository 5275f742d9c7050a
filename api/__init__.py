"""opledger: measured kernel times for LLM performance simulators. docs/api.md describes the names here."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opledger.core.errors import InputError, OpledgerError
    from opledger.simulators.tensorcast.lookup.api import Answer, Database, Row
    from opledger.simulators.tensorcast.lookup.table import NotMeasured

__all__ = ["Answer", "Database", "InputError", "NotMeasured", "OpledgerError", "Row"]

_HOMES = {
    **dict.fromkeys(["InputError", "OpledgerError"], "core.errors"),
    **dict.fromkeys(["Answer", "Database", "Row"], "simulators.tensorcast.lookup.api"),
    "NotMeasured": "simulators.tensorcast.lookup.table",
}


def __getattr__(name: str) -> object:
    # Every command and the worker import this package, and neither may pay for pandas.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
