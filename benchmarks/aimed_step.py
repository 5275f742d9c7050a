"""The device time of a run that aims at a model's step, against the full grid's, and the step's error from each.

    python benchmarks/aimed_step.py MODEL DIRECTORY [--tp 1] [--batch 1-32] [--context 128-512] [--points 12]

It needs OPLEDGER_TENSORCAST and OPLEDGER_TENSORCAST_PYTHON. A host's speed drifts by more than the aim of 3%, so:

1. Steps are drawn with equal chances for every batch and context, half of each phase, and simulated whole.
2. One recording measures the full grid, those steps' exact cases and the run's own held-out cases. Neighbours on a
   curve are measured one after another, so that they share the host's speed.
3. opledger's own loop runs three times against the recording: for the full grid, aimed, and for the exact cases. A case
   gets its recorded samples, as many as its stopping rule asks for, and is charged that part of its recorded seconds.
4. The real TensorCast prices the drawn steps from each of the three databases. The error is the mean absolute relative
   difference from the exact rows' step. That between the aimed database and the grid's is the choice of points alone.
5. The aimed run is also measured live, which shows whether the charges are right.

Device time includes the held-out steps. A recording that is in DIRECTORY is not repeated.
"""

import argparse
import json
import math
import random
import shutil
import statistics
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from opledger.collectors.launch.attempt import Attempt
from opledger.core.case import Case
from opledger.core.statistics import without_waiting
from opledger.core.stopping import StoppingRule
from opledger.core.workload import Point
from opledger.simulators.tensorcast.lookup.tables import Tables
from opledger.simulators.tensorcast.traces import Trace
from opledger.simulators.tensorcast.workloads.curves import place_of
from opledger.simulators.tensorcast.workloads.prediction import predictions
from opledger.tasks.cluster.devices import worker_settings
from opledger.tasks.cluster.survey import ProbedCluster, survey
from opledger.tasks.cluster.workers import ClusterWorkers
from opledger.tasks.planning.models import ModelChoice
from opledger.tasks.planning.plan import Plan, PlannedCase, make_plan
from opledger.tasks.publishing.publish import publish
from opledger.tasks.running.begin import begin
from opledger.tasks.running.loop import Steps, carry_out
from opledger.tasks.running.measure import measure
from opledger.tasks.running.request import Request, conclude
from opledger.tasks.running.run import Run
from opledger.tasks.validating import predicted_models

# What building, checking and warming up a case is taken to cost, in samples. It is charged whatever the precision.
SETUP_SAMPLES = 5
# Words in the names of the kernels that take most of a step, and the precision of the others' cases off the grid.
LARGE, COARSE = ("matmul", "attention"), 0.06

Recording = dict[str, list[Attempt]]


def requested(options: argparse.Namespace, name: str, step_error: str) -> Request:
    """A request for the workload, into a new store."""
    shutil.rmtree(options.directory / name, ignore_errors=True)
    sizes = {"tp": options.tp, "batch": options.batch, "context": options.context, "step_error": step_error}
    return Request(str(options.directory / name), options.config, models=ModelChoice([options.model], sizes))


