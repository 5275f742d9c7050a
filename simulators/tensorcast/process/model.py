"""A model as TensorCast sees it, and the calls of its steps. Both are cached on disk, since a step takes seconds."""

import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from opledger.core.errors import InputError
from opledger.core.workload import Layout, Point, Quantization
from opledger.simulators.common.driver import SimulatorFailed
from opledger.simulators.common.model_config import ModelConfig
from opledger.simulators.tensorcast.process.simulator import Simulator
from opledger.simulators.tensorcast.traces import Trace, read_trace
from opledger.storage.files import replacing

log = logging.getLogger(__name__)

# The simulator's name for each quantisation.
ACTIONS: dict[Quantization, str] = {"none": "DISABLED", "w8a8": "W8A8_DYNAMIC"}

# The most simulators that record at once. Each takes over 1 GiB for a large model.
_MOST_PROCESSES = 3


@dataclass(frozen=True)
class Step:
    layout: Layout
    point: Point
    trace: Trace


@dataclass(frozen=True)
class SimulatedModel:
    """A model that the simulator can build. `experts` counts the routed experts of one layer, and is 0 if it is dense.

    `device_memory` has the bytes of each device that the simulator knows.
    """

    simulator: Simulator
    config: ModelConfig
    quantization: Quantization
    cache: Path
    experts: int
    weight_bytes: int
    device_memory: Mapping[str, int]

    @classmethod
    def build(cls, simulator: Simulator, config: ModelConfig, quantization: Quantization) -> "SimulatedModel":
        simulator.require_whole_models()
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "opledger" / "tensorcast"
        cache = home.absolute() / simulator.version / f"{config.digest}-{quantization}"
        if not (described := cache / "described.json").exists():
            job = {
                "task": "describe",
                "model": str(config.copy_to(cache / "model")),
                "quantization": ACTIONS[quantization],
            }
            try:
                (facts,) = simulator.run(job)
            except SimulatorFailed as error:
                architecture = config.values["model_type"]
                raise InputError(
                    f"TensorCast cannot build the {architecture!r} model of {config.path}: {error}"
                ) from None
            with replacing(described) as scratch:
                scratch.write_text(json.dumps(facts), encoding="utf-8")
        with _cached(described):
            facts = json.loads(described.read_bytes())
            sizes = facts["experts"], facts["weight_bytes"], facts["devices"]
        return cls(simulator, config, quantization, cache, *sizes)

    def steps(self, wanted: Sequence[tuple[Layout, Point]]) -> list[Step]:
        """The calls of each step. Only those that the cache lacks are simulated."""
        files = {(layout, point): self._file(layout, point) for layout, point in wanted}
        if missing := sorted(key for key, file in files.items() if not file.exists()):
            log.info("simulating %d steps of %s in TensorCast", len(missing), self.config.path)
            model = str(self.config.copy_to(self.cache / "model"))
            jobs = [_job(layout, point, files[layout, point]) for layout, point in missing]
            count = min(len(os.sched_getaffinity(0)), _MOST_PROCESSES, len(jobs))
            common = {"task": "record", "model": model, "quantization": ACTIONS[self.quantization]}
            try:
                self.simulator.run(*(common | {"steps": jobs[first::count]} for first in range(count)))
            except SimulatorFailed as error:
                layout, _ = next((key for key in missing if not files[key].exists()), missing[0])
                raise InputError(f"TensorCast cannot simulate {self.config.path} at {layout}: {error}") from None
        return [Step(layout, point, _cached_trace(files[layout, point])) for layout, point in wanted]

    def _file(self, layout: Layout, point: Point) -> Path:
        sizes = "-".join(f"{name}{size}" for name, size in asdict(layout).items())
        return self.cache / f"{sizes}-{point.phase}-{point.batch}x{point.context}.json.gz"


@contextmanager
def _cached(file: Path) -> Iterator[None]:
    """For reading a file of the cache. One that is damaged is deleted, so that the next command makes it anew."""
    try:
        yield
    except (InputError, ValueError, KeyError, TypeError) as error:
        file.unlink(missing_ok=True)
        raise InputError(f"the cached {file} was damaged ({error}), and is deleted; run the command again") from None


def _cached_trace(file: Path) -> Trace:
    with _cached(file):
        return read_trace(file)


def _job(layout: Layout, point: Point, file: Path) -> dict[str, Any]:
    new, decode = point.new_tokens(layout), point.phase == "decode"
    sizes = {"batch": point.batch, "new_tokens": new, "length": point.context + new * decode}
    return {"layout": asdict(layout), "decode": decode, **sizes, "file": str(file)}
