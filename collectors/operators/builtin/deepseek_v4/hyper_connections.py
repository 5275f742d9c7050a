"""Hyper-connections: the residual is several streams, which are merged before a sublayer and mixed after it.

Streams are (tokens, streams, width), and may have a batch axis in front.
"""

import math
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
)
from opledger.collectors.operators.builtin.norm import EPSILON
from opledger.collectors.operators.tokens import TokenAxes
from opledger.collectors.operators.vllm_ascend import custom_operator
from opledger.core.tensors import FLOATS


def _streams(spec: TensorSpec, *dtypes: str) -> tuple[tuple[int, ...], int, int]:
    """The axes that count tokens, the number of streams, and their width."""
    expect(spec, "the streams", None, *dtypes)
    require(len(spec.shape) in (3, 4), "the streams must be (tokens, streams, width)")
    return spec.shape[:-2], spec.shape[-2], spec.shape[-1]


def _token_axes(case: Case, streams: int, *others: int) -> TokenAxes:
    return dict.fromkeys((streams, *others), len(case.inputs[streams].shape) - 3)


def _sampler(pick: Picker, streams: Tensor) -> Callable[[Tensor], Tensor]:
    """Takes the same few tokens, in float64, from any tensor that starts with the streams' token axes."""
    return lambda tensor: exact(pick.along(tensor.flatten(0, streams.ndim - 3), 0, 8))


def _inverse_rms(x: Tensor) -> Tensor:
    return x.flatten(-2).float().square().mean(-1, keepdim=True).add_(EPSILON).rsqrt_()


def _exact_inverse_rms(x: Tensor) -> Tensor:
    return (torch.einsum("tsd,tsd->t", x, x)[:, None] / x[0].numel() + EPSILON) ** -0.5


def _mixes(x: Tensor, weight: Tensor) -> Tensor:
    return torch.nn.functional.linear(x.flatten(-2).float(), weight) * _inverse_rms(x)


def _exact_mixes(x: Tensor, weight: Tensor) -> Tensor:
    return torch.einsum("tsd,msd->tm", x, exact(weight).view(-1, *x.shape[1:])) * _exact_inverse_rms(x)


def _merged(x: Tensor, logits: Tensor) -> Tensor:
    return ((logits.sigmoid() + EPSILON).unsqueeze(-2) @ x.float()).squeeze(-2).to(x.dtype)


def _exact_merged(x: Tensor, logits: Tensor) -> Tensor:
    return (x * (1 / (1 + (-logits).exp()) + EPSILON)[..., None]).sum(1)


class HcPreInvRms(Operator):
    """One over the root mean square of all of a token's streams."""

    kernel_type = "HcPreInvRms"
    serves = ("tensor_cast.hc_pre_inv_rms.default",)
    ascend = Reference("torch.ops._C_ascend.npu_hc_pre_inv_rms", ("aclnnHcPreInvRms",))

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        tokens, _, _ = _streams(slots(case, "streams")[0], *FLOATS)
        return [TensorSpec((*tokens, 1), "fp32")]

    def token_axes(self, case: Case) -> TokenAxes:
        return _token_axes(case, 0)

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        return lambda: _inverse_rms(tensors[0])

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        kernel = custom_operator("npu_hc_pre_inv_rms")
        return lambda: kernel(tensors[0], EPSILON)

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        some = _sampler(pick, tensors[0])
        return [Expected(_exact_inverse_rms(some(tensors[0])), some)]

    def footprint(self, case: Case) -> int:
        return super().footprint(case) + 8 * case.inputs[0].numel


