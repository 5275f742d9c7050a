"""Modules that are imported when first used, so that planning reads declarations without loading torch."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Any


class _LazyModule(ModuleType):
    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        value = getattr(importlib.import_module(self.__name__), attribute)
        # Later look-ups, such as those inside a timed call, no longer come through here.
        setattr(self, attribute, value)
        return value


def lazy_import(name: str) -> Any:
    return _LazyModule(name)


if TYPE_CHECKING:
    import torch
    from torch import Tensor
else:
    torch = lazy_import("torch")
    Tensor = Any

torch_npu = lazy_import("torch_npu")

__all__ = ["Tensor", "lazy_import", "torch", "torch_npu"]
