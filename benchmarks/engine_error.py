"""The error of each simulator's step, from rows measured with `--engine vllm`, against real vLLM on this CPU.

    python benchmarks/engine_error.py ENGINE_PYTHON DIRECTORY [--only NAME]

It needs the variables that name all three simulators. For each model below, `vllm_steps.py` times the engine, one
`opledger run` measures the points for all of them in five rounds, and the engine is timed again. Each simulator then
prices each whole step from what was published. A point's error is that step against the mean of the engine's two
medians, and its drift is the second of those against the first. Nothing was developed on these models or points.

Sharing is the run's device time against the sum of what each simulator's own cases took in it. Those of aiconfigurator
and Frontier are counted without the padded sizes that come with them for TensorCast's sake.

A stage whose file is in DIRECTORY is not repeated.
"""

import argparse
import json
import shlex
import statistics
import subprocess
from collections import defaultdict
from pathlib import Path
from typing import Any

import pandas as pd
from model_ranges import opledger, simulated

from opledger.core.workload import Layout, Point
from opledger.documents.workloads import WorkloadSettings
from opledger.simulators.aiconfigurator.reader import AiConfigurator
from opledger.simulators.common.interface import Installation
from opledger.simulators.common.model_config import ModelConfig
from opledger.simulators.exporting.reader import Reader
from opledger.simulators.frontier.reader import Frontier

_COMMON = {"torch_dtype": "bfloat16", "max_position_embeddings": 4096, "bos_token_id": 1, "eos_token_id": 2}
_SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
_SIZES += ("head_dim", "vocab_size")
_EXPERTS = {"num_experts": 24, "num_experts_per_tok": 4, "moe_intermediate_size": 256, "norm_topk_prob": True}
MODELS = {
    "qwen3": ("Qwen3ForCausalLM", (8, 512, 1536, 8, 4, 128, 16000), {}),
    "llama": ("LlamaForCausalLM", (6, 640, 1792, 10, 2, 64, 32000), {}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", (6, 384, 1152, 6, 2, 64, 12000), _EXPERTS),
}
# Each is a TP, a phase, a batch and a context.
POINTS = {
    "qwen3": [(1, "decode", 1, 600), (1, "decode", 6, 200), (1, "prefill", 1, 96), (1, "prefill", 2, 120)],
    "llama": [(1, "decode", 2, 400), (1, "prefill", 1, 150), (2, "decode", 5, 150), (2, "prefill", 1, 110)],
    "qwen3_moe": [(1, "decode", 3, 300), (1, "decode", 10, 100), (1, "prefill", 1, 80), (1, "prefill", 2, 140)],
}


def engine_medians(python: str, model: Path, label: str) -> list[float]:
    points, medians = POINTS[model.name], []
    for tp in sorted({point[0] for point in points}):
        result = model / f"engine-{label}-tp{tp}.json"
        named = [":".join(map(str, point[1:])) for point in points if point[0] == tp]
        if not result.exists():
            command = [python, Path(__file__).with_name("vllm_steps.py"), model, str(tp), result, *named]
            with (model / "engine.log").open("a") as log:
                subprocess.run(command, stdout=log, stderr=log, check=True)
        medians += map(statistics.median, json.loads(result.read_bytes()))
    return medians


def predictions(model: Path, run: dict[str, Any]) -> list[float]:
    _, _, script, copied, *_ = shlex.split(run["optimiser"][0])
    keys = ("tp", "phase", "batch", "context")
    points = [dict(zip(keys, point, strict=True), dp=1, ep=1, mtp=0) for point in POINTS[model.name]]
    job = {"device": run["stack"].split("/")[0], "device_script": script, "model": copied, "points": points}
    steps = [each for (each,) in simulated(model / "steps.json", job | {"databases": [run["database"]]})]
    assert all(op["source"] != "roofline" for step in steps for op in step["ops"])
    return [step["step_us"] for step in steps]


def exported_predictions(model: Path, run: dict[str, Any], reader: Reader) -> list[float]:
    built = reader.model(WorkloadSettings(model=str(model)).workload(model.name), ModelConfig.read(model))
    directory = Path(run["exports"][reader.name]["directory"])
    steps = ((Layout(tp), [Point(*point)]) for tp, *point in POINTS[model.name])
    return [sum(reader.answers(Installation(), directory, built, *step)[0].us.values()) for step in steps]


def own_seconds(model: Path, options: list[Any], simulator: str) -> float:
    """The device time of the cases that one simulator needs. A plan gives a measured case the time that it took."""
    plan = opledger(model / f"plan-{simulator}.json", "plan", *options, "--simulator", simulator)
    return sum(case["estimated_seconds"] for case in plan["cases"] if case["share"] or simulator == "tensorcast")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python")
    parser.add_argument("directory", type=lambda text: Path(text).resolve())
    parser.add_argument("--only", choices=MODELS, action="append")
    options = parser.parse_args()
    errors: dict[str, list[float]] = defaultdict(list)
    seconds: dict[str, float] = defaultdict(float)
    for name in options.only or MODELS:
        (architecture, sizes, more), model = MODELS[name], options.directory / name
        model.mkdir(parents=True, exist_ok=True)
        config = {"architectures": [architecture], "model_type": name, **dict(zip(_SIZES, sizes, strict=True))}
        (model / "config.json").write_text(json.dumps(config | _COMMON | more))
        keys, readers = ("tp", "phase", "batch", "context"), [AiConfigurator(), *[Frontier()] * (not more)]
        simulators = ["tensorcast", *(reader.name for reader in readers)]
        workloads = {
            f"p{at}": dict(zip(keys, point, strict=True), model=".", simulator=simulators)
            for at, point in enumerate(POINTS[name])
        }
        cluster = {"device": "cpu", "python": options.python, "engine": "vllm", "measure": {"repeats": 5}}
        (model / "opledger.yaml").write_text(json.dumps({"clusters": {"cpu": cluster}, "workloads": workloads}))
        common = ["--config", model / "opledger.yaml", "--store", model / "store"]

        before = engine_medians(options.python, model, "before")
        run = opledger(model / "run.json", "run", *common)
        after = engine_medians(options.python, model, "after")
        predicted = {"tensorcast": predictions(model, run)}
        predicted |= {reader.name: exported_predictions(model, run, reader) for reader in readers}
        for at, (point, first, second) in enumerate(zip(POINTS[name], before, after, strict=True)):
            own = {key: times[at] / statistics.fmean((first, second)) - 1 for key, times in predicted.items()}
            for key, error in (own | {"the engine's drift": second / first - 1}).items():
                errors[key].append(error)
            said = ", ".join(f"{key} {error:+.1%}" for key, error in own.items())
            times = f"engine {first / 1000:.1f} and {second / 1000:.1f} ms"
            print("{} TP {} {} batch {} context {}".format(name, *point), f"{times}: {said}", flush=True)
        for simulator in simulators:
            seconds[simulator] += own_seconds(model, [*common, "--stack", run["stack"]], simulator)
        seconds["together"] += pd.read_parquet(model / "store/measurements").device_seconds.sum()
    for label, ratios in errors.items():
        mean, worst = statistics.fmean(map(abs, ratios)), max(map(abs, ratios))
        print(f"{label}: mean {mean:.1%}, worst {worst:.1%}, at {len(ratios)} points")
    together = seconds.pop("together")
    apart = ", ".join(f"{simulator} {own:.0f} s" for simulator, own in seconds.items())
    print(f"device time: {together:.0f} s together, which is {together / sum(seconds.values()):.2f} of {apart}")


if __name__ == "__main__":
    main()
