"""The command that runs TensorCast's throughput optimiser on a database, and the script that registers its device."""

import json
import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from opledger.core.collective import is_collective
from opledger.core.hardware import grid_of
from opledger.core.topology import ClusterShape
from opledger.core.workload import Layout, ModelWorkload
from opledger.simulators.tensorcast.process.model import ACTIONS, SimulatedModel
from opledger.storage.files import replacing
from opledger.storage.latest import latest
from opledger.storage.store import Store

# The most output tokens in the printed command. The optimiser decodes at the prompt's length plus half of them.
_OUTPUT_TOKENS = 256

_SCRIPT = '''"""Registers a device with TensorCast. Written by opledger.

Run this file in place of `-m cli.inference.throughput_optimizer`, or copy it into tensor_cast/device_profiles/.
The rates are the best that opledger measured. Only an operator that the database cannot answer is priced by them.
"""

import sys

import torch
from tensor_cast.device import CommGrid, DeviceProfile, InterconnectTopology

NAME, GRID = {name!r}, {grid!r}
FLOATS = (torch.float32, torch.bfloat16, torch.float16)

if NAME not in DeviceProfile.all_device_profiles:
    link = InterconnectTopology(bandwidth_bytes_ps={rates.link_bytes_s:.6g}, latency_s={rates.link_latency_s:.6g})
    DeviceProfile(
        name=NAME,
        vendor="GENERIC",
        comm_grid=CommGrid(torch.arange({devices}).reshape(GRID), dict.fromkeys(range(len(GRID)), link)),
        mma_ops=dict.fromkeys((*FLOATS, torch.int8), {rates.operations_s:.6g}),
        gp_ops=dict.fromkeys(FLOATS, {rates.operations_s:.6g}),
        memory_size_bytes={memory_bytes},
        memory_bandwidth_bytes_ps={rates.memory_bytes_s:.6g},
    )

if __name__ == "__main__":
    from cli.inference.throughput_optimizer import main

    sys.exit(main())
'''


@dataclass(frozen=True)
class Rates:
    """What one device and its links achieve, in units per second."""

    operations_s: float
    memory_bytes_s: float
    link_bytes_s: float
    link_latency_s: float


def device_script(name: str, grid: Sequence[int], memory_bytes: int, rates: Rates) -> str:
    return _SCRIPT.format(name=name, grid=list(grid), devices=math.prod(grid), memory_bytes=memory_bytes, rates=rates)


def optimiser_command(
    workload: ModelWorkload,
    model: SimulatedModel,
    layouts: Sequence[Layout],
    device: str,
    paths: tuple[Path, Path],
    script: Path | None,
) -> str:
    """A shell command that compares layouts of as many devices, and asks for nothing outside the workload's ranges.

    `paths` are the model's directory and the database's. `script` registers a device that the simulator lacks.
    """
    context = workload.context
    # The optimiser adds an image's tokens to the prompt, and a workload's context includes them.
    prompt = context.low - model.image_tokens
    options: dict[str, Sequence[object]] = {
        "device": [device],
        "num-devices": [layouts[0].devices],
        "tp-sizes": sorted({layout.tp for layout in layouts}),
        "input-length": [prompt],
        "output-length": [min(_OUTPUT_TOKENS, max(1, 2 * (context.high - context.low)))],
        "batch-range": [workload.batch.low, workload.batch.high],
        "quantize-linear-action": [ACTIONS[model.quantization]],
        "compile": [],
        "performance-model": ["profiling"],
        "profiling-database-path": [paths[1]],
    }
    if model.breaks_graph:
        options["compile-allow-graph-break"] = []
    if model.image:
        options |= {"image-batch-size": [1], "image-height": model.image[:1], "image-width": model.image[1:]}
    if model.experts:
        options["ep-sizes"] = sorted({layout.ep for layout in layouts})
    if workload.mtp.high:
        options["num-mtp-tokens"] = workload.mtp.every
    if workload.max_batched_tokens:
        options["max-batched-tokens"] = [workload.max_batched_tokens]
    if len(workload.phases) == 1:
        # The optimiser takes the phase from which of the two limits is given.
        options |= {"disagg": [], "tpot-limit" if workload.phases == ("decode",) else "ttft-limit": ["inf"]}
    if script:
        # The script gives the memory that is free for a model, and the optimiser would reserve 10 GB more.
        options["reserved-memory-gb"] = [0]
    program = [script] if script else ["-m", "cli.inference.throughput_optimizer"]
    arguments = (word for name, values in options.items() for word in (f"--{name}", *values))
    words = map(str, (model.simulator.python, *program, paths[0], *arguments))
    return f"PYTHONPATH={shlex.quote(str(model.simulator.checkout))} {shlex.join(words)}"


def write_device_script(directory: Path, store: Store, shape: ClusterShape) -> Path:
    rows = latest(store, shape.stack).to_pandas()
    message_bytes = rows["attrs"].map(lambda attrs: json.loads(attrs).get("message_bytes", 0))
    seconds, collective = rows["median_us"] / 1e6, rows["kernel_type"].map(is_collective)
    operations_s, memory_s = ((rows[work] / seconds)[~collective].max() for work in ("flops", "bytes_moved"))
    # Without a collective there is no layout of two devices, and nothing asks for a link.
    link = ((message_bytes / seconds).max(), seconds[collective].min()) if collective.any() else (memory_s, 0)
    # A rate that nothing has measured is 0 or NaN, and the simulator divides by it.
    operations_s, memory_s, link_s = (float(rate) if rate >= 1 else 1.0 for rate in (operations_s, memory_s, link[0]))
    rates = Rates(operations_s, memory_s, link_s, float(link[1]))
    memory = int(shape.usable_bytes(len(shape.ranks)))
    path = directory / f"device_{''.join(c if c.isalnum() else '_' for c in shape.stack.device)}.py"
    with replacing(path) as scratch:
        text = device_script(shape.stack.device, grid_of(shape.stack.device, shape.grid), memory, rates)
        scratch.write_text(text, encoding="utf-8")
    return path
