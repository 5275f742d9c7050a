"""Commands on published databases: `publish`, `rollback`, `export`, `pull`, `mapping` and `verify`."""

from pathlib import Path
from typing import Annotated

import typer

from opledger.cli import options
from opledger.cli.options import DEFAULT_STORE, ConfigOption, JsonOption, StackOption, StoreOption
from opledger.cli.output import log, out, print_findings, print_json, print_table, report_findings
from opledger.core.errors import InputError, OpledgerError
from opledger.core.finding import Finding, passed
from opledger.core.stack import Stack, pick_stack
from opledger.storage.location import store_at
from opledger.storage.store import Store

commands = typer.Typer()

_SimulatorOption = Annotated[str | None, typer.Option(metavar="NAME", help=f"Whose files: {options.SIMULATOR_NAMES}.")]


@commands.command()
def publish(config: ConfigOption = None, store: StoreOption = DEFAULT_STORE, as_json: JsonOption = False) -> None:
    """Regenerate every stack's database from the ledger. With --config, also prune as its `keep` says."""
    from opledger.tasks.config import Configuration
    from opledger.tasks.publishing import publish as publishing
    from opledger.tasks.running.run import interrupted_runs

    keep = Configuration.load(config).config.keep if config else None
    opened = store_at(store)
    for run in interrupted_runs(opened):
        run.record_journaled()
        run.close()
    if not opened.measurements.exists():
        raise InputError(f"{opened.location} holds no measurements; `opledger run` or `opledger import` adds some")
    publication = publishing.publish(opened, keep)
    if not publication.snapshot and passed(publication.findings):
        raise OpledgerError(f"nothing was published: no measurement in {opened.location} has a good time")
    databases = {str(opened.database / str(stack)): rows for stack, rows in publication.rows.items()}
    ok = publication.snapshot is not None and passed(publication.findings)
    if as_json:
        findings = [finding.to_json() for finding in publication.findings]
        print_json({"ok": ok, "snapshot": publication.snapshot, "databases": databases, "findings": findings})
    else:
        print_findings(publication.findings, per_check=5)
        for path, rows in databases.items():
            out.print(f"{rows} rows in {path}")
        out.print(f"snapshot: {publication.snapshot}" if publication.rows else "nothing was published")
    raise typer.Exit(0 if ok else 1)


@commands.command()
def rollback(
    to: Annotated[str | None, typer.Option(metavar="SNAPSHOT", help="Default: the one before the current.")] = None,
    list_only: Annotated[bool, typer.Option("--list", help="List the snapshots instead.")] = False,
    lift: Annotated[bool, typer.Option("--lift", help="End a rollback, and publish the ledger again.")] = False,
    store: StoreOption = DEFAULT_STORE,
    as_json: JsonOption = False,
) -> None:
    """Go back to an earlier snapshot. It stays current, whatever is measured or published, until --lift."""
    from opledger.storage import snapshots

    opened = store_at(store)
    if lift:
        if to or list_only:
            raise InputError("--lift goes with neither --to nor --list")
        if not snapshots.held(snapshots.history(opened)) or not snapshots.lift(opened):
            raise InputError(f"{opened.location} is not rolled back, so there is nothing to lift")
        return publish(None, store, as_json)
    current = snapshots.current(opened) if list_only else snapshots.roll_back(opened, to)
    held = snapshots.held(snapshots.history(opened))
    findings = [] if list_only else _retracted_in(opened)
    if as_json:
        facts = {"snapshot": current, "held": bool(held), "history": snapshots.history(opened)}
        print_json({"ok": True, **facts, "findings": [finding.to_json() for finding in findings]})
    elif list_only:
        rows = (
            [e["snapshot"], e["published_at"], f"current{', held' * bool(held)}" * (e["snapshot"] == current)]
            for e in snapshots.history(opened)
        )
        print_table(["snapshot", "published", ""], rows)
    else:
        print_findings(findings, per_check=5)
        out.print(f"snapshot {current} is current" + ", until `opledger rollback --lift`" * bool(held))


def _retracted_in(store: Store) -> list[Finding]:
    from opledger.simulators.tensorcast.database.carrying import retracted_in

    return [
        Finding(
            "retracted",
            "warning",
            f"holds rows of run {each.run_id}, which has a retraction: {each.reason}",
            str(table),
        )
        for each, table in retracted_in(store, store.database)
    ]


