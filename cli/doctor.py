"""`opledger doctor` and `opledger derive`."""

from typing import Annotated

import typer

from opledger.cli.options import DEFAULT_STORE, AnyStackOption, ClusterOption, ConfigOption, JsonOption, StoreOption
from opledger.cli.output import out, print_json, print_table, report_findings
from opledger.core.finding import passed
from opledger.storage.location import store_at

commands = typer.Typer()


@commands.command()
def doctor(
    config: ConfigOption = None,
    cluster: ClusterOption = None,
    stack: AnyStackOption = None,
    as_json: JsonOption = False,
) -> None:
    """Report each cluster's devices and versions, and what would stop a run."""
    from opledger.tasks.cluster.doctor import examine
    from opledger.tasks.config import Configuration

    reports = [examine(target) for target in Configuration.load(config).select(cluster, stack)]
    findings = [finding for _, found in reports for finding in found]
    if as_json:
        ok = passed(findings)
        print_json(
            {"ok": ok, "clusters": [facts for facts, _ in reports], "findings": [each.to_json() for each in findings]}
        )
        raise typer.Exit(0 if ok else 1)
    for facts, _ in reports:
        out.print("".join(f"{name:12} {value}\n" for name, value in facts.items()))
    report_findings(findings, as_json=False)


@commands.command()
def derive(
    run_id: Annotated[str, typer.Argument(metavar="RUN_ID")],
    store: StoreOption = DEFAULT_STORE,
    as_json: JsonOption = False,
) -> None:
    """Derive a profiled run's times again from its kept captures, beside those in the ledger."""
    from opledger.tasks.running.derive import derive_again

    rows = derive_again(store_at(store), run_id)
    if as_json:
        print_json({"run_id": run_id, "cases": rows})
    else:
        print_table(list(rows[0]), (["" if value is None else value for value in row.values()] for row in rows))
