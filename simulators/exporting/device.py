"""What an export says of the device. All of it was measured, or reported by the device."""

import math
from dataclasses import dataclass

from opledger.core.collective import KERNEL_TYPES, Collective
from opledger.core.stack import Stack
from opledger.simulators.common.measured import retracted_runs
from opledger.simulators.exporting.rows import Rows
from opledger.simulators.exporting.work import Work
from opledger.storage.runs import manifests
from opledger.storage.store import Store


@dataclass(frozen=True)
class Device:
    """`flops_s` and `memory_bytes_s` are the best rates among the rows, so no row is faster than their roofline.

    `per_node` is the devices of a host, or the ranks of the widest collective if that is more: both simulators pass
    over the rows of a group that is wider than a node. `link_bytes_s` is the best bus bandwidth, and 0 without one.
    """

    memory_bytes: int
    per_node: int
    flops_s: int
    memory_bytes_s: int
    link_bytes_s: int

    @classmethod
    def of(cls, store: Store, stack: Stack, rows: Rows) -> "Device | None":
        """Its memory is as the newest of the rows' runs noted it, or else another run. None if no run has."""
        retracted, used = retracted_runs(store, stack), {row.run_id for row in rows.values()}
        noting = ((run.id, each) for run, each in manifests(store) if "device_memory_bytes" in each)
        runs = {run_id: each for run_id, each in noting if each["stack"] == str(stack) and run_id not in retracted}
        if not (noted := [each for run_id, each in runs.items() if run_id in used] or list(runs.values())):
            return None
        amounts = {work: _flops_and_bytes(work) for work in rows}
        rates = (max(own[part] / rows[work].us for work, own in amounts.items()) for part in (0, 1))
        flops_s, memory_bytes_s = (math.ceil(rate * 1e6) + 1 for rate in rates)
        collectives = [work for work in rows if work.kind in KERNEL_TYPES]
        links = (
            Collective(work.kind, "bf16", 2 * work.size, work.shape[0], 0).bandwidths_gb_s(rows[work].us)[1]
            for work in collectives
        )
        per_node = max([noted[-1]["devices_per_host"], *(work.shape[0] for work in collectives)])
        link_bytes_s = math.ceil(max(links, default=0) * 1e9)
        return cls(int(noted[-1]["device_memory_bytes"]), per_node, flops_s, memory_bytes_s, link_bytes_s)


def _flops_and_bytes(work: Work) -> tuple[int, int]:
    """The least that a product or a decode's attention computes and moves. These are the rows that get a roofline."""
    if work.kind == "product":
        m, (n, k) = work.size, work.shape
        return 2 * m * n * k, 2 * (m * n + m * k + n * k)
    if work.kind == "decode":
        heads, kv_heads, dim = work.shape
        return 4 * work.batch * heads * dim * work.size, 4 * work.batch * dim * (heads + kv_heads * work.size)
    return 0, 0
