"""Reaching vllm-ascend's kernels. A missing one skips its cases: no stand-in is ever timed under its name."""

import importlib
import importlib.util
import os
from pathlib import Path
from typing import Any

from opledger.collectors.operators.lazy import torch


def expose_custom_operators() -> None:
    """Puts vllm-ascend's kernels on CANN's search path, as its platform does when it serves.

    Call it before torch is imported, which loads torch_npu, and with it CANN, which reads the path once.
    """
    package = importlib.util.find_spec("vllm_ascend")
    folders = (package and package.submodule_search_locations) or ()
    vendors = [str(path) for each in folders for path in sorted(Path(each).glob("_cann_ops_custom/vendors/*"))]
    if vendors := [each for each in vendors if Path(each).is_dir()]:
        paths = dict.fromkeys([*vendors, *os.environ.get("ASCEND_CUSTOM_OPP_PATH", "").split(":")])
        os.environ["ASCEND_CUSTOM_OPP_PATH"] = ":".join(filter(None, paths))


def has_custom_operator(name: str) -> bool:
    """Whether this release has `torch.ops._C_ascend.<name>`, which vllm-ascend registers on request."""
    if not _module("utils").enable_custom_op():
        raise NotImplementedError("vllm-ascend's custom operators do not load; it may have been built without them")
    return hasattr(torch.ops._C_ascend, name)


def custom_operator(name: str) -> Any:
    if not has_custom_operator(name):
        raise NotImplementedError(f"this release of vllm-ascend has no {name}")
    return getattr(torch.ops._C_ascend, name)


def triton_module(name: str) -> Any:
    _module("ops.triton.triton_utils").init_device_properties_triton()
    return _module(f"ops.triton.{name}")


def bound(operator: Any, needed: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    """The keywords for this release's form of an operator: all `needed`, and those of `later` that it takes."""
    schema = operator.default._schema
    names = {argument.name for argument in schema.arguments}
    if lacking := sorted(needed.keys() - names):
        raise NotImplementedError(f"this release of vllm-ascend has {schema.name} without the argument {lacking[0]}")
    return needed | {name: value for name, value in later.items() if name in names}


def _module(name: str) -> Any:
    try:
        return importlib.import_module(f"vllm_ascend.{name}")
    except ImportError as error:
        raise NotImplementedError(f"this kernel comes with vllm-ascend, which does not import: {error}") from error
