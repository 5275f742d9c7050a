"""The worker process: one job, in the directory that the agent made for it."""

import faulthandler
import fcntl
import gc
import importlib
import itertools
import json
import os
import signal
import threading
from pathlib import Path

from opledger.collectors.operators.vllm_ascend import expose_custom_operators
from opledger.collectors.worker.messages import Journal, orders_in
from opledger.collectors.worker.replay_case import ENGINE_STEP, REPLAY


def work(directory: Path) -> None:
    faulthandler.enable()
    threading.Thread(target=_die_with_agent, args=[directory.parent / "alive"], daemon=True).start()
    job = json.loads((directory / "job.json").read_bytes())
    journal = Journal(directory)
    journal.report("alive", pid=os.getpid())

    # Importing torch takes seconds and can crash, so it comes after the lines above. Its objects live as long as the
    # process, and keeping the garbage collector away from them shortens the start and the exit.
    gc.disable()
    if job["task"] == "measure" and job["kind"] == "npu":
        expose_custom_operators()
    from opledger.collectors.worker.engine_steps import StepTimer
    from opledger.collectors.worker.measuring import Measurer
    from opledger.collectors.worker.probe import ADAPTERS, describe_network, probe
    from opledger.collectors.worker.replay import Replayer

    gc.freeze()
    gc.enable()

    if job["task"] == "probe":
        journal.report("answer", answer=probe(job["kind"], job.get("engine")) | describe_network(job["names"]))
    elif job["task"] == "analyse":
        importlib.import_module("torch_npu.profiler.profiler").analyse(job["capture"])
    elif first := next(orders := orders_in(directory), None):
        # A worker may be started before its device is locked, so only an order lets it touch the device.
        worker = {REPLAY: Replayer, ENGINE_STEP: StepTimer}.get(first["cases"][0]["kernel_type"], Measurer)
        device = ADAPTERS[job["kind"]](job["device"])
        worker(job, first["expected"], device, journal, directory / "output").run(itertools.chain([first], orders))


def _die_with_agent(alive: Path) -> None:
    """Kills this process's group once the agent is gone, since an agent that gets SIGKILL cannot do so.

    The agent holds an exclusive lock on `alive` for as long as it lives.
    """
    with alive.open() as file:
        fcntl.flock(file, fcntl.LOCK_SH)
    os.killpg(0, signal.SIGKILL)