@commands.command()
def mapping(stack: StackOption, store: StoreOption = DEFAULT_STORE, as_json: JsonOption = False) -> None:
    """Print a stack's op_mapping.yaml. A stack that the store lacks needs its whole name."""
    from opledger.simulators.tensorcast.database.writer import current_mapping
    from opledger.simulators.tensorcast.mapping.checks import contract_findings
    from opledger.simulators.tensorcast.mapping.generate import FILE_NAME, for_json, render
    from opledger.storage.ledger import stacks

    opened = store_at(store)
    content = current_mapping(opened, Stack.parse(pick_stack(stack, stacks(opened), opened.location, or_new=True)))
    if as_json:
        print_json(for_json(content))
    else:
        typer.echo(render(content), nl=False)
    findings = list(contract_findings(content, FILE_NAME))
    for finding in findings:
        log.print(f"error: {finding.message}; this mapping will not be published", style="red")
    raise typer.Exit(0 if passed(findings) else 1)


@commands.command()
def verify(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="A stack's directory, or one above several.")],
    config: ConfigOption = None,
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
    simulator: _SimulatorOption = None,
    image: options.ImageOption = None,
    as_json: JsonOption = False,
) -> None:
    """Find what would make the simulator misread a database, ours or not. With --model or --trace, ask it too."""
    from opledger.simulators.registry import DATABASE, simulator_named
    from opledger.simulators.tensorcast.database.verify import verify_tree

    reader = simulator_named(simulator or DATABASE.name)
    findings = verify_tree(directory) if reader is DATABASE else []
    settings = (tp, dp, ep, batch, context, phase, quantization, mtp, max_batched_tokens)
    if reader is DATABASE and not (config or model or trace or image or any(settings)):
        return report_findings(findings, as_json)
    from opledger.tasks.running.audit import audit_directory

    models = options.model_choice(model, *settings, image=image, simulators=[reader.name])
    ending = audit_directory(directory, config, trace or (), models)
    report_findings([*findings, *ending.findings], as_json, *ending.audits)


@commands.command()
def export(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="Where to write. Its other files stay.")],
    simulator: _SimulatorOption = None,
    stack: options.AnyStackOption = None,
    store: StoreOption = DEFAULT_STORE,
    as_json: JsonOption = False,
) -> None:
    """Write a simulator's files from the ledger. --stack is needed if the store has several."""
    from opledger.documents.paths import user_path
    from opledger.simulators.registry import DATABASE, simulator_named
    from opledger.tasks.publishing.export import export_to, only_stack

    reader, opened, directory = simulator_named(simulator or DATABASE.name), store_at(store), user_path(directory)
    chosen = only_stack(opened, stack)
    written = export_to(directory, opened, chosen, reader)
    if as_json:
        about = {"simulator": reader.name, "stack": str(chosen), "directory": str(directory), **written.facts}
        findings = [finding.to_json() for finding in written.findings]
        print_json({"ok": True, **about, "files": list(written.files), "findings": findings})
    else:
        print_findings(written.findings, per_check=5)
        out.print(f"{len(written.files)} files of {chosen} for {reader.title} in {directory}")
        for name, value in written.facts.items():
            if isinstance(value, str) or name == "models":
                out.print(f"{name}: {value if isinstance(value, str) else ', '.join(value)}")


@commands.command()
def pull(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty directory, or one pulled before.")],
    stack: StackOption,
    snapshot: Annotated[str | None, typer.Option(metavar="ID", help="Default: the current one.")] = None,
    simulator: _SimulatorOption = None,
    store: StoreOption = DEFAULT_STORE,
    as_json: JsonOption = False,
) -> None:
    """Copy a stack's database and exports to this host, verified, and print the path for the simulator."""
    from opledger.tasks.publishing import pull as pulling

    pulled = pulling.pull(store, stack, directory, snapshot, simulator)
    if as_json:
        print_json({"ok": True, **vars(pulled), "database": str(pulled.database)})
    else:
        log.print(f"snapshot {pulled.snapshot}: {pulled.files} files {'pulled' if pulled.changed else 'up to date'}")
        out.print(str(pulled.database))
