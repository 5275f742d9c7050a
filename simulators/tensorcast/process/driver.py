"""The script that runs in TensorCast's interpreter: `python driver.py JOB.json ANSWER.json`.

It imports nothing of opledger, and changes nothing of the simulator. The job's `task` names one of the functions
below, and its other keys are that function's arguments. The answer holds a `result`, or an `error` in one line.
"""

import gzip
import json
import math
import os
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

# The device on which steps are recorded. Which operators a step calls does not depend on it.
_DEVICE = "TEST_DEVICE"


def _runner(model: str, quantization: str, layout: dict[str, int], compiled: bool, breaks: bool = False) -> Any:
    from tensor_cast.core.model_runner import ModelRunner
    from tensor_cast.core.quantization.datatypes import QuantizeLinearAction
    from tensor_cast.core.user_config import UserInputConfig

    devices = layout["tp"] * layout["dp"]
    return ModelRunner(
        UserInputConfig(
            device=_DEVICE,
            model_id=model,
            do_compile=compiled,
            allow_graph_break=breaks,
            quantize_linear_action=QuantizeLinearAction[quantization],
            world_size=devices,
            tp_size=layout["tp"],
            dp_size=layout["dp"],
            ep_size=layout["ep"],
            moe_tp_size=devices // layout["ep"],
            num_mtp_tokens=layout["mtp"],
        )
    )


def _profiles() -> dict[str, Any]:
    from tensor_cast import device_profiles  # noqa: F401  Importing it registers the user's own devices.
    from tensor_cast.device import DeviceProfile

    return dict(DeviceProfile.all_device_profiles)


def describe(model: str, quantization: str, image: list[int] | None = None) -> dict[str, Any]:
    """Builds the model for one device, which fails for an architecture that the simulator does not know."""
    from tensor_cast.core.input_generator import generate_image_inputs

    built = _runner(model, quantization, {"tp": 1, "dp": 1, "ep": 1, "mtp": 0}, compiled=False).model
    pixels = generate_image_inputs(built, 1, *image, 1) if image and built.is_vl_model else {}
    return {
        "image_tokens": pixels.get("num_image_tokens", 0),
        "experts": max(getattr(module, "num_global_experts", 0) for module in built.modules()),
        "weight_bytes": int(built.weight_size),
        "devices": {name: int(profile.memory_size_bytes) for name, profile in _profiles().items()},
    }


def record(model: str, quantization: str, steps: list[dict[str, Any]], breaks: bool = False) -> bool:
    """Simulates each step, and writes its calls to the step's `file` in the form of the simulator's own traces.

    Shapes are static. The optimiser's dynamic ones give the same calls, and take four times as long to compile.
    Returns whether the model compiles only with breaks in its graph, which `breaks` allows from the start.
    """
    try:
        _record(model, quantization, steps, breaks)
    except torch._dynamo.exc.Unsupported:
        if breaks:
            raise
        return record(model, quantization, steps, breaks=True)
    return breaks


def _record(model: str, quantization: str, steps: list[dict[str, Any]], breaks: bool) -> None:
    from tensor_cast.core.compilation_config import apply_compilation_config
    from tensor_cast.core.input_generator import RequestInfo, generate_inputs

    torch.set_printoptions(threshold=10**6)
    apply_compilation_config(None)
    runner, built_for = None, None
    for step in steps:
        if runner is None or step["layout"] != built_for:
            runner, built_for = _runner(model, quantization, step["layout"], True, breaks), step["layout"]
        torch.compiler.reset()
        request = RequestInfo(
            query_len=step["new_tokens"],
            seq_len=step["length"],
            context_length=step["length"] - step["new_tokens"],
            is_decode=step["decode"],
            concurrency=step["batch"] * step["layout"]["dp"],
        )
        if image := step.get("image"):
            request.image_batch_size, (request.image_height, request.image_width) = 1, image["size"]
            # The simulator adds the image's tokens, which the step's lengths include.
            request.query_len = request.seq_len = step["length"] - image["tokens"]
        runtimes: list[Any] = []
        runner.run_inference([request], generate_inputs_func=generate_inputs, runtime_observer=runtimes.append)
        partial = Path(f"{step['file']}.{os.getpid()}")
        with gzip.open(partial, "wt", encoding="utf-8", compresslevel=1) as file:
            json.dump({"traceEvents": _events(runtimes[0], bool(image))}, file)
        partial.replace(step["file"])


