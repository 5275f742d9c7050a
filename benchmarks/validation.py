"""How close the sum of a database's rows comes to running a trace back to back, under each cache policy.

    python benchmarks/validation.py TRACE... [--runs 5]

Measures the traces once under each policy with `opledger run`, into a new store each. Then runs `opledger validate`
several times against the cold rows, each time in new processes. A replay does not depend on the rows, so the hot rows
are set against the same replays. Prints each ratio (rows / replay), their median, and the kernels that differ most.
Nothing is fitted or corrected.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from opledger.collectors.operators.catalogue import load_catalogue
from opledger.core.stack import Stack
from opledger.simulators.tensorcast.lookup.search import find_rows
from opledger.simulators.tensorcast.lookup.tables import Tables
from opledger.simulators.tensorcast.traces import demand_of, read_trace


def opledger(*arguments: object) -> Any:
    """Exit status 1 still has a report: it means a noisy case, or a ratio that is out of range."""
    command = [sys.executable, "-m", "opledger", *map(str, arguments), "--json"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)
    if "error" in report:
        sys.exit(report["error"])
    return report


def rows_us(run: Any, trace: str) -> dict[str, float]:
    """The row of each of the trace's cases, by the name that `validate` gives the case."""
    database, kind = Tables(Path(run["database"])), Stack.parse(run["stack"]).kind
    demand = demand_of([read_trace(trace)], database.mapping, load_catalogue(), kind, database.mapping["grid_shape"])
    return {
        str(case): row.latency_us for case, row in find_rows(database, (need.case for need in demand.needs)).items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("traces", nargs="+")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--duration", default="3s", help="of each replay")
    options = parser.parse_args()
    traces = [word for trace in options.traces for word in ("--trace", trace)]
    with tempfile.TemporaryDirectory() as scratch:
        runs = {}
        for policy in ("hot", "cold"):
            config = Path(scratch, f"{policy}.yaml")
            config.write_text(f"measure: {{cache: {policy}}}\n")
            runs[policy] = opledger("run", *traces, "--config", config, "--store", Path(scratch, policy))
        validate = ("validate", *traces, "--store", Path(scratch, "cold"), "--duration", options.duration)
        validations = [opledger(*validate)["traces"] for _ in range(options.runs)]
        for trace, reports in zip(options.traces, zip(*validations, strict=True), strict=True):
            rows = {policy: rows_us(run, trace) for policy, run in runs.items()}
            middle = sorted(reports, key=lambda report: report["replay_us"])[len(reports) // 2]
            print(f"{Path(trace).name}: replay {middle['replay_us'] / 1000:.1f} ms on {middle['ranks']} ranks")
            for policy, own in rows.items():
                total_us = sum(own[part["case"]] * part["launches"] for part in middle["kernels"])
                ratios = [total_us / report["replay_us"] for report in reports]
                print(f"  {policy}: median {statistics.median(ratios):.3f} of", *(f"{ratio:.3f}" for ratio in ratios))
            print(f"  {'launches':>8} {'hot us':>9} {'cold us':>9} {'replay us':>9}")
            for part in middle["kernels"][:6]:
                times = (*(own[part["case"]] for own in rows.values()), part["replay_us"] / part["launches"])
                print(f"  {part['launches']:8}", *(f"{us:9.1f}" for us in times), part["case"][:70])
            for each in middle["left_out"]:
                print(f"  left out: {each['op']}: {each['reason']}")


if __name__ == "__main__":
    main()
