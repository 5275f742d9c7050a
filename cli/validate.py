"""`opledger validate`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from opledger.cli import options
from opledger.cli.output import out, print_findings, print_json, print_table
from opledger.cli.progress import showing_progress
from opledger.core.errors import InputError
from opledger.core.finding import Finding, passed

if TYPE_CHECKING:
    from opledger.tasks.comparing.engine_error import Comparison
    from opledger.tasks.comparing.validate import Validation
    from opledger.tasks.running.request import Request

_SHOWN_KERNELS = 8
# The defaults for a trace's replay. Those for an engine are in the configuration.
_REPLAY_SECONDS, _REPLAY_TOLERANCE = 5.0, 0.15

commands = typer.Typer()


@commands.command()
def validate(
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
    engine: options.EngineOption = None,
    launch: options.LaunchOption = None,
    config: options.ConfigOption = None,
    suite: Annotated[
        list[str] | None, typer.Option("--suite", metavar="FILE", help="A suite, for its traces and plugins.")
    ] = None,
    cluster: options.ClusterOption = None,
    stack: options.ClusterStackOption = None,
    database: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A stack's directory. Default: the store's, for this stack.")
    ] = None,
    duration: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="How long to time each point or trace. Default: 5s."),
    ] = None,
    tolerance: Annotated[
        str | None,
        typer.Option(metavar="X", help="Exit with 1 if a ratio is further from 1. Default: 0.1, or 0.15 for a trace."),
    ] = None,
    store: options.StoreOption = options.DEFAULT_STORE,
    as_json: options.JsonOption = False,
) -> None:
    """Compare a database's prediction with the real engine's step, or its rows with a replay of a trace."""
    from opledger.documents.durations import seconds
    from opledger.documents.fractions import limit
    from opledger.simulators.registry import DATABASE
    from opledger.tasks.running.request import Request

    allowed, furthest = options.parsed("--duration", duration, seconds), options.parsed("--tolerance", tolerance, limit)
    if (model or engine or launch) and (trace or suite):
        raise InputError("a trace is replayed without an engine; give --trace, or --model with --engine")
    models = options.model_choice(model, tp, dp, ep, batch, context, phase, quantization, mtp, max_batched_tokens)
    # It is the database that is validated, whichever simulators a workload is measured for.
    models = replace(models, simulators=[DATABASE.name])
    request = Request(store, config, cluster, stack, suite, trace, models=models, engine=engine, launch=launch)
    if model or engine or (request.workload.models and request.target.cluster.engine):
        findings = _against_the_engine(request, database, allowed, furthest, as_json)
    else:
        furthest = _REPLAY_TOLERANCE if furthest is None else furthest
        findings = _against_a_replay(request, database, allowed or _REPLAY_SECONDS, furthest, as_json)
    if not as_json:
        print_findings(findings, per_check=5)
    raise typer.Exit(0 if passed(findings) else 1)


def _against_the_engine(
    request: "Request", database: Path | None, seconds: float | None, tolerance: float | None, as_json: bool
) -> list[Finding]:
    from opledger.tasks.cluster.survey import survey
    from opledger.tasks.comparing.engine_error import errors_of
    from opledger.tasks.validating import predicted_models, validate_models

    models, settings = predicted_models(request.workload), request.target.validation
    if not models:
        raise InputError("there is no model for the engine to run; name one with --model")
    if not request.target.cluster.engine:
        raise InputError("a model is validated against a real engine; give --engine vllm, or set a cluster's `engine`")
    tolerance = settings.tolerance if tolerance is None else tolerance
    seconds = settings.duration if seconds is None else seconds
    with showing_progress():
        site = survey(request.target)
        result = validate_models(request.store, site, models, database, seconds, tolerance)
    errors = errors_of(result.comparisons)
    if as_json:
        print_json(
            {
                "ok": passed(result.findings),
                "stack": str(site.shape.stack),
                "database": str(result.database),
                "run_id": result.run_id,
                **errors,
                "points": [each.to_json() for each in result.comparisons],
                "findings": [finding.to_json() for finding in result.findings],
            }
        )
    else:
        _print_comparisons(result.comparisons)
        out.print(f"the prediction's error: mean {errors['mean_error']:.1%}, worst {errors['worst_error']:.1%}")
    return result.findings


def _print_comparisons(comparisons: list["Comparison"]) -> None:
    rows = (
        (
            f"{each.ratio:.3f}",
            f"{each.predicted.us:,.0f}",
            f"{each.real.us:,.0f}",
            f"{each.real.spread:.0%}",
            each.place,
        )
        for each in comparisons
    )
    print_table(("ratio", "predicted us", "engine us", "its spread", "step"), rows)


def _against_a_replay(
    request: "Request", database: Path | None, seconds: float, tolerance: float, as_json: bool
) -> list[Finding]:
    from opledger.tasks.cluster.survey import survey
    from opledger.tasks.comparing import validate as validating

    if not request.workload.traces:
        raise InputError("there is no trace to replay; name one with --trace, or a model with --model")
    site = survey(request.target)
    directory = database or request.store.database / str(site.shape.stack)
    validations, findings = validating.validate(site, request.workload, directory, seconds)
    findings += (finding for each in validations for finding in each.findings(tolerance))
    if as_json:
        print_json(
            {
                "ok": passed(findings),
                "stack": str(site.shape.stack),
                "database": str(directory),
                "ratio": max((each.ratio for each in validations), key=lambda ratio: abs(ratio - 1)),
                "traces": [each.to_json() for each in validations],
                "findings": [finding.to_json() for finding in findings],
            }
        )
    else:
        for each in validations:
            _print_validation(each)
    return findings


def _print_validation(validation: "Validation") -> None:
    out.print(
        f"{validation.trace}: ratio {validation.ratio:.3f} = database {validation.database_us:,.0f} us "
        f"/ replay {validation.replay_us:,.0f} us (median of {validation.passes} passes)"
    )
    rows = (
        (
            f"{(part.database_us - part.replay_us) / validation.replay_us:+.1%}",
            part.launches,
            f"{part.database_us / part.launches:,.1f}",
            f"{part.replay_us / part.launches:,.1f}",
            part.case,
        )
        for part in validation.kernels[:_SHOWN_KERNELS]
    )
    print_table(("of total", "launches", "row us", "replay us", "case"), rows)
