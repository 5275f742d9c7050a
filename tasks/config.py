"""Loading the configuration into targets: the settings of each stack of each cluster, with what they inherit."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import get_args

from opledger.collectors.jobs.leader import Member
from opledger.collectors.operators.engine import EngineName, Launch, Launching
from opledger.core.errors import InputError
from opledger.core.hardware import Peak
from opledger.core.stack import DeviceKind, Stack, is_safe_name, pick_stack, stacks_like
from opledger.documents.paths import user_path
from opledger.documents.strict_yaml import Document, Key, suggest
from opledger.documents.workloads import WorkloadSettings
from opledger.simulators.common.interface import Installation
from opledger.tasks.config_schema import Cluster, Config, Environment, HistorySettings, Keep, Package, Validating

# A larger plan is measured once, unless `measure.repeats` says otherwise.
_MOST_CASES_REPEATED = 200


@dataclass(frozen=True)
class ClusterConfig:
    """The settings for one stack of one cluster, with all inherited values filled in. Callers name it `target`."""

    name: str
    cluster: Cluster
    keep: Keep
    history: HistorySettings
    document: Document | None = None
    # Every workload of the configuration, by name. `cluster.workloads` names those that this cluster measures.
    workloads: Mapping[str, WorkloadSettings] = field(default_factory=dict)
    # Where the simulators are, by their names.
    installations: Mapping[str, Installation] = field(default_factory=dict)
    validation: Validating = field(default_factory=Validating)
    # On node 0 of a scheduler's job, the other nodes. They take the place of `cluster.hosts`.
    nodes: Sequence[Member] | None = None

    @property
    def peak(self) -> Peak | None:
        return Peak(**self.cluster.peak.model_dump()) if self.cluster.peak else None

    def with_engine(self, engine: str | None, launch: str | None) -> "ClusterConfig":
        """The target with the command line's `--engine` and `--launch`, where those are given."""
        cluster, chosen = self.cluster, {}
        for option, text, known in (("engine", engine, get_args(EngineName)), ("launch", launch, get_args(Launch))):
            chosen[option] = text and text.strip().lower()
            if text is not None and chosen[option] not in known:
                raise InputError(f"--{option}: {text!r} is not known; it can be {' or '.join(known)}")
        measure = cluster.measure.model_copy(update={"launch": chosen["launch"] or cluster.measure.launch})
        changes = {"engine": chosen["engine"] or cluster.engine, "measure": measure}
        return replace(self, cluster=cluster.model_copy(update=changes))

    def launching(self, kind: DeviceKind) -> Launching:
        """How kernels are launched on that kind of device. vLLM replays graphs on every device that has them."""
        engine, measure = self.cluster.engine, self.cluster.measure
        if measure.launch == "graph" and kind == "cpu":
            raise InputError("a CPU has no graphs, so it cannot be measured with graph launch; use eager")
        launch = measure.launch or ("graph" if engine and kind != "cpu" else "eager")
        return Launching(engine, launch, {"kv_lengths": measure.kv_lengths, "routing": measure.routing})

    def repeats(self, kind: DeviceKind, cases: int) -> int:
        """In how many rounds each of a plan's cases is measured.

        A shared CPU changes its speed from second to second. An engine's step rests on a few rows, so the moments at
        which those were timed would decide its prediction.
        """
        few_for_an_engine = self.cluster.engine and kind == "cpu" and cases <= _MOST_CASES_REPEATED
        return self.cluster.measure.repeats or (5 if few_for_an_engine else 1)

    def error(self, key: Key, message: str) -> InputError:
        """An error about one of this cluster's keys, with its file and line where there is a file."""
        return self.document.error(("clusters", self.name, *key), message) if self.document else InputError(message)

    def check_grid(self, devices_per_host: int, hosts: int) -> None:
        grid = self.cluster.grid
        if grid and math.prod(grid) != hosts * devices_per_host:
            listed = f"{hosts} host{'s' * (hosts > 1)} of {devices_per_host}"
            raise self.error(["grid"], f"{grid} has {math.prod(grid)} devices, but {self.name} lists {listed}")