def _events(runtime: Any, has_image: bool = False) -> list[dict[str, Any]]:
    """The step's calls without its views, which are most of them. Repeated layers share their calls' objects."""
    texts: dict[int, dict[str, str]] = {}
    events = []
    for event in runtime.event_list:
        call = event.op_invoke_info
        if getattr(call.func, "is_view", False) or "_internal_" in str(call.func):
            continue
        if id(call) not in texts:
            args, out = call.args, call.out
            if has_image and str(call.func).startswith("aten."):
                # A vision tower's positions have values here. The reader goes by their shapes, which a repr leaves out.
                args, out = torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, out))
            texts[id(call)] = {"Inputs": f"{args} kwargs: {call.kwargs}", "Output": str(out)}
        (estimate,) = event.perf_results.values()
        events.append(
            {"name": str(call.func), "ph": "X", "dur": estimate.execution_time_s * 1e6, "args": texts[id(call)]}
        )
    return events


def ask(database: str, device: str, grid: list[int], calls: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Puts each call to the simulator's reader, with interpolation on. A miss has the source `roofline`."""
    from tensor_cast.performance_model.profiling_database import InterpolatingDataSource, ProfilingDataSource

    # The reader takes nothing of a device but its grid.
    ranks = SimpleNamespace(
        grid=torch.arange(math.prod(grid)).reshape(grid), topologies=dict.fromkeys(range(len(grid)))
    )
    exact = ProfilingDataSource(database, _profiles().get(device) or SimpleNamespace(comm_grid=ranks))
    reader, answers = InterpolatingDataSource(exact), []
    for call in calls:
        exact.tp_size, exact.ep_size = call["tp"], call["ep"]
        args, kwargs, out = (_rebuilt(call[name]) for name in ("args", "kwargs", "output"))
        try:
            found = reader.lookup(SimpleNamespace(func=call["op"], args=args, kwargs=kwargs, out=out))
        except Exception as error:  # noqa: BLE001  A malformed table can make the reader raise anything.
            answers.append({"source": "crash", "us": 0.0, "detail": _one_line(error)})
            continue
        if found is None or found.source.name == "PARTIAL":
            answers.append({"source": "roofline", "us": 0.0, "detail": reader.last_miss_reason})
        else:
            source = "free" if found.details.get("zero_cost") else found.source.name.lower()
            answers.append({"source": source, "us": found.latency_us, "detail": ""})
    return answers


def _rebuilt(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_rebuilt, value))
    if not isinstance(value, dict):
        return value
    if "shape" in value:
        return torch.empty(value["shape"], dtype=getattr(torch, value["dtype"]), device="meta")
    if "values" in value:
        return torch.tensor(value["values"])
    return {name: _rebuilt(item) for name, item in value["items"].items()}


def _one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).strip().splitlines()[:1])}"[:300]


def _main(job_file: str, answer_file: str) -> None:
    job = json.loads(Path(job_file).read_text(encoding="utf-8"))
    tasks: dict[str, Any] = {"describe": describe, "record": record, "ask": ask}
    try:
        answer = {"result": tasks[job.pop("task")](**job)}
    except Exception as error:  # noqa: BLE001  The caller turns any failure of the simulator into one sentence.
        traceback.print_exc()
        answer = {"error": _one_line(error), "unfit": isinstance(error, ImportError)}
    Path(answer_file).write_text(json.dumps(answer), encoding="utf-8")


if __name__ == "__main__":
    _main(*sys.argv[1:])
