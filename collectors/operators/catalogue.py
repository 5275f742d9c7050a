"""Finding declarations: the built-in ones and those in users' plugins."""

import importlib
import importlib.util
import pkgutil
import runpy
import sys
import zlib
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from opledger.collectors.operators import builtin
from opledger.collectors.operators.declaration import Operator
from opledger.collectors.operators.faults import explained
from opledger.core.collective import is_collective
from opledger.core.errors import InputError
from opledger.core.stack import is_safe_name

Catalogue = dict[str, Operator]

_LAZY_ADVICE = "; planning loads it too, so reach packages that only the cluster has through lazy_import"


def load_catalogue(plugins: Sequence[str] = ()) -> Catalogue:
    """Every declaration, by kernel type.

    A plugin's declaration replaces a built-in one of the same name, and keeps its token axes unless it has its own.
    """
    built_in: Catalogue = {}
    for module in pkgutil.walk_packages(builtin.__path__, f"{builtin.__name__}."):
        built_in |= _declared(vars(importlib.import_module(module.name)).values())
    catalogue = dict(built_in)
    for plugin in plugins:
        for kernel_type, operator in load_plugin(plugin).items():
            authors = (cls for cls in type(operator).__mro__ if cls is not Operator and not _is_built_in(cls))
            if kernel_type in built_in and not any("token_axes" in vars(cls) for cls in authors):
                vars(operator)["token_axes"] = built_in[kernel_type].token_axes
            catalogue[kernel_type] = operator
    served_by_plugins(catalogue)  # Refuses two plugins' kernels that serve one operator.
    return catalogue


@cache
def served_by_built_ins() -> Mapping[str, str]:
    """The kernel type for each simulator operator that a built-in declaration serves. Plugins do not change it."""
    return _served(load_catalogue().values())


def served_by_plugins(catalogue: Catalogue) -> dict[str, str]:
    """The kernel type for each simulator operator that a plugin serves, which a built-in kernel may serve too."""
    return _served(operator for operator in catalogue.values() if not _is_built_in(type(operator)))


def _served(operators: Iterable[Operator]) -> dict[str, str]:
    servers: dict[str, str] = {}
    for operator in operators:
        for op in operator.serves:
            if servers.setdefault(op, operator.kernel_type) != operator.kernel_type:
                both = f"{servers[op]} and {operator.kernel_type}"
                raise InputError(f"{both} both serve {op}; leave it in `serves` of one")
    return servers


def _is_built_in(cls: type) -> bool:
    return cls.__module__.startswith(f"{builtin.__name__}.")


def load_plugin(plugin: str) -> Catalogue:
    """A plugin is the path of a `.py` file, the path of a package's `__init__.py`, or the name of a module."""
    path = Path(plugin)
    if plugin.endswith(".py") and not path.is_file():
        raise InputError(f"plugin {plugin} does not exist")
    module = path.parent.name if path.name == "__init__.py" else "opledger_plugin" if path.suffix == ".py" else plugin
    try:
        declared = _declared(_names(path, module).values())
    except (Exception, SystemExit) as error:  # A user's code can raise anything.
        advice = _LAZY_ADVICE if isinstance(error, ModuleNotFoundError) and plugin.endswith(".py") else ""
        raise InputError(f"plugin {plugin} cannot be loaded: {explained(error, module)}{advice}") from error
    if not declared:
        raise InputError(f"plugin {plugin} declares nothing; subclass Operator and set kernel_type")
    for kernel_type, operator in declared.items():
        if not isinstance(kernel_type, str) or not is_safe_name(kernel_type) or is_collective(kernel_type):
            raise InputError(f"plugin {plugin}: {kernel_type!r} cannot name a table; use letters, digits and _")
        if not isinstance(operator.serves, tuple | list) or not all(isinstance(op, str) for op in operator.serves):
            raise InputError(f'plugin {plugin}: {kernel_type}.serves must be a tuple, such as ("aten.relu.default",)')
        numbered = any("version" in vars(cls) for cls in type(operator).__mro__ if cls is not Operator)
        if not numbered and not module.startswith("opledger."):
            operator.version = _source_checksum(
                path if path.suffix == ".py" else Path(sys.modules[module].__file__ or "")
            )
    return declared


def _source_checksum(path: Path) -> int:
    """The version of a plugin that sets none, so that an edited kernel does not keep its old time."""
    files = sorted(path.parent.rglob("*.py")) if path.name == "__init__.py" else [path]
    return zlib.crc32(b"".join(file.read_bytes() for file in files))


def declarations_on_host(module: str, kernel_types: Sequence[str]) -> dict[str, type[Operator]]:
    """A plugin's classes. If it does not load here, its cases fail and no built-in namesake is timed instead."""
    try:
        declared = _declared(vars(importlib.import_module(module)).values())
        return {f"declared {name}": type(declared[name]) for name in kernel_types}
    except Exception as error:  # noqa: BLE001
        kind = NotImplementedError if isinstance(error, ModuleNotFoundError) else InputError
        fault = kind(f"its plugin does not load on the host: {explained(error, module)}")

    def inputs(*_: object) -> None:
        raise fault

    return {
        f"declared {name}": type(name, (Operator,), {"kernel_type": name, "inputs": inputs}) for name in kernel_types
    }


def _names(path: Path, module: str) -> Mapping[str, Any]:
    if path.name == "__init__.py":
        return vars(_package(path, module))
    return runpy.run_path(str(path), run_name=module) if path.suffix == ".py" else vars(importlib.import_module(module))


class _PackageLoader(SourceFileLoader):
    """Marks the packages that were loaded by path, which another of the same name may replace."""


def _package(path: Path, name: str) -> ModuleType:
    """Under its own name, so that its modules can import each other either way."""
    if not name.isidentifier():
        raise InputError(f"{name!r} cannot name a Python package; rename the folder")
    other = importlib.util.find_spec(name)
    if other and other.origin and not isinstance(other.loader, _PackageLoader) and Path(other.origin) != path:
        raise InputError(f"its folder would hide the installed module {name}; rename the folder")
    for loaded in [each for each in sys.modules if each.partition(".")[0] == name]:
        del sys.modules[loaded]
    loader = _PackageLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec
    sys.modules[name] = package = importlib.util.module_from_spec(spec)
    loader.exec_module(package)
    return package


def _declared(values: Iterable[object]) -> Catalogue:
    classes = (value for value in values if isinstance(value, type) and issubclass(value, Operator))
    return {cls.kernel_type: _instance(cls) for cls in classes if "kernel_type" in vars(cls)}


def _instance(cls: type[Operator]) -> Operator:
    """The declaration, without the `serves` of a built-in parent: borrowing a kernel's code claims none of its work."""
    operator = cls()
    nearest, *others = (parent for parent in cls.__mro__ if "serves" in vars(parent))
    if nearest is not cls and _is_built_in(nearest):
        vars(operator).setdefault("serves", next(vars(each)["serves"] for each in others if not _is_built_in(each)))
    return operator
