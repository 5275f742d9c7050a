"""Functions of one tensor, element by element."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from opledger.collectors.operators import (
    Call,
    Case,
    Expected,
    Maker,
    Operator,
    Picker,
    Reference,
    Tensor,
    TensorSpec,
    expect,
    slots,
    torch,
    torch_npu,
)
from opledger.collectors.operators.tokens import TokenAxes
from opledger.core.tensors import FLOATS


class Unary(Operator):
    dtypes: tuple[str, ...] = FLOATS

    def function(self) -> Callable[[Tensor], Tensor]:
        raise NotImplementedError

    def formula(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        (x,) = slots(case, "x")
        expect(x, "x", None, *self.dtypes)
        return [x]

    def token_axes(self, case: Case) -> TokenAxes:
        return {0: 0}

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        function, x = self.function(), tensors[0]
        return lambda: function(x)

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        return [Expected(self.formula(pick.rows(tensors[0])), pick.rows)]


class Exp(Unary):
    kernel_type = "Exp"
    serves = ("aten.exp.default",)
    ascend = Reference("torch.exp", ("aclnnExp",))

    def function(self) -> Callable[[Tensor], Tensor]:
        return torch.exp

    def formula(self, x: Tensor) -> Tensor:
        return torch.pow(math.e, x)


class Sigmoid(Unary):
    kernel_type = "Sigmoid"
    ascend = Reference("torch.sigmoid", ("aclnnSigmoid",))

    def function(self) -> Callable[[Tensor], Tensor]:
        return torch.sigmoid

    def formula(self, x: Tensor) -> Tensor:
        return (1 + (-x).exp()).reciprocal()


class Swish(Unary):
    """SiLU, under the name of its Ascend kernel."""

    kernel_type = "Swish"
    serves = ("aten.silu.default", "tensor_cast.silu.default")
    ascend = Reference("torch.nn.functional.silu", ("aclnnSilu",))

    def function(self) -> Callable[[Tensor], Tensor]:
        return torch.nn.functional.silu

    def formula(self, x: Tensor) -> Tensor:
        return x / (1 + (-x).exp())


class Tanh(Unary):
    kernel_type = "Tanh"
    serves = ("aten.tanh.default",)
    ascend = Reference("torch.tanh", ("aclnnTanh",))

    def function(self) -> Callable[[Tensor], Tensor]:
        return torch.tanh

    def formula(self, x: Tensor) -> Tensor:
        return x.sinh() / x.cosh()


class Cos(Unary):
    """With Sin, it makes the RoPE tables of a multi-token prediction layer."""

    kernel_type = "Cos"
    serves = ("aten.cos.default",)
    ascend = Reference("torch.cos", ("aclnnCos",))

    def function(self) -> Callable[[Tensor], Tensor]:
        return torch.cos

    def formula(self, x: Tensor) -> Tensor:
        return (x * 1j).exp().real


class Sin(Unary):
    """The other half of those tables."""

    kernel_type = "Sin"
    serves = ("aten.sin.default",)
    ascend = Reference("torch.sin", ("aclnnSin",))

    def function(self) -> Callable[[Tensor], Tensor]:
        return torch.sin

    def formula(self, x: Tensor) -> Tensor:
        return (x * 1j).exp().imag


class Gelu(Unary):
    """The tanh approximation, which Gemma uses. The simulator asks for the exact function with the same query."""

    kernel_type = "Gelu"
    serves = ("tensor_cast.gelu.default",)
    ascend = Reference("torch.nn.functional.gelu", ("aclnnGelu", "aclnnGeluV2"))

    def function(self) -> Callable[[Tensor], Tensor]:
        return functools.partial(torch.nn.functional.gelu, approximate="tanh")

    def formula(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))


class GeluV2(Unary):
    """The exact function, which is `aten.gelu`'s default. The simulator asks for the tanh form with the same query."""

    kernel_type = "GeluV2"
    serves = ("aten.gelu.default",)
    ascend = Reference("torch_npu.npu_gelu", ("aclnnGeluV2",))

    def function(self) -> Callable[[Tensor], Tensor]:
        return torch.nn.functional.gelu

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        # On an NPU, torch's own gelu may ignore `approximate` and launch Gelu.
        return lambda: torch_npu.npu_gelu(tensors[0], approximate="none")

    def formula(self, x: Tensor) -> Tensor:
        return x * torch.erfc(-x / math.sqrt(2)) / 2


class Pow(Unary):
    """The square, as in a norm that the simulator has not fused. A row does not record the exponent."""

    kernel_type = "Pow"
    serves = ("aten.pow.Tensor_Scalar",)
    ascend = Reference("torch.pow", ("aclnnPowTensorScalar",))

    def function(self) -> Callable[[Tensor], Tensor]:
        return functools.partial(torch.pow, exponent=2)

    def formula(self, x: Tensor) -> Tensor:
        return x * x


class Rsqrt(Unary):
    kernel_type = "Rsqrt"
    serves = ("aten.rsqrt.default",)
    ascend = Reference("torch.rsqrt", ("aclnnRsqrt",))

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        return [make.uniform(case.inputs[0], 0.25, 16)]

    def function(self) -> Callable[[Tensor], Tensor]:
        return torch.rsqrt

    def formula(self, x: Tensor) -> Tensor:
        return x.sqrt().reciprocal()


class Neg(Unary):
    kernel_type = "Neg"
    serves = ("aten.neg.default",)
    ascend = Reference("torch.neg", ("aclnnNeg",))

    def token_axes(self, case: Case) -> TokenAxes:
        return {}

    def function(self) -> Callable[[Tensor], Tensor]:
        return torch.neg

    def formula(self, x: Tensor) -> Tensor:
        return x * -1


class BitwiseNot(Unary):
    kernel_type = "BitwiseNot"
    serves = ("aten.bitwise_not.default",)
    ascend = Reference("torch.bitwise_not", ("aclnnBitwiseNot",))
    dtypes = ("bool",)

    def token_axes(self, case: Case) -> TokenAxes:
        return {}

    def function(self) -> Callable[[Tensor], Tensor]:
        return torch.bitwise_not

    def formula(self, x: Tensor) -> Tensor:
        return x * -1 + 1
