"""`opledger validate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from opledger.cli.options import (
    DEFAULT_STORE,
    AnyStackOption,
    ClusterOption,
    ConfigOption,
    JsonOption,
    StoreOption,
    TracesOption,
)
from opledger.cli.output import out, print_findings, print_json, print_table
from opledger.core.errors import InputError
from opledger.core.finding import passed

if TYPE_CHECKING:
    from opledger.tasks.comparing.validate import Validation

_SHOWN_KERNELS = 8

commands = typer.Typer()


@commands.command()
def validate(
    trace: TracesOption = None,
    config: ConfigOption = None,
    suite: Annotated[
        list[str] | None, typer.Option("--suite", metavar="FILE", help="A suite, for its traces and plugins.")
    ] = None,
    cluster: ClusterOption = None,
    stack: AnyStackOption = None,
    database: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A stack's directory. Default: the store's, for this stack.")
    ] = None,
    duration: Annotated[str, typer.Option(metavar="TIME", help="How long to replay each trace.")] = "5s",
    tolerance: Annotated[float, typer.Option(min=0, metavar="X", help="Fail if a ratio is further from 1.")] = 0.15,
    store: StoreOption = DEFAULT_STORE,
    as_json: JsonOption = False,
) -> None:
    """Run a trace's kernels back to back, and compare the time with the sum of the database's rows."""
    from opledger.documents.durations import seconds
    from opledger.tasks.cluster.survey import survey
    from opledger.tasks.comparing import validate as validating
    from opledger.tasks.running.request import Request

    try:
        replay_seconds = seconds(duration)
    except ValueError as error:
        raise InputError(f"--duration: {error}") from None
    request = Request(store, config, cluster, stack, suites=suite, traces=trace)
    if not request.workload.traces:
        raise InputError("there is no trace to replay; name one with --trace")
    site = survey(request.target)
    directory = database or request.store.database / str(site.shape.stack)
    validations, findings = validating.validate(site, request.workload, directory, replay_seconds)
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
        print_findings(findings, per_check=5)
    raise typer.Exit(0 if passed(findings) else 1)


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