class _Splitting(Operator):
    """Splits each token's mixes in three: weights that merge its streams, and the two inputs of HcPost.

    The last is a matrix, whose rows and then columns are normalised in each of `sinkhorn_iters` rounds.
    """

    def attributes(self, case: Case) -> Mapping[str, Any]:
        attrs = integer_attributes(case, sinkhorn_iters=20)
        require(0 < attrs["sinkhorn_iters"] <= 1000, "sinkhorn_iters must be from 1 to 1000")
        return attrs

    def split_outputs(self, x: TensorSpec, scale: TensorSpec, base: TensorSpec) -> list[TensorSpec]:
        tokens, count, width = _streams(x, "bf16")
        expect(scale, "the scale", (3,), "fp32")
        expect(base, "the base", (count * (count + 2),), "fp32")
        mixing = (TensorSpec((*tokens, *shape), "fp32") for shape in ((count,), (count, count)))
        return [TensorSpec((*tokens, width), x.dtype), *mixing]

    def split(self, case: Case, mixes: Tensor, x: Tensor, scale: Tensor, base: Tensor) -> tuple[Tensor, ...]:
        count = x.shape[-2]
        sizes = [count, count, count * count]
        parts = zip(mixes.split(sizes, -1), scale.unbind(), base.tensor_split([count, 2 * count]), strict=True)
        pre, post, logits = (part * factor + offset for part, factor, offset in parts)
        matrix = logits.unflatten(-1, (count, count)).softmax(-1) + EPSILON
        for axis in [-2, *[-1, -2] * (case.attrs["sinkhorn_iters"] - 1)]:
            matrix /= matrix.sum(axis, keepdim=True) + EPSILON
        return _merged(x, pre), 2 * post.sigmoid(), matrix

    def exact_split(self, case: Case, mixes: Tensor, x: Tensor, scale: Tensor, base: Tensor) -> list[Tensor]:
        """The reference keeps the matrix as it is, and refines one factor for each row and one for each column."""
        count = x.shape[1]
        logits = mixes * exact(scale)[[0] * count + [1] * count + [2] * count**2] + exact(base)
        matrix = logits[:, 2 * count :].exp().view(-1, count, count)
        rows = columns = torch.ones_like(matrix[:, :, :1])
        for _ in range(case.attrs["sinkhorn_iters"]):
            rows = 1 / (matrix @ columns)
            columns = 1 / (matrix.mT @ rows)
        post = 1 + (logits[:, count : 2 * count] / 2).tanh()
        return [_exact_merged(x, logits[:, :count]), post, rows * matrix * columns.mT]

    def footprint(self, case: Case) -> int:
        return super().footprint(case) + 8 * max(spec.numel for spec in case.inputs)


class HcPreSinkhorn(_Splitting):
    """The split alone, with its inputs in the simulator's order. The mixes are normalised already."""

    kernel_type = "HcPreSinkhorn"
    serves = ("tensor_cast.hc_pre_sinkhorn.default",)
    ascend = Reference("torch.ops._C_ascend.npu_hc_pre_sinkhorn", ("aclnnHcPreSinkhorn",))

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        mixes, x, scale, base = slots(case, "mixes", "streams", "scale", "base")
        outputs = self.split_outputs(x, scale, base)
        expect(mixes, "the mixes", (*x.shape[:-2], *base.shape), "fp32")
        return outputs

    def token_axes(self, case: Case) -> TokenAxes:
        return _token_axes(case, 1, 0)

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        mixes, x, scale, base = case.inputs
        return [make.normal(mixes), make.normal(x), make.uniform(scale, 0.25, 1), make.normal(base, std=0.5)]

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        return lambda: self.split(case, *tensors)

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        kernel, (mixes, x, scale, base) = custom_operator("npu_hc_pre_sinkhorn"), tensors
        inverse_rms, rounds = mixes.new_ones((*mixes.shape[:-1], 1)), case.attrs["sinkhorn_iters"]
        return lambda: kernel(mixes, inverse_rms, scale, base, x, x.shape[-2], rounds, EPSILON)

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        mixes, x, scale, base = tensors
        some = _sampler(pick, x)
        merged, *mixing = self.exact_split(case, some(mixes), some(x), scale, base)
        return [Expected(merged, some), *(Expected(values, some, 2**-10) for values in mixing)]

    def flops(self, case: Case) -> int:
        return case.inputs[1].numel


class HcPre(_Splitting):
    """HcPreInvRms, the product that gives the mixes, and HcPreSinkhorn in one kernel, as vllm-ascend serves them."""

    kernel_type = "HcPre"
    ascend = Reference("torch.ops._C_ascend.npu_hc_pre_v2", ("aclnnHcPre",))

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        x, weight, scale, base = slots(case, "streams", "weight", "scale", "base")
        outputs = self.split_outputs(x, scale, base)
        expect(weight, "the weight", (*base.shape, math.prod(x.shape[-2:])), "fp32")
        return outputs

    def token_axes(self, case: Case) -> TokenAxes:
        return _token_axes(case, 0)

    def ascend_limit(self, case: Case) -> str:
        return "" if case.inputs[0].shape[-2:] in ((4, 4096), (4, 7168)) else "4 streams of 4,096 or 7,168"

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        return _projecting_inputs(case, make)

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        x, weight, scale, base = tensors
        return lambda: self.split(case, _mixes(x, weight), x, scale, base)

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        kernel, count, rounds = custom_operator("npu_hc_pre_v2"), tensors[0].shape[-2], case.attrs["sinkhorn_iters"]
        return lambda: kernel(*tensors, count, rounds, EPSILON, EPSILON)

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        x, weight, scale, base = tensors
        some = _sampler(pick, x)
        results = self.exact_split(case, _exact_mixes(some(x), weight), some(x), scale, base)
        # A device may multiply fp32 matrices at less than full precision, so all three get bf16's tolerance.
        return [Expected(values, some, 2**-5) for values in results]

    def flops(self, case: Case) -> int:
        return 2 * case.inputs[0].numel * case.inputs[1].shape[0]


