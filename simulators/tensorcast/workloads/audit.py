"""The audit: putting steps' calls to TensorCast's real reader, and holding each answer against the measurements."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from opledger.collectors.operators.catalogue import Catalogue
from opledger.core.case import Case
from opledger.core.collective import OPS
from opledger.core.errors import InvalidCase
from opledger.core.finding import Finding, Severity
from opledger.core.tensors import DTYPES, TensorSpec
from opledger.simulators.common.driver import SimulatorFailed
from opledger.simulators.common.interface import Audit
from opledger.simulators.tensorcast.database.reader import DatabaseDirectory, without_descriptions
from opledger.simulators.tensorcast.database.rows import read_sheets, rows_of
from opledger.simulators.tensorcast.lookup.search import find_rows
from opledger.simulators.tensorcast.lookup.tables import Tables
from opledger.simulators.tensorcast.process.simulator import Simulator
from opledger.simulators.tensorcast.traces import Call, Trace, Unanswerable, cases_of
from opledger.simulators.tensorcast.traces.calls import Unreadable, Values
from opledger.simulators.tensorcast.workloads.expected import Expectations
from opledger.simulators.tensorcast.workloads.unreadable import check_between_sizes

SOURCES = ("measured", "interpolated", "guessed", "free")


def audit(
    simulator: Simulator,
    directory: Path,
    traces: Sequence[Trace],
    catalogue: Catalogue,
    ledger: Iterable[tuple[Case, float]] = (),
) -> Audit:
    """Audits a stack's directory. Answers are held against the `ledger`'s times, and where it has none, the tables'."""
    tables = Tables(directory)
    mapping, grid = tables.mapping, tables.grid
    shares: dict[str, float] = defaultdict(float)
    asked: dict[str, tuple[Call, Trace]] = {}
    for trace in traces:
        for call, share in zip(trace.calls, trace.shares(len(traces)), strict=True):
            text = json.dumps(_question(call))
            shares[text] += share
            asked.setdefault(text, (call, trace))
    answers = answers_to(simulator, tables, [call for call, _ in asked.values()])
    needs: dict[str, list[Case]] = {}
    unreadable: dict[str, str] = {}
    for text, (call, trace) in asked.items():
        try:
            needs[text] = cases_of(call, mapping, catalogue, tables.kind, grid)
            if mapping.get("answers_ranges"):
                check_between_sizes(call, trace, mapping)
        except Unreadable as error:
            unreadable[text] = str(error)
        except Unanswerable:
            continue
    cases = {case for own in needs.values() for case in own}
    kernels = {case.kernel_type for case in cases}
    times = [each for each in ledger if each[0].kernel_type in kernels]
    times += _times_in(tables, cases, catalogue, {case.kernel_type for case, _ in times})
    expectations = Expectations(times, catalogue)
    totals = dict.fromkeys(SOURCES, 0.0)
    faults: dict[tuple[str, Severity, str], list[tuple[float, str]]] = defaultdict(list)
    for (text, (call, step)), answer in zip(asked.items(), answers, strict=True):
        totals[answer["source"] if answer["source"] in SOURCES else "guessed"] += shares[text]
        if fault := _judged(answer, needs.get(text), expectations, unreadable.get(text)):
            check, severity, message = fault
            what = needs[text][0] if needs.get(text) else "; ".join(map(str, call.inputs[:4]))
            faults[check, severity, call.op].append((shares[text], f"{what}, in {step.name}: {message}"))
    return Audit("TensorCast", len(traces), totals, list(_findings(faults)))


def answers_to(simulator: Simulator, tables: Tables, calls: Sequence[Call]) -> list[dict[str, Any]]:
    """The real reader's answer to each call: its `source`, its time in `us`, and in `detail` the reason for a miss."""
    where = {"database": str(tables.directory.resolve()), "device": tables.mapping.get("device"), "grid": tables.grid}
    try:
        return list(*simulator.run({"task": "ask", **where, "calls": list(map(_question, calls))}))
    except SimulatorFailed as error:
        raise SimulatorFailed(f"TensorCast cannot read {tables.directory}: {error}") from None


