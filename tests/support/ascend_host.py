"""An Ascend host made of stand-ins, for the worker to find through its environment."""

import os
import shutil
import sys
from pathlib import Path

_HERE = Path(__file__).parent
_RULE = "+===========================+===============+====================================================+"


def npu_smi(health=("OK", "OK"), users=()):
    """`users` are (card, process id, name)."""
    lines = ["| NPU   Name  | Health | Power(W)    Temp(C) |", "| Chip  | Bus-Id | AICore(%)   HBM-Usage(MB) |"]
    for card, state in enumerate(health):
        lines += [_RULE, f"| {card}     Ascend910   | {state:13} | 97.6  48  |", "| 0 | 0:C1 | 0  3400 / 65536 |"]
    lines += [_RULE, "| NPU     Chip              | Process id    | Process name             | Process memory(MB) |"]
    for card in range(len(health)):
        own = [f"| {card}       0         | {pid}   | {name}   | 123  |" for at, pid, name in users if at == card]
        lines += [_RULE, *(own or [f"| No running processes found in NPU {card}            |"])]
    return "\n".join([*lines, _RULE, ""])


def ascend_cluster(directory, table=None, msprof=True, vllm_ascend="0.15.0", **env):
    """The configuration of a cluster whose programs and fault files are in `directory`."""
    (directory / "npu-smi.txt").write_text(table or npu_smi())
    programs = {"npu-smi": f"cat {directory}/npu-smi.txt"}
    programs |= {"msprof": f'exec {sys.executable} {_HERE}/stand_ins/msprof.py "$@"'} if msprof else {}
    for name, command in programs.items():
        (directory / name).write_text(f"#!/bin/sh\n{command}\n")
        (directory / name).chmod(0o755)
    (directory / "vllm_ascend-0.15.0.dist-info").mkdir()
    (directory / "vllm_ascend-0.15.0.dist-info/METADATA").write_text(f"Name: vllm-ascend\nVersion: {vllm_ascend}\n")
    (directory / "vllm_ascend/_cann_ops_custom/vendors/vllm-ascend").mkdir(parents=True)
    shutil.copy(_HERE / "stand_ins/vllm_ascend_utils.py", directory / "vllm_ascend/utils.py")
    paths = (_HERE / "stand_ins", _HERE, directory)
    own = {"PATH": f"{directory}:{os.environ['PATH']}", "PYTHONPATH": ":".join(map(str, paths))}
    return {"env": own | {"STAND_IN_FAULTS": str(directory)} | env}
