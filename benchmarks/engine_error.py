"""The error of TensorCast's step, from rows measured with `--engine vllm`, against real vLLM on this CPU.

    python benchmarks/engine_error.py ENGINE_PYTHON DIRECTORY [--only NAME]

It needs OPLEDGER_TENSORCAST and OPLEDGER_TENSORCAST_PYTHON. For each model below, `vllm_steps.py` times the engine,
`opledger run` measures the points with its default settings, and the engine is timed again. The simulator then
simulates each whole step from the published database. A point's error is that step against the mean of the engine's two
medians, and its drift is the second of those against the first. Nothing was developed on these models or points.

A stage whose file is in DIRECTORY is not repeated.
"""

import argparse
import json
import shlex
import statistics
import subprocess
from pathlib import Path
from typing import Any

from model_ranges import opledger, simulated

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python")
    parser.add_argument("directory", type=lambda text: Path(text).resolve())
    parser.add_argument("--only", choices=MODELS, action="append")
    options = parser.parse_args()
    errors, drifts = [], []
    for name in options.only or MODELS:
        (architecture, sizes, more), model = MODELS[name], options.directory / name
        model.mkdir(parents=True, exist_ok=True)
        config = {"architectures": [architecture], "model_type": name, **dict(zip(_SIZES, sizes, strict=True))}
        (model / "config.json").write_text(json.dumps(config | _COMMON | more))
        keys = ("tp", "phase", "batch", "context")
        workloads = {f"p{at}": dict(zip(keys, point, strict=True), model=".") for at, point in enumerate(POINTS[name])}
        cluster = {"device": "cpu", "python": options.python, "engine": "vllm"}
        (model / "opledger.yaml").write_text(json.dumps({"clusters": {"cpu": cluster}, "workloads": workloads}))

        before = engine_medians(options.python, model, "before")
        run = opledger(model / "run.json", "run", "--config", model / "opledger.yaml", "--store", model / "store")
        after = engine_medians(options.python, model, "after")
        for point, ours, first, second in zip(POINTS[name], predictions(model, run), before, after, strict=True):
            errors.append(ours / statistics.fmean((first, second)) - 1)
            drifts.append(second / first - 1)
            times = f"predicted {ours / 1000:.1f} ms, engine {first / 1000:.1f} and {second / 1000:.1f} ms"
            print("{} TP {} {} batch {} context {}".format(name, *point), f"{errors[-1]:+.1%}: {times}", flush=True)
    for label, ratios in (("error", errors), ("the engine's drift", drifts)):
        print(f"{label}: mean {statistics.fmean(map(abs, ratios)):.1%}, worst {max(map(abs, ratios)):.1%}")


if __name__ == "__main__":
    main()