def _projecting_inputs(case: Case, make: Maker) -> list[Any]:
    x, weight, scale, base = case.inputs
    return [
        make.normal(x, std=2),
        make.weight(weight, std=weight.shape[1] ** -0.5),
        make.uniform(scale, 0.25, 1),
        make.normal(base, std=0.5),
    ]


class HcPost(Operator):
    """Each new stream is its share of the sublayer's output, plus a mix of the old streams."""

    kernel_type = "HcPost"
    serves = ("tensor_cast.hc_post.default",)
    ascend = Reference("torch.ops._C_ascend.npu_hc_post", ("aclnnHcPost",))

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        x, streams, shares, matrix = slots(case, "x", "streams", "shares", "matrix")
        tokens, count, width = _streams(streams, *FLOATS)
        expect(x, "x", (*tokens, width), streams.dtype)
        expect(shares, "the shares", (*tokens, count), *FLOATS)
        expect(matrix, "the matrix", (*tokens, count, count), shares.dtype)
        return [streams]

    def token_axes(self, case: Case) -> TokenAxes:
        return _token_axes(case, 1, 0, 2, 3)

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        x, streams, shares, matrix = tensors
        return lambda: (matrix.mT.float() @ streams.float()).addcmul_(shares[..., None], x[..., None, :]).to(x.dtype)

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        kernel = custom_operator("npu_hc_post")
        if tensors[1].ndim == 4:
            return lambda: kernel(*tensors)
        batched = [tensor[None] for tensor in tensors]
        return lambda: kernel(*batched)[0]

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        some = _sampler(pick, tensors[1])
        x, streams, shares, matrix = map(some, tensors)
        mixed = shares[:, :, None] * x[:, None]
        for old in range(streams.shape[1]):
            mixed += matrix[:, old, :, None] * streams[:, old, None]
        return [Expected(mixed, some)]

    def flops(self, case: Case) -> int:
        return 2 * case.inputs[1].numel * case.inputs[1].shape[-2]

    def footprint(self, case: Case) -> int:
        return super().footprint(case) + 8 * case.inputs[1].numel


class HcHead(Operator):
    """Merges the streams after the last layer. It has no kernel, so its torch calls are timed together."""

    kernel_type = "HcHead"
    serves = ("tensor_cast.hc_head.default",)
    ascend = Reference("torch.nn.functional.linear")

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        x, weight, scale, base = slots(case, "streams", "weight", "scale", "base")
        tokens, count, width = _streams(x, *FLOATS)
        expect(weight, "the weight", (count, count * width), "fp32")
        expect(scale, "the scale", (1,), "fp32")
        expect(base, "the base", (count,), "fp32")
        return [TensorSpec((*tokens, width), x.dtype)]

    def token_axes(self, case: Case) -> TokenAxes:
        return _token_axes(case, 0)

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        return _projecting_inputs(case, make)

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        x, weight, scale, base = tensors

        def call() -> Tensor:
            wide = x.float()
            shares = (_mixes(wide, weight) * scale + base).sigmoid() + EPSILON
            merged: Tensor = (shares[..., None] * wide).sum(-2).to(x.dtype)
            return merged

        return call

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        x, weight, scale, base = tensors
        some = _sampler(pick, x)
        return [Expected(_exact_merged(some(x), _exact_mixes(some(x), weight) * exact(scale) + exact(base)), some)]

    def flops(self, case: Case) -> int:
        return 2 * case.inputs[0].numel * case.inputs[1].shape[0]

    def footprint(self, case: Case) -> int:
        return super().footprint(case) + 8 * case.inputs[0].numel
