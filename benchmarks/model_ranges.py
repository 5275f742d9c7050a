"""How well one `opledger run --model` answers the real TensorCast at points that it did not measure.

    python benchmarks/model_ranges.py MODEL DIRECTORY [--config FILE] [--context 512-4096] [--seed 0]

It needs OPLEDGER_TENSORCAST and OPLEDGER_TENSORCAST_PYTHON, and a device that the simulator does not know. The model
is measured at TP 1 and 2, batches 1 to 32 and a range of contexts, into DIRECTORY. Then:

- 20 random points, half of each phase and of each TP, are simulated whole. It counts the roofline answers.
- The first 10 are measured from their own traces, twice, into new stores. It compares the step from the ranges with the
  step from the first of those runs, and the second with the first, which is the noise.
- The printed command of the optimiser is run. It counts the roofline answers among all of its look-ups.

A stage whose file is in DIRECTORY is not repeated.
"""

import argparse
import json
import os
import random
import shlex
import statistics
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import Any

STEPS = Path(__file__).with_name("tensorcast_steps.py").absolute()
POINTS, EXACT_POINTS = 20, 10


def opledger(result: Path, *arguments: object) -> Any:
    """Exit status 1 still has a report: it means a noisy case."""
    if not result.exists():
        command = [sys.executable, "-m", "opledger", *map(str, arguments), "--json"]
        report = subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout
        if "error" in json.loads(report):
            sys.exit(json.loads(report)["error"])
        result.write_bytes(report)
    return json.loads(result.read_bytes())


def tensorcast(directory: Path, *arguments: object) -> None:
    command = [os.environ["OPLEDGER_TENSORCAST_PYTHON"], STEPS, *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": os.environ["OPLEDGER_TENSORCAST"], "HF_HUB_OFFLINE": "1"}
    with (directory / "tensorcast.log").open("a") as log:
        subprocess.run(command, cwd=directory, env=environment, stdout=log, stderr=log, check=True)


def simulated(result: Path, job: dict[str, Any]) -> Any:
    if not result.exists():
        result.with_suffix(".job").write_text(json.dumps(job))
        tensorcast(result.parent, "steps", result.with_suffix(".job"), result)
    return json.loads(result.read_bytes())


def random_points(layouts: list[dict[str, int]], contexts: str, seed: int, directory: Path) -> list[dict[str, Any]]:
    shortest, longest = map(int, contexts.split("-"))
    draw, points = random.Random(seed), []
    for number in range(POINTS):
        phase, tp = ("decode", "prefill")[number % 2], 1 + number // 2 % 2
        layout = draw.choice([layout for layout in layouts if layout["tp"] == tp])
        sizes = {"batch": draw.randint(1, 32 if phase == "decode" else 4), "context": draw.randint(shortest, longest)}
        trace = {"trace": str(directory / f"trace{number}.json")} if number < EXACT_POINTS else {}
        points.append(layout | {"phase": phase} | sizes | trace)
    return points


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("directory", type=lambda text: Path(text).resolve())
    parser.add_argument("--config")
    parser.add_argument("--context", default="512-4096")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    directory, config = options.directory, ["--config", options.config] if options.config else []
    directory.mkdir(parents=True, exist_ok=True)
    workload = [*config, "--model", options.model, "--tp", "1,2", "--batch", "1-32", "--context", options.context]
    plan = opledger(directory / "plan.json", "plan", *workload, "--store", directory / "ranges")
    run = opledger(directory / "ranges.json", "run", *workload, "--store", directory / "ranges")
    print(f"{len(plan['cases'])} cases: {run['cases']}; audit: {run['audit']}")

    _, _, script, model, *arguments = shlex.split(run["optimiser"][0])
    job = {"device": run["stack"].split("/")[0], "device_script": script, "model": model}
    points = random_points(*plan["layouts"].values(), options.context, options.seed, directory)
    ranges = [
        each
        for (each,) in simulated(directory / "steps.json", job | {"points": points, "databases": [run["database"]]})
    ]
    print(f"{POINTS} random points: {dict(Counter(op['source'] for step in ranges for op in step['ops']))}")

    points = points[:EXACT_POINTS]
    traces = [word for point in points for word in ("--trace", point["trace"])]
    stores = [directory / name for name in ("exact", "again")]
    exact = [opledger(store.with_suffix(".json"), "run", *config, *traces, "--store", store) for store in stores]
    steps = simulated(
        directory / "exact-steps.json", job | {"points": points, "databases": [each["database"] for each in exact]}
    )
    errors = [ours["step_us"] / first["step_us"] - 1 for ours, (first, _) in zip(ranges, steps, strict=False)]
    noise = [second["step_us"] / first["step_us"] - 1 for first, second in steps]
    for point, error, repeat in zip(points, errors, noise, strict=True):
        sizes = " ".join(f"{name} {point[name]}" for name in ("batch", "context", "tp", "dp", "ep"))
        print(f"  {point['phase']} {sizes}: {error:+.1%} from the ranges, {repeat:+.1%} measured again")
    for name, ratios in (("the ranges against exact rows", errors), ("two exact runs", noise)):
        print(f"{name}: mean {statistics.fmean(map(abs, ratios)):.1%}, worst {max(map(abs, ratios)):.1%}")

    if not (log := directory / "optimiser.jsonl").exists():
        tensorcast(directory, "optimiser", log, script, model, *arguments, "--jobs", 2)
    print(f"the optimiser: {dict(Counter(json.loads(line)['source'] for line in log.read_text().splitlines()))}")


if __name__ == "__main__":
    main()
