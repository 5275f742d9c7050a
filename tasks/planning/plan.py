"""Turning suites and traces into the cases of a run."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Literal

from opledger.collectors.operators.catalogue import Catalogue, load_catalogue
from opledger.core.case import Case
from opledger.core.collective import KERNEL_TYPES, Collective, is_collective
from opledger.core.errors import InputError, InvalidCase
from opledger.core.finding import Finding
from opledger.core.hardware import generations
from opledger.core.topology import ClusterShape, group_for, group_sizes, nearest_group
from opledger.core.workload import Layout
from opledger.simulators.common.demand import Demand, DemandedCase, Unsupported
from opledger.simulators.common.interface import Asked, Questions, Setting
from opledger.simulators.registry import DATABASE, SIMULATORS
from opledger.storage.methods import publishable
from opledger.storage.store import Store
from opledger.tasks.config import ClusterConfig
from opledger.tasks.planning.aim import COARSEST, Aim, opening
from opledger.tasks.planning.models import ModelChoice
from opledger.tasks.planning.suite import CollectiveSweep, Suite, family_of, kernel_named
from opledger.tasks.planning.sweeps import Family

# Why a case is measured, most pressing first. An incremental run leaves out the fresh ones.
MeasureReason = Literal["missing", "changed", "suspect", "widened", "refined", "stale", "canary", "fresh"]

# The version in a collective's method. Version 1 took the slowest rank's median, which includes its waiting.
COLLECTIVE_VERSION = 2
# A case with this share of some trace's time or more is sampled to the configured precision.
_MAJOR_SHARE = 0.1
# A smaller share than this loosens the precision no further. It gives an interval three times as wide.
_LEAST_SHARE = _MAJOR_SHARE / 9


@dataclass(frozen=True)
class PlannedCase:
    """A case with all that measuring and checking it need. `skip` says why it will not be run.

    `precision` is the half-width of the median's interval that is enough for a case with a small share of a
    step, as a fraction of the median. None means the configured one, and so does any that is finer than that.
    """

    case: Case
    ranks: tuple[int, ...] = ()
    share: float | None = None
    skip: str = ""
    flops: int = 0
    bytes_moved: int = 0
    operator_version: int = 1
    need: MeasureReason = "missing"
    precision: float | None = None

    def within(self, precision: float | None) -> "PlannedCase":
        """The case with the finer of its own precision and that one."""
        return replace(self, precision=self.precision and precision and min(self.precision, precision))

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"case": self.case.to_json()}

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "PlannedCase":
        return replace(cls(**record), case=Case.from_json(record["case"]), ranks=tuple(record["ranks"]))


@dataclass
class Plan:
    """The cases of a run, and what was asked for but cannot be measured.

    `families` are the refined sweeps, and `aims` the models whose cases a run chooses. `reserve` holds the candidates
    of both, which are measured only if results call for it. `held_out` are the cases that check the aims.
    `layouts` are those in which each model is measured. `findings` name the cases that another row would shadow, and
    those beyond a kernel's limits.
    """

    plugins: list[str]
    cases: list[PlannedCase] = field(default_factory=list)
    unsupported: list[Unsupported] = field(default_factory=list)
    free_share: float | None = None
    reserve: list[PlannedCase] = field(default_factory=list)
    families: list[Family] = field(default_factory=list)
    layouts: dict[str, list[Layout]] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    aims: list[Aim] = field(default_factory=list)
    held_out: list[PlannedCase] = field(default_factory=list)

    @property
    def spared(self) -> list[PlannedCase]:
        """The cases of the models' grids that are measured only if the step's error calls for them."""
        return [planned for planned in self.reserve if planned.need == "refined" and planned.share is not None]

    @property
    def size(self) -> int:
        """How many cases the run may come to, without those of refined sweeps."""
        return len(self.cases) + len(self.spared)


class Workload:
    """What a user asked for, read and validated. This needs neither a device nor a stack."""

    def __init__(
        self,
        target: ClusterConfig,
        suites: Sequence[str],
        traces: Sequence[str],
        operators: Sequence[str],
        models: ModelChoice | None = None,
    ) -> None:
        models = models or ModelChoice()
        workloads = models.workloads(target)
        self.target = target
        self.explicit = bool(suites or traces or operators or workloads)
        if not (suites or traces or workloads):
            suites, traces = target.cluster.suites or [], target.cluster.traces or []
            workloads = replace(models, names=target.cluster.workloads or ()).workloads(target)
        for name in set(models.named) - {DATABASE.name} if not workloads else ():
            raise InputError(f"{SIMULATORS[name].title} asks only about a model; give --model too")
        self.suites = [Suite.load(name) for name in suites or ([] if traces or workloads else ["quick"])]
        self.plugins = list(dict.fromkeys(plugin for suite in self.suites for plugin in suite.plugins))
        self.catalogue: Catalogue = load_catalogue(self.plugins)
        swept = (trace for suite in self.suites for trace in suite.traces(self.catalogue))
        self.traces = [*map(DATABASE.read_trace, traces), *swept]
        self.operator_cases = [case for suite in self.suites for case in suite.operator_cases(self.catalogue)]
        names = {name: name for name in (*self.catalogue, *KERNEL_TYPES.values())} | KERNEL_TYPES
        self.kernels = {names[kernel_named(name, names)] for name in operators}
        self.models = workloads
        # What each simulator asks. The database's comes first, and is here even if it has no model and no trace.
        self.questions: dict[str, Questions] = {}
        for name, simulator in SIMULATORS.items():
            own, where = [each for each in workloads if name in each.simulators], target.installations[name]
            if simulator is DATABASE:
                self.questions[name] = DATABASE.questions(where, self.catalogue, own, self.traces)
            elif own:
                self.questions[name] = simulator.questions(where, self.catalogue, own)

    @property
    def simulators(self) -> list[str]:
        """The simulators whose queries are answered."""
        asking = {name for each in self.models for name in each.simulators} | (
            {DATABASE.name} if self.traces else set()
        )
        return [name for name in self.questions if name in asking]

    def setting(self, store: Store, shape: ClusterShape) -> Setting:
        return Setting(store, shape, self.target.launching(shape.stack.kind))


def make_plan(workload: Workload, shape: ClusterShape, store: Store) -> Plan:
    """The workload's cases on this cluster. Those of models and traces come first, by their share of model time."""
    planner, free_share, setting = _Planner(workload, shape), None, workload.setting(store, shape)
    by_simulator = {name: _demands(workload, name, setting) for name in workload.simulators}
    if asked := [each for own in by_simulator.values() for each in own]:
        demand = Demand.merged([each.demand for each in asked])
        free_share = demand.free_share
        for need in demand.needs:
            planner.add(need.case, need.share, _enough_for(need, workload.target))
        for each in demand.unsupported:
            planner.refuse(each.op, each.reason, each.share)
    for case in workload.operator_cases:
        planner.add(case)
    for suite in workload.suites:
        for case in planner.collective_cases(suite):
            planner.add(case)
        for database in suite.content.databases:
            cases, refused = DATABASE.cases_in(suite.beside(database), workload.catalogue, setting)
            for case in cases:
                planner.add(case)
            for kernel, reason in refused:
                planner.refuse(kernel, reason)
    plan = replace(planner.finish(), free_share=free_share)
    cases = [planned.case for planned in plan.cases]
    for name, own in by_simulator.items():
        questions, called = workload.questions[name], {n.case for each in own for n in each.demand.needs if n.share}
        plan.layouts = {model: list(layouts) for model, layouts in questions.layouts(shape).items()} | plan.layouts
        plan.findings += questions.doubts(setting, [case for case in cases if case in called], cases)
    if shape.stack.kind == "npu":
        plan.findings += _beyond_limits(plan, workload.catalogue)
    listed = set(planner.listed)
    for suite in workload.suites:
        for family, candidates in (*suite.operator_families(workload.catalogue), *planner.collective_families(suite)):
            plan.families.append(family)
            for case in candidates:
                planner.add(case)
    added = planner.finish().cases[len(plan.cases) :]
    plan.reserve = [replace(planned, need="refined") for planned in added if not planned.skip]
    # Some kernels alone make no step to aim at.
    if not any(each.steps for each in asked) or workload.kernels:
        return plan
    published = set(publishable(store, shape.stack)["case_id"].to_pylist())
    return _aimed(plan, asked, listed, published, _Planner(workload, shape))


