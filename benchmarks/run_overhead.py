"""What a run of 1,000 small cases spends outside its worker, and what a second worker buys on 3,000.

Each is a whole `opledger run` flow into an empty store, timed from reading the suite to the published database. A
flow of one case comes first, so that Prefect's start-up is left aside. Time in the worker is the supervisor's own
count, from starting a worker to its exit, and that of the worker which first describes the host, timed apart.
"""

import json
import os
import tempfile
import time
from pathlib import Path

import yaml

from opledger.flows.server import prefect_api
from opledger.tasks.cluster.survey import survey
from opledger.tasks.running.request import Request

FEW, MANY = 1000, 3000


def timed_run(directory: Path, cases: int, devices: list[int]) -> tuple[float, float]:
    """The run's seconds, and those in workers."""
    from opledger.flows import collect

    directory.mkdir()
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
    manifest = json.loads((directory / "store/runs" / summary.run_id / "manifest.json").read_bytes())
    return seconds, manifest["worker_seconds"]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["PREFECT_HOME"] = f"{scratch}/prefect"
        with prefect_api():
            timed_run(Path(scratch, "first"), 1, [0])
            whole, in_worker = timed_run(Path(scratch, "few"), FEW, [0])
            start = time.perf_counter()
            survey(Request(scratch, Path(scratch, "few/config.yaml")).target)
            describing = time.perf_counter() - start
            print(f"{FEW} cases: {whole:.1f} s, with {in_worker:.1f} s measuring and {describing:.1f} s describing")
            print(f"outside the worker: {1 - (in_worker + describing) / whole:.1%}", flush=True)
            one, two = (timed_run(Path(scratch, str(len(each))), MANY, each)[0] for each in ([0], [0, 1]))
    print(f"cases a minute: {MANY / one * 60:.0f} with one worker, {MANY / two * 60:.0f} with two ({one / two:.2f}x)")


if __name__ == "__main__":
    main()
