"""Adding an engine's time outside its kernels to the rows that the simulator counts as often.

The simulator has no operator for that time. It looks the embedding up once in a step and attention once in a layer, so
their rows carry the step's overhead and the layer's. The ledger keeps all of them apart.
"""

import json
from collections import defaultdict
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from opledger.collectors.operators.engine import LAYER_OVERHEAD, OVERHEADS, STEP_OVERHEAD
from opledger.core.finding import Finding
from opledger.core.method import Method
from opledger.storage.columns import mapped, with_columns

# The kernel whose rows carry each overhead.
CARRIERS = {STEP_OVERHEAD: "GatherV2", LAYER_OVERHEAD: "FusedInferAttentionScore"}
_WHAT = {
    STEP_OVERHEAD: "scheduling, preparing the inputs and sampling, for the row's vocabulary and tokens",
    LAYER_OVERHEAD: "the Python of one decoder layer between its kernels, for rows that were launched eagerly",
}


def with_overheads(rows: pa.Table, findings: list[Finding]) -> pa.Table:
    """A stack's publishable rows, with the overhead in the `median_us` of an engine's carriers and in `overhead_us`."""
    if not pc.any(pc.not_equal(rows["implementation"], Method.implementation)).as_py():
        return rows
    measured = rows.filter(pc.and_(pc.equal(rows["source"], "microbench"), _is_overhead(rows)))
    steps: dict[str, float] = {}
    layer = 0.0
    # A decode and a prefill of as many tokens are one query. The decode has more requests, and comes last.
    for row in sorted(measured.to_pylist(), key=lambda row: json.loads(row["attrs"]).get("requests", 0)):
        if row["kernel_type"] == STEP_OVERHEAD:
            steps[row["input_shapes"]] = row["median_us"]
        else:
            layer = row["median_us"]
    lacking: dict[str, set[str]] = defaultdict(set)

    def overhead(kernel: str, shapes: str, implementation: str, launch: str) -> float:
        if implementation == Method.implementation:
            return 0.0
        if kernel == CARRIERS[STEP_OVERHEAD]:
            us = steps.get(";".join(shapes.split(";")[:2]), 0.0)
        elif kernel == CARRIERS[LAYER_OVERHEAD] and launch == "eager":
            us = layer
        else:
            return 0.0
        if not us:
            lacking[kernel].add(shapes)
        return us

    columns = (rows[name] for name in ("kernel_type", "input_shapes", "implementation", "launch"))
    added = mapped(overhead, *columns, kind=pa.float64())
    for kernel, own in sorted(lacking.items()):
        message = (
            f"{len(own)} shapes, such as {min(own)}, lack the engine's overhead; a model's or a trace's run has it"
        )
        findings.append(Finding("overhead", "warning", message, f"{kernel}.csv"))
    return with_columns(rows, median_us=pc.add(rows["median_us"], added), overhead_us=added)


def declared(rows: pa.Table) -> dict[str, Any]:
    """What the mapping says of the overheads in rows that `with_overheads` gave."""
    if "overhead_us" not in rows.column_names:
        return {}
    carrying = pc.unique(rows["kernel_type"].filter(pc.greater(rows["overhead_us"], 0))).to_pylist()
    return {name: {"added_to": kernel, "is": _WHAT[name]} for name, kernel in CARRIERS.items() if kernel in carrying}


def _is_overhead(rows: pa.Table) -> pa.ChunkedArray:
    return pc.is_in(rows["kernel_type"], pa.array(OVERHEADS))
