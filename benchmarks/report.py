"""Times writing the report and opening it, for a store of 100,000 rows after a year of nights.

python benchmarks/report.py [--rows 100000] [--nights 365]

The times in the store are made up: 20 kernels, and curves of 50 points. The first night measures every row, and each
later one a rotating 5% in 10 parts, with a few failures and confirmed changes. The driver changes every 90 nights. Four
workloads have six steps each, of 200 cases. The last two nights are published, so the page holds a comparison.
Writing is the whole `opledger report` command. Opening is from the start of navigation to the first frame with the
overview's tables and charts, in headless Chromium if it is installed. A kernel's view is timed in the same way.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from datetime import datetime, timedelta, timezone
from pathlib import Path

import numpy as np
import pyarrow as pa

from opledger.core.case import CASE_COLUMNS, Case
from opledger.core.measurement import Measurement, Provenance
from opledger.core.stack import Stack
from opledger.core.statistics import Statistics
from opledger.core.tensors import TensorSpec
from opledger.storage import ledger
from opledger.storage.columns import with_columns
from opledger.storage.location import store_at
from opledger.storage.runs import RunDirectory
from opledger.storage.store import Store
from opledger.storage.workloads import reference_steps
from opledger.storage.workloads.reference_steps import Call, ReferenceStep
from opledger.tasks.publishing.publish import publish

STACK = Stack.parse("ATLAS_800_A3_752T_128G_DIE/vllm_ascend/vllm0.15.0_torch2.9.0_cann8.5")
PARTS = 10


def every_row(count: int) -> pa.Table:
    measurements = []
    for row in range(count):
        m, n = 64 * (1 + row % 50), 64 * (1 + row // 1000)
        inputs = [TensorSpec((m, 4096), "bf16"), TensorSpec((n, 4096), "bf16")]
        case = Case.of(f"Kernel{row // 50 % 20}", inputs, [TensorSpec((m, n), "bf16")])
        time_us = 4 + m * n / 4e4
        work = {"flops": 8192 * m * n, "bytes_moved": 8192 * (m + n), "device_seconds": 0.05}
        measurements.append(
            Measurement(case, "ok", 0, statistics=Statistics(20, time_us, time_us, spread=0.03), **work)
        )
    return ledger.to_table(STACK, "", measurements, Provenance(grid=(48, 8, 2)))


def steps_of(rows: pa.Table, random: np.random.Generator) -> list[ReferenceStep]:
    def calls() -> list[Call]:
        cases = rows.select(CASE_COLUMNS).take(random.choice(len(rows), 200, replace=False)).to_pylist()
        return [Call(Case.from_json(case), 28, 1 / 200) for case in cases]

    return [ReferenceStep(f"model{model}", f"step {step}", calls(), {}) for model in range(4) for step in range(6)]


def fill(store: Store, rows: pa.Table, nights: int) -> None:
    random = np.random.default_rng(0)
    reference_steps.save(store, STACK, steps_of(rows, random))
    level_us = rows["median_us"].to_numpy().copy()
    for night in range(nights):
        started = datetime.now(timezone.utc) - timedelta(days=nights - night)
        run_id = f"{started:%Y%m%dT%H%M%S}000-{night:06x}"
        due = np.arange(night % 20, len(rows), 20) if night else np.arange(len(rows))
        own, chance = rows.take(due), random.random(len(due))
        failed, changed = chance < 0.001, (chance > 0.998) & (night > 0)
        level_us[due[changed]] *= random.choice([0.7, 1.5], changed.sum())
        own = with_columns(
            own,
            run_id=pa.repeat(run_id, len(own)),
            measured_at=pa.repeat(pa.scalar(started, pa.timestamp("ns", "UTC")), len(own)),
            median_us=level_us[due] * random.normal(1, 0.02, len(own)),
            remark=np.where(changed, "changed", ""),
            driver=pa.repeat(f"25.{night // 90}", len(own)),
            status=np.where(failed, "timeout", "ok"),
            reason=np.where(failed, "no result after 60 s", ""),
        )
        size = -(-len(own) // PARTS)
        for part in range(PARTS):
            ledger.append(store, STACK, run_id, own.slice(part * size, size))
        manifest = {"kind": "run", "state": "finished", "cluster": "a3"}
        RunDirectory(store.runs / run_id).write("manifest", manifest | {"stack": str(STACK)})
        if night >= nights - 2:
            publish(store)


def seconds_to_open(address: str) -> float:
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or ""
    for argument in ("--headless", "--no-sandbox", "--host-resolver-rules=MAP * ~NOTFOUND", "--remote-debugging-pipe"):
        options.add_argument(argument)
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        browser.get(address)
        painted = "requestAnimationFrame(() => setTimeout(() => arguments[0](performance.now())))"
        return float(browser.execute_async_script(painted)) / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--nights", type=int, default=365)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        store, page = store_at(Path(scratch, "store")), Path(scratch, "report.html")
        fill(store, every_row(arguments.rows), arguments.nights)
        print(f"{arguments.rows:,} rows, {arguments.nights} nights")
        start = time.perf_counter()
        command = [sys.executable, "-m", "opledger", "report", "--store", store.root, "--output", page]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        print(f"writing: {time.perf_counter() - start:.1f} s, a page of {page.stat().st_size / 1e6:.1f} MB")
        if shutil.which("chromium") and shutil.which("chromedriver"):
            overview, kernel = (seconds_to_open(page.as_uri() + view) for view in ("", f"#{STACK}/kernel/Kernel0"))
            print(f"opening: {overview:.2f} s, and {kernel:.2f} s on a kernel's view")


if __name__ == "__main__":
    main()