def drawn_steps(request: Request, site: ProbedCluster, count: int, seed: int) -> list[Trace]:
    (model,), draw = predicted_models(request.workload), random.Random(seed)
    workload, layouts, wanted = model.workload, model.layouts(site.shape).simulated, []
    for number in range(count):
        context = draw.choice(workload.context.every)
        decode = Point("decode", draw.choice(workload.batch.every), context)
        prefill = Point("prefill", draw.randint(1, workload.prompts_at_once(context)), context)
        wanted.append((layouts[number // 2 % len(layouts)], prefill if number % 2 else decode))
    return [replace(step.trace, name=f"{step.point}, {step.layout}") for step in model.simulated.steps(wanted)]


def exact_cases(request: Request, site: ProbedCluster, steps: Sequence[Trace]) -> list[PlannedCase]:
    """The cases that the steps call, under the mapping of a stack that answers ranges."""
    questions = request.workload.questions["tensorcast"]
    questions.traces = list(steps)
    begin(request.store, site, request.workload, resume=False).close()
    questions.models = []
    called = (each for each in make_plan(request.workload, site.shape, request.store).cases if each.share)
    return [replace(each, share=None, precision=precision_of(each)) for each in called]


def precision_of(planned: PlannedCase) -> float | None:
    """Off the grid, only products, attention and collectives are recorded to the configured precision."""
    return None if planned.ranks or any(word in planned.case.kernel_type.lower() for word in LARGE) else COARSE


def recorded(request: Request, site: ProbedCluster, exact: Sequence[PlannedCase], file: Path) -> Recording:
    def along_its_curve(case: Case) -> tuple[str, str, float, float]:
        if "avg_seq_len" in case.attrs:
            prefill = case.inputs[0].shape[0] > case.attrs["batch_size"]
            form = f"{prefill} {case.inputs[0].shape[1:]}"
            return case.kernel_type, form, case.attrs["batch_size"], case.attrs["avg_seq_len"]
        place = place_of(case, request.workload.catalogue)
        return case.kernel_type, (place.curve if place else case).id, 0, place.size if place else 0

    if not file.exists():
        plan = make_plan(request.workload, site.shape, request.store)
        grid = [replace(each, precision=None, need="missing", share=None) for each in (*plan.cases, *plan.reserve)]
        held_out = [replace(each, share=None, precision=precision_of(each)) for each in plan.held_out]
        cases = {each.case.id: each for each in (*exact, *held_out, *grid)}
        whole = Plan(plan.plugins, sorted(cases.values(), key=lambda each: along_its_curve(each.case)))
        with (
            closing(Run.create(request.store, site, whole, already_measured=0)) as run,
            closing(ClusterWorkers(site)) as workers,
        ):
            # With a deadline, however distant, the cases are measured in the plan's order.
            carry_out(run, site, math.inf, Steps(lambda *given: measure(workers, *given[:3], time.monotonic() + 1e6)))
            run.end("finished")
        file.write_text(json.dumps({case_id: list(map(asdict, own)) for case_id, own in run.attempts.items()}))
    return {case_id: [Attempt(**each) for each in own] for case_id, own in json.loads(file.read_text()).items()}


def cut_short(attempt: Attempt, rule: StoppingRule) -> Attempt:
    """The attempt as it would have ended under a coarser rule."""
    samples, kept = without_waiting(attempt.rank_samples_us), 0
    each = attempt.device_seconds / (len(samples) + SETUP_SAMPLES)
    while kept < len(samples) and (more := rule.more(samples[:kept], kept * each / len(attempt.rank_samples_us))):
        kept = min(kept + more, len(samples))
    ranks = [own[:kept] for own in attempt.rank_samples_us]
    return replace(attempt, rank_samples_us=ranks, device_seconds=each * (kept + SETUP_SAMPLES))


def replaying(recording: Recording) -> Steps:
    def replay(run: Run, site: ProbedCluster, cases: Sequence[PlannedCase], until: float) -> list:
        for planned in cases:
            own = recording[planned.case.id]
            attempt = own[min(len(run.attempts.get(planned.case.id, ())), len(own) - 1)]
            rule = worker_settings(site).rule.loosened(planned.precision)
            run.add(cut_short(attempt, rule) if planned.precision and attempt.status == "ok" else attempt)
        return []

    return Steps(replay)


def carried_out(run: Run, site: ProbedCluster, steps: Steps) -> tuple[Run, Tables]:
    with closing(run):
        carry_out(run, site, math.inf, steps)
        conclude(run, publish(run.store), [])
    return run, Tables(run.store.database / str(run.stack))


def seconds_by_part(run: Run) -> Counter[str]:
    parts = {each.case.id: "added" if each.need == "refined" else "opening" for each in run.planned}
    seconds = Counter[str]()
    for case_id, attempts in run.attempts.items():
        seconds[parts.get(case_id, "held out")] += sum(attempt.device_seconds for attempt in attempts)
    return seconds


def print_cost(name: str, run: Run, grid: Run) -> None:
    seconds, whole = seconds_by_part(run), seconds_by_part(grid).total()
    parts = ", ".join(f"{part} {own / whole:.3f}" for part, own in seconds.items())
    cases = f"{len(run.planned)} of {len(grid.planned)} cases"
    print(f"{name}: {cases}, {seconds.total():.1f} of {whole:.1f} s = {seconds.total() / whole:.3f} ({parts})")
    (stated,) = run.manifest["step_error"].values()
    print(f"  it states: { ({key: stated[key] for key in ('rounds', 'expected', 'checks', 'stopped')}) }")


def print_errors(name: str, ours: Sequence[float], reference: Sequence[float]) -> None:
    errors = [abs(one / other - 1) for one, other in zip(ours, reference, strict=True)]
    phases = f"decode {statistics.fmean(errors[::2]):.1%}, prefill {statistics.fmean(errors[1::2]):.1%}"
    print(f"{name}: mean {statistics.fmean(errors):.1%} ({phases}), worst {max(errors):.1%}")


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("directory", type=lambda text: Path(text).resolve())
    parser.add_argument("--config")
    parser.add_argument("--tp", default="1")
    parser.add_argument("--batch", default="1-32")
    parser.add_argument("--context", default="128-512")
    parser.add_argument("--step-error", default="3%")
    parser.add_argument("--points", type=int, default=12)
    parser.add_argument("--seed", type=int, default=7)
    parser.add_argument("--no-live", action="store_true", help="leave out the live run")
    return parser.parse_args()


def main() -> None:
    options = arguments()
    options.directory.mkdir(parents=True, exist_ok=True)
    request = requested(options, "recording", options.step_error)
    site, simulator = survey(request.target), predicted_models(request.workload)[0].simulated.simulator
    steps = drawn_steps(request, site, options.points, options.seed)
    exact = exact_cases(requested(options, "exact", "0"), site, steps)
    replay = replaying(recorded(request, site, exact, options.directory / "recording.json"))

    def begun(name: str, step_error: str) -> Run:
        request = requested(options, name, step_error)
        return begin(request.store, site, request.workload, resume=False)

    runs = {"grid": carried_out(begun("grid", "0"), site, replay)}
    runs["aimed"] = carried_out(begun("aimed", options.step_error), site, replay)
    store = Request(str(options.directory / "exact"), options.config).store
    runs["exact"] = carried_out(
        Run.create(store, site, Plan([], [replace(each, precision=None) for each in exact]), already_measured=0),
        site,
        replay,
    )
    print_cost("aimed, replayed", runs["aimed"][0], runs["grid"][0])
    if not options.no_live:
        with closing(ClusterWorkers(site)) as workers:
            live, _ = carried_out(begun("live", options.step_error), site, Steps(partial(measure, workers)))
        print_cost("aimed, live", live, runs["grid"][0])

    priced = {name: predictions(simulator, tables, steps) for name, (_, tables) in runs.items()}
    guessed = {name: sum(len(each.guessed) for each in own) for name, own in priced.items()}
    print(f"operators left to the roofline: {guessed}")
    us = {name: [each.us for each in own] for name, own in priced.items()}
    print_errors("the aimed database against exact rows", us["aimed"], us["exact"])
    print_errors("the full grid against exact rows", us["grid"], us["exact"])
    print_errors("the aimed database against the full grid", us["aimed"], us["grid"])


if __name__ == "__main__":
    main()
