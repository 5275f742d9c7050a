"""Reading and writing rows by index."""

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
    torch_npu,
)
from opledger.collectors.operators.tokens import TokenAxes
from opledger.core.tensors import FLOATS

INDEX_DTYPES = ("int32", "int64")


class GatherV2(Operator):
    kernel_type = "GatherV2"
    ascend = Reference("torch.nn.functional.embedding", ("aclnnEmbedding",))

    def operands(self, case: Case) -> tuple[TensorSpec, TensorSpec]:
        table, indices, _ = slots(case, "table", "indices", "axis", optional=1)
        expect(table, "the table", (None, None))
        return table, indices

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        table, indices = self.operands(case)
        expect(indices, "the indices", None, *INDEX_DTYPES)
        return [TensorSpec((*indices.shape, *table.shape[1:]), table.dtype)]

    def token_axes(self, case: Case) -> TokenAxes:
        return {1: 0}

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        table, indices = self.operands(case)
        return [make.weight(table), make.integers(indices, 0, table.shape[0])]

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        table, indices = tensors
        return lambda: torch.embedding(table, indices)

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        table, indices = tensors
        rows = torch.stack([exact(table[index]) for index in pick.along(indices.flatten(), 0).tolist()])
        return [Expected(rows, lambda output: pick.along(output.reshape(-1, *table.shape[1:]), 0), rtol=0)]

    def bytes_moved(self, case: Case) -> int:
        # Indices may repeat, so only the writing is certain.
        return case.outputs[0].nbytes


class GatherV3(GatherV2):
    kernel_type = "GatherV3"
    ascend = Reference("torch.index_select", ("aclnnIndexSelect",))

    def operands(self, case: Case) -> tuple[TensorSpec, TensorSpec]:
        source, index, _ = slots(case, "source", "index", "axis", optional=1)
        expect(source, "the source", None)
        expect(index, "the index", (None,))
        return source, index

    def token_axes(self, case: Case) -> TokenAxes:
        return {}

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        source, index = tensors
        return lambda: torch.index_select(source, 0, index)


class Index(GatherV2):
    """`source[index]`. The profiler lists two small metadata tensors between the two; the simulator does not."""

    kernel_type = "Index"
    ascend = Reference("torch.Tensor.__getitem__", ("aclnnIndex",))

    def operands(self, case: Case) -> tuple[TensorSpec, TensorSpec]:
        require(len(case.inputs) in (2, 4), "takes the inputs source; index")
        expect(case.inputs[0], "the source", None)
        return case.inputs[0], case.inputs[-1]

    def token_axes(self, case: Case) -> TokenAxes:
        return {}

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        source, index = tensors
        return lambda: source[index]


def scattered(target: Tensor, positions: Tensor, updates: Tensor, pick: Picker) -> Expected:
    """`target`, as rows like those of `updates`, after they are written at `positions`: some new rows, some old."""
    width = updates.numel() // len(updates)
    before, written = target.reshape(-1, width), updates.reshape(-1, width)
    source_of = {position: row for row, position in enumerate(positions.flatten().tolist())}
    checked = [*pick.along(positions.flatten(), 0).tolist(), *pick.indices(len(before)).tolist()]
    rows = [exact(written[source_of[row]] if row in source_of else before[row]) for row in checked]
    return Expected(torch.stack(rows), lambda output: output.reshape(-1, width)[checked], rtol=0)


def cached(values: Tensor, positions: Tensor, rtol: float | None = None) -> Expected:
    """A cache that holds the computed rows `values` at the token slots `positions`."""
    slots_written = positions.flatten().tolist()
    return Expected(values, lambda cache: cache.reshape(-1, cache.shape[-1])[slots_written], rtol)


