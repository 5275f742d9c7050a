"""Writing keys into a paged cache."""

import math
from collections.abc import Sequence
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
from opledger.collectors.operators.vllm_ascend import custom_operator
from opledger.core.tensors import FLOATS


class ScatterNdUpdateV2(Operator):
    """Writes each token's update at the block and offset that its row of indices gives."""

    kernel_type = "ScatterNdUpdateV2"
    ascend = Reference("torch.ops._C_ascend.npu_scatter_nd_update_v2", ("aclnnScatterNdUpdateV2",))

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        cache, places, updates = slots(case, "cache", "indices", "updates")
        expect(cache, "the cache", None, *FLOATS, "int8")
        require(len(cache.shape) > 2, "the cache needs axes of blocks, of offsets and of channels")
        expect(places, "the indices", (None, 2), "int32", "int64")
        expect(updates, "the updates", (places.shape[0], *cache.shape[2:]), cache.dtype)
        require(updates.numel <= cache.numel, f"the cache has only {math.prod(cache.shape[:2])} rows")
        return [cache]

    def token_axes(self, case: Case) -> TokenAxes:
        return {1: 0, 2: 0}

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        cache, places, updates = case.inputs
        blocks, size = cache.shape[:2]
        rows = torch.randperm(blocks * size, generator=make.generator)[: places.shape[0]]
        return [make.like(cache), make.values(places, torch.stack((rows // size, rows % size), 1)), make.like(updates)]

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        cache, places, updates = tensors
        indices = places.long().unbind(1)
        return lambda: cache.index_put_(indices, updates)

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        kernel = custom_operator("npu_scatter_nd_update_v2")

        def call() -> Any:
            kernel(*tensors)
            return tensors[0]

        return call

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        _, places, updates = tensors
        checked = pick.along(places, 0).tolist()

        def written(cache: Tensor) -> Tensor:
            return torch.stack([cache[block, offset] for block, offset in checked])

        return [Expected(exact(pick.along(updates, 0)), written, rtol=0)]

    def bytes_moved(self, case: Case) -> int:
        return case.inputs[1].nbytes + 2 * case.inputs[2].nbytes
