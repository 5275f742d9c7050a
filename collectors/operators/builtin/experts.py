"""A whole layer of routed experts as one kernel, as an engine launches it."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from opledger.collectors.operators import (
    Call,
    Case,
    Expected,
    Maker,
    Operator,
    Picker,
    Tensor,
    TensorSpec,
    exact,
    expect,
    integer_attributes,
    require,
    torch,
)
from opledger.collectors.operators.builtin.elementwise import gated
from opledger.collectors.operators.tokens import TokenAxes

# Successive calls route their tokens anew, in so many ways, because the number of experts that get some varies.
_DRAWS = 16


class FusedMoE(Operator):
    """Choosing each token's experts, both of their products, SwiGLU, and the weighted sum.

    The inputs are those that the simulator lists for the first product: the tokens of each of `experts` experts, and
    then their (width, 2 x inner) weights. It deals tokens out in turn, so these only give the number of routed tokens.
    Each token goes to `top_k` of the `pool` experts on the device, and the run's `routing` says to which.
    """

    kernel_type = "FusedMoE"
    takes_empty_inputs = True

    def attributes(self, case: Case) -> Mapping[str, Any]:
        listed = case.attrs.get("experts")
        attrs = integer_attributes(case, experts=None, pool=listed, top_k=1)
        require(0 < attrs["top_k"] <= attrs["pool"] <= 4096, "needs 0 < top_k <= pool <= 4096")
        return attrs

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        count = case.attrs["experts"]
        require(0 < 2 * count == len(case.inputs), f"needs the tokens and then the weights of {count} experts")
        weight = case.inputs[count]
        expect(weight, "a weight", (None, None), "bf16", "fp16")
        require(len(set(case.inputs[count:])) == 1 and weight.numel, "the experts' weights must be alike")
        require(weight.shape[1] % 2 == 0, "the weight's last axis holds gate and up, so it must be even")
        for spec in case.inputs[:count]:
            expect(spec, "each expert's tokens", (None, weight.shape[0]), weight.dtype)
        routed = sum(spec.shape[0] for spec in case.inputs[:count])
        require(routed, "no expert has any work")
        return [TensorSpec((math.ceil(routed / case.attrs["top_k"]), weight.shape[0]), weight.dtype)]

    def token_axes(self, case: Case) -> TokenAxes:
        return {}

    def distributed(self, case: Case, distribution: str) -> Case:
        return Case.of(case.kernel_type, case.inputs, case.outputs, {**case.attrs, "routing": distribution})

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        """The tokens, the stacked weights as (N, K), and the router's logits for each draw."""
        x, (width, both), pool, top_k = case.outputs[0], case.inputs[-1].shape, case.attrs["pool"], case.attrs["top_k"]
        tokens, routing = x.shape[0], case.attrs.get("routing", "balanced")
        if routing == "balanced":
            chosen = (torch.arange(_DRAWS * tokens * top_k) % pool).view(-1, top_k)
        else:
            # Under skewed routing the popularity of the experts falls as Zipf's law has it.
            odds = 1 / torch.arange(1.0, pool + 1) if routing == "skewed" else torch.ones(pool)
            chosen = torch.multinomial(odds.expand(_DRAWS * tokens, pool), top_k, generator=make.generator)
        logits = torch.rand(_DRAWS * tokens, pool, generator=make.generator).scatter_add(
            1, chosen, torch.full(chosen.shape, 2.0)
        )
        return [
            make.normal(x),
            make.weight(TensorSpec((pool, both, width), x.dtype), std=width**-0.5),
            make.weight(TensorSpec((pool, width, both // 2), x.dtype), std=(both // 2) ** -0.5),
            make.values(TensorSpec((_DRAWS, tokens, pool), x.dtype), logits),
        ]

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        x, gate_up, down, logits = tensors
        draws, linear = itertools.cycle(logits.unbind()), torch.nn.functional.linear

        def call() -> Tensor:
            scores, chosen = next(draws).topk(case.attrs["top_k"])
            shares, output = scores.float().softmax(-1), torch.zeros_like(x, dtype=torch.float32)
            for expert in chosen.unique().tolist():
                rows, places = (chosen == expert).nonzero(as_tuple=True)
                gate, up = linear(x[rows], gate_up[expert]).chunk(2, -1)
                product = linear(torch.nn.functional.silu(gate) * up, down[expert])
                output.index_add_(0, rows, product * shares[rows, places, None])
            return output.to(x.dtype)

        return call

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        raise NotImplementedError("on Ascend it is vllm-ascend's layer; measure it with --engine vllm")

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        """For the first draw, which the first call takes."""
        x, gate_up, down, logits = tensors
        rows = []
        for token in pick.indices(len(x), 4).tolist():
            own = exact(logits[0, token])
            chosen = own.argsort(descending=True)[: case.attrs["top_k"]]
            inner = (gated(torch.mv(exact(gate_up[expert]), exact(x[token]))) for expert in chosen)
            products = [torch.mv(exact(down[expert]), each) for expert, each in zip(chosen, inner, strict=True)]
            rows.append(own[chosen].exp() @ torch.stack(products) / own[chosen].exp().sum())
        return [Expected(torch.stack(rows), lambda output: pick.along(output, 0, 4))]

    def flops(self, case: Case) -> int:
        return int(3 * case.outputs[0].shape[0] * case.attrs["top_k"] * case.inputs[-1].numel)

    def bytes_moved(self, case: Case) -> int:
        """However tokens are routed, they reach at least the experts of one token."""
        return int(2 * case.outputs[0].nbytes + case.attrs["top_k"] * case.inputs[-1].nbytes * 3 // 2)

    def footprint(self, case: Case) -> int:
        tokens, attrs = case.outputs[0].shape[0], case.attrs
        working = 8 * tokens * (attrs["top_k"] * sum(case.inputs[-1].shape) + _DRAWS * attrs["pool"])
        return int(5 * attrs["pool"] * case.inputs[-1].nbytes + working)
