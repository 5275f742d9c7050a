"""`opledger run`."""

import time
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Annotated

import typer

from opledger.cli import options
from opledger.cli.output import log, out, print_audit, print_findings, print_json, print_step_error, print_table
from opledger.cli.progress import showing_progress

if TYPE_CHECKING:
    from opledger.tasks.running.request import Request, Summary

commands = typer.Typer()


@commands.command()
def run(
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
    stack: options.AnyStackOption = None,
    resume: Annotated[bool, typer.Option("--resume", help="Measure only what is missing.")] = False,
    incremental: options.IncrementalOption = False,
    budget: options.BudgetOption = None,
    join: options.JoinOption = False,
    # A night gives these two to the job that it submits: its own name for the job, and the Unix time to end by.
    night: Annotated[str | None, typer.Option(hidden=True)] = None,
    until: Annotated[float | None, typer.Option(hidden=True)] = None,
    store: options.StoreOption = options.DEFAULT_STORE,
    as_json: options.JsonOption = False,
) -> None:
    """Measure, check, record and publish."""
    # The imports below take seconds, which count against the budget.
    started = time.monotonic()
    with options.joining(join, config, cluster, stack) as leader, ExitStack() as running:
        from opledger.flows.server import starting_prefect

        # Prefect's server, this process and the cluster's workers each spend seconds on imports, and do so together.
        prefect_api = running.enter_context(starting_prefect())
        from opledger.tasks.cluster.workers import HeadStart
        from opledger.tasks.running.request import Request

        sizes = (tp, dp, ep, batch, context, phase, quantization, mtp, max_batched_tokens)
        models = options.model_choice(model, *sizes, step_error=step_error, image=image, simulators=simulator)
        request = Request(
            store, config, cluster, stack, suite, trace, operator, budget, incremental, started, models, engine, launch
        )
        try:
            if leader:
                request.give_to_job(leader.gather(), night, until)
            request.store.runs.mkdir(parents=True, exist_ok=True)
            head_start = HeadStart(request.target, request.workload.plugins)
            with closing(head_start), showing_progress(), prefect_api:
                from opledger.flows import collect

                summary = collect.run(request, resume, not night, head_start)
        except KeyboardInterrupt:
            log.print("interrupted; finished cases are kept, and `opledger run --resume` measures the rest")
            raise typer.Exit(130) from None
        except Exception as error:
            _announce(request, error, night)
            raise
        _announce(request, summary, night)
        if as_json:
            print_json(summary.to_json())
        else:
            _print_summary(summary, incremental)
        raise typer.Exit(0 if summary.ok else 1)


def _announce(request: "Request", outcome: "Summary | Exception", night: str | None) -> None:
    """A night speaks for the job that it submitted."""
    if request.configuration.config.notify and not night:
        from opledger.tasks.notifying.announce import announce_run

        announce_run(request, outcome)


def _print_summary(summary: "Summary", incremental: bool) -> None:
    statuses = list(summary.cases)
    rows = ([kernel, *(counts.get(status, "") for status in statuses)] for kernel, counts in summary.kernels.items())
    print_table(["kernel", *statuses], [*rows, ["all", *summary.cases.values()]])
    print_findings([finding for finding in summary.findings if finding.severity != "info"], per_check=3)
    if summary.needs.keys() - {"missing"} and (incremental or "refined" in summary.needs):
        out.print(f"why: {', '.join(f'{count} {need}' for need, count in summary.needs.items())}")
    if deferred := summary.cases.get("deferred"):
        out.print(f"{deferred} cases did not fit the budget; --incremental measures those that need it")
    if summary.already_measured:
        out.print(f"already measured: {summary.already_measured}")
    for name, error in summary.step_error.items():
        print_step_error(name, error)
    for audit in summary.audits:
        print_audit(audit)
    out.print(f"run: {summary.run_id}\ndatabase: {summary.database or 'not published'}")
    if summary.optimiser:
        out.print("To find the best layout and batch, run this; add --tpot-limit MS or --ttft-limit MS for a limit:")
        out.print("\n".join(summary.optimiser))
    for name, export in summary.exports.items():
        out.print("\n".join([f"export for {name}: {export['directory']}", *export["commands"]]))
