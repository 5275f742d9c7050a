"""Timing a real engine's steps at points of a workload, on the cluster's devices."""

import itertools
import logging
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from opledger.collectors.launch.hosts import HostConnections
from opledger.collectors.launch.lanes import Lane
from opledger.collectors.launch.supervisor import attempts_at
from opledger.collectors.worker.replay_case import ENGINE_STEP
from opledger.core.case import Case
from opledger.core.errors import InputError, OpledgerError
from opledger.core.finding import Finding
from opledger.core.statistics import Statistics
from opledger.core.topology import ClusterShape, nearest_group
from opledger.core.workload import Layout, ModelWorkload, Point
from opledger.simulators.tensorcast.workloads.model import Model
from opledger.tasks.cluster.devices import occupy, worker_settings
from opledger.tasks.cluster.survey import ProbedCluster

log = logging.getLogger(__name__)

# The most points of a workload in each layout.
MOST_POINTS = 64
# Room in the KV cache for each request beyond its context: the steps that are timed, and a block that is part full.
_SPARE_TOKENS = 384


@dataclass(frozen=True)
class RealStep:
    """The engine's time for one point. `kernels_us` is from a profile of further steps, and is empty for a graph."""

    model: str
    layout: Layout
    point: Point
    us: float
    spread: float
    steps: int
    kernels_us: dict[str, float]

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "RealStep":
        return replace(cls(**record), layout=Layout(**record["layout"]), point=Point(**record["point"]))


def conditions_of(site: ProbedCluster) -> dict[str, Any]:
    """What a stored result says of the engine that gave it."""
    launching = site.target.launching(site.shape.stack.kind)
    engine = f"{launching.engine} {site.facts['libraries'][launching.engine]}"
    return {"engine": engine, "launch": launching.launch, "device_name": site.facts["chip"]}


def points_of(workload: ModelWorkload) -> list[Point]:
    """Each batch with each context, of those that are named alone or end a range. A prefill has as many as it may."""
    batches, contexts = (sorted({*itertools.chain(*sizes.spans)}) for sizes in (workload.batch, workload.context))
    points = {
        Point(phase, batch if phase == "decode" else min(batch, workload.prompts_at_once(context)), context)
        for phase, batch, context in itertools.product(workload.phases, batches, contexts)
    }
    if len(points) > MOST_POINTS:
        raise InputError(f"{workload.name} has {len(points)} points to run, and the limit is {MOST_POINTS}; name fewer")
    return sorted(points)


def served_layouts(model: Model, shape: ClusterShape, findings: list[Finding]) -> list[Layout]:
    """The layouts that the engine is run in. `findings` gains the others. Raises if the model does not fit one."""
    name, layouts = model.workload.name, model.layouts(shape)
    if model.simulated.quantization != "none":
        raise InputError(f"{name} is quantised, and the engine is run only in bf16; give --quantization none")
    served = [each for each in layouts.simulated if each.dp == 1 and not each.mtp and each.ep in (1, each.tp)]
    for layout in sorted({*layouts.simulated, *layouts.too_wide} - {*served}):
        why = "it is wider than the cluster" if layout in layouts.too_wide else "only TP, and EP over it, are run"
        findings.append(Finding("left-out", "warning", f"was not validated: {why}", f"{name} at {layout}"))
    for layout in served:
        needed, usable = (
            model.simulated.weight_bytes / layout.tp + _kv_bytes(model, layout),
            shape.usable_bytes(layout.tp),
        )
        if needed > usable:
            raise OpledgerError(
                f"{name} at {layout} needs about {needed / 2**30:.1f} GiB on each device for its weights and KV cache, "
                f"and {usable / 2**30:.1f} are to spare; give a larger --tp, a smaller --batch or --context, "
                "or a config.json with fewer layers"
            )
    if not served:
        raise InputError(f"{name} has no layout in which the engine can be run here: {findings[-1].message}")
    return served


def time_steps(site: ProbedCluster, models: Sequence[Model], seconds: float, findings: list[Finding]) -> list[RealStep]:
    """Times each point for `seconds`. Raises OpledgerError if the engine does not start, or fails in a step."""
    if site.lost:
        raise OpledgerError("; ".join(site.lost.values()))
    wanted = [(model, layout) for model in models for layout in served_layouts(model, site.shape, findings)]
    settings = replace(worker_settings(site), profiler=None)
    settings = replace(settings, case_timeout_s=settings.case_timeout_s + 2 * seconds)
    steps: list[RealStep] = []
    with HostConnections([slot.host for slot in site.slots.values()]) as connections:
        findings += occupy(connections, site, list(site.slots.values()))
        for model, layout in wanted:
            name, points = model.workload.name, points_of(model.workload)
            log.info("running %s at %s in %s", name, layout, settings.launching.engine)
            ranks = nearest_group(layout.tp, site.shape.grid, site.shape.ranks) or ()
            slots = [site.slots[rank] for rank in ranks] or site.operator_slots()[:1]
            lane = Lane(slots, list(_cases(model, layout, points, seconds)))
            for point, attempt in zip(points, attempts_at(lane, connections, settings), strict=True):
                if attempt.status != "ok":
                    raise OpledgerError(f"the engine cannot run {name}'s {point} at {layout}: {attempt.reason}")
                # A step is over when its slowest rank is.
                seen = Statistics.of(max(attempt.rank_samples_us, key=statistics.median))
                steps.append(
                    RealStep(name, layout, point, seen.median_us, seen.spread or 0, seen.sample_count, attempt.counters)
                )
    return steps


def _cases(model: Model, layout: Layout, points: Sequence[Point], seconds: float) -> Iterator[Case]:
    config = dict(model.simulated.config.values)
    # The timed steps run a little past the longest context, which may be all that the model has positions for.
    longest = model.workload.context.high + _SPARE_TOKENS
    if type(config.get("max_position_embeddings")) is int:
        config["max_position_embeddings"] = max(config["max_position_embeddings"], longest)
    config.pop("quantization_config", None)
    shared = {"config": config, "kv_bytes": _kv_bytes(model, layout), "expert_parallel": layout.ep > 1}
    return (Case.of(ENGINE_STEP, (), (), shared | {"point": asdict(point), "seconds": seconds}) for point in points)


def _kv_bytes(model: Model, layout: Layout) -> int:
    tokens = max(point.batch * (point.context + _SPARE_TOKENS) for point in points_of(model.workload))
    return math.ceil(model.simulated.config.kv_bytes_per_token(layout.tp) * (tokens + 2 * _SPARE_TOKENS))
