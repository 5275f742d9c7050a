"""The gates around the delta rule: those that it takes, and the gated norm of what it gives."""

from collections.abc import Callable, Sequence
from contextlib import suppress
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
    slots,
    torch,
)
from opledger.collectors.operators.builtin.norm import EPSILON, rms_normalised
from opledger.collectors.operators.tokens import TokenAxes
from opledger.collectors.operators.vllm_ascend import custom_operator, triton_module
from opledger.core.tensors import FLOATS

_Four = tuple[Tensor, Tensor, Tensor, Tensor]


def exact_gates(query: Tensor, key: Tensor, b: Tensor, a: Tensor, a_log: Tensor, dt_bias: Tensor) -> _Four:
    """The float64 reference of `gating`."""
    query, key = (x / (x.square().sum(-1, keepdim=True) + EPSILON).sqrt() for x in (query, key))
    return query, key, 1 / (1 + (-b).exp()), -exact(a_log).exp() * (1 + (a + exact(dt_bias)).exp()).log()


def _ascend_gates(a_log: Tensor, dt_bias: Tensor) -> Callable[[Tensor, Tensor], Any]:
    """The engine launches a custom operator from vllm-ascend 0.21 to 0.23. Otherwise, and on an A5, it uses Triton."""
    with suppress(NotImplementedError):
        # It wants both weights in one dtype. The engine keeps A_log in fp32, and converts dt_bias in each call.
        custom, wide = custom_operator("npu_fused_gdn_gating"), a_log.float()
        return lambda a, b: custom(wide, a, b, dt_bias.float())
    kernel = triton_module("fused_gdn_gating").fused_gdn_gating_patch
    return lambda a, b: kernel(a_log, a, b, dt_bias)


def gating(a_log: Tensor, dt_bias: Tensor, npu: bool) -> Callable[[Tensor, Tensor, Tensor, Tensor], _Four]:
    """From the query, key, b and a, it gives the first two at length 1, beta, and the logarithm of the decay."""
    if npu:
        unit, gates = triton_module("fla.l2norm").l2norm_fwd, _ascend_gates(a_log, dt_bias)

        def on_ascend(query: Tensor, key: Tensor, b: Tensor, a: Tensor) -> _Four:
            g, beta = gates(a, b)
            return unit(query), unit(key), beta[0], g[0]

        return on_ascend
    functional = torch.nn.functional

    def portable(query: Tensor, key: Tensor, b: Tensor, a: Tensor) -> _Four:
        g = -a_log.float().exp() * functional.softplus(a.float() + dt_bias)
        return functional.normalize(query, dim=-1), functional.normalize(key, dim=-1), b.sigmoid(), g

    return portable


def exact_gated_norm(x: Tensor, z: Tensor, gamma: Tensor) -> Tensor:
    """The float64 reference of `gated_norm`."""
    return rms_normalised(x, gamma) * z / (1 + (-z).exp())


def gated_norm(gamma: Tensor, npu: bool) -> Callable[[Tensor, Tensor], Tensor]:
    """From x and z, it gives the RMS norm of x times SiLU of z."""
    if not npu:
        return lambda x, z: torch.rms_norm(x, gamma.shape, gamma, EPSILON) * torch.nn.functional.silu(z)
    kernel, dim = triton_module("layernorm_gated").layer_norm_fwd_npu, len(gamma)

    def on_ascend(x: Tensor, z: Tensor) -> Tensor:
        rows: Tensor = kernel(x.reshape(-1, dim), gamma, None, EPSILON, z=z.reshape(-1, dim), is_rms_norm=True)[0]
        return rows.view(x.shape)

    return on_ascend


class FusedGdnGating(Operator):
    """The delta rule's gates, timed together with the L2 norms of its query and key.

    Inputs: query and key (T, key heads, dim); b and a (T, value heads); A_log and dt_bias (value heads).
    """

    kernel_type = "FusedGdnGating"
    ascend = Reference("vllm_ascend.ops.triton.fused_gdn_gating.fused_gdn_gating_patch")

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        query, key, b, a, a_log, dt_bias = slots(case, "query", "key", "b", "a", "A_log", "dt_bias")
        expect(query, "the query", (None, None, None), *FLOATS)
        expect(key, "the key", query.shape, query.dtype)
        expect(b, "b", (query.shape[0], None), query.dtype)
        expect(a, "a", b.shape, query.dtype)
        expect(a_log, "A_log", b.shape[1:], *FLOATS)
        expect(dt_bias, "dt_bias", b.shape[1:], *FLOATS)
        return [query, key, b, TensorSpec(b.shape, "fp32")]

    def token_axes(self, case: Case) -> TokenAxes:
        return dict.fromkeys(range(4), 0)

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        gates = gating(tensors[4], tensors[5], npu=False)
        return lambda: gates(*tensors[:4])

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        gates = gating(tensors[4], tensors[5], npu=True)
        return lambda: gates(*tensors[:4])

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        query, key, b, a = map(pick.rows, tensors[:4])
        return [Expected(values, pick.rows) for values in exact_gates(query, key, b, a, *tensors[4:])]


class GatedRmsNorm(Operator):
    """Inputs: x and z (T, heads, dim); gamma (dim)."""

    kernel_type = "GatedRmsNorm"
    ascend = Reference("vllm_ascend.ops.triton.layernorm_gated.layer_norm_fwd_npu")

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        x, z, gamma = slots(case, "x", "z", "gamma")
        expect(x, "x", None, *FLOATS)
        expect(z, "z", x.shape, x.dtype)
        expect(gamma, "gamma", x.shape[-1:], x.dtype)
        return [x]

    def token_axes(self, case: Case) -> TokenAxes:
        return {0: 0, 1: 0}

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        x, z, gamma = case.inputs[:3]
        return [make.normal(x, std=3), make.normal(z), make.normal(gamma, mean=1, std=0.2)]

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        norm = gated_norm(tensors[2], npu=False)
        return lambda: norm(*tensors[:2])

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        norm = gated_norm(tensors[2], npu=True)
        return lambda: norm(*tensors[:2])

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        return [Expected(exact_gated_norm(pick.rows(tensors[0]), pick.rows(tensors[1]), tensors[2]), pick.rows)]
