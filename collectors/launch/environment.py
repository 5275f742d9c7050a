"""The environment variables that a worker gets, unless its host or the configuration sets them."""

import math
import re
from collections.abc import Mapping

from opledger.collectors.launch.hosts import Host, Slot
from opledger.core.stack import DeviceKind

# Says which processor carries out HCCL's collectives.
EXPANSION_MODE = "HCCL_OP_EXPANSION_MODE"
# vLLM then steps in the worker's own process, and sends and fetches nothing.
ENGINE_ENVIRONMENT = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_LOGGING_LEVEL": "WARNING"} | dict.fromkeys(
    ("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_OFFLINE"), "1"
)
# HCCL's own default for HCCL_BUFFSIZE.
_BUFFER_MIB = 200


def network_defaults(host: Host | None, recorded: Mapping[str, str]) -> dict[str, str]:
    """For a rank whose group spans hosts, or with no `host` for one whose group does not.

    Left to themselves, gloo announces whatever the host's name resolves to, and HCCL takes the first interface by name.
    """
    if host is None:
        return {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1"}
    if not host.interface:
        return {}
    defaults = {"GLOO_SOCKET_IFNAME": host.interface, "TP_SOCKET_IFNAME": host.interface, "VLLM_HOST_IP": host.address}
    # HCCL_IF_IP would outrank an interface that the user chose.
    if "HCCL_SOCKET_IFNAME" not in recorded:
        defaults |= {"HCCL_IF_IP": host.address, "HCCL_SOCKET_IFNAME": f"={host.interface}"}
    return defaults


def engine_defaults(kind: DeviceKind) -> dict[str, str]:
    # A CPU device is one core, with one thread.
    threads = {"OMP_NUM_THREADS": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"} if kind == "cpu" else {}
    return ENGINE_ENVIRONMENT | threads


def hccl_defaults(
    first: Slot, start: int, timeout_s: float, buffer_mib: int, recorded: Mapping[str, str]
) -> dict[str, str]:
    """For the `start`-th start of workers, whose rank 0 is on `first` and whose cases need `buffer_mib` of buffer."""
    # Each device has its own range of ports, so jobs on other devices cannot collide with this one.
    # Each start takes the next quarter of the range, in case the last one's ports are still taken.
    number = int(re.sub(r"\D", "", first.identity))
    defaults = {
        "HCCL_IF_BASE_PORT": str(61000 + 128 * (number % 32) + 32 * (start % 4)),
        "HCCL_EXEC_TIMEOUT": str(min(1000, math.ceil(timeout_s))),
    }
    if buffer_mib > _BUFFER_MIB:
        defaults["HCCL_BUFFSIZE"] = str(buffer_mib)
    return defaults | {name: recorded[name] for name in (EXPANSION_MODE,) if name in recorded}