class ScatterNdUpdate(Operator):
    kernel_type = "ScatterNdUpdate"
    ascend = Reference("torch_npu.npu_scatter_nd_update_", ("aclnnScatterNdUpdate",))

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        data, indices, updates = slots(case, "data", "indices", "updates")
        expect(data, "the data", (None, None), *FLOATS, "int8")
        expect(indices, "the indices", (None, 1), *INDEX_DTYPES)
        expect(updates, "the updates", (indices.numel, data.shape[1]), data.dtype)
        require(indices.numel <= data.shape[0], f"the data has only {data.shape[0]} rows")
        return [data]

    def token_axes(self, case: Case) -> TokenAxes:
        return {}

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        data, indices, updates = case.inputs[:3]
        return [make.like(data), make.distinct(indices, data.shape[0]), make.like(updates)]

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        data, indices, updates = tensors[0], tensors[1].flatten().long(), tensors[2]
        return lambda: data.index_copy_(0, indices, updates)

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        # In place, as vllm-ascend calls it. The other form copies all the data first.
        return lambda: torch_npu.npu_scatter_nd_update_(*tensors)

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        return [scattered(tensors[0], tensors[1], tensors[2], pick)]

    def bytes_moved(self, case: Case) -> int:
        return 2 * case.inputs[2].nbytes


class ReshapeAndCacheNdKernel(Operator):
    kernel_type = "ReshapeAndCacheNdKernel"
    serves = ("tensor_cast.reshape_and_cache.default",)
    ascend = Reference("torch_npu._npu_reshape_and_cache")

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        key, value, key_cache, value_cache, positions = slots(case, "key", "value", "key cache", "value cache", "slots")
        expect(key_cache, "the key cache", (None,) * 4, *FLOATS, "int8")
        expect(value_cache, "the value cache", (*key_cache.shape[:3], None), key_cache.dtype)
        expect(positions, "the slots", (None,), *INDEX_DTYPES)
        blocks, block_size, heads, _ = key_cache.shape
        for name, spec, cache in (("key", key, key_cache), ("value", value, value_cache)):
            expect(spec, f"the {name}", (positions.numel, None, *spec.shape[2:3]), cache.dtype)
            width = heads * cache.shape[3]
            require(spec.numel == positions.numel * width, f"each token's {name} must have {width} elements")
        require(positions.numel <= blocks * block_size, f"the cache has only {blocks * block_size} slots")
        return [key_cache, value_cache]

    def token_axes(self, case: Case) -> TokenAxes:
        # The key, the value and their slots in the cache.
        return {0: 0, 1: 0, 4: 0}

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        key, value, key_cache, value_cache = (make.like(spec) for spec in case.inputs[:4])
        positions = make.distinct(case.inputs[4], key_cache.shape[0] * key_cache.shape[1])
        key, value = key.view(-1, *key_cache.shape[2:]), value.view(-1, *value_cache.shape[2:])
        return [key, value, key_cache, value_cache, positions]

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        key, value, key_cache, value_cache, positions = tensors
        keys, values, positions = key_cache.flatten(0, 1), value_cache.flatten(0, 1), positions.long()
        return lambda: (keys.index_copy_(0, positions, key), values.index_copy_(0, positions, value))

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        key, value, key_cache, value_cache, positions = tensors
        # The simulator asks with int64 slots, so rows say so, but the kernel takes int32.
        positions = positions.int()

        def call() -> tuple[Tensor, Tensor]:
            torch_npu._npu_reshape_and_cache(
                key=key, value=value, key_cache=key_cache, value_cache=value_cache, slot_indices=positions
            )
            return key_cache, value_cache

        return call

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected]:
        key, value, key_cache, value_cache, positions = tensors
        return [scattered(key_cache, positions, key, pick), scattered(value_cache, positions, value, pick)]

    def bytes_moved(self, case: Case) -> int:
        return 2 * (case.inputs[0].nbytes + case.inputs[1].nbytes)

    def footprint(self, case: Case) -> int:
        return 2 * sum(spec.nbytes for spec in case.inputs)
