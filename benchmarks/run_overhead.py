"""What a run spends on each tiny case besides its kept samples, and what a second worker buys.

python benchmarks/run_overhead.py

Each run is a whole flow into an empty store, timed from reading the suite to the published database, with Prefect's
server already up. The cases are RmsNorms of fp32[T,64] with a hot cache.

- A case's overhead is the wall time of 1,001 cases, less that of one case and less the samples in the ledger, over
  1,000. So warm-ups, second attempts, checks, recording and publishing all count. A sample of a call under 20 us is the
  mean of several calls and counts as one.
- The workers' ratio is of whole runs of 3,000 cases, with their starts.

The runs take turns, and each figure is given for every turn.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import pandas as pd
import yaml

from opledger.flows.server import prefect_api
from opledger.tasks.running.request import Request

FEW, MANY = 1000, 3000


def timed_run(scratch: str, cases: int, devices: list[int]) -> tuple[float, float]:
    """The run's seconds, and those of its kept samples."""
    from opledger.flows import collect

    directory = Path(tempfile.mkdtemp(dir=scratch))
    sweep = {"kernel": "RmsNorm", "inputs": "fp32[T,64]; fp32[64]", "sweep": {"T": list(range(1, cases + 1))}}
    config = {"clusters": {"here": {"device": "cpu", "devices": devices}}, "measure": {"cache": "hot"}}
    (directory / "suite.yaml").write_text(yaml.safe_dump({"operators": [sweep]}))
    (directory / "config.yaml").write_text(yaml.safe_dump(config | {"suites": "suite.yaml"}))
    start = time.perf_counter()
    summary = collect.run(Request(str(directory / "store"), directory / "config.yaml"))
    seconds = time.perf_counter() - start
    if not summary.ok or sum(summary.cases.values()) != cases:
        raise SystemExit(f"the run failed: {summary.cases}")
    for finding in summary.findings:
        if finding.check == "slow-device":
            print(f"{finding.place} was found slow, so its cases were measured again on the other")
    return seconds, pd.read_parquet(directory / "store/measurements").samples_us.map(sum).sum() / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--turns", type=int, default=2)
    turns = parser.parse_args().turns
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["PREFECT_HOME"] = f"{scratch}/prefect"
        with prefect_api():
            timed_run(scratch, 1, [0])
            for _ in range(turns):
                (fixed, _), (whole, kept) = (timed_run(scratch, cases, [0]) for cases in (1, FEW + 1))
                overhead_ms = 1000 * (whole - fixed - kept) / FEW
                print(f"one case: {fixed:.1f} s; {FEW + 1} cases: {whole:.1f} s, with {kept:.1f} s of kept samples")
                print(f"overhead for each case: {overhead_ms:.1f} ms", flush=True)
                one, two = (timed_run(scratch, MANY, devices)[0] for devices in ([0], [0, 1]))
                print(f"{MANY} cases: {one:.1f} s with one worker, {two:.1f} s with two ({one / two:.2f}x)", flush=True)


if __name__ == "__main__":
    main()
