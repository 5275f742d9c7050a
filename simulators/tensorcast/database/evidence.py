"""What a stack's rows say that its mapping should know."""

import json
from collections import Counter, defaultdict

import pyarrow as pa
import pyarrow.compute as pc

from opledger.core.method import Method
from opledger.core.stack import Stack, is_safe_name
from opledger.simulators.tensorcast.database.kernel_tables import ran_as
from opledger.simulators.tensorcast.mapping.generate import ObservedKernels
from opledger.storage import grids, methods


def evidence_of(stack: Stack, rows: pa.Table) -> ObservedKernels:
    """What a stack's mapping should know of its publishable rows, which come oldest first."""
    if not len(rows):
        return ObservedKernels()
    measured = pc.equal(rows["source"], "microbench")
    described = rows.select(["device_name", "driver", "libraries", "grid", "opledger_version"])
    ours = described.filter(measured)
    last = (ours if len(ours) else described)[-1:].to_pylist()[0]
    libraries = json.loads(last["libraries"])
    launched: dict[str, Counter[str]] = defaultdict(Counter)
    calls = rows.select(["kernel_type", "launched_kernels"])
    calls = calls.filter(pc.and_(measured, pc.not_equal(rows["launched_kernels"], "")))
    for call in calls.group_by(calls.column_names).aggregate([([], "count_all")]).to_pylist():
        if is_safe_name(ran := ran_as(call["kernel_type"], call["launched_kernels"])):
            launched[call["kernel_type"]][ran] += call["count_all"]
    provenance = {
        "opledger_version": last["opledger_version"],
        "device_name": last["device_name"],
        "driver": last["driver"],
        "libraries": libraries,
        **{name: sorted(filter(None, pc.unique(rows[name]).to_pylist())) for name in ("source", "timing", "cache")},
        "newest_run": rows["run_id"][-1].as_py(),
        **methods.described(rows),
    }
    engines = pc.not_equal(rows["implementation"], Method.implementation)
    by_engine = frozenset(pc.unique(rows["kernel_type"].filter(engines)).to_pylist())
    library = f"nccl/v{libraries['nccl']}" if "nccl" in libraries else stack.communication_library
    return ObservedKernels(
        grid=grids.parsed(last["grid"]),
        by_engine=by_engine,
        communication_library=library,
        collection_date=pc.strftime(rows["measured_at"][-1], "%Y-%m-%d").as_py(),
        kernels=frozenset(pc.unique(rows["kernel_type"]).to_pylist()),
        launched=launched,
        provenance=provenance,
    )
