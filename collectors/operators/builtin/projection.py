"""Attention's input projection together with the norms of its heads, which Frontier takes as one time."""

from collections.abc import Callable, Mapping, Sequence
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
    exact,
    expect,
    integer_attributes,
    require,
    slots,
    torch,
    torch_npu,
)
from opledger.collectors.operators.builtin.norm import EPSILON, rms_normalised
from opledger.collectors.operators.tokens import TokenAxes

_Step = Callable[[Tensor], Tensor]


class QkvProjectionNorm(Operator):
    """x; weight (N, K); the query's gamma; the key's. Gives the normalised query and key, and the value."""

    kernel_type = "QkvProjectionNorm"
    ascend = Reference("torch_npu.npu_rms_norm", ("aclnnMm", "aclnnRmsNorm"))

    def attributes(self, case: Case) -> Mapping[str, Any]:
        return integer_attributes(case, num_key_value_heads=None)

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        x, weight, query_gamma, key_gamma = slots(case, "x", "weight", "the query's gamma", "the key's gamma")
        expect(x, "x", (None, None), "bf16", "fp16")
        expect(weight, "the weight", (None, x.shape[1]), x.dtype)
        expect(query_gamma, "the query's gamma", (None,), x.dtype)
        expect(key_gamma, "the key's gamma", query_gamma.shape, x.dtype)
        (dim,), kv_heads = query_gamma.shape, case.attrs["num_key_value_heads"]
        heads = weight.shape[0] // dim - 2 * kv_heads
        require(weight.shape[0] % dim == 0 < kv_heads <= heads, "the weight must hold whole heads of all three parts")
        return [TensorSpec((x.shape[0], count, dim), x.dtype) for count in (heads, kv_heads, kv_heads)]

    def token_axes(self, case: Case) -> TokenAxes:
        return {0: 0}

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        x, weight, *gammas = case.inputs
        scales = (make.normal(gamma, mean=1, std=0.2) for gamma in gammas)
        return [make.normal(x), make.weight(weight, std=x.shape[1] ** -0.5), *scales]

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        return self._with(case, tensors, lambda heads, gamma: torch.rms_norm(heads, gamma.shape, gamma, EPSILON))

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        return self._with(case, tensors, lambda heads, gamma: torch_npu.npu_rms_norm(heads, gamma, EPSILON)[0])

    def _with(self, case: Case, tensors: list[Any], norm: Callable[[Tensor, Tensor], Tensor]) -> Call:
        x, weight, query_gamma, key_gamma = tensors
        norms = (lambda heads: norm(heads, query_gamma), lambda heads: norm(heads, key_gamma))
        return projected(case, x, lambda x: torch.nn.functional.linear(x, weight), *norms)

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        x, weight, *gammas = tensors
        expected, first = [], 0
        for spec, gamma in zip(case.outputs, (*gammas, None), strict=True):
            _, heads, dim = spec.shape
            own = exact(pick.along(weight[first : first + heads * dim].unflatten(0, (heads, dim)), 0, 2))
            product = (exact(pick.along(x, 0, 4))[:, None, None] * own).sum(-1)
            values = product if gamma is None else rms_normalised(product, gamma)
            expected.append(Expected(values, lambda output: pick.along(pick.along(output, 0, 4), 1, 2)))
            first += heads * dim
        return expected

    def flops(self, case: Case) -> int:
        return 2 * case.inputs[0].shape[0] * case.inputs[1].numel


def projected(case: Case, x: Tensor, project: _Step, query_norm: _Step, key_norm: _Step) -> Call:
    """The block as Qwen3's layer calls it."""
    counts, dim = [spec.shape[1] for spec in case.outputs], case.outputs[0].shape[2]

    def call() -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = project(x).unflatten(1, (-1, dim)).split(counts, 1)
        return query_norm(query), key_norm(key), value

    return call
