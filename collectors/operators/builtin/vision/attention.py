"""A vision tower's attention, in which every patch of an image sees every other, and nothing is cached."""

from collections.abc import Mapping, Sequence
from typing import Any

from opledger.collectors.operators import (
    Call,
    Case,
    Expected,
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
from opledger.collectors.operators.builtin.reduction import softmax
from opledger.collectors.operators.tokens import TokenAxes
from opledger.core.tensors import FLOATS

# vllm-ascend pads heads whose size lies strictly between these two up to the second.
_UNPADDED, _PADDED = 64, 128


class FlashAttentionScore(Operator):
    """Inputs: query, key and value (T, heads, dim). The attribute `images` divides T into equal parts."""

    kernel_type = "FlashAttentionScore"
    ascend = Reference("torch_npu.npu_fusion_attention", ("aclnnFlashAttentionVarLenScore",))

    def attributes(self, case: Case) -> Mapping[str, Any]:
        return integer_attributes(case, images=1)

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        (query, key, value), images = slots(case, "query", "key", "value"), case.attrs["images"]
        expect(query, "the query", (None, None, None), *FLOATS)
        expect(key, "the key", query.shape, query.dtype)
        expect(value, "the value", query.shape, query.dtype)
        require(images > 0 and query.shape[0] % images == 0, f"{query.shape[0]} patches are not {images} equal images")
        return [query]

    def token_axes(self, case: Case) -> TokenAxes:
        return dict.fromkeys(range(3), 0)

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        query, key, value = (x.unflatten(0, (case.attrs["images"], -1)).transpose(1, 2) for x in tensors[:3])
        attend = torch.nn.functional.scaled_dot_product_attention
        return lambda: attend(query, key, value).transpose(1, 2).flatten(0, 1)

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        (tokens, heads, dim), images = case.inputs[0].shape, case.attrs["images"]
        ends = [tokens // images * (image + 1) for image in range(images)]
        options = {"actual_seq_qlen": ends, "actual_seq_kvlen": ends, "scale": dim**-0.5}

        def padded(x: Tensor) -> Tensor:
            return torch.nn.functional.pad(x, (0, _PADDED - dim)) if _UNPADDED < dim < _PADDED else x

        return lambda: torch_npu.npu_fusion_attention(*map(padded, tensors[:3]), heads, "TND", **options)[0][..., :dim]

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        def sampled(x: Tensor) -> Tensor:
            """(images, heads, patches, dim), of a few images and heads."""
            return exact(pick.along(pick.along(x.unflatten(0, (case.attrs["images"], -1)), 0, 2), 2, 3)).transpose(1, 2)

        query, key, value = map(sampled, tensors[:3])
        weights = softmax(pick.along(query, 2, 16) @ key.mT / query.shape[-1] ** 0.5)
        return [Expected(weights @ value, lambda output: pick.along(sampled(output), 2, 16))]

    def flops(self, case: Case) -> int:
        query = case.inputs[0]
        return 4 * query.numel * (query.shape[0] // int(case.attrs["images"]))
