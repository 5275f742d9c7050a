"""The requests of an attention case: their lengths, and their blocks of a paged cache."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from opledger.collectors.operators.declaration import require
from opledger.collectors.operators.inputs import Maker
from opledger.collectors.operators.lazy import Tensor, torch
from opledger.core.case import Case
from opledger.core.tensors import TensorSpec

MAX_REQUESTS = 2**16
# Columns of upstream's tables that say where a row came from, or repeat its shapes.
_DESCRIPTIVE = {
    "actual_seq_lengths_kv_shape",
    "actual_seq_lengths_shape",
    "attn_state",
    "block_table_shape",
    "case_id",
    "operator_input_shapes_raw",
    "phase",
    "source_profile",
}


def request_lengths(attrs: Mapping[str, Any], tokens: int, requests: int) -> tuple[list[int], list[int]]:
    """Each request's query and KV length: from the two lists, or evenly from `batch_size` and `avg_seq_len`."""
    kv = _integers(attrs, "actual_seq_lengths_kv_values")
    ends = _integers(attrs, "actual_seq_lengths_values")
    batch = len(kv) or len(ends) or (_integers(attrs, "batch_size") or [requests])[0]
    require(0 < batch <= tokens, f"{tokens} query tokens cannot be {batch} requests")
    require(batch <= MAX_REQUESTS, f"{batch} requests are more than the limit of {MAX_REQUESTS}")
    kv = kv or _integers(attrs, "avg_seq_len") * batch
    require(kv, "needs the attribute avg_seq_len, or actual_seq_lengths_kv_values")
    ends = ends or [tokens * (request + 1) // batch for request in range(batch)]
    query = [end - start for start, end in itertools.pairwise([0, *ends])]
    require(len(query) == len(kv) and ends[-1] == tokens, f"actual_seq_lengths_values must run up to {tokens}")
    require(
        all(0 < new <= total for new, total in zip(query, kv, strict=True)), "a request has fewer keys than queries"
    )
    return query, kv


def length_attributes(query: Sequence[int], kv: Sequence[int], block_size: int) -> dict[str, Any]:
    """The columns that describe the requests. A `block_size` of 0 means that nothing is paged."""
    return {
        "actual_seq_lengths_values": list(itertools.accumulate(query)),
        "actual_seq_lengths_kv_values": list(kv),
        "avg_seq_len": sum(kv) // len(kv),
        "batch_size": len(kv),
        "block_size": block_size,
        "block_table_valid_blocks": [math.ceil(length / block_size) for length in kv] if block_size else [],
        "metadata_completeness": "complete",
    }


def settled(case: Case, attrs: dict[str, Any], *fixed: str) -> dict[str, Any]:
    """`attrs`, provided that the case names no others and agrees on those that its shapes fix."""
    unknown = sorted(set(case.attrs) - set(attrs) - _DESCRIPTIVE)
    require(not unknown, f"has no attribute {', '.join(unknown)}")
    for name in fixed:
        require(case.attrs.get(name, attrs[name]) == attrs[name], f"these shapes need {name} {attrs[name]}")
    return attrs


def block_table(spec: TensorSpec, valid_blocks: Sequence[int], blocks: int, make: Maker) -> Tensor:
    """Gives each request blocks of its own, scattered over the cache as a server's are."""
    table = torch.zeros(spec.shape, dtype=torch.int64)
    shuffled = torch.randperm(blocks, generator=make.generator)[: sum(valid_blocks)]
    for request, own in enumerate(shuffled.split(list(valid_blocks))):
        table[request, : len(own)] = own
    return make.values(spec, table)


def _integers(attrs: Mapping[str, Any], name: str) -> list[int]:
    value = attrs.get(name, [])
    values = value if isinstance(value, list) else [value]
    require(all(type(item) is int for item in values), f"{name} must be whole numbers")
    return values
