"""`opledger run` and `opledger plan`."""

import time
from collections import defaultdict
from dataclasses import asdict
from typing import Annotated, Any

import typer

from opledger.cli.options import (
    DEFAULT_STORE,
    AnyStackOption,
    ClusterOption,
    ConfigOption,
    JsonOption,
    OperatorsOption,
    StoreOption,
    SuitesOption,
    TracesOption,
)
from opledger.cli.output import log, out, print_findings, print_json, print_table
from opledger.cli.progress import showing_progress

commands = typer.Typer()

IncrementalOption = Annotated[
    bool, typer.Option("--incremental", help="Only what is missing, stale, suspect or changed, and a canary.")
]


@commands.command()
def run(
    config: ConfigOption = None,
    suite: SuitesOption = None,
    trace: TracesOption = None,
    operator: OperatorsOption = None,
    cluster: ClusterOption = None,
    stack: AnyStackOption = None,
    resume: Annotated[bool, typer.Option("--resume", help="Measure only what is missing.")] = False,
    incremental: IncrementalOption = False,
    budget: Annotated[str | None, typer.Option(metavar="TIME", help="End within this time, such as 30m.")] = None,
    store: StoreOption = DEFAULT_STORE,
    as_json: JsonOption = False,
) -> None:
    """Measure, check, record and publish."""
    # The imports below take seconds, which count against the budget.
    started = time.monotonic()
    from opledger.flows.server import prefect_api
    from opledger.tasks.running.request import Request

    request = Request(store, config, cluster, stack, suite, trace, operator, budget, incremental, started)
    request.store.runs.mkdir(parents=True, exist_ok=True)
    try:
        with showing_progress(), prefect_api():
            from opledger.flows import collect

            summary = collect.run(request, resume)
    except KeyboardInterrupt:
        log.print("interrupted; finished cases are kept, and `opledger run --resume` measures the rest")
        raise typer.Exit(130) from None
    if as_json:
        print_json(summary.to_json())
    else:
        statuses = list(summary.cases)
        rows = (
            [kernel, *(counts.get(status, "") for status in statuses)] for kernel, counts in summary.kernels.items()
        )
        print_table(["kernel", *statuses], [*rows, ["all", *summary.cases.values()]])
        print_findings([finding for finding in summary.findings if finding.severity != "info"], per_check=3)
        if summary.needs.keys() - {"missing"} and (incremental or "refined" in summary.needs):
            out.print(f"why: {', '.join(f'{count} {need}' for need, count in summary.needs.items())}")
        if deferred := summary.cases.get("deferred"):
            out.print(f"{deferred} cases did not fit the budget; --incremental measures those that need it")
        if summary.already_measured:
            out.print(f"already measured: {summary.already_measured}")
        out.print(f"run: {summary.run_id}\ndatabase: {summary.database or 'not published'}")
    raise typer.Exit(0 if summary.ok else 1)


@commands.command()
def plan(
    config: ConfigOption = None,
    suite: SuitesOption = None,
    trace: TracesOption = None,
    operator: OperatorsOption = None,
    cluster: ClusterOption = None,
    stack: AnyStackOption = None,
    incremental: IncrementalOption = False,
    store: StoreOption = DEFAULT_STORE,
    as_json: JsonOption = False,
) -> None:
    """List the cases that a run would measure. With --stack, no device is needed."""
    from opledger.tasks.checking.history import read_histories
    from opledger.tasks.cluster.survey import assumed_shape, survey
    from opledger.tasks.planning.plan import make_plan
    from opledger.tasks.running.begin import is_measured, with_needs
    from opledger.tasks.running.request import Request

    request = Request(store, config, cluster, stack, suite, trace, operator)
    site = None if request.target.cluster.stack else survey(request.target)
    shape = site.shape if site else assumed_shape(request.target)
    made = make_plan(request.workload, shape, request.store)
    # A plan for a stack alone is no one cluster's, so every cluster's times count.
    histories = read_histories(request.store, shape.stack, request.target.name if config or site else "")
    needed = with_needs(made, histories, request.target, shape.stack, site.provenance if site else None)
    made.cases = [planned for planned in needed if not incremental or planned.need != "fresh"]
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
        }
        for planned in made.cases
    ]
    if as_json:
        unsupported = [asdict(each) for each in made.unsupported]
        figures = {"free_share": made.free_share, "refinement_candidates": len(made.reserve)}
        print_json({"stack": str(shape.stack), "cases": cases, "unsupported": unsupported, **figures})
        return
    rows = [
        (each.need if incremental and not each.skip else case["state"], each.share, str(each.case), each.skip)
        for case, each in zip(cases, made.cases, strict=True)
    ]
    rows += [("unsupported", each.share, each.op, each.reason) for each in made.unsupported]
    shares: dict[str, list[float]] = defaultdict(list)
    for state, share, what, why in rows:
        shares[state].append(share or 0)
        out.print(f"{'' if share is None else f'{share:.1%}':>6} {state:11} {what}{f': {why}' if why else ''}")
    if made.free_share is None:
        totals = [f"{len(each)} {state}" for state, each in shares.items()]
    else:
        totals = [f"{len(each)} {state} ({sum(each):.1%} of model time)" for state, each in shares.items()]
        totals.append(f"{made.free_share:.1%} mapped as free")
    if made.reserve:
        totals.append(f"and {len(made.reserve)} candidates that refining chooses from")
    out.print(f"{shape.stack}: {', '.join(totals)}")
