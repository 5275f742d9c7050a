"""`opledger plan`."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import typer

from opledger.cli import options
from opledger.cli.output import out, print_findings, print_json, print_table
from opledger.core.finding import passed

if TYPE_CHECKING:
    from opledger.tasks.planning.plan import Plan

commands = typer.Typer()

_Record = Mapping[str, Any]


@commands.command()
def plan(
    config: options.ConfigOption = None,
    suite: options.SuitesOption = None,
    trace: options.TracesOption = None,
    model: options.ModelsOption = None,
    tp: options.TpOption = None,
    dp: options.DpOption = None,
    ep: options.EpOption = None,
    batch: options.BatchOption = None,
    context: options.ContextOption = None,
    phase: options.PhaseOption = None,
    quantization: options.QuantizationOption = None,
    mtp: options.MtpOption = None,
    max_batched_tokens: options.BatchedTokensOption = None,
    image: options.ImageOption = None,
    step_error: options.StepErrorOption = None,
    simulator: options.SimulatorsOption = None,
    engine: options.EngineOption = None,
    launch: options.LaunchOption = None,
    operator: options.OperatorsOption = None,
    cluster: options.ClusterOption = None,
    stack: options.ClusterStackOption = None,
    incremental: options.IncrementalOption = False,
    budget: options.BudgetOption = None,
    store: options.StoreOption = options.DEFAULT_STORE,
    as_json: options.JsonOption = False,
) -> None:
    """List or sum up the cases that a run would measure. With --stack, no device is needed."""
    from opledger.tasks.checking.history import read_histories
    from opledger.tasks.cluster.survey import assumed_shape, survey
    from opledger.tasks.planning.plan import make_plan
    from opledger.tasks.running.begin import is_measured, with_needs
    from opledger.tasks.running.estimate import device_seconds, left_out
    from opledger.tasks.running.request import Request

    sizes = (tp, dp, ep, batch, context, phase, quantization, mtp, max_batched_tokens)
    models = options.model_choice(model, *sizes, step_error=step_error, image=image, simulators=simulator)
    selectors = (store, config, cluster, stack, suite, trace, operator, budget)
    request = Request(*selectors, models=models, engine=engine, launch=launch, only_plans=True)
    site = None if request.target.cluster.stack else survey(request.target)
    shape = site.shape if site else assumed_shape(request.target)
    made = make_plan(request.workload, shape, request.store)
    # A plan for a stack alone is no one cluster's, so every cluster's times count.
    histories = read_histories(request.store, shape.stack, request.target.name if config or site else "")
    needed = with_needs(made, histories, request.target, shape.stack, site.provenance if site else None)
    made.cases = [planned for planned in needed if not incremental or planned.need != "fresh"]
    made.reserve = [planned for planned in made.reserve if planned.case.id not in histories or planned.share is None]
    repeats = 1 if budget else request.target.repeats(shape.stack.kind, made.size)
    seconds = device_seconds([*made.cases, *made.spared], histories, shape.stack.kind, repeats)
    spared_seconds = sum(seconds.pop(planned.case.id) for planned in made.spared)
    # A plan for a stack alone has the simulator's whole grid, and assumes that one device measures.
    described = request.target.cluster.devices or request.target.cluster.hosts
    devices = len(site.operator_slots()) if site else len(shape.ranks) if described else 1
    late = left_out(made.cases, seconds, devices, request.until - request.started)
    cases: list[dict[str, Any]] = [
        {
            "id": planned.case.id,
            **planned.case.to_json(),
            "attrs": planned.case.attrs,
            "ranks": planned.ranks,
            "share": planned.share,
            "state": "measured" if is_measured(planned) else "skipped" if planned.skip else "missing",
            "need": planned.need,
            "reason": planned.skip,
            "precision": planned.precision,
            "estimated_seconds": round(seconds.get(planned.case.id, 0), 3),
            "left_out": planned.case.id in late,
        }
        for planned in made.cases
    ]
    if as_json:
        print_json(
            {
                "ok": passed(made.findings),
                "stack": str(shape.stack),
                "cases": cases,
                "unsupported": [asdict(each) for each in made.unsupported],
                "free_share": made.free_share,
                "refinement_candidates": len(made.reserve),
                "kernels": _by_kernel(cases),
                "estimated_device_seconds": round(sum(seconds.values()), 1),
                "reserve_device_seconds": round(spared_seconds, 1),
                "step_error": {aim.name: aim.step_error for aim in made.aims},
                "layouts": {name: list(map(asdict, layouts)) for name, layouts in made.layouts.items()},
                "findings": [finding.to_json() for finding in made.findings],
            }
        )
    else:
        if request.workload.models:
            _print_summary(made, cases)
        else:
            _print_cases(made, cases, incremental)
        _print_totals(made, cases, str(shape.stack), incremental)
        if request.workload.models or budget:
            _print_time(cases, devices, budget)
        if made.spared:
            aims = " and ".join(dict.fromkeys(f"{aim.step_error:.1%}" for aim in made.aims))
            spare = f"{len(made.spared)} cases ({_duration(spared_seconds)})"
            out.print(f"of the grid's other {spare}, a run adds those that bring the step within {aims}")
        print_findings(made.findings)
    raise typer.Exit(0 if passed(made.findings) else 1)


def _by_kernel(cases: Sequence[_Record]) -> dict[str, dict[str, Any]]:
    """Each kernel's totals, the largest share first."""
    kernels: dict[str, list[_Record]] = defaultdict(list)
    for case in cases:
        kernels[case["kernel_type"]].append(case)
    return {
        kernel: {
            "cases": len(own),
            "measured": sum(case["state"] == "measured" for case in own),
            "skipped": sum(case["state"] == "skipped" for case in own),
            "left_out": sum(case["left_out"] for case in own),
            "share": _share(own),
            "estimated_seconds": round(sum(case["estimated_seconds"] for case in own), 1),
        }
        for kernel, own in sorted(kernels.items(), key=lambda item: -_share(item[1]))
    }


