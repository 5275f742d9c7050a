"""Turning a group of kernels into a measurement, which is either publishable or carries the reason why it is not."""

from collections.abc import Sequence
from functools import lru_cache

from opledger.collectors.captures.batch import TENSOR_COLUMNS
from opledger.collectors.captures.collectives import Transfer
from opledger.collectors.captures.groups import Group, Key
from opledger.core.case import Case
from opledger.core.collective import OPS, TABLE_DTYPES, Collective
from opledger.core.measurement import Measurement
from opledger.core.stack import is_safe_name
from opledger.core.tensors import DTYPES, TensorSpec, dtype_name, from_cells
from opledger.core.topology import tier_of

_specs = lru_cache(maxsize=4096)(from_cells)


def to_measurement(group: Group, grid: Sequence[int], measured_at_ns: int, place: str) -> Measurement:
    key = group.key
    case, reason = _collective(key, key.transfer, grid) if key.transfer else _kernel(key)
    if key.duplicate:
        reason = "duplicate: the collective's own row holds this time"
    elif key.untimed:
        reason = "no duration: it is missing, cut short, negative or over an hour"
    elif key.instant:
        reason = "no duration: the profiler recorded 0 us"
    return Measurement(
        case,
        "unpublishable" if reason else "ok",
        measured_at_ns,
        source="profile",
        reason=reason,
        statistics=group.statistics,
        timing="kernel",
        place=place,
        ranks=key.transfer.ranks if key.transfer and not reason else (),
        launched_kernels=(key.kernel_type or key.name,),
        core_type=group.core_type,
        op_state=group.op_state,
        counters=group.counters,
    )


def _kernel(key: Key) -> tuple[Case, str]:
    """Returns a compute kernel's case, and the reason why it cannot be published, which is empty if it can."""
    attrs = {"name": key.name} if key.name else {}
    try:
        case = Case.of(key.kernel_type, _specs(*key.tensors[:3]), _specs(*key.tensors[3:]), attrs)
    except ValueError:
        cells = dict(zip(TENSOR_COLUMNS, key.tensors, strict=True))
        return Case.of(key.kernel_type, (), attrs=attrs | cells), "no shape: a shape is not whole numbers"
    if not key.kernel_type:
        return case, "no type: profile at level 1 or above (--task-time=l1)"
    if not is_safe_name(key.kernel_type):
        return case, "unsafe name: a kernel type names a file, so it may hold only letters, digits and _ . + -"
    if not any(spec.shape for spec in case.inputs):
        return case, "no shape: " + ("every input is a scalar" if case.inputs else "the profiler recorded no inputs")
    if any(size < 0 for spec in (*case.inputs, *case.outputs) for size in spec.shape):
        return case, "no shape: a size is negative, which marks a dynamic axis"
    if any(spec.shape and spec.absent for spec in case.inputs):
        return case, "no dtype: the profiler recorded none for an input that has a shape"
    return case, ""


def _collective(key: Key, transfer: Transfer, grid: Sequence[int]) -> tuple[Case, str]:
    """Returns a collective's case, and the reason why it cannot be published, which is empty if it can."""
    op, dtype = OPS.get(key.kernel_type), dtype_name(transfer.dtype)
    # HCCL's count is one rank's input, or its output for reduce_scatter: what `message_bytes` means too.
    # An all-to-all has a count for each peer, and the capture does not say which one it recorded.
    sized = transfer.count and dtype in DTYPES and "alltoall" not in key.kernel_type.lower()
    message_bytes = transfer.count * DTYPES[dtype].size if sized else 0
    known = {
        "name": key.name,
        "message_bytes": message_bytes,
        "num_devices": transfer.num_devices,
        "transit_bytes": transfer.transit_bytes,
    }
    inputs = [TensorSpec((transfer.count,), dtype)] if transfer.count and dtype else []
    case = Case.of(key.kernel_type, inputs, attrs={name: value for name, value in known.items() if value})
    if op is None:
        return case, f"no table: the database has tables for {', '.join(OPS)} only"
    if op == "all_to_all":
        return case, "no size: a capture does not record how much an all-to-all sends to each rank"
    if not (transfer.count and transfer.dtype):
        lacks = "communication.json gives only the bytes on the links; " if transfer.transit_bytes else ""
        return case, f"no size: {lacks}the message size is in the capture's database or timeline, at level 1 or above"
    if dtype not in TABLE_DTYPES:
        return case, f"no table: the communication tables hold {', '.join(TABLE_DTYPES)} only"
    if not transfer.ranks:
        return case, "no tier: the group's ranks are not listed; --world-size helps if it spans the whole job"
    if len(transfer.ranks) < 2:
        return case, "no tier: the group has one rank"
    if not grid:
        return case, "no tier: the device grid is unknown; give --grid"
    try:
        tier = tier_of(transfer.ranks, grid)
    except ValueError as error:
        return case, f"no tier: {error}; correct --grid"
    return Collective(op, dtype, message_bytes, len(transfer.ranks), tier).case, ""
