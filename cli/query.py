"""`opledger query`."""

import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from opledger.cli.options import DEFAULT_STORE, AnyStackOption, JsonOption, StoreOption
from opledger.cli.output import out, print_json
from opledger.core.errors import InputError

if TYPE_CHECKING:
    from opledger.simulators.tensorcast.lookup.api import Answer
    from opledger.storage.store import Store

commands = typer.Typer()

_SHOWN_RIVALS = 10


@commands.command()
def query(
    kernel: Annotated[str, typer.Argument(metavar="KERNEL", help="Such as MatMulV2, or a collective: all_reduce.")],
    inputs: Annotated[str, typer.Argument(metavar="[INPUTS]", help="Such as 'bf16[16,1024]; bf16[512,1024]'.")] = "",
    attr: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="Such as avg_seq_len=512 or ep_size=8. May be repeated."),
    ] = None,
    outputs: Annotated[
        str, typer.Option(metavar="TENSORS", help="Where the inputs do not settle them, as for a cast.")
    ] = "",
    size: Annotated[
        str | None, typer.Option("--bytes", metavar="SIZE", help="A collective's, such as 4096 or 64KiB.")
    ] = None,
    ranks: Annotated[int | None, typer.Option(metavar="N", help="A collective's group size.")] = None,
    tier: Annotated[int | None, typer.Option(metavar="N", help="A collective's tier; 0 is the outermost.")] = None,
    dtype: Annotated[str | None, typer.Option(metavar="NAME", help="A collective's dtype.")] = None,
    exact: Annotated[bool, typer.Option("--exact", help="Refuse to interpolate.")] = False,
    why: Annotated[bool, typer.Option("--why", help="Also give each row's origin, and the rows that it beat.")] = False,
    database: Annotated[
        str, typer.Option(metavar="WHICH", help="A directory, ours or not, or one of the store's snapshots.")
    ] = "current",
    stack: AnyStackOption = None,
    store: StoreOption = DEFAULT_STORE,
    as_json: JsonOption = False,
) -> None:
    """Look up a latency: exact or interpolated, never extrapolated."""
    from opledger.core.collective import KERNEL_TYPES, OPS
    from opledger.simulators.tensorcast.lookup.api import Database
    from opledger.simulators.tensorcast.lookup.rows import label
    from opledger.simulators.tensorcast.lookup.table import NotMeasured
    from opledger.storage.location import store_at
    from opledger.tasks.comparing.diff_sides import side_named

    opened = store_at(store)
    side = side_named(database, opened)
    side = side.narrowed(stack) if stack else side
    if len(side.stacks) > 1:
        raise InputError(f"{side.origin} holds several stacks; choose with --stack from {', '.join(side.stacks)}")
    [(name, directory)] = side.stacks.items()
    if (op := OPS.get(kernel, kernel)) in KERNEL_TYPES:
        if size is None or ranks is None or inputs or outputs or attr:
            raise InputError(f"{op} takes --bytes and --ranks, and no tensors or attributes")
        answer = Database(directory).collective(op, _bytes(size), ranks, tier=tier, dtype=dtype)
    elif not inputs or (size, ranks, tier, dtype) != (None,) * 4:
        raise InputError(
            f"{kernel} takes inputs such as 'bf16[16,1024]; bf16[512,1024]'; "
            f"--bytes, --ranks, --tier and --dtype are for {', '.join(KERNEL_TYPES)}"
        )
    else:
        answer = Database(directory).kernel(kernel, inputs, outputs=outputs, attrs=dict(map(_attribute, attr or ())))
    if exact and answer.kind != "exact":
        raise NotMeasured(f"{kernel} has no row of that size; without --exact, it is interpolated")
    explained = _explained(opened, name, directory, KERNEL_TYPES.get(op, kernel), answer) if why else []
    if as_json:
        facts = {"ok": True, "stack": name, "spread": answer.spread, "run_ids": answer.run_ids}
        print_json(facts | asdict(answer) | ({"why": explained} if why else {}))
        return
    out.print(f"{answer.latency_us:,.3f} us, {answer.kind}, on {name}")
    for row in answer.rows:
        scalars = {key: value for key, value in row.attrs.items() if not isinstance(value, list)}
        spread = "unknown" if row.spread is None else f"{row.spread:.1%}"
        origin = f"spread {spread}, {row.source}, run {row.run_id or 'unknown'}"
        out.print(f"  {label(row.inputs, scalars)}: {row.latency_us:,.3f} us, {origin}")
    for each in explained:
        _print_why(each)


def _explained(store: "Store", stack: str, directory: Path, kernel: str, answer: "Answer") -> list[dict[str, Any]]:
    from opledger.core.stack import Stack
    from opledger.simulators.tensorcast.lookup.tables import Tables
    from opledger.tasks.comparing.why import explain

    return [explain(store, Stack.parse(stack), Tables(directory).lookup_of(kernel), row) for row in answer.rows]


def _print_why(row: dict[str, Any]) -> None:
    parts = ", ".join(f"{name} {part}" for name, part in (row["method_parts"] or {}).items() if part)
    counted = f", of {row['sample_count']:,} samples" if row["sample_count"] else ""
    lines = [
        f"run: {row['run_id']}, {row['measured_at']}, {', '.join(filter(None, (row['cluster'], row['place'])))}",
        f"method: {row['source']}, {row['method']}" + f" ({parts})" * bool(parts),
        f"time: median {row['median_us']:,.3f} us, mean {row['mean_us']:,.3f} us{counted}",
        f"checks passed: {', '.join(row['checks'])}" + f"; {row['reason']}" * bool(row["reason"]),
        *(f"{each['severity']} [{each['check']}] {each['message']}" for each in row["findings"]),
        *([f"retracted since this snapshot: {row['retracted']}"] if row["retracted"] is not None else []),
    ]
    for each in row["beat"][:_SHOWN_RIVALS]:
        time = "no time" if each["median_us"] is None else f"{each['median_us']:.6g} us"
        lines.append(f"beat {time} of run {each['run_id']}: {each['because']}")
    if more := len(row["beat"][_SHOWN_RIVALS:]):
        lines.append(f"and {more:,} more; --json lists them")
    out.print("\n  ".join([f"\n{row['case']}, case {row['case_id']}", *lines]))


def _bytes(text: str) -> int:
    from pydantic import ByteSize, TypeAdapter

    # ByteSize reads only as far as it understands, and takes 64K for 64,000 where benchmarks take it for 65,536.
    if not re.fullmatch(r"\d{1,15}\s*b?|\d{1,15}(\.\d+)?\s*[kmgt]i?b", text.strip(), re.ASCII | re.IGNORECASE):
        raise InputError(f"--bytes {text}: write a size such as 4096, 64KiB or 2MiB")
    return int(TypeAdapter(ByteSize).validate_python(text))


def _attribute(text: str) -> tuple[str, Any]:
    name, equals, value = (part.strip() for part in text.partition("="))
    if not name or not equals:
        raise InputError(f"--attr {text}: write NAME=VALUE, such as avg_seq_len=512")
    try:
        return name, json.loads(value)
    except ValueError:
        return name, value
