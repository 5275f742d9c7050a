"""What the newer reader compares besides the keys of keys.py. It follows that reader's source, and has not run."""

import json
import math
from dataclasses import replace

import pyarrow as pa

from opledger.collectors.operators.builtin.attention.fused import KEY_ROPE
from opledger.core.tensors import from_cells
from opledger.simulators.tensorcast.mapping.readers import Reading
from opledger.simulators.tensorcast.matching.keys import Keys, Lookup, keys_of
from opledger.storage.columns import codes

_REQUEST_COLUMNS = (
    *("actual_seq_lengths_values", "actual_seq_lengths_kv_values", "block_table_valid_blocks"),
    *("block_size", "kv_cache_mode", "phase"),
)


def keys_for(rows: pa.Table, lookup: Lookup, reading: Reading) -> Keys:
    """`keys_of` for the reader that a table is published for."""
    keys = keys_of(rows, lookup)
    if reading.newer and lookup.mode == "attention":
        further = codes(_requests, rows["input_shapes"], rows["attrs"])
    elif reading.by_scale:
        cells = ("input_shapes", "input_dtypes", "input_formats", "output_shapes", "output_dtypes")
        further = codes(_scales, *(rows[name] for name in cells))
    elif reading.newer and lookup.kernels == ("Cast",):
        # DeepSeek-V4's indexer asks for a cast by its result.
        further = codes(str, rows["output_dtypes"])
    else:
        return keys
    return replace(keys, kind=keys.kind * (further.max() + 1) + further)


def _requests(shapes: str, attrs: str) -> str:
    """MLA is still asked without its requests' lengths, but its decode, whose query has four axes, with the batch."""
    slots, values = shapes.split(";"), json.loads(attrs)
    if slots[0].count(",") == 3:
        return slots[0].partition(",")[0]
    return "" if any(slots[KEY_ROPE : KEY_ROPE + 1]) else json.dumps([values.get(name) for name in _REQUEST_COLUMNS])


def _scales(shapes: str, dtypes: str, formats: str, output_shapes: str, output_dtypes: str) -> str:
    """A quantiser's true dtypes, its input's format, and whether each scale is one number or one for each token."""
    x = from_cells(shapes, dtypes, formats)[0]
    try:
        outputs = from_cells(output_shapes, output_dtypes, "")
    except ValueError:
        outputs = ()
    scales = [
        (bool(scale.shape), scale.numel == math.prod(x.shape[:-1]) and bool(scale.shape)) for scale in outputs[1:]
    ]
    return json.dumps([x.dtype, x.format, [output.dtype for output in outputs], scales])
