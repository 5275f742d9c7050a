"""`opledger accept`."""

from typing import Annotated

import typer

from opledger.cli.options import DEFAULT_STORE, AnyStackOption, JsonOption, OperatorsOption, StoreOption
from opledger.cli.output import out, print_findings, print_json, print_table
from opledger.core.finding import passed

commands = typer.Typer()

_TIMES = ("published_us", "held_us")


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
    # A time that was taken by another method than its table's is accepted, and still not published.
    findings = (
        [each for each in publication.findings if each.severity == "error" or each.check == "method"]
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
