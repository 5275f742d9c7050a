"""The optional packages. A missing one skips the cases that need it, and no others."""

import importlib
import sys


def require_extra(module: str, package: str, version: str) -> None:
    try:
        importlib.import_module(module)
    except (ImportError, OSError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == module:
            remedy = f"`pip install {package}=={version}` there, or set the cluster's `python`"
            raise NotImplementedError(f"{package} is not installed in {sys.executable}; {remedy}") from error
        raise NotImplementedError(f"{package} does not import in {sys.executable}: {error}") from error
