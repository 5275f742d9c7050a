"""A stand-in for TensorCast's interpreter, for tests of everything around the simulator.

It records every model as the dense layer of `simulated.py`. Its reader answers from `answers.json` in the checkout,
which gives an operator's source and time, and calls the rest free. Each job's task is appended to `jobs.log` there.
"""

import gzip
import json
import os
import sys
from pathlib import Path

from simulated import dense_model


def describe(model, quantization, image=None):
    config = json.loads(Path(model, "config.json").read_text())
    if config["model_type"] == "unheard_of":
        raise ValueError("Transformers does not recognize this architecture")
    facts = {"experts": config.get("num_experts", 0), "weight_bytes": 2**20, "devices": {"KNOWN": 2**36}}
    return facts | {"image_tokens": image[0] * image[1] // 1024 + 2 if image and "vision_config" in config else 0}


def record(model, quantization, steps):
    for step in steps:
        events = dense_model(step["batch"], step["new_tokens"], step["length"] - step["new_tokens"])
        alone = step["layout"]["tp"] == 1
        kept = [event for event in events if not (alone and event["name"].startswith("tensor_cast.all_"))]
        Path(step["file"]).write_bytes(gzip.compress(json.dumps({"traceEvents": kept}).encode()))


def ask(database, device, grid, calls):
    answers = json.loads((Path(os.environ["PYTHONPATH"]) / "answers.json").read_text())
    return [dict(zip(("source", "us"), answers.get(call["op"], ("free", 0)), strict=True), detail="") for call in calls]


if __name__ == "__main__":
    job = json.loads(Path(sys.argv[2]).read_text())
    with (Path(os.environ["PYTHONPATH"]) / "jobs.log").open("a") as log:
        print(job["task"], file=log)
    try:
        answer = {"result": globals()[job.pop("task")](**job)}
    except ValueError as error:
        answer = {"error": str(error)}
    Path(sys.argv[3]).write_text(json.dumps(answer))