@dataclass(frozen=True)
class Configuration:
    """A loaded configuration file: its keys as written, and one target for each stack of each cluster."""

    config: Config
    targets: list[ClusterConfig]

    @classmethod
    def load(cls, path: Path | None) -> "Configuration":
        document = Document.read(path, as_text=True) if path else None
        config = document.validate(Config) if document else Config()
        targets = [
            _target(config, name, environment, document)
            for name, cluster in config.clusters.items()
            for environment in cluster.stacks or [Environment()]
        ]
        return cls(config, targets)

    def select(self, cluster: str | None, stack: str | None, recorded: Sequence[Stack] = ()) -> list[ClusterConfig]:
        """The targets that match `--cluster` and `--stack`, which may be a part of a configured stack's name.

        If no target is configured with `stack`, those without a configured stack are given that name. Probing their
        hosts later checks that it is true. It must then be whole, or a part of one of the `recorded` stacks' names.
        """
        if cluster and cluster not in self.config.clusters:
            raise InputError(f"there is no cluster {cluster}; {suggest(cluster, self.config.clusters)}")
        targets = [target for target in self.targets if cluster in (None, target.name)]
        if not stack:
            return targets
        configured = [target.cluster.stack for target in targets if target.cluster.stack]
        unnamed = [target for target in targets if target.cluster.stack is None]
        if unnamed and stacks_like(stack, recorded) and not stacks_like(stack, configured):
            stack = pick_stack(stack, recorded, "the store", or_new=True)
        else:
            where = f"the cluster {cluster}" if cluster else "the configuration"
            stack = pick_stack(stack, configured, where, or_new=bool(unnamed))
        named = [target for target in targets if target.cluster.stack == stack]
        return named or [replace(each, cluster=each.cluster.model_copy(update={"stack": stack})) for each in unnamed]

    def select_one(self, cluster: str | None, stack: str | None, recorded: Sequence[Stack] = ()) -> ClusterConfig:
        first, *others = targets = self.select(cluster, stack, recorded)
        if others:
            choices = (
                f"--cluster {t.name}" + (f" --stack {t.cluster.stack}" if t.cluster.stack else "") for t in targets
            )
            raise InputError(f"the configuration has {len(targets)} stacks; choose one: {', '.join(choices)}")
        return first


def _target(config: Config, name: str, environment: Environment, document: Document | None) -> ClusterConfig:
    cluster = config.clusters[name]
    base = document.path.absolute().parent if document else Path.cwd()
    own = any(asked is not None for asked in (cluster.suites, cluster.traces, cluster.workloads))
    suites, traces = (cluster.suites or [], cluster.traces or []) if own else (config.suites, config.traces)
    python = environment.python or cluster.python
    job_files = cluster.job.model_dump(include={"sbatch", "kubectl"}, exclude_none=True)
    filled = environment.model_dump(exclude_none=True) | {
        "python": python if cluster.hosts else _program(base, python),
        "env": cluster.env | environment.env,
        "suites": [str(base / suite) if is_suite_path(suite) else suite for suite in suites],
        "traces": [str(base / trace) for trace in traces],
        "workloads": cluster.workloads or [] if own else list(config.workloads),
        "measure": config.measure.model_copy(update=cluster.measure.model_dump(exclude_unset=True)),
        "collect": config.collect.model_copy(update=cluster.collect.model_dump(exclude_unset=True)),
        "job": cluster.job.model_copy(update={key: str(base / user_path(file)) for key, file in job_files.items()}),
        "work_pool": cluster.work_pool or f"opledger-{name}",
    }
    workloads = {
        key: each.model_copy(update={"model": str(base / user_path(each.model))})
        for key, each in config.workloads.items()
    }
    installations = {
        key: Installation(path and str(base / user_path(path)), _program(base, each.python))
        for key, each in config
        if isinstance(each, Package)
        for path in [getattr(each, "path", None)]
    }
    complete = cluster.model_copy(update=filled)
    target = ClusterConfig(
        name, complete, config.keep, config.history, document, workloads, installations, config.validation
    )
    for unknown in (each for each in cluster.workloads or () if each not in workloads):
        remedy = suggest(unknown, workloads) if workloads else "describe it under `workloads` at the top"
        raise target.error(["workloads"], f"there is no workload {unknown}; {remedy}")
    if not is_safe_name(name):
        raise target.error([], "a cluster's name may hold only letters, digits and _ . + -")
    named = [each.stack for each in cluster.stacks]
    if len(named) > 1 and (None in named or len(set(named)) < len(named)):
        raise target.error(["stacks"], "give each a `stack` of its own")
    for key, values in (("hosts", [host.name for host in cluster.hosts]), ("devices", cluster.devices or [])):
        if len(set(values)) < len(values):
            raise target.error([key], "lists an entry twice; remove one")
    if cluster.grid and 1 in itertools.dropwhile(lambda size: size == 1, cluster.grid):
        raise target.error(["grid"], "only its outermost axes may be 1; remove the inner one")
    if len(job_files) > 1:
        raise target.error(["job"], "has both `sbatch` and `kubectl`; remove one")
    # Without `hosts`, a job may yet bring the number of nodes that the grid needs.
    if cluster.devices and (cluster.hosts or math.prod(cluster.grid or ()) % len(cluster.devices)):
        target.check_grid(len(cluster.devices), len(cluster.hosts) or 1)
    return target


def _program(base: Path, name: str | None) -> str | None:
    """A path counts from `base`, and a bare name is left to be found on PATH."""
    return str(base / user_path(name)) if name and "/" in name else name


def is_suite_path(name: str) -> bool:
    return "/" in name or "." in name
