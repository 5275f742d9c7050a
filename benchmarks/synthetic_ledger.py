"""What the publishing benchmarks share: a large ledger of made-up times, and publishing it in a fresh process."""

import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from opledger.collectors.operators.catalogue import load_catalogue
from opledger.core.case import Case
from opledger.core.measurement import Measurement, Provenance
from opledger.core.stack import Stack
from opledger.core.statistics import Statistics
from opledger.core.tensors import parse_specs
from opledger.storage import ledger
from opledger.storage.schema import SCHEMA
from opledger.storage.store import Store

STACK = Stack.parse("ATLAS_800_A3_752T_128G_DIE/vllm_ascend/vllm0.15.0_torch2.9.0_cann8.5")
SAMPLES = 20
# Each case puts its own tokens and width in place of these two numbers, so no two have the same shapes.
TOKENS, WIDTH = "7001", "7040"
KERNELS = {
    "MatMulV2": "bf16[7001,4096]; bf16[7040,4096]",
    "BatchMatMulV2": "bf16[8,7001,128]; bf16[8,128,7040]",
    "QuantBatchMatmulV3": "int8[7001,4096]; int8[7040,4096]; fp32[7040]",
    "RmsNorm": "bf16[7001,7040]; bf16[7040]",
    "AddRmsNormBias": "bf16[7001,7040]; bf16[7001,7040]; bf16[7040]",
    "Add": "bf16[7001,7040]; bf16[7001,7040]",
    "Mul": "bf16[7001,7040]; bf16[7001,7040]",
    "GatherV2": "bf16[32000,7040]; int64[7001]",
}
# pyarrow loads pandas on first use, and the catalogue is imported on first use. Both belong to start-up.
PUBLISH = """
import json, re, sys, time, pandas
from opledger.storage.location import store_at
from opledger.simulators.tensorcast.database.writer import references
from opledger.tasks.publishing.publish import publish
references()
started, used = time.perf_counter(), time.process_time()
rows = sum(publish(store_at(sys.argv[1])).rows.values())
seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - used
peak_kib = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
print(json.dumps([seconds, cpu_seconds, peak_kib / 1024, rows]))
"""


class Timing(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mib: float
    rows: int

    def __str__(self) -> str:
        return f"{self.seconds:6.2f} s ({self.cpu_seconds:.2f} s of CPU), {self.peak_mib:,.0f} MiB at most"


def timed_publication(root: Path) -> Timing:
    return Timing(*json.loads(subprocess.check_output([sys.executable, "-c", PUBLISH, root])))


def cases(count: int) -> pa.Table:
    """Ledger rows for distinct cases, spread evenly over the kernels."""
    catalogue, samples = load_catalogue(), (1.0,) * SAMPLES
    models = [
        Measurement(
            catalogue[kernel].complete(Case.of(kernel, parse_specs(inputs), (), {})),
            "ok",
            0,
            statistics=Statistics.of(samples),
            timing="kernel",
            cache="cold",
        )
        for kernel, inputs in KERNELS.items()
    ]
    provenance = Provenance("Ascend910_9392", "25.2.0", {"cann": "8.5.0", "torch": "2.9.0"}, grid=(48, 8, 2))
    table = ledger.to_table(STACK, "", models, provenance).take(np.arange(count) % len(models))
    sizes = [divmod(row // len(models), 64) for row in range(count)]
    columns = {
        name: [
            text.replace(WIDTH, "W").replace(TOKENS, str(tokens + 1)).replace("W", str(128 * (width + 1)))
            for text, (tokens, width) in zip(table[name].to_pylist(), sizes, strict=True)
        ]
        for name in ("input_shapes", "output_shapes")
    }
    ids = np.random.default_rng(0).integers(2**63, size=count)
    return _with(table, **columns, case_id=[f"{number:016x}" for number in ids])


def record_night(store: Store, night: int, table: pa.Table, part_rows: int) -> None:
    """Measures every case again, with new times and their raw samples."""
    run_id, count = f"night{night:04d}", len(table)
    times = np.random.default_rng(night).uniform(5, 500, count)
    samples = np.round(times[:, None] + np.linspace(-0.1, 0.1, SAMPLES), 1).ravel()
    table = _with(
        table,
        run_id=pa.repeat(run_id, count),
        measured_at=(1_790_000_000 + 86400 * night) * 10**9 + np.arange(count) * 10**6,
        samples_us=pa.ListArray.from_arrays(np.arange(count + 1, dtype=np.int32) * SAMPLES, samples),
        median_us=times,
        mean_us=times,
        std_us=times / 100,
        spread=1 / times,
    )
    for start in range(0, count, part_rows):
        ledger.append(store, STACK, run_id, table.slice(start, part_rows))


def _with(table: pa.Table, **columns: object) -> pa.Table:
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | columns, schema=SCHEMA)
