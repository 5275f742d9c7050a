"""What a run of 1,000 small cases spends outside its worker, and what a second worker buys.

Each is a whole `opledger run` flow into an empty store, timed from reading the suite to the published database. A
flow of one case comes first, so that Prefect's start-up is left aside. Time in the worker is the supervisor's own
count, from starting a worker to its exit. The short-lived worker that describes the host counts as outside.
"""

import json
import os
import tempfile
import time
from pathlib import Path

import yaml

from opledger.flows.server import prefect_api
from opledger.tasks.request import Request

CASES = 1000


def timed_run(directory: Path, cases: int, devices: list[int]) -> tuple[float, float]:
    """The run's seconds, and those in workers."""
    from opledger.flows import collect

    directory.mkdir()
    sweep = {"kernel": "RmsNorm", "inputs": "fp32[T,256]; fp32[256]", "sweep": {"T": list(range(1, cases + 1))}}
    config = {"clusters": {"here": {"device": "cpu", "devices": devices}}, "measure": {"cache": "hot"}}
    (directory / "suite.yaml").write_text(yaml.safe_dump({"operators": [sweep]}))
    (directory / "config.yaml").write_text(yaml.safe_dump(config | {"suites": "suite.yaml"}))
    start = time.perf_counter()
    summary = collect.run(Request(str(directory / "store"), directory / "config.yaml"))
    seconds = time.perf_counter() - start
    if not summary.ok or sum(summary.cases.values()) != cases:
        raise SystemExit(f"the run failed: {summary.cases}")
    manifest = json.loads((directory / "store/runs" / summary.run_id / "manifest.json").read_bytes())
    return seconds, manifest["worker_seconds"]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["PREFECT_HOME"] = f"{scratch}/prefect"
        with prefect_api():
            timed_run(Path(scratch, "first"), 1, [0])
            one, in_worker = timed_run(Path(scratch, "one"), CASES, [0])
            two, _ = timed_run(Path(scratch, "two"), CASES, [0, 1])
    print(f"one worker: {one:.1f} s, of which {one - in_worker:.1f} s ({1 - in_worker / one:.1%}) outside it")
    print(f"cases a minute: {CASES / one * 60:.0f} with one worker, {CASES / two * 60:.0f} with two ({one / two:.2f}x)")


if __name__ == "__main__":
    main()
