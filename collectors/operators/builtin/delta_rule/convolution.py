"""The short causal convolution before the delta rule: each channel over its last few tokens, and then SiLU."""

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
    exact,
    expect,
    require,
    slots,
    torch,
)
from opledger.collectors.operators.tokens import TokenAxes
from opledger.collectors.operators.vllm_ascend import custom_operator, triton_module
from opledger.core.tensors import FLOATS

# A convolution that has its weight and its state, and takes (tokens, channels).
Convolve = Callable[[Tensor], Tensor]

_KERNEL = "npu_causal_conv1d_custom"
# The index by which vLLM marks a request that only pads a batch.
_PADDING = -1


def convolved(windows: Tensor, weight: Tensor) -> Tensor:
    """The float64 reference, from each token's (width, channels) window of inputs, which ends with its own."""
    total = (windows * exact(weight)).sum(-2)
    return total / (1 + (-total).exp())


def prompt_convolution(weight: Tensor, tokens: int, npu: bool) -> Convolve:
    """Over one prompt, before which there are zeros."""
    width, channels = weight.shape
    if npu:
        return _ascend_convolution(weight, weight.new_zeros(1, width - 1, channels), [0, tokens], decode=False)
    filters, functional = weight.T.unsqueeze(1).contiguous(), torch.nn.functional
    return lambda x: functional.silu(torch.conv1d(x.T, filters, padding=width - 1, groups=channels)[:, :tokens]).T


def _takes_an_output() -> bool:
    """From vllm-ascend 0.20.2 the kernel takes its output first, and the engine decodes with it too."""
    return bool(custom_operator(_KERNEL).default._schema.arguments[0].name == "output")


def _ascend_convolution(weight: Tensor, state: Tensor, starts: list[int], decode: bool) -> Convolve:
    """Each request has a line of `state`. `starts` has the first token of each, and then the number of tokens."""
    kernel = custom_operator(_KERNEL)
    # After the starts and the lines: that a prompt does not start from its line, and no tokens that were predicted.
    requests: list[Any] = [starts, list(range(len(state))), [] if decode else [0], []]
    silu, mode = 1, int(decode)
    if not _takes_an_output():
        return lambda x: kernel(x, weight, state, None, *requests, silu, _PADDING, mode)
    # From 0.23 the lists are tensors.
    if "Tensor" in str(kernel.default._schema.arguments[5].type):
        dtypes = torch.int32, torch.int32, torch.bool, torch.int32
        requests = [weight.new_tensor(x, dtype=dtype) if x else None for x, dtype in zip(requests, dtypes, strict=True)]
    output = weight.new_empty(starts[-1], weight.shape[1])
    return lambda x: kernel(output, x, weight, state, None, *requests, silu, _PADDING, mode)


def step_convolution(weight: Tensor, state: Tensor, npu: bool) -> Convolve:
    """Over one new token of each request. `state` holds their last inputs, and moves on by one."""
    if npu and _takes_an_output():
        return _ascend_convolution(weight, state, list(range(len(state) + 1)), decode=True)
    if npu:
        kernel = triton_module("mamba.causal_conv1d").causal_conv1d_update_npu
        lines = torch.arange(len(state), dtype=torch.int32, device=state.device)
        return lambda x: kernel(x, state.mT, weight.T, None, "silu", conv_state_indices=lines)

    def convolve(x: Tensor) -> Tensor:
        windows = torch.cat([state, x.unsqueeze(1)], 1)
        state.copy_(windows[:, 1:])
        return torch.nn.functional.silu((windows * weight).sum(1))

    return convolve


class CausalConv1dPrefill(Operator):
    """One prompt. Inputs: x (T, channels); the weight (width, channels).

    A profiler says CausalConv1d for a decode too, so that name is left to the rows of captures and adopted databases.
    """

    kernel_type = "CausalConv1dPrefill"
    ascend = Reference("torch.ops._C_ascend.npu_causal_conv1d_custom", ("aclnnCausalConv1d",))

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        x, weight = slots(case, "x", "weight")
        expect(x, "x", (None, None), *FLOATS)
        expect(weight, "the weight", (None, x.shape[1]), x.dtype)
        require(2 <= weight.shape[0] <= 16, "the weight's first axis is the convolution's width, from 2 to 16")
        return [x]

    def token_axes(self, case: Case) -> TokenAxes:
        return {0: 0}

    def ascend_limit(self, case: Case) -> str:
        width, channels = case.inputs[1].shape
        return "a width of up to 4, and a multiple of 16 channels" if width > 4 or channels % 16 else ""

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        return [make.normal(case.inputs[0]), make.weight(case.inputs[1], std=0.4)]

    def convolution(self, tensors: list[Any], npu: bool) -> Convolve:
        return prompt_convolution(tensors[1], len(tensors[0]), npu)

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        convolve = self.convolution(tensors, npu=False)
        return lambda: convolve(tensors[0])

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        convolve = self.convolution(tensors, npu=True)
        return lambda: convolve(tensors[0])

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        x, weight = tensors
        tokens = pick.indices(len(x))[:, None] + torch.arange(1 - len(weight), 1)
        windows = exact(x[tokens.clamp(min=0).to(x.device)]) * (tokens >= 0).unsqueeze(-1)
        return [Expected(convolved(windows, weight), lambda output: pick.along(output, 0))]

    def flops(self, case: Case) -> int:
        return case.inputs[0].numel * case.inputs[1].shape[0]


class CausalConv1dUpdate(CausalConv1dPrefill):
    """One token of each of T requests, with the same inputs. Their state, (T, width - 1, channels), is no slot."""

    kernel_type = "CausalConv1dUpdate"

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        x, (width, channels) = case.inputs[0], case.inputs[1].shape
        return [*super().inputs(case, make), make.normal(TensorSpec((x.shape[0], width - 1, channels), x.dtype))]

    def convolution(self, tensors: list[Any], npu: bool) -> Convolve:
        return step_convolution(tensors[1], tensors[2], npu)

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        x, weight, state = tensors
        windows = torch.cat([exact(pick.along(state, 0)), exact(pick.along(x, 0)).unsqueeze(1)], 1)
        return [Expected(convolved(windows, weight), lambda output: pick.along(output, 0))]

    def bytes_moved(self, case: Case) -> int:
        return super().bytes_moved(case) + case.inputs[0].nbytes * (case.inputs[1].shape[0] - 1)

    def footprint(self, case: Case) -> int:
        return 4 * self.bytes_moved(case)