def _enough_for(need: DemandedCase, target: ClusterConfig) -> float | None:
    """The precision for a case that is a small part of every trace, or else None.

    Independent errors add up as squares, so an interval may widen with the root of a falling share. An engine's rows
    are all measured in full, since the simulator's shares leave out the host's time around each, and so are
    those of a user who asks for repeats.
    """
    if target.cluster.engine or (target.cluster.measure.repeats or 1) > 1 or need.largest_share >= _MAJOR_SHARE:
        return None
    return target.cluster.measure.precision * math.sqrt(_MAJOR_SHARE / max(need.largest_share, _LEAST_SHARE))


def _demands(workload: Workload, simulator: str, setting: Setting) -> list[Asked]:
    """One simulator's demands. Their rows all reach the database, which may need others beside them."""
    demands = workload.questions[simulator].demands(setting)
    for needs in (each.demand.needs for each in demands if simulator != DATABASE.name):
        cases = dict.fromkeys(need.case for need in needs)
        beside = dict.fromkeys(DATABASE.companions(cases, workload.catalogue, setting))
        needs += (DemandedCase(case, 0, 0.0, (), 0.0) for case in beside if case not in cases)
    return demands


def _aimed(plan: Plan, asked: Sequence[Asked], listed: set[str], published: set[str], planner: "_Planner") -> Plan:
    """The plan with only the opening of each aim's curves, and the rest of them in its reserve.

    A case stays as it is if a suite has `listed` it, or if anything but an aim's curves asks for it. The others get the
    coarsest precision, which a run narrows by their share of the step. Those that have a `published` time join the
    opening, whichever cluster took it, so that no old row is left between new ones.
    """
    possible = {planned.case.id for planned in plan.cases if not planned.skip}
    fixed, opened = set(listed), set(published)
    for each in asked:
        others = {need.case.id for need in each.demand.needs}
        for curve in each.steps.curves if each.steps else ():
            if curve.kernel not in each.whole:
                opened.update(opening(curve, possible))
                others.difference_update(curve.ids)
        fixed |= others
        for case in each.held_out:
            planner.add(case, share=1.0)
    cases, reserve = [], []
    for planned in plan.cases:
        if planned.case.id in fixed or planned.skip:
            cases.append(planned)
        elif planned.case.id in opened:
            cases.append(replace(planned, precision=COARSEST))
        else:
            reserve.append(replace(planned, precision=COARSEST, need="refined"))
    held_out = [replace(planned, precision=COARSEST) for planned in planner.finish().cases if not planned.skip]
    aims = [Aim(each.aimed.name, each.aimed.step_error, each.steps) for each in asked if each.aimed and each.steps]
    return replace(plan, cases=cases, reserve=[*reserve, *plan.reserve], aims=aims, held_out=held_out)


