"""Finding declarations: the built-in ones and those in users' plugins."""

import importlib
import pkgutil
import runpy
from collections.abc import Iterable, Sequence

from opledger.collectors.operators import builtin
from opledger.collectors.operators.declaration import Operator
from opledger.core.collective import is_collective
from opledger.core.errors import InputError
from opledger.core.stack import is_safe_name

Catalogue = dict[str, Operator]


def load_catalogue(plugins: Sequence[str] = ()) -> Catalogue:
    """A plugin is the path of a `.py` file or the name of a module. Its declarations replace built-in ones."""
    catalogue: Catalogue = {}
    for module in pkgutil.iter_modules(builtin.__path__, f"{builtin.__name__}."):
        catalogue |= _declared(vars(importlib.import_module(module.name)).values())
    for plugin in plugins:
        catalogue |= _load_plugin(plugin)
    return catalogue


def _load_plugin(plugin: str) -> Catalogue:
    try:
        names = runpy.run_path(plugin) if plugin.endswith(".py") else vars(importlib.import_module(plugin))
    except Exception as error:  # A user's code can raise anything, and they should read it without our traceback.
        raise InputError(f"plugin {plugin} cannot be loaded: {type(error).__name__}: {error}") from error
    declared = _declared(names.values())
    if not declared:
        raise InputError(f"plugin {plugin} declares nothing; subclass Operator and set kernel_type")
    for kernel_type in declared:
        if not is_safe_name(kernel_type) or is_collective(kernel_type):
            raise InputError(f"plugin {plugin}: {kernel_type!r} cannot name a table; use letters, digits and _")
    return declared


def _declared(values: Iterable[object]) -> Catalogue:
    classes = (value for value in values if isinstance(value, type) and issubclass(value, Operator))
    return {cls.kernel_type: cls() for cls in classes if "kernel_type" in vars(cls)}