def _share(cases: Collection[_Record]) -> float:
    return math.fsum(case["share"] or 0 for case in cases)


def _state(case: _Record, incremental: bool) -> str:
    return str(case["need" if incremental and not case["reason"] else "state"])


def _print_row(share: float | None, state: str, what: str, why: str) -> None:
    out.print(f"{'' if share is None else f'{share:.1%}':>6} {state:11} {what}{f': {why}' if why else ''}")


def _print_cases(made: "Plan", cases: Sequence[_Record], incremental: bool) -> None:
    for case, planned in zip(cases, made.cases, strict=True):
        _print_row(planned.share, _state(case, incremental), str(planned.case), planned.skip)
    for each in made.unsupported:
        _print_row(each.share, each.state, each.op, each.reason)


def _print_summary(made: "Plan", cases: Sequence[_Record]) -> None:
    for name, layouts in made.layouts.items():
        out.print(f"{name}: {'; '.join(map(str, layouts)) or 'no layout fits the cluster'}")
    kernels = _by_kernel(cases)
    counts = [name for name in ("cases", "measured", "left_out") if name != "left_out" or any(c[name] for c in cases)]
    rows = (
        [kernel, f"{own['share']:.1%}", *(own[name] for name in counts), _duration(own["estimated_seconds"])]
        for kernel, own in kernels.items()
    )
    print_table(["kernel", "of the step", *(name.replace("_", " ") for name in counts), "device time"], rows)
    for kernel in (kernel for kernel, own in kernels.items() if own["skipped"]):
        skipped = [case for case in cases if case["kernel_type"] == kernel and case["state"] == "skipped"]
        _print_row(_share(skipped), "skipped", f"{len(skipped)} of {kernel}", skipped[0]["reason"])
    for each in made.unsupported:
        _print_row(each.share, each.state, each.op, each.reason)


def _print_totals(made: "Plan", cases: Sequence[_Record], stack: str, incremental: bool) -> None:
    shares: dict[str, list[float]] = defaultdict(list)
    for case in cases:
        shares[_state(case, incremental)].append(case["share"] or 0)
    for each in made.unsupported:
        shares[each.state].append(each.share or 0)
    if made.free_share is None:
        totals = [f"{len(each)} {state}" for state, each in shares.items()]
    else:
        totals = [f"{len(each)} {state} ({sum(each):.1%} of model time)" for state, each in shares.items()]
        totals.append(f"{made.free_share:.1%} mapped as free")
    if candidates := len(made.reserve) - len(made.spared):
        totals.append(f"and {candidates} candidates that refining chooses from")
    out.print(f"{stack}: {', '.join(totals)}")


def _print_time(cases: Sequence[_Record], devices: int, budget: str | None) -> None:
    total = _duration(sum(case["estimated_seconds"] for case in cases))
    out.print(f"estimated device time: {total}" + f", spread over {devices} devices" * (devices > 1))
    if late := [case for case in cases if case["left_out"]]:
        share = f" ({_share(late):.1%} of model time)" * any(case["share"] for case in late)
        kernels = ", ".join(f"{own['cases']} {kernel}" for kernel, own in _by_kernel(late).items())
        out.print(f"a budget of {budget} would leave out {len(late)} cases{share}: {kernels}")
    elif budget:
        out.print(f"a budget of {budget} would leave nothing out")


def _duration(seconds: float) -> str:
    return (
        f"{seconds:.0f} s"
        if seconds < 120
        else f"{seconds / 60:.0f} min"
        if seconds < 7200
        else f"{seconds / 3600:.1f} h"
    )
