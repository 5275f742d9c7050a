"""Times `opledger plan --trace` on a synthetic trace of a million events, against `json.load` of the same file.

The trace is a dense model's decode steps, written as the simulator writes them, cycling through `--batches` batch
sizes. Each program runs in a process of its own, in turn. The plan's time is the whole command, start-up included;
json.load's is the call alone.

python benchmarks/trace_planning.py
"""

import argparse
import itertools
import json
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from capture_import import STACK, run

LAYERS = 64
LOAD = """
import json, os, sys, time
started = time.perf_counter()
trace = json.load(open(sys.argv[1]))
print(time.perf_counter() - started, flush=True)
os._exit(0)
"""


def meta(*shape: int, dtype: str = "float16") -> str:
    return f"tensor(..., device='meta', size={shape}, dtype=torch.{dtype})"


def layer(batch: int) -> Iterator[tuple[str, list[object], str]]:
    """Each call's operator, arguments and output. As in a real trace, about half are views."""
    hidden, flat, heads, cache = meta(1, batch, 5120), meta(batch, 5120), meta(batch, 512), meta(2048, 128, 1, 128)
    lengths = [f"tensor({values})" for values in (list(range(batch + 1)), [1000] * batch, [1] * batch)]
    yield "tensor_cast.rms_norm.default", [hidden, meta(5120), 1e-6], hidden
    table = meta(batch, 8, dtype="int64")
    yield "tensor_cast.attention.default", [heads, cache, cache, None, table, *lengths], heads
    for depth, width in ((5120, 768), (512, 5120), (5120, 3200), (1600, 5120)):
        yield "aten.view.default", [meta(1, batch, depth), [batch, depth]], meta(batch, depth)
        yield "aten.mm.default", [meta(batch, depth), meta(depth, width)], meta(batch, width)
        yield "aten.view.default", [meta(batch, width), [1, batch, width]], meta(1, batch, width)
    yield "tensor_cast.swiglu.default", [meta(1, batch, 1600)] * 2, meta(1, batch, 1600)
    yield "tensor_cast.all_reduce.default", [flat, 0, list(range(16))], flat
    yield "aten.add.Tensor", [hidden, flat], hidden


def step(batch: int) -> list[str]:
    events = []
    for op, args, output in layer(batch):
        described = {"Inputs": f"({', '.join(map(str, args))}) kwargs: {{}}", "Output": output}
        described["simulation_shapes"] = str([[batch, 5120]] * 2)
        if "view" not in op:
            estimates = ("memory_read_bytes", "memory_write_bytes", "memory_access_time_s", "compute_time_s")
            described |= dict.fromkeys(estimates, "1.1641532182693481e-06")
        timing = {"ph": "X", "ts": 123456, "dur": 0 if "view" in op else 12, "pid": 0, "tid": 0}
        events.append(json.dumps({"name": op, "cat": "analytic", **timing, "args": described}))
    return events * LAYERS


def write_trace(path: Path, events: int, batches: int) -> None:
    stream = itertools.cycle([event for batch in range(1, batches + 1) for event in step(batch)])
    with path.open("w", encoding="utf-8") as file:
        file.write(f'{{"traceEvents": [{next(stream)}')
        file.writelines(f", {event}" for event in itertools.islice(stream, events - 1))
        file.write("]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--events", type=int, default=1_000_000, help="events (default: a million)")
    parser.add_argument("--batches", type=int, default=256, help="different batch sizes (default: 256)")
    parser.add_argument("--repeats", type=int, default=3, help="alternating runs of each program (default: 3)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        trace = Path(scratch, "trace.json")
        write_trace(trace, options.events, options.batches)
        command = ["-m", "opledger", "plan", "--stack", STACK, "--trace", trace, "--store", scratch, "--json"]
        loads, plans = zip(*((run("-c", LOAD, trace), run(*command)) for _ in range(options.repeats)), strict=True)
        plan = json.loads(plans[0].output)
        if plan["unsupported"] or not plan["cases"]:
            sys.exit(f"the plan is incomplete: {plan['unsupported']}")
        print(f"{options.events:,} events, {trace.stat().st_size / 2**20:,.0f} MiB, {len(plan['cases']):,} cases")
    planned = statistics.median(each.seconds for each in plans)
    loaded = statistics.median(float(each.output) for each in loads)
    print(f"plan {planned:.2f} s, json.load {loaded:.2f} s, ratio {planned / loaded:.2f}")
    peaks = (max(each.peak_mib for each in runs) for runs in (plans, loads))
    print("peak memory: plan {:,.0f} MiB, json.load {:,.0f} MiB".format(*peaks))


if __name__ == "__main__":
    main()
