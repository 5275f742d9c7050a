"""Routing tokens to experts and back."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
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
from opledger.collectors.operators.builtin.elementwise import gated
from opledger.collectors.operators.builtin.indexing import INDEX_DTYPES
from opledger.collectors.operators.builtin.matmul import INT8_DEVIATION
from opledger.collectors.operators.builtin.reduction import count_attribute, few_rows, largest, softmax
from opledger.collectors.operators.tokens import TokenAxes
from opledger.collectors.operators.vllm_ascend import bound, custom_operator
from opledger.core.tensors import FLOATS, HOLE, NZ

# A row does not say how many experts there are. This is DeepSeek-V3's number.
_EXPERTS = 256
# The tokens that one rank can receive, as vllm-ascend sets it.
_MAX_RECEIVED = 65536


class MoeGatingTopK(Operator):
    """Softmax over the experts, then the k largest and their ids."""

    kernel_type = "MoeGatingTopK"
    serves = ("tensor_cast.moe_gating_top_k_softmax.default",)
    ascend = Reference("torch_npu.npu_moe_gating_top_k", ("aclnnMoeGatingTopK",))

    def attributes(self, case: Case) -> Mapping[str, Any]:
        return count_attribute(case)

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        logits, bias = slots(case, "logits", "bias", optional=1)
        expect(logits, "the logits", (None, None), *FLOATS)
        require(logits.shape[1] <= 2048, "takes at most 2048 experts")
        if not bias.absent:
            expect(bias, "the bias", logits.shape[1:], logits.dtype)
        shape = (logits.shape[0], case.attrs["k"])
        return [TensorSpec(shape, logits.dtype), TensorSpec(shape, "int32"), TensorSpec(logits.shape, "fp32")]

    def token_axes(self, case: Case) -> TokenAxes:
        return {0: 0}

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        logits, bias = slots(case, "logits", "bias", optional=1)
        return [make.normal(logits), None if bias.absent else make.integers(bias, 0, 1)]

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        (logits, bias), count = tensors, case.attrs["k"]

        def call() -> tuple[Tensor, Tensor]:
            scores = torch.softmax(logits, -1, torch.float32)
            experts = (scores if bias is None else scores + bias).topk(count).indices
            return scores.gather(1, experts).to(logits.dtype), experts.int()

        return call

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        (logits, bias), count = tensors, case.attrs["k"]
        return lambda: torch_npu.npu_moe_gating_top_k(logits, count, bias=bias, norm_type=0)

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        rows = few_rows(pick)
        return largest(softmax(rows(tensors[0])), case.attrs["k"], rows, rtol=2**-6)

    def bytes_moved(self, case: Case) -> int:
        return sum(spec.nbytes for spec in (case.inputs[0], *case.outputs[:2]))


class MoeTokenPermute(Operator):
    """Copies each token once for each of its experts, in the experts' order. The second output is where each went."""

    kernel_type = "MoeTokenPermute"
    ascend = Reference("torch_npu.npu_moe_token_permute", ("aclnnMoeTokenPermute",))

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        tokens, experts = slots(case, "tokens", "expert ids")
        expect(tokens, "the tokens", (None, None), *FLOATS)
        expect(experts, "the expert ids", (tokens.shape[0], *experts.shape[1:2]), *INDEX_DTYPES)
        return [TensorSpec((experts.numel, tokens.shape[1]), tokens.dtype), TensorSpec((experts.numel,), "int32")]

    def token_axes(self, case: Case) -> TokenAxes:
        return {0: 0, 1: 0}

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        return [make.normal(case.inputs[0]), make.integers(case.inputs[1], 0, _EXPERTS)]

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        tokens, experts = tensors[0], tensors[1].flatten()
        count = len(experts) // len(tokens)

        def call() -> tuple[Tensor, Tensor]:
            order = experts.argsort(stable=True)
            return tokens.index_select(0, order // count), order.argsort().int()

        return call

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        return lambda: torch_npu.npu_moe_token_permute(*tensors)

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        tokens, experts = tensors[0], tensors[1].flatten().tolist()
        order, count = sorted(range(len(experts)), key=experts.__getitem__), len(experts) // len(tokens)
        checked = pick.indices(len(order), 64)
        sources = [order[row] for row in checked.tolist()]
        return [
            Expected(exact(tokens[[source // count for source in sources]]), pick.rows, rtol=0),
            Expected(checked, lambda places: places[sources]),
        ]


class MoeTokenUnpermute(Operator):
    """Puts the copies back in token order. With probabilities, each token's copies are weighted and summed."""

    kernel_type = "MoeTokenUnpermute"
    ascend = Reference("torch_npu.npu_moe_token_unpermute", ("aclnnMoeTokenUnpermute",))

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        copies, places, weights = slots(case, "permuted tokens", "sorted indices", "probabilities", optional=1)
        expect(copies, "the permuted tokens", (None, None), *FLOATS)
        expect(places, "the sorted indices", copies.shape[:1], "int32")
        if weights.absent:
            return [copies]
        expect(weights, "the probabilities", (None, None), *FLOATS)
        require(weights.numel == places.numel, f"needs {places.numel} probabilities, one for each permuted token")
        return [TensorSpec((weights.shape[0], copies.shape[1]), copies.dtype)]

    def token_axes(self, case: Case) -> TokenAxes:
        return {0: 0, 1: 0}

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        copies, places, weights = (*case.inputs, HOLE)[:3]
        probabilities = None if weights.absent else make.uniform(weights, 0, 1)
        return [make.normal(copies), make.distinct(places, places.numel), probabilities]

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        copies, places, weights = tensors
        if weights is None:
            return lambda: copies.index_select(0, places)
        weights = weights.to(copies.dtype)[:, None]
        return lambda: torch.bmm(weights, copies.index_select(0, places).view(len(weights), -1, copies.shape[1]))[:, 0]

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        return lambda: torch_npu.npu_moe_token_unpermute(*tensors)

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        copies, places, weights = tensors
        own = exact(copies[pick.along(places.view(case.outputs[0].shape[0], -1), 0, 64).long()])
        return [Expected((own if weights is None else own * pick.rows(weights)[..., None]).sum(1), pick.rows)]


class DispatchFFNCombine(Operator):
    """A whole expert layer over `ep_size` ranks: dispatch, two products around SwiGLU, and the weighted combination.

    The weights are those of one rank's experts. A suite may leave out the last three inputs.
    """

    kernel_type = "DispatchFFNCombine"
    ascend = Reference("torch.ops._C_ascend.dispatch_ffn_combine", ("aclnnDispatchFFNCombine",))
    built_for = "A3"

    def attributes(self, case: Case) -> Mapping[str, Any]:
        attrs = integer_attributes(case, ep_size=None)
        require(attrs["ep_size"] > 1, "ep_size must be at least 2")
        return attrs

    def ranks(self, case: Case) -> int:
        return int(case.attrs["ep_size"])

    def layout(self, case: Case) -> Sequence[TensorSpec]:
        names = ("x", "first weight", "second weight", "expert ids", "first scale", "second scale", "probabilities")
        x, first, second, experts, *given = slots(case, *names, optional=3)
        expect(x, "x", (None, None), "bf16", "fp16")
        expect(first, "the first weight", (None, x.shape[1], None), "int8", x.dtype)
        local, hidden, width = first.logical_shape
        require(width % 2 == 0, "the first weight's last axis holds gate and up, so it must be even")
        expect(second, "the second weight", (local, width // 2, hidden), first.dtype)
        expect(experts, "the expert ids", (x.shape[0], None), "int32")
        rest = [*(TensorSpec((local * size,), "int64") for size in (width, hidden)), TensorSpec(experts.shape, "fp32")]
        for name, spec, wanted in zip(names[4:], given, rest, strict=True):
            require(spec.absent or (spec.numel, spec.dtype) == (wanted.numel, wanted.dtype), f"{name} must be {wanted}")
        # The simulator reads a tiled shape transposed, and has no rule to turn it back for this kernel.
        return [x, *(TensorSpec(spec.logical_shape, spec.dtype, NZ) for spec in (first, second)), experts, *rest]

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        x, first, _, experts = case.inputs[:4]
        total = first.shape[0] * self.ranks(case)
        require(experts.shape[1] <= total, f"a token cannot choose {experts.shape[1]} of {total} experts")
        require(experts.numel <= _MAX_RECEIVED, f"a rank receives at most {_MAX_RECEIVED} routed tokens")
        return [x, TensorSpec(first.shape[:1], "int32")]

    def token_axes(self, case: Case) -> TokenAxes:
        # x, the expert ids and their probabilities.
        return {0: 0, 3: 0, 6: 0}

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        """Every rank draws the same weights, so each can check its output without asking the others."""
        x, first, second, experts, *_, probabilities = case.inputs
        ranks, local = self.ranks(case), first.shape[0]
        # Consecutive choices go to consecutive ranks, which loads ranks and experts evenly.
        choice = torch.arange(experts.numel) + torch.distributed.get_rank() * experts.numel
        weights, scales = [], []
        for spec in (first, second):
            unit = spec.shape[1] ** -0.5
            weights.append(make.weight(spec, std=unit))
            # The kernel takes each fp32 scale as its bits in an int64, and ignores them for float weights.
            scale = (torch.rand(local * spec.shape[2], generator=make.generator) + 0.5) * unit / INT8_DEVIATION
            scales.append(make.values(TensorSpec((len(scale),), "int64"), scale.view(torch.int32)))
        ids = make.values(experts, choice % ranks * local + choice // ranks % local)
        return [make.normal(x), *weights, ids, *scales, make.uniform(probabilities, 0.05, 0.25)]

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        kernel, needed_mib = custom_operator("dispatch_ffn_combine"), hccl_buffer_mib([case])
        if (set_mib := os.environ.get("HCCL_BUFFSIZE", "")).isdigit() and int(set_mib) < needed_mib:
            raise NotImplementedError(f"needs an HCCL_BUFFSIZE of {needed_mib}, and it is set to {set_mib}")
        x, first, second, experts, first_scale, second_scale, probabilities = tensors
        world: Any = torch.distributed.group.WORLD
        group = world._get_backend(torch.device("npu")).get_hccl_comm_name(torch.distributed.get_rank())
        needed = {"x": x, "weight1": [first], "weight2": [second], "expert_idx": experts, "probs": probabilities}
        needed |= {"scale1": [first_scale], "scale2": [second_scale], "group": group, "max_output_size": _MAX_RECEIVED}
        needed |= {"out": torch.empty_like(x), "expert_token_nums": experts.new_zeros(len(first))}
        # From 0.19 it also takes biases, which only int4 weights use.
        arguments = bound(kernel, needed, {name: [torch.empty(0)] for name in ("bias1", "bias2")})
        return lambda: kernel(**arguments)

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        x, first, second, experts, first_scale, second_scale, probabilities = tensors

        def product(row: Tensor, weight: Tensor, bits: Tensor, expert: int) -> Tensor:
            scale = bits.cpu().int().view(torch.float32).view(len(weight), -1)[expert]
            return row @ exact(weight[expert]) * (exact(scale) if weight.dtype == torch.int8 else 1)

        rows = []
        for token in pick.indices(len(x), 2).tolist():
            total = torch.zeros(x.shape[1], dtype=torch.float64)
            for expert, probability in zip(experts[token].tolist(), probabilities[token].tolist(), strict=True):
                hidden = gated(product(exact(x[token]), first, first_scale, expert % len(first)))
                total += probability * product(hidden, second, second_scale, expert % len(first))
            rows.append(total)
        # The kernel rounds its activations to int8 twice, and the reference does not.
        return [Expected(torch.stack(rows), lambda output: pick.along(output, 0, 2), rtol=0.2)]

    def flops(self, case: Case) -> int:
        _, first, second, experts = case.inputs[:4]
        return 2 * experts.numel * (first.numel + second.numel) // first.shape[0]

    def bytes_moved(self, case: Case) -> int:
        x, first, second, experts = case.inputs[:4]
        local = first.shape[0]
        return 2 * x.nbytes + (first.nbytes + second.nbytes) // local * min(local, experts.numel)


def hccl_buffer_mib(cases: Iterable[Case]) -> int:
    """The least HCCL_BUFFSIZE for these cases. DispatchFFNCombine keeps three copies of the routed tokens in it."""
    fused = (case.inputs for case in cases if case.kernel_type == DispatchFFNCombine.kernel_type)
    routed = (TensorSpec((experts.numel, x.shape[1]), weight.dtype) for x, weight, _, experts, *_ in fused)
    return max((math.ceil(3 * tokens.nbytes / 2**20) + 10 for tokens in routed), default=0)
