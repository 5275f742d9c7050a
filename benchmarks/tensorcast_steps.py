"""Whole steps, and the throughput optimiser, in the real TensorCast. It imports nothing of opledger.

    PYTHONPATH=$OPLEDGER_TENSORCAST $OPLEDGER_TENSORCAST_PYTHON tensorcast_steps.py steps JOB.json ANSWER.json
    PYTHONPATH=$OPLEDGER_TENSORCAST $OPLEDGER_TENSORCAST_PYTHON tensorcast_steps.py optimiser LOG SCRIPT ARGUMENTS...

`steps` simulates each of the job's `points` from each of its `databases`, and writes the step's time and where each
operator's answer came from. A point with a `trace` also has its Chrome trace written there. `optimiser` runs the
optimiser's script, and appends the source of every look-up to LOG. Both only watch: no answer is changed.
"""

import json
import runpy
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from tensor_cast.core.input_generator import RequestInfo, generate_inputs
from tensor_cast.core.model_runner import ModelRunner
from tensor_cast.core.quantization.datatypes import QuantizeLinearAction
from tensor_cast.core.user_config import UserInputConfig
from tensor_cast.performance_model.empirical import EmpiricalPerformanceModel


def answer_of(record: Any) -> dict[str, Any]:
    found = record.lookup_result
    if found is None or found.source.name == "PARTIAL":
        return {"op": record.func_name, "source": "roofline", "shapes": record.tc_shapes, "why": record.miss_reason}
    return {"op": record.func_name, "source": found.source.name.lower(), "us": found.latency_us}


def simulate(job: dict[str, Any], point: dict[str, Any]) -> list[dict[str, Any]]:
    devices, mtp = point["tp"] * point["dp"], point.get("mtp", 0)
    settings = UserInputConfig(
        device=job["device"],
        model_id=job["model"],
        do_compile=True,
        quantize_linear_action=QuantizeLinearAction[job.get("quantization", "DISABLED")],
        world_size=devices,
        tp_size=point["tp"],
        dp_size=point["dp"],
        ep_size=point["ep"],
        moe_tp_size=devices // point["ep"],
        num_mtp_tokens=mtp,
    )
    decode = point["phase"] == "decode"
    new = 1 + mtp if decode else point["context"]
    request = RequestInfo(new, point["context"] + new * decode, decode, concurrency=point["batch"] * point["dp"])
    torch.compiler.reset()
    runner, answers = ModelRunner(settings), []
    if trace := point.get("trace"):
        runner.run_inference([request], generate_inputs, runtime_observer=lambda run: run.export_chrome_trace(trace))
    for database in job["databases"]:
        reading = replace(settings, performance_model=["profiling"], profiling_database=database)
        runner.perf_models = runner.create_performance_models(reading, runner.device_profile)
        step_us = runner.run_inference([request], generate_inputs).execution_time_s["empirical"] * 1e6
        answers.append({"step_us": step_us, "ops": list(map(answer_of, runner.perf_models[0].op_records))})
    return answers


def steps(job_file: str, answer_file: str) -> None:
    job = json.loads(Path(job_file).read_bytes())
    runpy.run_path(job["device_script"])
    Path(answer_file).write_text(json.dumps([simulate(job, point) for point in job["points"]]))


def optimiser(log: str, script: str, *arguments: str) -> None:
    process_op = EmpiricalPerformanceModel.process_op

    def watched(model: Any, call: Any) -> Any:
        result = process_op(model, call)
        with Path(log).open("a") as file:
            file.write(json.dumps(answer_of(model.op_records[-1])) + "\n")
        return result

    # The optimiser's workers are forked, and so are watched too.
    EmpiricalPerformanceModel.process_op = watched
    sys.argv = [script, *arguments]
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    {"steps": steps, "optimiser": optimiser}[sys.argv[1]](*sys.argv[2:])
