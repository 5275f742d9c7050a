"""A database's error: the simulator's prediction of each step, set beside the real engine's time."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from opledger.collectors.operators.engine import LAYER_OVERHEAD, STEP_OVERHEAD
from opledger.core.errors import InputError
from opledger.core.finding import Finding
from opledger.core.stack import Stack
from opledger.core.workload import published_name
from opledger.simulators.tensorcast.database.overheads import CARRIERS
from opledger.simulators.tensorcast.database.reader import DatabaseDirectory
from opledger.simulators.tensorcast.lookup.tables import Tables
from opledger.simulators.tensorcast.mapping.generate import FILE_NAME
from opledger.simulators.tensorcast.workloads.model import Model
from opledger.simulators.tensorcast.workloads.prediction import Prediction, predictions
from opledger.tasks.comparing.engine_steps import RealStep

# An engine's steps get a warning if their interquartile range exceeds this fraction of their median.
_NOISY_SPREAD = 0.1
# How many kernels a finding names.
_NAMED_KERNELS = 3
# The heading under which a kernel's time is compared. A profile sees one class for all norms, and a row holds overhead.
_HEADINGS = {
    **dict.fromkeys(("RmsNorm", "AddRmsNorm", "AddRmsNormBias", "Add"), "RmsNorm and AddRmsNorm"),
    **dict.fromkeys((STEP_OVERHEAD, CARRIERS[STEP_OVERHEAD]), f"{STEP_OVERHEAD} and {CARRIERS[STEP_OVERHEAD]}"),
    LAYER_OVERHEAD: CARRIERS[LAYER_OVERHEAD],
}


@dataclass(frozen=True)
class Comparison:
    real: RealStep
    predicted: Prediction

    @property
    def ratio(self) -> float:
        return self.predicted.us / self.real.us

    @property
    def place(self) -> str:
        return f"{self.real.model}'s {self.real.point}, {self.real.layout}"

    @property
    def kernels(self) -> list[dict[str, Any]]:
        """Each kernel's predicted and profiled time in the step. Those that differ the most come first."""
        times: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        for side, own in enumerate((self.predicted.kernels_us, self.real.kernels_us) if self.real.kernels_us else ()):
            for kernel, us in own.items():
                times[_HEADINGS.get(kernel, kernel)][side] += us
        ordered = sorted(times.items(), key=lambda item: -abs(item[1][0] - item[1][1]))
        return [{"kernel": name, "predicted_us": ours, "real_us": real} for name, (ours, real) in ordered]

    def to_json(self) -> dict[str, Any]:
        real = self.real
        return {
            "model": real.model,
            **asdict(real.point),
            "tp": real.layout.tp,
            "ep": real.layout.ep,
            "predicted_us": round(self.predicted.us, 1),
            "real_us": round(real.us, 1),
            "ratio": round(self.ratio, 4),
            "spread": round(real.spread, 4),
            "steps": real.steps,
            "guessed": self.predicted.guessed,
            "kernels": self.kernels,
        }

    def findings(self, tolerance: float) -> Iterator[Finding]:
        if self.predicted.guessed:
            message = f"the database has no time for {', '.join(self.predicted.guessed)}, so the prediction lacks it"
            yield Finding("engine-error", "error", f"{message}; `opledger run --model` measures it", self.place)
        elif abs(self.ratio - 1) > tolerance:
            expected = f"{1 - tolerance:.2f} to {1 + tolerance:.2f}"
            causes = ", ".join(
                f"{each['kernel']} ({(each['predicted_us'] - each['real_us']) / self.real.us:+.1%})"
                for each in self.kernels[:_NAMED_KERNELS]
            )
            message = f"the prediction is {self.ratio:.2f} of the engine's step, which is outside {expected}; "
            message += f"it differs most in {causes}" if causes else "--launch eager would show in which kernels"
            yield Finding("engine-error", "error", message, self.place, expected, f"{self.ratio:.2f}")
        if self.real.spread > _NOISY_SPREAD:
            message = f"the engine's steps spread over {self.real.spread:.0%}; a quieter machine would be firmer"
            yield Finding("noise", "warning", message, self.place)


def database_of(directory: Path, stack: Stack) -> Tables:
    """The database in the directory, provided that it holds the times of the stack's device."""
    if not (directory / FILE_NAME).exists():
        raise InputError(f"there is no database in {directory}; `opledger run` makes one")
    tables = Tables(directory)
    if (device := tables.mapping.get("device", stack.device)) != stack.device:
        raise InputError(f"{directory} holds the times of {device}, and this is {stack.device}")
    return tables


def compare(tables: Tables, models: Sequence[Model], steps: Sequence[RealStep]) -> list[Comparison]:
    comparisons: list[Comparison] = []
    for model in models:
        if own := [step for step in steps if step.model == model.workload.name]:
            # The engine's prompts have no image.
            text_only = replace(model.simulated, image=None)
            traces = [each.trace for each in text_only.steps([(step.layout, step.point) for step in own])]
            comparisons += map(Comparison, own, predictions(model.simulated.simulator, tables, traces))
    return comparisons


def errors_of(comparisons: Sequence[Comparison]) -> dict[str, float]:
    errors = [abs(each.ratio - 1) for each in comparisons]
    return {"mean_error": round(statistics.fmean(errors), 4), "worst_error": round(max(errors), 4)}


def results_of(
    comparisons: Sequence[Comparison], tables: Tables, conditions: Mapping[str, Any]
) -> dict[str, dict[str, Any]]:
    """What is stored and published of each model."""
    database = DatabaseDirectory.open(tables.directory).answers_digest()
    results = {}
    for name in dict.fromkeys(each.real.model for each in comparisons):
        own = [each for each in comparisons if each.real.model == name]
        points = [{key: each.to_json()[key] for key in _STORED} for each in own]
        results[published_name(name)] = {
            **conditions,
            **errors_of(own),
            "guessed": sorted({op for each in own for op in each.predicted.guessed}),
            "database": database,
            "points": points,
        }
    return results


_STORED = ("phase", "batch", "context", "tp", "ep", "predicted_us", "real_us", "ratio", "spread")
