"""A stand-in for a whole Atlas 800 A3 host. As a cluster's `python`, it speaks the agent's protocol and starts nothing.

Every case ends at once with made-up times, so that one machine can play hundreds of ranks. $STAND_IN_MACHINE names it.
"""

import base64
import io
import json
import math
import os
import random
import re
import sys
import tarfile
import tempfile
import threading
import time
from pathlib import Path

MACHINE = os.environ["STAND_IN_MACHINE"]
FACTS = {
    "kind": "npu", "chip": "Ascend910_9391", "driver": "25.2", "msprof": "msprof", "atb_fault": "", "unseen_npu": "",
    "libraries": {"torch": "2.9.0", "torch_npu": "2.9.0", "cann": "8.5.0", "vllm-ascend": "0.18.0", "python": "3.11"},
    "memory_bytes": 2**36, "cache_bytes": 2**27, "devices": list(map(str, range(16))), "environment": {},
    "machine": MACHINE, "interfaces": {},
}  # fmt: skip
SAMPLES = 40
printing, jobs = threading.Lock(), {}


def emit(event, **facts):
    with printing:
        print(json.dumps({"event": event, **facts}), flush=True)


def end(name, log="", has_output=False):
    emit("exit", name=name, code=0, log=log, has_output=has_output, stopped=False)


def npu_smi():
    lines = ["| NPU   Name | Health | Power(W) |", "| Chip  Phy-ID | Bus-Id | HBM-Usage(MB) |"]
    for die in range(16):
        lines += [f"| {die // 2}  Ascend910 | OK | 160 |", f"| {die % 2}  {die} | 0000:9D:00.0 | 3400/ 65536 |"]
    lines += ["| NPU   Chip | Process id | Process name |"]
    lines += [f"| No running processes found in NPU {card} |" for card in range(8)]
    return "\n".join(lines)


def samples_us(case, count):
    work = math.prod(map(int, re.findall(r"\d+", case["input_shapes"])[:4])) ** 0.5
    attrs = json.loads(case["attrs"])
    usual_us = 20 + work / 100 + attrs.get("message_bytes", 0) * attrs.get("num_devices", 0) / 1e5
    return [round(usual_us * random.uniform(1, 1.01), 3) for _ in range(count)]


def start(name, job):
    jobs[name] = job | {"cases": [], "group": job["group"] or {"rank": 0, "size": 1}}
    emit("alive", name=name, pid=0)
    if "address" in jobs[name]["group"] and "port" not in job["group"]:
        emit("listening", name=name, port=1)


def obey(name, order):
    job, group = jobs[name], jobs[name]["group"]
    if order is None:
        emit("done", name=name)
        return end(name, has_output=bool(job["profiler"]))
    job["cases"] += order["cases"]
    for case in order["cases"] if group["rank"] == 0 else ():
        emit("start", name=name)
        ranks = [] if job["profiler"] else [samples_us(case, SAMPLES) for _ in range(group["size"])]
        timing = "kernel" if job["profiler"] else "device_event"
        emit("result", name=name, status="ok", timing=timing, cache="hot", rank_samples_us=ranks, device_seconds=0.1)


def send_capture(name):
    from synthetic_capture import Hcom, Kernel, Prof

    from opledger.collectors.worker.markers import marker_shape

    job, kernels = jobs[name], []
    for serial, case in enumerate(job["cases"]):
        before, after = (Kernel("Neg", 1, ",".join(map(str, marker_shape(serial, edge))), "FLOAT") for edge in (0, 1))
        kernel, size = case["kernel_type"], json.loads(case["attrs"]).get("num_devices")
        for us in samples_us(case, job["profiled_calls"]):
            own = Hcom(kernel.split("_")[1], us, rank_size=size) if size else Kernel(kernel, us)
            kernels += [before, own, after]
    with (
        tempfile.TemporaryDirectory() as directory,
        tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive,
    ):
        Prof(Path(directory, "PROF_000001_20260716124548000_standin"), kernels)
        archive.add(directory, ".")
    emit("chunk", name=name, data=base64.b64encode(buffer.getvalue()).decode())
    emit("sent", name=name)


def beat():
    while True:
        time.sleep(1)
        emit("heartbeat")


def serve():
    sys.stdin.buffer.read(int(sys.argv[-1]))
    emit("hello", home="/nowhere", locks=MACHINE)
    threading.Thread(target=beat, daemon=True).start()
    for command in map(json.loads, sys.stdin.buffer):
        name, job = command.get("name"), command.get("job")
        if command["do"] == "lock":
            emit("locked")
        elif command["do"] == "send":
            send_capture(name)
        elif command["do"] == "start" and not job:
            end(name, npu_smi())
        elif command["do"] == "start" and job["task"] == "probe":
            emit("answer", name=name, answer=FACTS | {"resolved": {}})
            end(name)
        elif command["do"] == "start":
            start(name, job)
        elif command["do"] == "order":
            obey(name, command["order"])
    os._exit(0)


serve()
