"""The wall time of `opledger run --trace` against an earlier commit's, and whether the values moved.

python benchmarks/trace_run.py TRACE... [--against cb0a8fa] [--turns 2]

Both are whole commands at their default settings, into empty stores and without the simulator's audit. They share a
Prefect database that already exists, and take turns. The earlier commit is exported from this checkout, and runs with
the same packages.

Values are compared over the cases that every run published. `level` is the median case's ratio of this tree's time to
the earlier commit's, and `scatter` the median distance of a case's ratio from 1. The same between one side's own turns
is the noise.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

CHECKOUT = Path(__file__).parents[1]


def timed_run(tree: Path, scratch: Path, options: list[str]) -> tuple[float, pd.DataFrame]:
    """The command's seconds, and its ledger."""
    store = tempfile.mkdtemp(dir=scratch)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OPLEDGER_TENSORCAST")}
    environment |= {"PYTHONPATH": str(tree / ".typing"), "PREFECT_HOME": str(scratch / "prefect")}
    command = [sys.executable, "-m", "opledger", "run", *options, "--store", store]
    start = time.perf_counter()
    subprocess.run(command, env=environment, cwd=scratch, capture_output=True, check=True)
    return time.perf_counter() - start, pd.read_parquet(Path(store, "measurements")).set_index("case_id")


def compared(first: "pd.Series[float]", second: "pd.Series[float]") -> str:
    logs = np.log(first / second).dropna()
    return f"level {np.exp(logs.median()):.3f}, scatter {np.exp(logs.abs().median()) - 1:.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("traces", nargs="+", type=lambda text: Path(text).resolve())
    parser.add_argument("--against", default="cb0a8fa")
    parser.add_argument("--turns", type=int, default=2)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        scratch = Path(directory)
        trees = {arguments.against: scratch / "earlier", "this tree": CHECKOUT}
        archive = subprocess.check_output(["git", "archive", "--prefix=earlier/", arguments.against], cwd=CHECKOUT)
        subprocess.run(["tar", "x"], input=archive, cwd=scratch, check=True)
        (scratch / "one.yaml").write_text('operators: [{kernel: Add, inputs: "fp32[8]; fp32[8]"}]')
        for tree in trees.values():
            timed_run(tree, scratch, ["--suite", "one.yaml"])
        seconds, values = dict.fromkeys(trees, 0.0), {name: [] for name in trees}
        for turn in range(arguments.turns):
            for name in sorted(trees, reverse=turn % 2 == 1):
                wall, rows = timed_run(trees[name], scratch, [f"--trace={trace}" for trace in arguments.traces])
                seconds[name] += wall
                values[name].append(rows.median_us[rows.status == "ok"])
                kept, device = rows.samples_us.map(sum).sum() / 1e6, rows.device_seconds.sum()
                print(
                    f"{name}: {wall:.1f} s, with {device:.1f} s on the device and {kept:.1f} s of kept samples; "
                    f"{len(values[name][-1])} of {len(rows)} cases published",
                    flush=True,
                )
    earlier, ours = (np.exp(np.log(pd.concat(own, axis=1).dropna()).mean(axis=1)) for own in values.values())
    print(f"wall time: {seconds['this tree'] / seconds[arguments.against]:.2f} of {arguments.against}'s")
    print(f"values of {len(ours.index.intersection(earlier.index))} cases: {compared(ours, earlier)}")
    for name, (first, *others) in values.items():
        for other in others:
            print(f"{name} against itself: {compared(other, first)}")


if __name__ == "__main__":
    main()
