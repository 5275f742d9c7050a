"""What a job on a large cluster costs its node 0, in processor time and memory.

python benchmarks/large_cluster.py [--hosts 48] [--devices 16] [--mode event|kernel]

Every node is a real `opledger run --join` on this machine, linked to node 0 over loopback. Only each host's agent is a
stand-in, from the tests, which plays an Atlas 800 A3 and answers at once. The run is a first one into a new store: the
`quick` and `collectives` suites and 4,000 further operator cases, surveyed, planned, supervised, checked, recorded and
published. In kernel mode node 0 also fetches, checks and reads a made-up capture for each rank of each start.

The figures include Prefect's embedded server, and leave out the stand-in on node 0. Memory is the sum of the two peaks.
"""

import argparse
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import yaml

SUPPORT = Path(__file__).parents[1] / "tests/support"
SWEEP = {"M": list(range(1, 201)), "N": list(range(256, 5376, 256))}


def configured(directory: Path, devices: int, mode: str) -> list[str]:
    """Writes a suite and a configuration, and returns the command of every node."""
    suite = {"operators": [{"kernel": "MatMulV2", "inputs": "bf16[M,1024]; bf16[N,1024]", "sweep": SWEEP}]}
    cluster = {"prefix": [sys.executable, str(SUPPORT / "stand_ins/a3_host.py")], "devices": list(range(devices))}
    cluster |= {"job": {"join_timeout": "10m"}, "measure": {"mode": mode}}
    config = {"clusters": {"large": cluster}, "suites": ["quick", "collectives", "suite.yaml"]}
    for name, content in (("suite", suite), ("config", config)):
        (directory / f"{name}.yaml").write_text(yaml.safe_dump(content))
    options = [f"--config={directory}/config.yaml", f"--store={directory}/store", "--json"]
    return [sys.executable, "-m", "opledger", "run", "--join", *options]


def cost(first: "subprocess.Popen[bytes]") -> dict[str, tuple[float, float]]:
    """The processor seconds and the peak MiB of node 0 and of its Prefect server, as last seen before each ended."""
    seen, own = {}, psutil.Process(first.pid)
    while first.poll() is None:
        with suppress(psutil.Error, OSError, IndexError):
            servers = [each for each in own.children() if "uvicorn" in " ".join(each.cmdline())]
            for name, process in zip(("opledger", "Prefect's server"), [own, *servers], strict=False):
                peak_kib = Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]
                seen[name] = sum(process.cpu_times()[:2]), int(peak_kib) / 1024
        time.sleep(0.1)
    return seen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--hosts", type=int, default=48)
    parser.add_argument("--devices", type=int, default=16, help="on each host")
    parser.add_argument("--mode", choices=["event", "kernel"], default="event")
    arguments = parser.parse_args()
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    with tempfile.TemporaryDirectory() as name, Path(name, "summary.json").open("w+") as output:
        command = configured(Path(name), arguments.devices, arguments.mode)
        shared |= {"WORLD_SIZE": str(arguments.hosts), "OPLEDGER_JOB_SECRET": secrets.token_hex()}
        shared |= {"PREFECT_HOME": f"{name}/prefect", "PYTHONPATH": str(SUPPORT)}
        nodes = [
            subprocess.Popen(
                command, env=os.environ | shared | {"RANK": str(rank), "STAND_IN_MACHINE": str(rank)},
                stdout=output, stderr=subprocess.DEVNULL if rank else None,
            )
            for rank in range(arguments.hosts)
        ]  # fmt: skip
        parts, statuses = cost(nodes[0]), {node.wait() for node in nodes}
        output.seek(0)
        print(f"{arguments.hosts * arguments.devices} ranks: {json.load(output)['cases']}, exit statuses {statuses}")
        starts = list(Path(name).glob("store/runs/*/captures/*"))
        captures = sum(len(list(start.glob("rank*"))) for start in starts)
        rounds = {start.name.rpartition("-")[0] for start in starts}
        print(f"{captures} captures, in {len(rounds)} rounds that follow each other")
    for part, (seconds, mib) in (parts | {"node 0": tuple(map(sum, zip(*parts.values(), strict=True)))}).items():
        print(f"{part}: {seconds:.1f} s of processor time, {mib:.0f} MiB")


if __name__ == "__main__":
    main()
