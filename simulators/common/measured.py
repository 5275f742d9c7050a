"""The workloads that were measured on a stack. Each has a file in its rules, which tells an export its needs."""

import hashlib
import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from opledger.core.errors import InputError
from opledger.core.stack import Stack
from opledger.core.workload import Layout, ModelWorkload
from opledger.documents.workloads import WorkloadSettings
from opledger.simulators.common.interface import Setting
from opledger.simulators.common.model_config import ModelConfig
from opledger.storage.files import write_json
from opledger.storage.store import Store

_FOLDER = "workloads"


@dataclass(frozen=True)
class MeasuredWorkload:
    """A workload as it was measured for one simulator, with the `engine` if there was one. `file` holds it."""

    simulator: str
    workload: ModelWorkload
    config: ModelConfig
    layouts: list[Layout]
    engine: str | None
    file: Path

    def command(self, simulator: str) -> str:
        """The command that measures the same workload for a simulator."""
        options = {"model": str(self.workload.directory), **options_of(self.workload), "engine": self.engine}
        words = (word for key, value in options.items() if value for word in (f"--{key.replace('_', '-')}", value))
        return shlex.join(["opledger", "run", *words, "--simulator", simulator])


def options_of(workload: ModelWorkload) -> Mapping[str, str]:
    """The workload's sizes as a user writes them."""
    options = {key: getattr(workload, key) for key in ("tp", "dp", "ep", "batch", "context")}
    options |= {"phase": ",".join(workload.phases), "mtp": workload.mtp if workload.mtp.high else None}
    options |= {"quantization": workload.quantization, "max_batched_tokens": workload.max_batched_tokens}
    return {key: str(value) for key, value in options.items() if value}


def remember(
    setting: Setting, simulator: str, workload: ModelWorkload, config: ModelConfig, layouts: Sequence[Layout]
) -> None:
    """The file is named after what it says, so that machines which share a store never write over each other's."""
    directory = workload.directory.absolute()
    record = {
        "simulator": simulator,
        "name": (directory.parent if directory.name == "config.json" else directory).resolve().name,
        "options": options_of(workload),
        "layouts": list(map(asdict, layouts)),
        "engine": setting.launching.engine,
        "config": config.values,
    }
    digest = hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()[:12]
    path = setting.store.rules(setting.shape.stack) / _FOLDER / f"{simulator}-{digest}.json"
    if layouts and not path.exists():
        write_json(path, record | {"model": str(directory)})


def is_measured_for(store: Store, stack: Stack, simulator: str) -> bool:
    return any((store.rules(stack) / _FOLDER).glob(f"{simulator}-*.json"))


def measured_workloads(store: Store, stack: Stack, simulator: str) -> list[MeasuredWorkload]:
    """The workloads that were measured for the simulator, or if there are none, those for any other."""
    pattern = f"{simulator}-*.json" if is_measured_for(store, stack, simulator) else "[!.]*.json"
    return list(map(_read, sorted((store.rules(stack) / _FOLDER).glob(pattern))))


def _read(path: Path) -> MeasuredWorkload:
    try:
        record = json.loads(path.read_bytes())
        workload = WorkloadSettings(model=record["model"], **record["options"]).workload(str(record["name"]))
        config = ModelConfig(workload.directory, json.dumps(record["config"]), dict(record["config"]))
        layouts = [Layout(**each) for each in record["layouts"]]
        return MeasuredWorkload(record["simulator"], workload, config, layouts, record["engine"], path)
    except (ValueError, KeyError, TypeError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"{path} is damaged ({cause}); delete it, and run its workload again") from None
