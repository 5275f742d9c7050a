"""The workloads that were measured on a stack. Each has a file in its rules, which tells an export its needs."""

import hashlib
import json
import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from opledger.core.errors import InputError
from opledger.core.stack import Stack
from opledger.core.workload import Layout, ModelWorkload
from opledger.documents.workloads import WorkloadSettings
from opledger.simulators.common.interface import Setting
from opledger.simulators.common.model_config import ModelConfig
from opledger.storage import ledger
from opledger.storage.files import write_json
from opledger.storage.retractions import standing
from opledger.storage.runs import manifests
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
    options |= {"image": "x".join(map(str, workload.image or ()))}
    return {key: str(value) for key, value in options.items() if value}


def remember(
    setting: Setting, simulator: str, workload: ModelWorkload, config: ModelConfig, layouts: Sequence[Layout]
) -> str:
    """Returns the file's name. That comes from what it says, so machines that share a store never overwrite one."""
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
    return path.name


def is_measured_for(store: Store, stack: Stack, simulator: str) -> bool:
    return bool(_files(store, stack, f"{simulator}-*.json"))


def measured_workloads(store: Store, stack: Stack, simulator: str) -> list[MeasuredWorkload]:
    """The workloads that were measured for the simulator, or if there are none, those for any other."""
    return list(map(_read, _files(store, stack, f"{simulator}-*.json") or _files(store, stack, "[!.]*.json")))


def retracted_runs(store: Store, stack: Stack) -> set[str]:
    """The runs that were taken back whole."""
    return {each.run_id for each in standing(ledger.parts(store, stack)) if not each.case_ids}


def _files(store: Store, stack: Stack, pattern: str) -> list[Path]:
    """A workload is taken back with the last of its runs."""
    files = sorted((store.rules(stack) / _FOLDER).glob(pattern))
    if not files or not (retracted := retracted_runs(store, stack)):
        return files
    runs = defaultdict(set)
    for directory, manifest in manifests(store):
        for name in manifest.get("workloads", ()) if manifest["stack"] == str(stack) else ():
            runs[name].add(directory.id)
    return [path for path in files if not runs[path.name] or runs[path.name] - retracted]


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
