"""Times `opledger import` on a synthetic capture against a plain pyarrow read of the same files.

python benchmarks/capture_import.py                       # a million rows
python benchmarks/capture_import.py --rows 10000000 --repeats 1
"""

import argparse
import json
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

STACK = "ATLAS_800_A3_752T_128G_DIE/vllm_ascend/vllm0.15.0_torch2.9.0_cann8.5"
SLICE_ROWS = 1_000_000
COLLECTIVE_EVERY = 50
HEADER = (
    "Device_id,Model ID,Task ID,Stream ID,Op Name,OP Type,OP State,Task Type,Task Start Time(us),Task Duration(us),"
    "Task Wait Time(us),Block Num,Mix Block Num,HF32 Eligible,Input Shapes,Input Data Types,Input Formats,"
    "Output Shapes,Output Data Types,Output Formats,Context ID,aicore_time(us),aic_total_cycles,aic_mac_time(us),"
    "aic_mac_ratio,aic_scalar_time(us),aic_scalar_ratio,aic_mte1_time(us),aic_mte1_ratio,aic_mte2_time(us),"
    "aic_mte2_ratio,aic_fixpipe_time(us),aic_fixpipe_ratio,aic_icache_miss_rate,aiv_time(us),aiv_total_cycles,"
    "aiv_vec_time(us),aiv_vec_ratio,aiv_scalar_time(us),aiv_scalar_ratio,aiv_mte2_time(us),aiv_mte2_ratio,"
    "aiv_mte3_time(us),aiv_mte3_ratio,aiv_icache_miss_rate,cube_utilization(%)\n"
)
PLAIN_READ = """
import sys, time, pyarrow.csv
started = time.perf_counter()
for path in sys.argv[1:]:
    pyarrow.csv.read_csv(path)
print(time.perf_counter() - started)
"""
# The call alone. pyarrow loads pandas on first use, which belongs to start-up.
IMPORT_CALL = f"""
import sys, time, pathlib, pandas
from opledger.core.stack import Stack
from opledger.storage.location import store_at
from opledger.tasks.importing.capture import import_capture
started = time.perf_counter()
import_capture(store_at(sys.argv[2]), Stack.parse("{STACK}"), pathlib.Path(sys.argv[1]))
print(time.perf_counter() - started)
"""


class Run(NamedTuple):
    seconds: float
    peak_mib: float
    output: str


def kernel_cells(number: int, generator: random.Random) -> tuple[str, str, int]:
    """The cells before and after the times of one case, and its usual duration in nanoseconds."""
    duration_us, tokens = generator.uniform(3, 900), 1 + number // 4
    kind = ("MatMulV2", "Add", "RmsNorm", "SwiGlu")[number % 4]
    ratios = [generator.random() for _ in range(5)]
    pipes = [f"{duration_us * ratio:.3f},{ratio:.3f}" for ratio in ratios]
    busy = f"{duration_us:.3f},{int(duration_us * 43200)}"
    if kind == "MatMulV2":
        core, counters = "AI_CORE", f"{busy},{','.join(pipes)},0.002,0.0,0,{'0.0,' * 9}95.479"
    else:
        core, counters = "AI_VECTOR_CORE", f"0.0,0,{'0.0,' * 11}{busy},{','.join(pipes[:4])},0.023,0.000"
    tensors = f'"""{tokens},5120;5120,5120""",DT_BF16;DT_BF16,ND;ND,"""{tokens},5120""",DT_BF16,ND'
    return (
        f"aclnn{kind}_{kind}AiCore_{kind},{kind},dynamic,{core}",
        f"24,0,NO,{tensors},N/A,{counters}",
        int(duration_us * 1000),
    )


def write_capture(folder: Path, rows: int, cases: int) -> tuple[list[Path], float]:
    """Cases come in random order, so that every block of the file holds most of them. Returns the total time too."""
    generator = random.Random(0)
    kernels = [kernel_cells(number, generator) for number in range(cases)]
    folder.mkdir(parents=True)
    paths, clock_ns, total_ns = [], 1_775_117_018_248_892_752, 0
    for first in range(0, rows, SLICE_ROWS):
        part = f"_slice_{first // SLICE_ROWS}" if rows > SLICE_ROWS else ""
        paths.append(folder / f"op_summary{part}_20260402160352.csv")
        with paths[-1].open("w", encoding="utf-8") as file:
            file.write(HEADER)
            for row in range(first, min(first + SLICE_ROWS, rows)):
                before, after, duration_ns = generator.choice(kernels)
                ids = f"{row % 65536},2"
                if row % COLLECTIVE_EVERY == 0:
                    ids, after = "N/A,N/A", "0" + ",N/A" * 34
                    before = f"hcom_allReduce__586_{row}_1,hcom_allReduce_,N/A,COMMUNICATION"
                duration_ns += generator.getrandbits(10)
                times = f"{clock_ns // 1000}.{clock_ns % 1000:03d}\t,{duration_ns / 1000:.3f},1.250"
                file.write(f"0,4294967295,{ids},{before},{times},{after}\n")
                clock_ns += duration_ns + 1250
                total_ns += duration_ns
    return paths, total_ns / 1000


def run(*arguments: str | Path) -> Run:
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments} failed: {output}")
    return Run(time.perf_counter() - started, usage.ru_maxrss / 1024, output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_000_000, help="kernel rows (default: a million)")
    parser.add_argument("--cases", type=int, default=2000, help="distinct kernels and shapes (default: 2000)")
    parser.add_argument("--repeats", type=int, default=5, help="alternating runs of each program (default: 5)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        capture = Path(scratch, "PROF_000001")
        paths, total_us = write_capture(capture / "mindstudio_profiler_output", options.rows, options.cases)
        size_mib = sum(path.stat().st_size for path in paths) / 2**20
        reads, commands, calls = [], [], []
        for repeat in range(options.repeats):
            store = Path(scratch, f"store{repeat}")
            reads.append(run("-c", PLAIN_READ, *paths))
            commands.append(run("-m", "opledger", "import", capture, "--stack", STACK, "--store", store, "--json"))
            calls.append(run("-c", IMPORT_CALL, capture, store.with_suffix(".call")))
            result = json.loads(commands[-1].output)
            if result["kernels"] != options.rows or not math.isclose(result["total_us"], total_us, rel_tol=1e-9):
                sys.exit(f"wrote {options.rows} kernels in {total_us} us, but imported {result}")

    print(f"{options.rows:,} rows, {options.cases:,} cases, {size_mib:,.0f} MiB, {os.cpu_count()} cores")
    for label, ours, theirs in (
        ("whole process", [each.seconds for each in commands], [each.seconds for each in reads]),
        ("the call alone", [float(each.output) for each in calls], [float(each.output) for each in reads]),
    ):
        imported, read = statistics.median(ours), statistics.median(theirs)
        print(f"{label}: import {imported:.2f} s, pyarrow read {read:.2f} s, ratio {imported / read:.2f}")
    peaks = (max(each.peak_mib for each in runs) for runs in (commands, reads))
    print("peak memory: import {:,.0f} MiB, pyarrow read {:,.0f} MiB".format(*peaks))


if __name__ == "__main__":
    main()
