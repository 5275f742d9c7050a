"""The steps before multi-head latent attention, which fill its two caches."""

import math
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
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
from opledger.collectors.operators.builtin.indexing import cached
from opledger.collectors.operators.builtin.matmul import INT8_DEVIATION, int8_operand, int8_product, int8_rows
from opledger.collectors.operators.builtin.norm import EPSILON, rms_normalised
from opledger.collectors.operators.builtin.quantise import to_int8
from opledger.collectors.operators.builtin.rope import cos_and_sin, deinterleaved, rotate_half, rotated
from opledger.collectors.operators.lengths import settled
from opledger.collectors.operators.tokens import TokenAxes
from opledger.collectors.operators.vllm_ascend import custom_operator
from opledger.core.tensors import HOLE, NZ


class KvRmsNormRopeCache(Operator):
    """Normalises the latent part of each token, rotates the rest, and writes both into paged caches."""

    kernel_type = "KvRmsNormRopeCache"
    serves = ("tensor_cast.kv_rmsnorm_rope_cache.default",)
    ascend = Reference("torch_npu.npu_kv_rmsnorm_rope_cache", ("aclnnKvRmsNormRopeCache", "aclnnKvRmsNormRopeCacheV2"))

    def layout(self, case: Case) -> Sequence[TensorSpec]:
        return [*slots(case, "kv", "gamma", "cos", "sin", "slots", "RoPE cache", "latent cache"), *[HOLE] * 5]

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        kv, gamma, cos, sin, positions, rope_cache, latent_cache = case.inputs[:7]
        expect(kv, "kv", (None, 1, None, None), "bf16", "fp16")
        expect(gamma, "gamma", (None,), kv.dtype)
        *leading, width = kv.shape
        rope, tokens = width - gamma.numel, math.prod(leading)
        require(rope > 0 and rope % 2 == 0, "kv must be longer than gamma by an even RoPE dimension")
        for name, table in (("cos", cos), ("sin", sin)):
            expect(table, name, (*leading, rope), kv.dtype)
        expect(positions, "the slots", (tokens,), "int64")
        expect(rope_cache, "the RoPE cache", (None, None, 1, rope), kv.dtype)
        expect(latent_cache, "the latent cache", (*rope_cache.shape[:3], gamma.numel), kv.dtype)
        require(tokens <= rope_cache.numel // rope, f"the caches have only {rope_cache.numel // rope} slots")
        return [rope_cache, latent_cache, cos, TensorSpec((*leading, gamma.numel), kv.dtype)]

    def ascend_limit(self, case: Case) -> str:
        widths = case.inputs[1].numel, case.inputs[2].shape[-1]
        return "" if widths == (_LATENT, _ROPE) else "a latent width of 512 and a RoPE width of 64"

    def token_axes(self, case: Case) -> TokenAxes:
        return {}

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        kv, gamma, cos, _, positions, *caches = case.inputs[:7]
        return [
            make.normal(kv, std=3),
            make.normal(gamma, mean=1, std=0.2),
            *cos_and_sin(cos, make),
            make.distinct(positions, math.prod(caches[0].shape[:2])),
            *map(make.normal, caches),
        ]

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        kv, gamma, cos, sin, positions, *caches = tensors
        latent, rope = kv.split([len(gamma), cos.shape[-1]], -1)
        rows = [cache.flatten(0, 2) for cache in caches]

        def call() -> tuple[Tensor, ...]:
            parts = rotate_half(deinterleaved(rope), cos, sin), torch.rms_norm(latent, gamma.shape, gamma, EPSILON)
            for cache, part in zip(rows, parts, strict=True):
                cache.index_copy_(0, positions, part.flatten(0, 2))
            return (*caches, *parts)

        return call

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        return lambda: torch_npu.npu_kv_rmsnorm_rope_cache(
            *tensors, epsilon=EPSILON, cache_mode="PA", is_output_kv=True
        )

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        kv, gamma, cos, sin, positions = tensors[:5]
        latent, rope = pick.rows(kv).split([len(gamma), cos.shape[-1]], -1)
        parts = rotated(deinterleaved(rope), pick.rows(cos), pick.rows(sin)), rms_normalised(latent, gamma)
        written = pick.along(positions, 0, 64)
        return [*(cached(part, written) for part in parts), *(Expected(part, pick.rows) for part in parts)]

    def bytes_moved(self, case: Case) -> int:
        return 2 * case.inputs[0].nbytes

    def footprint(self, case: Case) -> int:
        return 2 * sum(spec.nbytes for spec in case.inputs) + 4 * case.inputs[0].nbytes


_SIZES = ("num_tokens", "hidden_size", "local_num_heads", "q_lora_rank")
_FIXED = {
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "cache_mode": "krope_ctkv",
    "quant_mode": "per_tensor_quant_asymm",
    "weight_format": NZ,
    "enable_inner_out": True,
    "weight_quantized": True,
}
_LATENT, _ROPE = 512, 64
_NZ_ID = 29
# An activation of 1 becomes this many int8 steps.
_STEPS = 32
_SLOT_NAMES = (
    *("x", "down", "down_scale", "query_gamma", "query_beta", "up", "up_scale", "kv_gamma", "cos", "sin", "absorb"),
    *("latent_cache", "rope_cache", "positions", "quant_scale0", "quant_offset0", "bias0", "quant_scale1"),
    *("quant_offset1", "bias1", "ctkv_scale", "q_nope_scale"),
)


def _matrix(weight: Tensor) -> Tensor:
    """A weight stored as (1, K / 32, N, 32), as (K, N)."""
    return weight[0].transpose(0, 1).flatten(1).T


class MlaPreprocess(Operator):
    """vllm-ascend's fused decode prologue: both int8 projections, norms, RoPE, weight absorption and cache writes.

    The 22 slots follow from the attributes, so a suite lists only x and gives local_num_heads and q_lora_rank.
    """

    kernel_type = "mla_preprocess_0_mix_aic"
    ascend = Reference("torch.ops._C_ascend.mla_preprocess")
    version = 2

    def attributes(self, case: Case) -> Mapping[str, Any]:
        require(len(case.inputs) in (1, len(_SLOT_NAMES)), "takes the input x, or the profiler's 22")
        x, whole = case.inputs[0], len(case.inputs) > 1
        expect(x, "x", (None, None), "bf16")
        if whole:
            expect(case.inputs[10], "the absorbed weight", (None, None, _LATENT))
            expect(case.inputs[11], "the latent cache", (None, None, 1, _LATENT))
        defaults = {
            "local_num_heads": case.inputs[10].logical_shape[0] if whole else None,
            "qk_nope_head_dim": case.inputs[10].logical_shape[1] if whole else 128,
            "q_lora_rank": case.inputs[3].numel if whole else None,
            "block_size": case.inputs[11].shape[1] if whole else 128,
        }
        given = {name: value for name, value in case.attrs.items() if name in defaults}
        sizes = integer_attributes(Case.of(case.kernel_type, (), (), given), **defaults)
        require(min(sizes.values()) > 0, f"{', '.join(sizes)} must be positive")
        require(x.shape[0] <= 1024, "takes at most 1024 tokens")
        require(x.shape[1] % 32 == sizes["q_lora_rank"] % 32 == 0, "x's width and q_lora_rank must be multiples of 32")
        require(sizes["qk_nope_head_dim"] % 16 == 0, "qk_nope_head_dim must be a multiple of 16")
        attrs = {"num_tokens": x.shape[0], "hidden_size": x.shape[1], "metadata_completeness": "complete"}
        return settled(case, attrs | sizes | _FIXED, "num_tokens", "hidden_size", *_FIXED)

    def layout(self, case: Case) -> Sequence[TensorSpec]:
        tokens, hidden, heads, rank = (case.attrs[name] for name in _SIZES)
        nope, block_size = case.attrs["qk_nope_head_dim"], case.attrs["block_size"]
        down, up = rank + _LATENT + _ROPE, heads * (nope + _ROPE)
        cache = (math.ceil(tokens / block_size), block_size, 1)

        def spec(*shape: int, dtype: str = "bf16") -> TensorSpec:
            return TensorSpec(shape, dtype)

        def quantisation(width: int) -> list[TensorSpec]:
            return [spec(1), spec(1, dtype="int8"), spec(width, dtype="int32")]

        return [
            spec(tokens, hidden),
            *(TensorSpec((1, hidden // 32, down, 32), "int8", NZ), spec(down, dtype="fp32"), spec(rank), spec(rank)),
            *(TensorSpec((1, rank // 32, up, 32), "int8", NZ), spec(up, dtype="fp32"), spec(_LATENT)),
            *(spec(tokens, _ROPE), spec(tokens, _ROPE), spec(heads, nope, _LATENT)),
            *(spec(*cache, _LATENT), spec(*cache, _ROPE), spec(tokens, dtype="int32")),
            *(*quantisation(down), *quantisation(up), spec(1), spec(1)),
        ]

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        tokens, _, heads, rank = (case.attrs[name] for name in _SIZES)
        latent, rope = (TensorSpec((tokens, heads, width), "bf16") for width in (_LATENT, _ROPE))
        return [latent, case.inputs[11], rope, case.inputs[12], TensorSpec((tokens, rank), "bf16")]

    def token_axes(self, case: Case) -> TokenAxes:
        return {}

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        specs = dict(zip(_SLOT_NAMES, case.inputs, strict=True))
        made = dict(zip(("cos", "sin"), cos_and_sin(specs["cos"], make), strict=True))
        for stage, name in enumerate(("down", "up")):
            unit = 1 / (_STEPS * INT8_DEVIATION * math.sqrt(specs[name].shape[1] * 32))
            made[name] = make.like(TensorSpec(specs[name].shape, "int8"))
            made[f"{name}_scale"] = make.uniform(specs[f"{name}_scale"], unit / 2, 2 * unit)
            made[f"quant_scale{stage}"] = make.values(specs[f"quant_scale{stage}"], 1 / _STEPS)
            made[f"quant_offset{stage}"] = make.values(specs[f"quant_offset{stage}"], 0)
        made |= {name: make.normal(specs[name], mean=1, std=0.1) for name in ("query_gamma", "kv_gamma")}
        made |= {name: make.values(specs[name], 1) for name in ("ctkv_scale", "q_nope_scale")}
        made["query_beta"] = make.normal(specs["query_beta"], std=0.1)
        made["absorb"] = make.normal(specs["absorb"], std=specs["absorb"].shape[1] ** -0.5)
        made["positions"] = make.distinct(specs["positions"], math.prod(specs["rope_cache"].shape[:2]))
        return [made[name] if name in made else make.like(spec) for name, spec in specs.items()]

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        t = SimpleNamespace(**dict(zip(_SLOT_NAMES, tensors, strict=True)))
        down, up = (int8_operand(_matrix(weight)) for weight in (t.down, t.up))
        positions, rank = t.positions.long(), len(t.query_gamma)

        def call() -> tuple[Tensor, ...]:
            quantised = to_int8(t.x.float() / t.quant_scale0 + t.quant_offset0)
            projected = ((int8_product(int8_rows(quantised), down, len(t.x)) + t.bias0) * t.down_scale).to(t.x.dtype)
            latent, key_rope, query = projected.split([_LATENT, _ROPE, rank], -1)
            t.latent_cache.flatten(0, 2).index_copy_(
                0, positions, torch.rms_norm(latent, [_LATENT], t.kv_gamma, EPSILON)
            )
            t.rope_cache.flatten(0, 2).index_copy_(0, positions, rotate_half(key_rope, t.cos, t.sin))
            inner = torch.rms_norm(query, [rank], t.query_gamma, EPSILON) + t.query_beta
            quantised = to_int8(inner.float() / t.quant_scale1 + t.quant_offset1)
            heads = ((int8_product(int8_rows(quantised), up, len(t.x)) + t.bias1) * t.up_scale).to(t.x.dtype)
            heads = heads.unflatten(1, (len(t.absorb), -1))
            absorbed = torch.bmm(heads[..., :-_ROPE].transpose(0, 1), t.absorb).transpose(0, 1).contiguous()
            query_rope = rotate_half(heads[..., -_ROPE:], t.cos[:, None], t.sin[:, None])
            return absorbed, t.latent_cache, query_rope, t.rope_cache, inner

        return call

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        kernel, x = custom_operator("mla_preprocess"), tensors[0]
        latent, rope, inner = (x.new_empty(spec.shape) for spec in case.outputs[::2])
        # The two weights are laid out in tiles already, so this only labels them, as vllm-ascend does.
        tensors = [torch_npu.npu_format_cast(t, _NZ_ID) if slot in (1, 5) else t for slot, t in enumerate(tensors)]
        modes = [case.attrs[name] for name in ("cache_mode", "quant_mode", "enable_inner_out")]
        return lambda: kernel(*tensors, *modes, latent, tensors[11], rope, tensors[12], inner)

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        t = SimpleNamespace(**dict(zip(_SLOT_NAMES, tensors, strict=True)))

        def tokens(tensor: Tensor) -> Tensor:
            return exact(pick.along(tensor, 0, 4))

        def project(rows: Tensor, weight: Tensor, bias: Tensor, scale: Tensor) -> Tensor:
            steps = (rows * _STEPS).round().clamp(-128, 127).unflatten(1, (-1, 32))
            return (torch.einsum("tkc,knc->tn", steps, exact(weight)[0]) + exact(bias)) * exact(scale)

        cos, sin, written = tokens(t.cos), tokens(t.sin), pick.along(t.positions, 0, 4)
        projected = project(tokens(t.x), t.down, t.bias0, t.down_scale)
        latent, key_rope, query = projected.split([_LATENT, _ROPE, len(t.query_gamma)], -1)
        inner = rms_normalised(query, t.query_gamma) + exact(t.query_beta)
        heads = project(inner, t.up, t.bias1, t.up_scale).unflatten(1, (len(t.absorb), -1))
        loose = 2**-4  # A bf16 rounding before the second quantisation moves some values by a step.
        return [
            Expected(torch.einsum("thn,hnl->thl", heads[..., :-_ROPE], exact(t.absorb)), tokens, loose),
            cached(rms_normalised(latent, t.kv_gamma), written, loose),
            Expected(rotated(heads[..., -_ROPE:], cos[:, None], sin[:, None]), tokens, loose),
            cached(rotated(key_rope, cos, sin), written, loose),
            Expected(inner, tokens, loose),
        ]

    def flops(self, case: Case) -> int:
        return 2 * case.inputs[0].shape[0] * sum(case.inputs[slot].numel for slot in (1, 5, 10))

    def bytes_moved(self, case: Case) -> int:
        return sum(spec.nbytes for spec in (*case.inputs[:11], *case.outputs[::2]))
