"""The gated delta rule. Each head keeps a (key dim, value dim) state S, and for each token in turn:

S = exp(g) S;  S += key (beta (value - key S));  output = query S / sqrt(key dim)
"""

import importlib.util
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, SimpleNamespace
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
    torch_npu,
)
from opledger.collectors.operators.tokens import TokenAxes
from opledger.collectors.operators.vllm_ascend import custom_operator, has_custom_operator, triton_module
from opledger.core.tensors import FLOATS

# The rule with its state. It takes the query, key, value, beta and g, each with tokens first and heads second.
Rule = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]

_RECURRENT = "npu_recurrent_gated_delta_rule"
_CHUNK = 64
# The tokens that vllm-ascend's triangular solver takes at once, and the elements that its cumulative sum does.
_SOLVED_TOKENS, _SUMMED_ELEMENTS = 1216, 2**18
# The tokens that are checked at each end of a prompt: more than a chunk, so that a state is handed on among them.
_CHECKED = 80
# The inputs decay by about 0.2 a token, so that the state has forgotten all that lies this far back.
_REMEMBERED = 64


def exact_step(state: Tensor, query: Tensor, key: Tensor, value: Tensor, beta: Tensor, g: Tensor) -> Tensor:
    """The float64 reference for one token, whose heads are the last axis before a head's own. It updates `state`."""
    query, key = (x.repeat_interleave(value.shape[-2] // x.shape[-2], -2).unsqueeze(-1) for x in (query, key))
    state *= g.exp()[..., None, None]
    state += key * (beta.unsqueeze(-1) * (value - (key * state).sum(-2))).unsqueeze(-2)
    output: Tensor = (query * state).sum(-2) / state.shape[-2] ** 0.5
    return output


def exact_prompt(query: Tensor, key: Tensor, value: Tensor, beta: Tensor, g: Tensor) -> Tensor:
    """The float64 reference for a run of tokens, from a state of zeros."""
    state = value.new_zeros(value.shape[1], key.shape[2], value.shape[2])
    return torch.stack([exact_step(state, *token) for token in zip(query, key, value, beta, g, strict=True)])


def checked_runs(tokens: int) -> Iterator[tuple[slice, slice]]:
    """For each end of a prompt: the tokens from which to compute, and the last of them, which are checked."""
    yield slice(0, _CHECKED), slice(0, min(tokens, _CHECKED))
    if tokens > _CHECKED:
        yield slice(max(tokens - _CHECKED - _REMEMBERED, 0), tokens), slice(tokens - _CHECKED, tokens)


def prompt_expected(tokens: int, outputs_of: Callable[[slice], Tensor], rtol: float | None = None) -> Expected:
    """What both ends of a prompt should give, from a function that computes the outputs of a run of its tokens."""
    runs = list(checked_runs(tokens))
    values = torch.cat([outputs_of(run)[checked.start - run.start :] for run, checked in runs])
    return Expected(values, lambda output: torch.cat([output[checked] for _, checked in runs]), rtol)


def _heads_first(heads: int, x: Tensor) -> Tensor:
    """(tokens, heads, ...) as fp32 (heads, chunks, chunk, dim). Zeros fill the last chunk, and change no state."""
    x = x.float().view(*x.shape[:2], -1).repeat_interleave(heads // x.shape[1], 1).transpose(0, 1)
    return torch.unflatten(torch.nn.functional.pad(x, (0, 0, 0, -x.shape[1] % _CHUNK)), 1, (-1, _CHUNK))


def _in_chunks(query: Tensor, key: Tensor, value: Tensor, beta: Tensor, g: Tensor) -> Tensor:
    """Within a chunk the updates solve a triangular system, so only the chunks follow one another."""
    tokens, heads, _ = value.shape
    q, k, v, beta, g = (_heads_first(heads, x) for x in (query, key, value, beta, g))
    q, decay = q / q.shape[-1] ** 0.5, g.cumsum(2)
    between = (decay - decay.mT).tril().exp().tril()
    system, sides = (beta * k) @ k.mT * between, beta * torch.cat([v, k * decay.exp()], -1)
    solved = torch.linalg.solve_triangular(system, sides, upper=False, unitriangular=True)
    written, read = solved.split([v.shape[-1], k.shape[-1]], -1)
    scores, last = q @ k.mT * between, decay[:, :, -1:]
    q, k, kept = q * decay.exp(), k * (last - decay).exp(), last.exp()
    state, outputs = v.new_zeros(heads, k.shape[-1], v.shape[-1]), []
    for chunk in range(v.shape[1]):
        updates = written[:, chunk] - read[:, chunk] @ state
        outputs.append(q[:, chunk] @ state + scores[:, chunk] @ updates)
        state = state * kept[:, chunk] + k[:, chunk].mT @ updates
    return torch.cat(outputs, 1)[:, :tokens].transpose(0, 1).to(value.dtype)


def _chunk_indices(tokens: int, heads: int, device: Any) -> SimpleNamespace:
    """What the engine works out on the host once a step, so that no layer has to wait for the device."""
    utils, ends = triton_module("fla.utils"), torch.tensor([0, tokens], dtype=torch.int32)
    summed_tokens = 1 << (max(_SUMMED_ELEMENTS // (heads * _CHUNK), 1) - 1).bit_length()
    indices = {
        "chunk_indices_chunk64": utils.prepare_chunk_indices(ends, _CHUNK),
        "chunk_offsets_chunk64": utils.prepare_chunk_offsets(ends, _CHUNK),
        "update_chunk_offsets_chunk64": utils.prepare_update_chunk_offsets(ends, _CHUNK),
        "final_chunk_indices_chunk64": utils.prepare_final_chunk_indices(ends, _CHUNK),
        "chunk_indices_large_block": utils.prepare_chunk_indices(ends, _SOLVED_TOKENS),
        "block_indices_cumsum": utils.prepare_chunk_indices(ends, summed_tokens),
    }
    return SimpleNamespace(
        **{name: tensor.to(device) for name, tensor in indices.items()},
        cu_seqlens_host=(0, tokens),
        chunk_indices_chunk64_host=tuple(indices["chunk_indices_chunk64"].flatten().tolist()),
        # No request is empty, so none has to be left out.
        cu_seqlens_kern=None,
        keep_meta=None,
    )


def prompt_rule(state: Tensor, tokens: int, npu: bool) -> Rule:
    """Over one prompt. `state` is that of one request, and holds zeros."""
    if not npu:
        return _in_chunks
    forward = triton_module("fla.chunk").chunk_gated_delta_rule_fwd
    # It asks the running engine for its batch and its context-parallel group. This copy of it is told there is none.
    alone = {
        "get_forward_context": lambda: SimpleNamespace(attn_metadata=None),
        "get_pcp_group": lambda: SimpleNamespace(world_size=1),
    }
    kernel = FunctionType(forward.__code__, forward.__globals__ | alone, argdefs=forward.__defaults__)
    ends, scale = torch.tensor([0, tokens], dtype=torch.int32, device=state.device), state.shape[2] ** -0.5
    takes_indices = "prebuilt_meta" in forward.__code__.co_varnames
    prebuilt = {"prebuilt_meta": _chunk_indices(tokens, state.shape[1], state.device)} if takes_indices else {}

    def rule(query: Tensor, key: Tensor, value: Tensor, beta: Tensor, g: Tensor) -> Tensor:
        inputs = (x.contiguous().unsqueeze(0) for x in (query, key, value, g, beta))
        output: Tensor = kernel(*inputs, scale, state, True, ends, **prebuilt)[1][0]
        return output

    return rule


def step_rule(state: Tensor) -> Rule:
    """In plain torch, over one token of each request. `state` is (requests, heads, key dim, value dim)."""

    def rule(query: Tensor, key: Tensor, value: Tensor, beta: Tensor, g: Tensor) -> Tensor:
        q, k = (x.to(state.dtype).repeat_interleave(value.shape[1] // x.shape[1], 1).unsqueeze(2) for x in (query, key))
        state.mul_(g.exp()[..., None, None])
        state.addcmul_(k.mT, beta[..., None, None] * (value.unsqueeze(2) - k @ state))
        output: Tensor = (q @ state).squeeze(2) / state.shape[2] ** 0.5
        return output.to(value.dtype)

    return rule


def ascend_step_rule(state: Tensor) -> Rule:
    """The engine's kernel from vllm-ascend 0.20.2, and before that CANN's own, which takes only a bf16 state.

    Both want the value dim of the state first.
    """
    stored, lines = state.mT.contiguous(), torch.arange(len(state), dtype=torch.int32, device=state.device)
    custom, scale = has_custom_operator(_RECURRENT), state.shape[2] ** -0.5
    kernel = custom_operator(_RECURRENT) if custom else torch_npu.npu_recurrent_gated_delta_rule
    # The engine's kernel takes the position of the first token before the requests' lengths.
    lengths = lines.new_tensor([0] * custom + [1] * len(state))
    requests = {"actual_seq_lengths": lengths, "ssm_state_indices": lines}
    return lambda query, key, value, beta, g: kernel(query, key, value, stored, beta=beta, g=g, scale=scale, **requests)


class _DeltaRule(Operator):
    """Inputs: query and key (T, key heads, key dim), of length 1; value (T, heads, dim); beta and fp32 g (T, heads)."""

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        query, key, value, beta, g = slots(case, "query", "key", "value", "beta", "g")
        expect(query, "the query", (None, None, None), *FLOATS)
        expect(key, "the key", query.shape, query.dtype)
        expect(value, "the value", (query.shape[0], None, None), query.dtype)
        require(value.shape[1] % query.shape[1] == 0, "the value's heads must be a multiple of the key's")
        expect(beta, "beta", value.shape[:2], query.dtype)
        expect(g, "g", value.shape[:2], "fp32")
        return [value]

    def token_axes(self, case: Case) -> TokenAxes:
        return dict.fromkeys(range(5), 0)

    def state(self, case: Case, requests: int) -> TensorSpec:
        (_, _, key_dim), (_, heads, dim) = case.inputs[1].shape, case.inputs[2].shape
        return TensorSpec((requests, heads, key_dim, dim), "fp32")

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        query, key, value, beta, g = case.inputs[:5]
        pair = (torch.nn.functional.normalize(make.normal(spec), dim=-1) for spec in (query, key))
        return [*pair, make.normal(value), make.uniform(beta, 0.1, 0.9), make.uniform(g, -0.3, -0.1)]

    def flops(self, case: Case) -> int:
        # Reading the state by the key and by the query, and adding to it.
        return 4 * self.state(case, case.inputs[0].shape[0]).numel


class ChunkGatedDeltaRule(_DeltaRule):
    """One prompt of T tokens, in chunks of 64. On Ascend it is a chain of Triton kernels, timed together."""

    kernel_type = "ChunkGatedDeltaRule"
    ascend = Reference("vllm_ascend.ops.triton.fla.chunk.chunk_gated_delta_rule")

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        return lambda: _in_chunks(*tensors)

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        rule = prompt_rule(tensors[4].new_zeros(self.state(case, 1).shape), len(tensors[0]), npu=True)
        return lambda: rule(*tensors)

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        return [prompt_expected(len(tensors[0]), lambda run: exact_prompt(*(exact(x[run]) for x in tensors)))]

    def footprint(self, case: Case) -> int:
        # The portable call holds a dozen tensors of the value's size in fp32.
        return 64 * case.inputs[2].numel + super().footprint(case)


class RecurrentGatedDeltaRule(_DeltaRule):
    """One token of each of T requests, as Qwen3.5 decodes. Their fp32 state is no slot."""

    kernel_type = "RecurrentGatedDeltaRule"
    ascend = Reference(f"torch.ops._C_ascend.{_RECURRENT}")

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        return [*super().inputs(case, make), make.normal(self.state(case, case.inputs[0].shape[0]))]

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        rule = step_rule(tensors[5])
        return lambda: rule(*tensors[:5])

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        if has_custom_operator(_RECURRENT):
            rule = ascend_step_rule(tensors[5])
            return lambda: rule(*tensors[:5])
        # That module came with 0.19.1, whose engine has left the Triton kernel of 0.18 for CANN's.
        if importlib.util.find_spec("vllm_ascend.ops.gdn"):
            raise NotImplementedError("this release of vllm-ascend decodes with a kernel that takes no fp32 state")
        kernel = triton_module("fla.sigmoid_gating").fused_sigmoid_gating_delta_rule_update
        query, key, value, beta, g, state = tensors
        # The kernel works out its gates, so it is given the a and b from which they come when its weights are 0.
        a, b, zeros = (-g).expm1().log().to(beta.dtype), beta.float().logit().to(beta.dtype), g.new_zeros(g.shape[1])
        starts = torch.arange(len(state) + 1, dtype=torch.int32, device=state.device)
        packed = [x.unsqueeze(0) for x in (query, key, value)]
        return lambda: kernel(zeros, a, zeros, 1.0, 20.0, *packed, b, state, starts[:-1], cu_seqlens=starts)[0]

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        *token, state = (exact(pick.along(x, 0, 8)) for x in tensors)
        return [Expected(exact_step(state, *token), lambda output: pick.along(output, 0, 8))]

    def bytes_moved(self, case: Case) -> int:
        return super().bytes_moved(case) + 2 * self.state(case, case.inputs[0].shape[0]).nbytes

    def footprint(self, case: Case) -> int:
        return 2 * self.bytes_moved(case) + super().footprint(case)
