"""What the compressor, the indexer and the attention share: requests, whose lengths decide the work and the slots."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from opledger.collectors.operators import (
    Case,
    Maker,
    Tensor,
    TensorSpec,
    exact,
    expect,
    require,
    torch,
)
from opledger.collectors.operators.lengths import request_lengths, settled

# The cores' shares of the work, which a kernel of its own computes once in a step. That kernel is not timed.
METADATA = TensorSpec((1024,), "int32")


@dataclass(frozen=True)
class Request:
    """`tokens` are its rows of the batch. They are the last of the `length` positions of its sequence."""

    tokens: range
    length: int

    @property
    def positions(self) -> range:
        return range(self.length - len(self.tokens), self.length)


def requests_of(case: Case) -> list[Request]:
    spans = itertools.pairwise([0, *case.attrs["actual_seq_lengths_values"]])
    lengths = case.attrs["actual_seq_lengths_kv_values"]
    return [Request(range(*span), length) for span, length in zip(spans, lengths, strict=True)]


def token_places(case: Case) -> list[tuple[int, int]]:
    """For each token of the batch, its request's number and its position in that request."""
    return [(number, position) for number, request in enumerate(requests_of(case)) for position in request.positions]


def blocks_of(positions: range, size: int) -> range:
    """The columns of a block table that hold these positions. There is always one, as no input may be empty."""
    return range(positions.start // size, max(positions.stop - 1, positions.start) // size + 1)


def paging(blocks: Sequence[range]) -> tuple[int, TensorSpec]:
    """The blocks that a cache needs for each request's columns, and the table's slot. Block 0 belongs to no request."""
    return 1 + sum(map(len, blocks)), TensorSpec((len(blocks), max(own.stop for own in blocks)), "int32")


def scattered_table(blocks: Sequence[range], make: Maker) -> Tensor:
    """Gives each request's columns blocks of their own, scattered over the cache. Other columns hold block 0."""
    count, spec = paging(blocks)
    table = torch.zeros(spec.shape, dtype=torch.int64)
    shuffled = 1 + torch.randperm(count - 1, generator=make.generator)
    for row, columns, own in zip(table, blocks, shuffled.split(list(map(len, blocks))), strict=True):
        row[columns.start : columns.stop] = own
    return make.values(spec, table)


def cache_rows(table: Tensor, requests: Tensor, positions: Tensor, size: int) -> Tensor:
    """The rows of a flattened cache that hold these positions, on the host. A negative position counts as 0."""
    positions = positions.clamp(min=0)
    return table.cpu().long()[requests, positions // size] * size + positions % size


def cached(cache: Tensor, columns: Sequence[int], positions: Sequence[int]) -> Tensor:
    """For a reference: one flat float64 row for each position of the request whose table row is `columns`."""
    places = [divmod(position, cache.shape[1]) for position in positions]
    return exact(cache[[columns[column] for column, _ in places], [offset for _, offset in places]]).flatten(1)


def first_input(case: Case, name: str, axes: int, *dtypes: str) -> TensorSpec:
    require(case.inputs and not case.inputs[0].absent, f"takes the input {name}")
    expect(case.inputs[0], name, (None,) * axes, *dtypes)
    require(case.inputs[0].format == "ND", f"{name} cannot be tiled")
    return case.inputs[0]


def request_attributes(case: Case, **defaults: int | None) -> dict[str, Any]:
    """The requests' lengths before compression, and the named sizes. One whose default is None is needed."""
    tokens = case.inputs[0].shape[0]
    query, kv = request_lengths(case.attrs, tokens, tokens)
    sizes = {name: case.attrs.get(name, default) for name, default in defaults.items()}
    for name, size in sizes.items():
        require(size is not None, f"needs the attribute {name}")
        require(type(size) is int and size > 0, f"{name} must be a positive whole number, not {size!r}")
    lengths = {"actual_seq_lengths_values": list(itertools.accumulate(query)), "actual_seq_lengths_kv_values": kv}
    return settled(case, lengths | {"avg_seq_len": sum(kv) // len(kv), "batch_size": len(kv)} | sizes)


def derived_slots(case: Case, derived: Sequence[TensorSpec]) -> Sequence[TensorSpec]:
    """The slots that follow from the first input and the attributes. A case lists that input alone, or all of them."""
    # A published row lacks the empty slots, and has the simulator's name for fp16.
    published = [replace(spec, dtype="bf16") if spec.dtype == "fp16" else spec for spec in derived if not spec.absent]
    if list(case.inputs) in (published, [spec for spec in derived if not spec.absent]):
        return derived
    require(len(case.inputs) in (1, len(derived)), f"takes its first input alone, or all {len(derived)} slots")
    for slot, (given, wanted) in enumerate(zip(case.inputs, derived, strict=False)):
        require(given == wanted, f"these attributes need {wanted} in slot {slot}")
    return derived