def _judged(
    answer: Mapping[str, Any], cases: Sequence[Case] | None, expectations: Expectations, unreadable: str | None
) -> tuple[str, Severity, str] | None:
    source, us = answer["source"], answer["us"]
    if source == "crash":
        return "reader-crash", "error", f"the simulator raises {answer['detail']}"
    # A call that is unreadable between sizes must still be answered at a size that was measured.
    if source == "roofline" and unreadable and not any(expectations.has(case) for case in cases or ()):
        return "unreadable", "info", unreadable
    if source == "roofline":
        return "guessed", "warning", f"the simulator falls back to its roofline ({answer['detail'][:100]})"
    if source == "free" or cases == []:
        return None
    if cases is None:
        return "unchecked", "warning", f"the simulator answers {us:.4g} us, and opledger does not know its kernel"
    expected = [expectations.of(case) for case in cases]
    known = [each for each in expected if each]
    if source == "measured" and not all(each and each.measured for each in expected):
        return "wrong-row", "error", f"the simulator answers {us:.4g} us as measured, but no row has that size"
    if len(known) < len(cases):
        return "unchecked", "warning", f"the simulator interpolates {us:.4g} us from rows of other shapes"
    low, high = sum(each.low_us for each in known), sum(each.high_us for each in known)
    if not low <= us <= high:
        return "wrong-row", "error", f"the simulator answers {us:.4g} us, and the measurements {low:.4g} to {high:.4g}"
    return None


def _findings(faults: Mapping[tuple[str, Severity, str], list[tuple[float, str]]]) -> Iterator[Finding]:
    """One finding for each operator and fault, with the call that weighs the most as its example."""
    weights = Counter({key: sum(share for share, _ in calls) for key, calls in faults.items()})
    for (check, severity, op), share in weights.most_common():
        calls = faults[check, severity, op]
        count = f"{len(calls)} distinct call{'s' * (len(calls) > 1)}"
        yield Finding(check, severity, f"{count}, {share:.1%} of the step, such as {max(calls)[1]}", op)


def _times_in(
    tables: Tables, cases: set[Case], catalogue: Catalogue, in_ledger: set[str]
) -> Iterator[tuple[Case, float]]:
    """The database's rows of the cases' kernels, as completed cases, less the microbenchmarks of those `in_ledger`."""
    kernels = {case.kernel_type for case in cases}
    for kernel, sheet in read_sheets(DatabaseDirectory.open(tables.directory), []).items():
        for row in rows_of(sheet, tables.grid) if kernel in kernels else ():
            known = kernel in in_ledger and sheet.cells["Source"][row.position] == "microbench"
            if known or row.fault or math.isnan(us := float(sheet.latency[row.position])):
                continue
            plain = Case.of(kernel, row.case.inputs, row.case.outputs, without_descriptions(row.case.attrs))
            with suppress(InvalidCase):
                yield (row.case if kernel in OPS else catalogue[kernel].complete(plain)), us
    # Another writer spells a case its own way, or files it under an alternate kernel, so it is known by its key.
    for case, match in find_rows(tables, cases).items():
        if match.table.rows["source"][match.blend[0][0]] != "microbench":
            yield case, match.latency_us


def _question(call: Call) -> dict[str, Any]:
    """A call as the driver takes it. A fused expert layer names its group of ranks last."""
    group = call.args[-1] if call.name.startswith("dispatch_ffn_combine") else None
    sizes = {"tp": call.tensor_parallel, "ep": len(group) if isinstance(group, tuple) else 1}
    values = {"args": call.args, "kwargs": call.kwargs, "output": call.output}
    return {"op": call.op, **sizes, **{name: _encoded(value) for name, value in values.items()}}


def _encoded(value: Any) -> Any:
    if isinstance(value, TensorSpec):
        # The simulator's models run in float16, which a trace's reader has turned into the bf16 that is measured.
        known = DTYPES.get("fp16" if value.dtype == "bf16" else value.dtype)
        return {"shape": value.shape, "dtype": known.torch_name if known else value.dtype}
    if isinstance(value, Values):
        return {"values": _encoded(value.shown)}
    if isinstance(value, Mapping):
        return {"items": {name: _encoded(item) for name, item in value.items()}}
    if isinstance(value, tuple):
        return list(map(_encoded, value))
    return value if isinstance(value, bool | int | float | str) else None


def askable(trace: Trace, name: str | None = None) -> Trace | None:
    """The trace under that name, or None if it lacks the whole calls, as query demands and elided lengths do."""
    elided = any(isinstance(arg, Values) and arg.elided for call in trace.calls for arg in call.args)
    return replace(trace, name=name or trace.name) if trace.order and not elided else None
