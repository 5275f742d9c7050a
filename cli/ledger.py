"""Commands on the ledger's rows: `runs`, `retract`, `merge` and `accept`."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from opledger.cli.options import DEFAULT_STORE, AnyStackOption, JsonOption, OperatorsOption, StoreOption
from opledger.cli.output import out, print_findings, print_json, print_table
from opledger.core.errors import InputError
from opledger.core.finding import passed
from opledger.core.stack import pick_stack

if TYPE_CHECKING:
    from opledger.storage.store import Store

commands = typer.Typer()

_TIMES = ("published_us", "held_us")
# The checks that say why a time is accepted and still not published.
_UNPUBLISHING = ("method", "rollback")


@commands.command()
def runs(stack: AnyStackOption = None, store: StoreOption = DEFAULT_STORE, as_json: JsonOption = False) -> None:
    """List the runs and imports, oldest first. `rollback --list` lists the snapshots."""
    from opledger.storage.location import store_at

    opened = store_at(store)
    if not (listed := list(_runs(opened))):
        raise InputError(f"{opened.location} has no run")
    if stack:
        stack = pick_stack(stack, (run["stack"] for run in listed), opened.location)
        listed = [run for run in listed if run["stack"] == stack]
    if as_json:
        return print_json({"ok": True, "runs": listed})
    for name in dict.fromkeys(run["stack"] for run in listed):
        out.print(name)
        for run in (run for run in listed if run["stack"] == name):
            cases = [f"{count:,} {status}" for status, count in run["cases"].items()]
            facts = ", ".join(filter(None, (run["kind"], run["cluster"], run["state"], *cases)))
            out.print(f"  {run['run_id']}  {facts}")
            for each in run["retractions"]:
                what = f"{len(each['case_ids'])} cases " * bool(each["case_ids"])
                out.print(f"    {what}retracted on {each['recorded_at'][:10]}: {each['reason']}", style="yellow")


def _runs(store: "Store") -> Iterator[dict[str, Any]]:
    from opledger.storage import ledger, retractions
    from opledger.storage.runs import manifests

    described = {directory.id: manifest for directory, manifest in manifests(store)}
    standing = []
    for stack in ledger.stacks(store):
        standing += retractions.standing(parts := ledger.parts(store, stack))
        for part in (part for part in parts if not retractions.is_retraction(part.name)):
            described.setdefault(ledger.run_of(part), {"stack": str(stack)})
    for run_id, manifest in sorted(described.items()):
        yield {
            "run_id": run_id,
            **{name: manifest.get(name, "") for name in ("kind", "stack", "cluster", "state")},
            "cases": manifest.get("cases", {}),
            "retractions": [asdict(each) for each in standing if each.run_id == run_id],
        }


@commands.command()
def retract(
    run_id: Annotated[str, typer.Argument(metavar="RUN_ID", help="A run or an import, as `opledger runs` lists it.")],
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Why. It is kept with the retraction.")] = "",
    case: Annotated[list[str] | None, typer.Option(metavar="CASE_ID", help="Only this case. May be repeated.")] = None,
    operator: OperatorsOption = None,
    undo: Annotated[bool, typer.Option("--undo", help="Lift the run's retractions instead.")] = False,
    store: StoreOption = DEFAULT_STORE,
    as_json: JsonOption = False,
) -> None:
    """Take a run's rows out of every later publication, and publish. The rows stay in the ledger."""
    from opledger.storage.location import store_at
    from opledger.tasks.publishing import retract as retracting
    from opledger.tasks.publishing.publish import publish

    if undo and (case or operator):
        raise InputError("--undo lifts all of a run's retractions; afterwards retract what is to stay out")
    opened = store_at(store)
    if undo:
        outcome = retracting.undo(opened, run_id, reason)
    else:
        outcome = retracting.retract(opened, run_id, reason, case or (), operator or ())
    publication = publish(opened)
    findings = [*outcome.findings, *publication.about(outcome.stack)]
    findings = [each for each in findings if each.severity != "info" or each in outcome.findings]
    if as_json:
        facts = {"run_id": outcome.run_id, "retraction": outcome.retraction, "rows": outcome.rows}
        listed = [finding.to_json() for finding in findings]
        print_json({"ok": passed(findings), **facts, "snapshot": publication.snapshot, "findings": listed})
    else:
        print_findings(findings, per_check=5)
        done, already = ("put back", "is not retracted") if undo else ("retracted", "is retracted already")
        out.print(
            f"{done} {outcome.rows:,} good rows of run {run_id}" if outcome.retraction else f"run {run_id} {already}"
        )
        out.print(f"snapshot: {publication.snapshot}" if outcome.stack in publication.rows else "nothing was published")
    raise typer.Exit(0 if passed(findings) else 1)


@commands.command()
def merge(
    other: Annotated[str, typer.Argument(metavar="OTHER", help="The store to take from: a directory or an S3 URL.")],
    store: StoreOption = DEFAULT_STORE,
    as_json: JsonOption = False,
) -> None:
    """Add another store's rows, runs, retractions and rules to this one."""
    from opledger.storage.location import store_at
    from opledger.tasks.importing.merge import merge as merge_stores

    result = merge_stores(store_at(store), store_at(other))
    if as_json:
        return print_json({"ok": True, **asdict(result)})
    print_findings(result.findings, per_check=5)
    for path in result.rules:
        out.print(f"new rules: {path}")
    if result.parts or result.runs or result.rules:
        out.print(
            f"merged {result.rows:,} rows of {len(result.runs):,} runs; `opledger publish` regenerates the database"
        )
    else:
        out.print(f"already merged: {other}")


@commands.command()
def accept(
    case_ids: Annotated[list[str] | None, typer.Argument(metavar="[CASE_ID]...", help="The cases to accept.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Accept every value that is held back.")] = False,
    operator: OperatorsOption = None,
    stack: AnyStackOption = None,
    store: StoreOption = DEFAULT_STORE,
    as_json: JsonOption = False,
) -> None:
    """Publish values that were held back as suspect. Without ids, --operator or --all, list them."""
    from opledger.storage.location import store_at
    from opledger.tasks.checking import accept as accepting
    from opledger.tasks.publishing.publish import publish

    opened = store_at(store)
    held = accepting.held_back(opened, stack, case_ids or (), operator or ())
    publication = None
    if held and (case_ids or operator or everything):
        accepting.accept(opened, held)
        publication = publish(opened)
    snapshot, cases = publication and publication.snapshot, [each.to_json() for each in held]
    findings = (
        [each for each in publication.findings if each.severity == "error" or each.check in _UNPUBLISHING]
        if publication
        else []
    )
    ok = passed(findings)
    if as_json:
        listed = {"accepted": cases, "held": []} if publication else {"accepted": [], "held": cases}
        print_json({"ok": ok, **listed, "snapshot": snapshot, "findings": [each.to_json() for each in findings]})
    elif not held:
        out.print("nothing is held back")
    else:
        for name in dict.fromkeys(case["stack"] for case in cases):
            out.print(name)
            rows = (
                [case["case_id"], case["case"], *(f"{case[key]:.2f}" if case[key] else "" for key in _TIMES)]
                for case in cases
                if case["stack"] == name
            )
            print_table(["id", "case", "old us", "new us"], rows)
        print_findings(findings)
        done = f"accepted {len(held)}; snapshot: {snapshot or 'not published'}"
        out.print(done if publication else f"{len(held)} held back; name their ids, or pass --all, to publish them")
    raise typer.Exit(0 if ok else 1)