def _beyond_limits(plan: Plan, catalogue: Catalogue) -> Iterator[Finding]:
    cases = (planned.case for planned in plan.cases if not is_collective(planned.case.kernel_type))
    counts = Counter((case.kernel_type, catalogue[case.kernel_type].ascend_limit(case)) for case in cases)
    for (kernel, limit), count in counts.items():
        if limit:
            message = f"{count} cases may fail: on Ascend this kernel is documented to take only {limit}"
            yield Finding("ascend-limit", "warning", message, kernel)


class _Planner:
    """Collects cases without repeats, gives each its ranks, and notes what the cluster cannot measure."""

    def __init__(self, workload: Workload, shape: ClusterShape) -> None:
        self._workload, self._shape = workload, shape
        self._cases: dict[str, PlannedCase] = {}
        # The ids of the cases that were added without a share, as a suite's are.
        self.listed: set[str] = set()
        self._unsupported: dict[tuple[str, str], float | None] = {}
        self._group = cache(lambda size, tier: group_for(size, tier, shape.grid, shape.ranks))
        self._nearest_group = cache(lambda size: nearest_group(size, shape.grid, shape.ranks))

    def _groups(self, sweep: CollectiveSweep) -> Iterator[tuple[int, int]]:
        """The size and the tier of each group of ranks that the sweep covers."""
        for size in sweep.ranks or group_sizes(len(self._shape.ranks)) or [2]:
            reachable = [tier for tier in range(len(self._shape.grid)) if self._group(size, tier)]
            yield from ((size, tier) for tier in sweep.tiers or reachable or [0] if sweep.ranks or tier in reachable)

    def collective_families(self, suite: Suite) -> Iterator[tuple[Family, list[Case]]]:
        def case_at(at: dict[str, Any]) -> Case:
            return Collective(at["op"], at["dtype"], at["bytes"], at["size"], int(at["tier"])).case

        for sweep in suite.content.collectives:
            curves = [
                # A tier is a kind of link, and so a name rather than a size.
                {"op": op, "dtype": dtype, "size": size, "tier": str(tier)}
                for (size, tier), op, dtype in itertools.product(self._groups(sweep), sweep.ops, sweep.dtypes)
            ]
            if sweep.refine and curves:
                yield family_of(sweep, curves, case_at)

    def collective_cases(self, suite: Suite) -> Iterator[Case]:
        sweeps = suite.content.collectives
        suite.require_at_most("collectives", sum(each.count(len(list(self._groups(each)))) for each in sweeps))
        for index, sweep in enumerate(sweeps):
            for (size, tier), op, dtype, message_bytes in itertools.product(
                self._groups(sweep), sweep.ops, sweep.dtypes, sweep.listed_bytes
            ):
                try:
                    yield Collective(op, dtype, message_bytes, size, tier).case
                except InvalidCase as error:
                    # The default grid's smallest sizes cannot be split among hundreds of ranks.
                    if "bytes" in sweep.model_fields_set:
                        raise suite.document.error(["collectives", index, "bytes"], str(error)) from None

    def add(self, case: Case, share: float | None = None, precision: float | None = None) -> None:
        if share is None:
            self.listed.add(case.id)
        if case.id in self._cases:
            self._cases[case.id] = self._cases[case.id].within(precision)
        if case.id in self._cases or case.kernel_type not in (self._workload.kernels or [case.kernel_type]):
            return
        collective, shape = is_collective(case.kernel_type), self._shape
        if collective:
            planned = PlannedCase(case, operator_version=COLLECTIVE_VERSION)
            footprint = 2 * (case.inputs[0].nbytes + case.outputs[0].nbytes)
            size, tier = case.attrs["num_devices"], case.attrs["topology_tier"]
            ranks = self._group(size, tier) if size > 1 else ()
        else:
            operator = self._workload.catalogue[case.kernel_type]
            if operator.ascend_only and shape.stack.kind != "npu":
                return self.refuse(case.kernel_type, "exists only on Ascend", share)
            if operator.built_for and operator.built_for not in (
                generations(shape.stack.device) or [operator.built_for]
            ):
                return self.refuse(case.kernel_type, f"is built only for the {operator.built_for}", share)
            planned = PlannedCase(
                case,
                flops=operator.flops(case),
                bytes_moved=operator.bytes_moved(case),
                operator_version=operator.version,
            )
            footprint, size, tier = operator.footprint(case), operator.ranks(case), 0
            ranks = self._nearest_group(size)
        if ranks is None:
            where = f" across tier {tier} of grid {list(shape.grid)}" if collective or len(shape.grid) == 1 else ""
            reason = f"needs {size} ranks{where}, and the cluster has {len(shape.ranks)} devices"
            return self.refuse(case.kernel_type, reason, share)
        if max(planned.flops, footprint) >= 2**63:
            return self.refuse(case.kernel_type, "is larger than any device; the limit is 2**63 operations", share)
        usable = self._shape.usable_bytes(size)
        skip = f"too large: needs about {footprint / 2**30:.1f} GiB of memory, and {usable / 2**30:.1f} are to spare"
        self._cases[case.id] = replace(
            planned, ranks=ranks, share=share, skip=skip if footprint > usable else "", precision=precision
        )

    def refuse(self, op: str, reason: str, share: float | None = None) -> None:
        earlier = self._unsupported.get((op, reason))
        self._unsupported[op, reason] = earlier if share is None else share + (earlier or 0)

    def finish(self) -> Plan:
        return Plan(self._workload.plugins, list(self._cases.values()), Unsupported.ranked(self._unsupported))
