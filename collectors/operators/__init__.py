"""The operator catalogue, and what a declaration of your own needs. See docs/custom-kernels.md."""

from opledger.collectors.operators.declaration import (
    Call,
    DryRun,
    Operator,
    Reference,
    expect,
    integer_attributes,
    requested,
    require,
    slots,
)
from opledger.collectors.operators.inputs import Maker, torch_dtype
from opledger.collectors.operators.lazy import Tensor, lazy_import, torch, torch_npu
from opledger.collectors.operators.reference import Expected, Picker, exact
from opledger.core.case import Case
from opledger.core.tensors import TensorSpec

__all__ = [
    "Call",
    "Case",
    "DryRun",
    "Expected",
    "Maker",
    "Operator",
    "Picker",
    "Reference",
    "Tensor",
    "TensorSpec",
    "exact",
    "expect",
    "integer_attributes",
    "lazy_import",
    "requested",
    "require",
    "slots",
    "torch",
    "torch_dtype",
    "torch_npu",
]
