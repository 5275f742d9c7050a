"""A method: how a time was taken. Two times of one case are comparable only if their methods are equal."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from typing import Any

# The ledger's `method` for rows that opledger did not time: those of a profiler capture, and of an adopted database.
CAPTURED, ADOPTED = "captured", "adopted"

# A variable whose name has one of these words may hold a secret, and is never recorded.
SECRET_NAME = re.compile(r"KEY|TOKEN(?!S)|SECRET|PASS|CREDENTIAL|AUTH")
# The recorded environment variables that do not bear on a time: they choose devices, ports and logs, or say where an
# installation is, whose version is recorded apart. Any other counts, so that no change of setting goes unnoticed.
_INCIDENTAL = frozenset(
    """
    ASCEND_VISIBLE_DEVICES ASCEND_RT_VISIBLE_DEVICES ASCEND_DEVICE_ID ASCEND_HOME_PATH ASCEND_TOOLKIT_HOME
    ASCEND_OPP_PATH ASCEND_AICPU_PATH ASCEND_WORK_PATH ASCEND_CACHE_PATH ASCEND_PROCESS_LOG_PATH ASCEND_GLOBAL_LOG_LEVEL
    ASCEND_MODULE_LOG_LEVEL ASCEND_SLOG_PRINT_TO_STDOUT ASCEND_GLOBAL_EVENT_ENABLE
    ATB_HOME_PATH ATB_LOG_LEVEL ATB_LOG_TO_FILE ATB_LOG_TO_FILE_FLUSH ATB_LOG_TO_STDOUT
    HCCL_IF_IP HCCL_IF_BASE_PORT HCCL_SOCKET_IFNAME HCCL_HOST_SOCKET_PORT_RANGE HCCL_NPU_SOCKET_PORT_RANGE
    HCCL_CONNECT_TIMEOUT HCCL_EXEC_TIMEOUT HCCL_DEBUG_CONFIG HCCL_ENTRY_LOG_ENABLE
    CUDA_VISIBLE_DEVICES CUDA_HOME CUDA_PATH CUDA_CACHE_PATH
    NCCL_DEBUG NCCL_DEBUG_FILE NCCL_DEBUG_SUBSYS NCCL_COMM_ID NCCL_HOME
    TORCH_HOME TORCH_EXTENSIONS_DIR TORCH_INDEX_URL TORCH_LOGS TORCH_CPP_LOG_LEVEL
    VLLM_HOST_IP VLLM_PORT VLLM_DP_RANK VLLM_DP_MASTER_IP VLLM_DP_MASTER_PORT VLLM_CACHE_ROOT VLLM_CONFIG_ROOT
    VLLM_RPC_BASE_PATH VLLM_LOGGING_LEVEL VLLM_NO_USAGE_STATS VLLM_DO_NOT_TRACK VLLM_USE_MODELSCOPE
    """.split()  # noqa: SIM905
)


@dataclass(frozen=True)
class Method:
    """Each field is also a column of the ledger.

    The driver and the libraries are not part of a method. They are what is being measured, so a time after an upgrade
    is compared with the one before it, and replaces it.
    """

    # The timer: `wall_clock`, `event` on the device's stream, or `kernel` from a profiler.
    timing: str
    # `cold` if the cache was flushed before each call, and otherwise `hot`.
    cache: str
    # The declaration's version, or the checksum of a plugin's source.
    operator_version: int
    # The environment variables that bear on a time, as `settings_of` spells them.
    settings: str = "{}"
    # `eager` if the host launched each call, and `graph` if a captured graph replayed them.
    launch: str = "eager"
    # Whose code launched the kernel: `catalogue` for an operator's own declaration, or else an engine's name.
    implementation: str = "catalogue"
    # How the work was spread: `uneven` KV lengths, or `balanced`, `uniform` or `skewed` routing to experts.
    distribution: str = ""

    @classmethod
    def of_row(cls, row: Mapping[str, Any]) -> "Method":
        return cls(*(row[name] for name in METHOD_COLUMNS))

    @cached_property
    def id(self) -> str:
        """A name such as `event-cold-3f9c0d1e`, which ledgers store.

        Fields at their defaults are left out of the hash, so a new field with a default changes no stored name.
        """
        stated = {
            each.name: getattr(self, each.name) for each in fields(self) if getattr(self, each.name) != each.default
        }
        digest = hashlib.sha256(json.dumps(stated, sort_keys=True).encode()).hexdigest()[:8]
        return f"{self.timing}-{self.cache}-{digest}"

    def to_json(self) -> dict[str, Any]:
        """For published databases, which name the variables and leave their values in the ledger."""
        parts = asdict(self) | {"settings": sorted(json.loads(self.settings))}
        return {name: part for name, part in parts.items() if name != "distribution" or part}

    def contrast(self, other: "Method") -> str:
        """Says how this method differs from another, as in `cache hot, not cold`."""
        differing = (name for name in METHOD_COLUMNS if getattr(self, name) != getattr(other, name))
        parts = [
            f"{name} {getattr(self, name)}, not {getattr(other, name)}" for name in differing if name != "settings"
        ]
        ours, theirs = json.loads(self.settings), json.loads(other.settings)
        if variables := sorted({name for name, _ in ours.items() ^ theirs.items()}):
            parts.append(f"another value of {', '.join(variables)}")
        return "; ".join(parts)


METHOD_COLUMNS = tuple(each.name for each in fields(Method))


def bears_on_time(variable: str) -> bool:
    return variable not in _INCIDENTAL


def settings_of(environment: Mapping[str, str]) -> str:
    """The variables of a worker's recorded environment that bear on a time, as a JSON object."""
    bearing = {name: value for name, value in environment.items() if bears_on_time(name)}
    return json.dumps(bearing, sort_keys=True)
