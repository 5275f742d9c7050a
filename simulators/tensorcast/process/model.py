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
# A file in a model's cache whose presence says that the model does not compile as one graph.
_BREAKS_GRAPH = "breaks-graph"


@dataclass(frozen=True)
class Step:
    layout: Layout
    point: Point
    trace: Trace


@dataclass(frozen=True)
class SimulatedModel:
    """A model that the simulator can build. `experts` counts the routed experts of one layer, and is 0 if it is dense.

    `device_memory` has the bytes of each device that the simulator knows. `image` is the height and the width of the
    image in each prompt, which takes `image_tokens` of the prompt's tokens.
    """

    simulator: Simulator
    config: ModelConfig
    quantization: Quantization
    cache: Path
    experts: int
    weight_bytes: int
    device_memory: Mapping[str, int]
    image: tuple[int, int] | None = None
    image_tokens: int = 0

    @classmethod
    def build(
        cls, simulator: Simulator, config: ModelConfig, quantization: Quantization, image: tuple[int, int] | None = None
    ) -> "SimulatedModel":
        simulator.require_whole_models()
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "opledger" / "tensorcast"
        cache = home.absolute() / simulator.version / "-".join(map(str, (config.digest, quantization, *(image or ()))))
        if not (described := cache / "described.json").exists():
            job = {
                "task": "describe",
                "model": str(config.copy_to(cache / "model")),
                "quantization": ACTIONS[quantization],
            } | ({"image": image} if image else {})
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
            image_tokens = facts["image_tokens"] if image else 0
        if image and not image_tokens:
            raise InputError(f"TensorCast finds no vision tower in {config.path}; leave out --image")
        return cls(simulator, config, quantization, cache, *sizes, image, image_tokens)

    @property
    def breaks_graph(self) -> bool:
        """Whether the steps simulated so far compiled only with breaks in their graph."""
        return (self.cache / _BREAKS_GRAPH).exists()

    def check_prompts(self, shortest: int) -> None:
        if shortest <= self.image_tokens:
            raise InputError(
                f"the image takes {self.image_tokens} tokens, which a context includes, so a context of {shortest} "
                "leaves no text; raise --context, or give a smaller --image"
            )

    def steps(self, wanted: Sequence[tuple[Layout, Point]]) -> list[Step]:
        """The calls of each step. Only those that the cache lacks are simulated."""
        files = {(layout, point): self._file(layout, point) for layout, point in wanted}
        if missing := sorted(key for key, file in files.items() if not file.exists()):
            log.info("simulating %d steps of %s in TensorCast", len(missing), self.config.path)
            model = str(self.config.copy_to(self.cache / "model"))
            jobs = [_job(layout, point, files[layout, point]) | self._image_in(point) for layout, point in missing]
            count = min(len(os.sched_getaffinity(0)), _MOST_PROCESSES, len(jobs))
            common = {"task": "record", "model": model, "quantization": ACTIONS[self.quantization]}
            known = {"breaks": True} if self.breaks_graph else {}
            try:
                if any(self.simulator.run(*(common | known | {"steps": jobs[at::count]} for at in range(count)))):
                    (self.cache / _BREAKS_GRAPH).touch()
            except SimulatorFailed as error:
                layout, _ = next((key for key in missing if not files[key].exists()), missing[0])
                raise InputError(f"TensorCast cannot simulate {self.config.path} at {layout}: {error}") from None
        return [Step(layout, point, _cached_trace(files[layout, point])) for layout, point in wanted]

    def _image_in(self, point: Point) -> dict[str, Any]:
        """A decode has only the image's tokens, in its cache. A probe of the experts may be too short to hold one."""
        holds_one = self.image and point.phase == "prefill" and point.context > self.image_tokens
        return {"image": {"size": self.image, "tokens": self.image_tokens}} if holds_one else {}

    def _file(self, layout: Layout, point: Point) -> Path:
        sizes = "-".join(f"{name}{size}" for name, size in asdict(layout).items())
        kind = point.phase + "-with-image" * bool(self._image_in(point))
        return self.cache / f"{sizes}-{kind}-{point.batch}x{point.context}.json.gz"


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
