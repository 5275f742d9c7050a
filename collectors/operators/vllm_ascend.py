"""Reaching vllm-ascend's kernels. A missing one skips its cases: no stand-in is ever timed under its name."""

import importlib
from typing import Any

from opledger.collectors.operators.lazy import torch


def custom_operator(name: str) -> Any:
    """`torch.ops._C_ascend.<name>`, which vllm-ascend registers on request."""
    if not _module("utils").enable_custom_op():
        raise NotImplementedError("vllm-ascend's custom operators do not load; check ASCEND_CUSTOM_OPP_PATH")
    if not hasattr(torch.ops._C_ascend, name):
        raise NotImplementedError(f"this release of vllm-ascend has no {name}")
    return getattr(torch.ops._C_ascend, name)


def triton_module(name: str) -> Any:
    _module("ops.triton.triton_utils").init_device_properties_triton()
    return _module(f"ops.triton.{name}")


def with_argument(operator: Any, name: str) -> Any:
    """The operator, unless this release has an earlier form of it that lacks the argument `name`."""
    schema = operator.default._schema
    if all(argument.name != name for argument in schema.arguments):
        raise NotImplementedError(f"this release of vllm-ascend has {schema.name} without the argument {name}")
    return operator


def _module(name: str) -> Any:
    try:
        return importlib.import_module(f"vllm_ascend.{name}")
    except ImportError as error:
        raise NotImplementedError(f"this kernel comes with vllm-ascend, which does not import: {error}") from error
