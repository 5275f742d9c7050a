"""A whole layer of gated delta-rule attention as one block, from its input projections to its output projection."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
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
    torch,
)
from opledger.collectors.operators.builtin.delta_rule import convolution, gates, rule
from opledger.collectors.operators.tokens import TokenAxes
from opledger.collectors.operators.vllm_ascend import triton_module
from opledger.core.tensors import FLOATS

# Six kernels in a row each round to the activations' dtype, and a norm among them enlarges what the earlier ones lost.
_RTOL = 2**-3

_Four = tuple[Tensor, Tensor, Tensor, Tensor]


@dataclass(frozen=True)
class _Sizes:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def values(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        """The query, key and value side by side, which are convolved."""
        return 2 * self.keys + self.values

    def regrouped(self, qkvz: Tensor, ba: Tensor) -> _Four:
        """The channels, z, b and a, from the projections, which keep each key head's share of them together."""
        own = self.values // self.key_heads
        parts = qkvz.unflatten(1, (self.key_heads, -1)).split([self.key_dim, self.key_dim, own, own], -1)
        b, a = (x.flatten(1) for x in ba.unflatten(1, (self.key_heads, -1)).chunk(2, -1))
        z = parts[3].reshape(-1, self.value_heads, self.value_dim)
        return torch.cat([x.flatten(1) for x in parts[:3]], 1), z, b, a

    def heads(self, channels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = (x.contiguous() for x in channels.split([self.keys, self.keys, self.values], 1))
        keys = (-1, self.key_heads, self.key_dim)
        return query.view(keys), key.view(keys), value.view(-1, self.value_heads, self.value_dim)


class _Layer(Operator):
    """Input: x (T, H). A completed case lists the weights too: of qkvz, of b and a, the convolution's, the output's."""

    def attributes(self, case: Case) -> Mapping[str, Any]:
        attrs = integer_attributes(case, key_heads=None, value_heads=None, key_dim=128, value_dim=128, conv_width=4)
        require(
            min(attrs.values()) > 0 and attrs["conv_width"] > 1, "its sizes must be positive, and the width 2 or more"
        )
        require(attrs["value_heads"] % attrs["key_heads"] == 0, "value_heads must be a multiple of key_heads")
        return attrs

    def layout(self, case: Case) -> Sequence[TensorSpec]:
        require(case.inputs, "takes the input x")
        x, sizes = case.inputs[0], _Sizes(**case.attrs)
        expect(x, "x", (None, None), *FLOATS)
        projections = [(rows, x.shape[1]) for rows in (sizes.channels + sizes.values, 2 * sizes.value_heads)]
        shapes = [*projections, (sizes.conv_width, sizes.channels), (x.shape[1], sizes.values)]
        weights = tuple(TensorSpec(shape, x.dtype) for shape in shapes)
        require(case.inputs[1:] in ((), weights), f"takes x alone, or with the weights {'; '.join(map(str, weights))}")
        return (x, *weights)

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        return case.inputs[:1]

    def token_axes(self, case: Case) -> TokenAxes:
        return {0: 0}

    def states(self, case: Case) -> list[TensorSpec]:
        """The convolution's and the rule's state, for each request that brings one."""
        return []

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        (x, qkvz, ba, filters, out), sizes = case.inputs, _Sizes(**case.attrs)
        per_head = TensorSpec((sizes.value_heads,), x.dtype)
        return [
            make.normal(x),
            *(make.weight(spec, std=spec.shape[1] ** -0.5) for spec in (qkvz, ba, out)),
            make.weight(filters, std=0.4),
            # An A_log and a dt_bias under which the state decays by about 0.2 a token, and the norm's gamma.
            make.uniform(per_head, -1.5, -1.2),
            make.uniform(per_head, 0, 0.2),
            make.normal(TensorSpec((sizes.value_dim,), x.dtype), mean=1, std=0.2),
            *map(make.normal, self.states(case)),
        ]

    def mixers(self, case: Case, tensors: list[Any], npu: bool) -> tuple[convolution.Convolve, rule.Rule]:
        """The two parts that mix tokens."""
        raise NotImplementedError

    def _call(self, case: Case, tensors: list[Any], regrouped: Callable[[Tensor, Tensor], _Four], npu: bool) -> Call:
        (x, qkvz, ba, out, _, a_log, dt_bias, gamma), sizes = tensors[:8], _Sizes(**case.attrs)
        convolve, attend = self.mixers(case, tensors, npu)
        gating, norm, linear = (
            gates.gating(a_log, dt_bias, npu),
            gates.gated_norm(gamma, npu),
            torch.nn.functional.linear,
        )

        def call() -> Tensor:
            channels, z, b, a = regrouped(linear(x, qkvz), linear(x, ba))
            query, key, value = sizes.heads(convolve(channels))
            query, key, beta, g = gating(query, key, b, a)
            return linear(norm(attend(query, key, value, beta, g), z).flatten(1), out)

        return call

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        return self._call(case, tensors, _Sizes(**case.attrs).regrouped, npu=False)

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        kernel, sizes = (
            triton_module("fla.fused_qkvzba_split_reshape").fused_qkvzba_split_reshape_cat,
            _Sizes(**case.attrs),
        )
        heads = sizes.key_heads, sizes.value_heads, sizes.key_dim, sizes.value_dim
        return self._call(case, tensors, lambda qkvz, ba: kernel(qkvz, ba, *heads), npu=True)

    def exact_layer(
        self, case: Case, tensors: list[Any], x: Tensor, windows: Callable[[Tensor], Tensor], attend: rule.Rule
    ) -> Tensor:
        """The float64 reference for some tokens. `windows` gives the inputs of each one's convolution."""
        (_, qkvz, ba, out, filters, a_log, dt_bias, gamma), sizes = tensors[:8], _Sizes(**case.attrs)
        channels, z, b, a = sizes.regrouped(x @ exact(qkvz).T, x @ exact(ba).T)
        query, key, value = sizes.heads(convolution.convolved(windows(channels), filters))
        query, key, beta, g = gates.exact_gates(query, key, b, a, a_log, dt_bias)
        return gates.exact_gated_norm(attend(query, key, value, beta, g), z, gamma).flatten(1) @ exact(out).T

    def flops(self, case: Case) -> int:
        sizes = _Sizes(**case.attrs)
        weights = sum(spec.numel for spec in case.inputs[1:])
        return case.inputs[0].shape[0] * (2 * weights + 4 * sizes.values * sizes.key_dim)

    def bytes_moved(self, case: Case) -> int:
        return super().bytes_moved(case) + 2 * sum(spec.nbytes for spec in self.states(case))

    def footprint(self, case: Case) -> int:
        # The portable rule holds a dozen tensors of the values' size in fp32.
        return 3 * self.bytes_moved(case) + 96 * case.inputs[0].shape[0] * _Sizes(**case.attrs).values


class GatedDeltaNetPrefill(_Layer):
    """The layer over one prompt of T tokens."""

    kernel_type = "GatedDeltaNetPrefill"
    ascend = Reference("vllm_ascend.patch.worker.patch_qwen3_next.AscendQwen3Next_GatedDeltaNet")

    def mixers(self, case: Case, tensors: list[Any], npu: bool) -> tuple[convolution.Convolve, rule.Rule]:
        x, sizes = tensors[0], _Sizes(**case.attrs)
        state = x.new_zeros(1, sizes.value_heads, sizes.key_dim, sizes.value_dim)
        return convolution.prompt_convolution(tensors[4], len(x), npu), rule.prompt_rule(state, len(x), npu)

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        x, width = tensors[0], case.attrs["conv_width"]

        def windows(channels: Tensor) -> Tensor:
            return torch.nn.functional.pad(channels, (0, 0, width - 1, 0)).unfold(0, width, 1).mT

        def outputs(run: slice) -> Tensor:
            return self.exact_layer(case, tensors, exact(x[run]), windows, rule.exact_prompt)

        return [rule.prompt_expected(len(x), outputs, _RTOL)]


class GatedDeltaNetDecode(_Layer):
    """The layer over one token of each of T requests. Their states have the dtype of x, as Qwen3-Next's do."""

    kernel_type = "GatedDeltaNetDecode"
    ascend = GatedDeltaNetPrefill.ascend

    def states(self, case: Case) -> list[TensorSpec]:
        x, sizes = case.inputs[0], _Sizes(**case.attrs)
        shapes = (sizes.conv_width - 1, sizes.channels), (sizes.value_heads, sizes.key_dim, sizes.value_dim)
        return [TensorSpec((x.shape[0], *shape), x.dtype) for shape in shapes]

    def mixers(self, case: Case, tensors: list[Any], npu: bool) -> tuple[convolution.Convolve, rule.Rule]:
        attend = rule.ascend_step_rule if npu else rule.step_rule
        return convolution.step_convolution(tensors[4], tensors[8], npu), attend(tensors[9])

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        x, earlier, state = (exact(pick.along(tensors[slot], 0, 8)) for slot in (0, 8, 9))

        def windows(channels: Tensor) -> Tensor:
            return torch.cat([earlier, channels.unsqueeze(1)], 1)

        values = self.exact_layer(case, tensors, x, windows, lambda *token: rule.exact_step(state, *token))
        return [Expected(values, lambda output: pick.along(output, 0, 8), _RTOL)]
