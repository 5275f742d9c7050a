"""`opledger run`."""

import shlex
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Annotated

import typer

from opledger.cli import options
from opledger.cli.output import log, out, print_audit, print_findings, print_json, print_step_error, print_table
from opledger.cli.progress import showing_progress
from opledger.core.finding import Finding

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
    stack: options.ClusterStackOption = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Take up an interrupted run, or measure only what is missing.")
    ] = False,
    incremental: options.IncrementalOption = False,
    budget: options.BudgetOption = None,
    join: options.JoinOption = False,
    # A night gives these two to the job that it submits: its own name for the job, and the Unix time to end by.
    night: Annotated[str | None, typer.Option(hidden=True)] = None,
    until: Annotated[float | None, typer.Option(hidden=True)] = None,
    store: options.StoreOption = options.DEFAULT_STORE,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Also show Prefect's logs, every finding and each kernel's cases.")
    ] = False,
    as_json: options.JsonOption = False,
) -> None:
    """Measure, check, record and publish."""
    # The imports below take seconds, which count against the budget.
    started = time.monotonic()
    if config is None and options.DEFAULT_CONFIG.exists():
        log.print(f"{options.DEFAULT_CONFIG} is not read; give --config {options.DEFAULT_CONFIG} to use it")
    with options.joining(join, config, cluster, stack) as leader, ExitStack() as running:
        from opledger.flows.server import starting_prefect

        # Prefect's server, this process and the cluster's workers each spend seconds on imports, and do so together.
        prefect_api = running.enter_context(starting_prefect(verbose))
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
            with closing(head_start), showing_progress(hide_repeats=not verbose), prefect_api:
                from opledger.flows import collect

                summary = collect.run(request, resume, not night, head_start)
        except KeyboardInterrupt:
            log.print("interrupted; finished cases are kept, and `opledger run --resume` measures the rest")
            raise typer.Exit(130) from None
        except Exception as error:
            _announce(request, error, night)
            _keep_failure(request, error, night)
            raise
        _announce(request, summary, night)
        if as_json:
            print_json(summary.to_json())
        else:
            print_summary(summary, store, incremental, verbose)
        raise typer.Exit(0 if summary.ok else 1)


def _announce(request: "Request", outcome: "Summary | Exception", night: str | None) -> None:
    """A night speaks for the job that it submitted."""
    if request.configuration.config.notify and not night:
        from opledger.tasks.notifying.announce import announce_run

        announce_run(request, outcome)


def _keep_failure(request: "Request", error: Exception, night: str | None) -> None:
    """A cluster that cannot be reached leaves no run, and later reports would call it all clear."""
    from opledger.collectors.launch.hosts import HostError
    from opledger.tasks.nightly.setup import keep_findings
    from opledger.tasks.nightly.summary import Collection, Night

    if isinstance(error, HostError) and not night:
        failed = Collection(request.target.name, request.target.cluster.stack or "", str(error))
        keep_findings(request.store.location, Night([failed]).own_findings)


def print_summary(summary: "Summary", store: str, incremental: bool, verbose: bool) -> None:
    """Prints what the run found, then its verdict, and last what to do next."""
    if verbose:
        statuses = list(summary.cases)
        rows = ([kernel, *(counts.get(each, "") for each in statuses)] for kernel, counts in summary.kernels.items())
        print_table(["kernel", *statuses], [*rows, ["all", *summary.cases.values()]])
        print_findings(summary.findings)
    else:
        _print_without_repeats(summary.findings)
    if summary.needs.keys() - {"missing"} and (incremental or "refined" in summary.needs):
        out.print(f"why: {', '.join(f'{count} {need}' for need, count in summary.needs.items())}")
    if summary.already_measured:
        out.print(f"already measured: {summary.already_measured}")
    for name, error in summary.step_error.items():
        print_step_error(name, error)
    for audit in summary.audits:
        print_audit(audit)
    out.print(f"run: {summary.run_id}\ndatabase: {summary.database or 'not published'}")
    out.print(_verdict(summary), style="bold green" if summary.ok else "bold red")
    for step in _next_steps(summary, store):
        out.print(f"next: {step}")
    if summary.optimiser:
        out.print("To find the best layout and batch, run this; add --tpot-limit MS or --ttft-limit MS for a limit:")
        out.print("\n".join(summary.optimiser))
    for name, export in summary.exports.items():
        out.print("\n".join([f"export for {name}: {export['directory']}", *export["commands"]]))


def _print_without_repeats(findings: Sequence[Finding]) -> None:
    """Prints every error and the first warning of each check, and counts the other warnings."""
    first: dict[str, Finding] = {}
    hidden: Counter[str] = Counter()
    for warning in (each for each in findings if each.severity == "warning"):
        if warning.check in first:
            hidden[warning.check] += 1
        first.setdefault(warning.check, warning)
    print_findings([*(each for each in findings if each.severity == "error"), *first.values()])
    if hidden:
        counts = ", ".join(f"{count} [{check}]" for check, count in hidden.items())
        out.print(f"more warnings: {counts}; --verbose and the run's findings.json list them", style="yellow")


def _verdict(summary: "Summary") -> str:
    cases = ", ".join(f"{count} {status}" for status, count in summary.cases.items()) or "none"
    counts = Counter(finding.severity for finding in summary.findings)
    return f"{'ok' if summary.ok else 'failed'}: {counts['error']} errors, {counts['warning']} warnings; cases: {cases}"


def _next_steps(summary: "Summary", store: str) -> Iterator[str]:
    in_store = "" if store == options.DEFAULT_STORE else f" --store {shlex.quote(store)}"
    if not summary.ok:
        yield "mend the errors above; this command with --incremental then measures what is missing or failed"
    if deferred := summary.cases.get("deferred"):
        yield f"{deferred} cases did not fit the budget; --incremental measures those that need it"
    if summary.cases.get("suspect"):
        yield f"`opledger accept{in_store}` lists the values that were held back"
    yield f"`opledger report{in_store}` shows the results on one page"
