"""`opledger doctor` and `opledger derive`."""

import os
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from opledger.cli.options import (
    DEFAULT_STORE,
    ClusterOption,
    ClusterStackOption,
    ConfigOption,
    EngineOption,
    JoinOption,
    JsonOption,
    StoreOption,
    joining,
)
from opledger.cli.output import out, print_json, print_table, report_findings
from opledger.cli.progress import showing_progress
from opledger.core.errors import InputError
from opledger.core.finding import passed
from opledger.storage.location import store_at

commands = typer.Typer()


@commands.command()
def doctor(
    config: ConfigOption = None,
    cluster: ClusterOption = None,
    stack: ClusterStackOption = None,
    engine: EngineOption = None,
    deep: Annotated[bool, typer.Option("--deep", help="Also run a tiny case through all that a night needs.")] = False,
    archive: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Do --deep, and write a zip file for a bug report.")
    ] = None,
    notify: Annotated[bool, typer.Option("--notify", help="Also send a test message to the `notify` URLs.")] = False,
    join: JoinOption = False,
    as_json: JsonOption = False,
) -> None:
    """Report each cluster's devices and versions, and what would stop a run."""
    with joining(join, config, cluster, stack) as leader, TemporaryDirectory() as scratch:
        from opledger.tasks.cluster.doctor import examine
        from opledger.tasks.config import Configuration
        from opledger.tasks.notifying.delivery import try_out

        if archive and archive.exists():
            raise InputError(f"{archive} already exists; remove it, or name another file")
        if archive and not (archive.parent.is_dir() and os.access(archive.parent, os.W_OK)):
            raise InputError(f"{archive.parent} is not a directory that can be written to; name another file")
        configuration = Configuration.load(config)
        targets = [target.with_engine(engine, None) for target in configuration.select(cluster, stack)]
        clusters, findings, runs = [], try_out(configuration.config.notify, notify), []
        for number, target in enumerate(targets):
            facts, found, site = examine(replace(target, nodes=leader.gather()) if leader else target)
            run = None
            if site and (deep or archive):
                from opledger.tasks.trying.parts import try_parts

                with showing_progress():
                    tried = try_parts(site, Path(scratch, str(number)))
                facts["parts"], found, run = tried.parts, found + tried.findings, tried.run
            clusters.append(facts)
            findings += found
            runs.append((target, run))
        report = {"ok": passed(findings), "clusters": clusters, "findings": [each.to_json() for each in findings]}
        if archive:
            from opledger.tasks.trying.archive import write_archive

            files = write_archive(archive, report | {"opledger": version("opledger")}, runs)
            report["archive"] = {"path": str(archive), "files": files}
        if as_json:
            print_json(report)
            raise typer.Exit(0 if report["ok"] else 1)
        for facts in clusters:
            parts = facts.pop("parts", {})
            out.print("".join(f"{name:12} {value}\n" for name, value in facts.items()))
            out.print("".join(f"{outcome:12} {part}\n" for part, outcome in parts.items()), end="\n" * bool(parts))
        if archive:
            print_table([f"in {archive}", "bytes"], files.items())
            out.print("Secrets are blanked out. Host names and paths are not, so look before you send it.\n")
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
