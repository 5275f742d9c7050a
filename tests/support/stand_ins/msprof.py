"""A stand-in for msprof: it runs a program, and exports the launches that the torch_npu stand-in logged.

Like the real one, it exits with 0 whatever became of the program and of the export. Its faults come from files in
$STAND_IN_FAULTS:

    fail-export   the next export writes nothing
    hang-export   the next export creates the file `stalled`, and never ends
    drop          every export loses one launch, between markers, of the shapes that this file holds
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from synthetic_capture import Hcom, Kernel, Prof, read_csv, write_csv

FAULTS = Path(os.environ["STAND_IN_FAULTS"])


def struck(fault):
    try:
        (FAULTS / fault).unlink()
    except FileNotFoundError:
        return False
    return True


def kernels(log):
    launches = [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []
    if (FAULTS / "drop").exists():
        hit = [index for index, (*_, shapes) in enumerate(launches) if shapes == (FAULTS / "drop").read_text()]
        launches = [launch for index, launch in enumerate(launches) if index not in hit[-1:]]
    for kernel, microseconds, shapes in launches:
        if kernel.startswith("hcom_"):
            yield Hcom(kernel.split("_")[1], microseconds)
            yield Kernel(kernel, microseconds, "N/A", name=f"{kernel}AivKernel", core="COMMUNICATION")
        else:
            yield Kernel(kernel, microseconds, shapes, ";".join("FLOAT" for _ in shapes.split(";")))


def export(session):
    if struck("hang-export"):
        (FAULTS / "stalled").touch()
        time.sleep(3600)
    if not struck("fail-export"):
        Prof(session, list(kernels(session / "device_0/data/launches")))


def analyse(capture):
    """What torch_npu.profiler leaves: the same rows under other headings."""
    header, *rows = read_csv(Prof(capture / "PROF_000001_1_x", list(kernels(capture / "launches"))).summary)
    renamed = {"Op Name": "Name", "OP Type": "Type", "Task Type": "Accelerator Core"}
    header = [renamed.get(name, name.removeprefix("Task ") if "(us)" in name else name) for name in header]
    write_csv(capture / "ASCEND_PROFILER_OUTPUT/kernel_details.csv", [header, *rows])


def main(arguments):
    options = dict(argument.partition("=")[::2] for argument in arguments if argument.startswith("--"))
    if "--help" in options:
        return
    if "--analyse" in options:
        return analyse(Path(arguments[1]))
    with (FAULTS / "calls").open("a") as calls:
        print("export" if "--export" in options else "collect", options["--output"], file=calls)
    session = Path(options["--output"], "PROF_000001_20260716124548000_standin")
    if "--export" not in options:
        program = arguments[len(options) :]
        assert not Path(program[0]).is_symlink()
        (session / "device_0/data").mkdir(parents=True)
        subprocess.run(program, env=os.environ | {"STAND_IN_LAUNCHES": str(session / "device_0/data/launches")})
    export(session)


main(sys.argv[1:])
