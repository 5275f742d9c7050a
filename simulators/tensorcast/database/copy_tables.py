"""A stack's operator tables as they are published: the measured rows, and their re-spelled copies."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from opledger.core.case import CASE_COLUMNS, Case
from opledger.core.finding import Finding
from opledger.core.tensors import to_cells
from opledger.simulators.tensorcast.database.kernel_tables import AVERAGE, CELL_COLUMNS, attribute_column, kernel_tables
from opledger.simulators.tensorcast.mapping.generate import kernels_of
from opledger.simulators.tensorcast.mapping.respelled import (
    COPY,
    DECLARATION,
    MEASURED,
    MEASURED_AS,
    MEDIAN,
    TOTAL,
    WITHHELD,
)
from opledger.simulators.tensorcast.matching.keys import asked_spelling, readable
from opledger.simulators.tensorcast.respelling import attention
from opledger.simulators.tensorcast.respelling.operators import Spelled, Spelling, confused
from opledger.simulators.tensorcast.respelling.plan import COPIED_SHAPES, Respelling, copied_kernels, respelling_of
from opledger.storage.columns import with_columns

_SAME_TOKENS = "the simulator asks for MLA by its tokens alone; give each number of predicted tokens a store of its own"
_NO_BATCH = "they would shadow the measured range, and cannot join it without a known batch of equal requests"


def respelling_for(mapping: Mapping[str, Any], rows: pa.Table) -> Respelling:
    """What to re-spell of a stack's publishable rows."""
    rows = rows.select([*CASE_COLUMNS, "source"])
    cases = {}
    for kernel in copied_kernels(mapping) & set(pc.unique(rows["kernel_type"]).to_pylist()):
        own = _copyable(rows.filter(pc.equal(rows["kernel_type"], kernel)), kernel)
        cases[kernel] = list(map(Case.from_json, own.filter(readable(own["input_shapes"])).to_pylist()))
    return respelling_of(mapping, cases, foreign_kernels(mapping, rows))


def foreign_kernels(mapping: Mapping[str, Any], rows: pa.Table) -> set[str]:
    """The kernels with rows that opledger did not measure, in this store or in one whose database was imported."""
    ours = ["microbench", "database"] if mapping.get("adopted_from") == "opledger" else ["microbench"]
    theirs = pc.invert(pc.is_in(rows["source"], pa.array(ours)))
    return set(pc.unique(rows["kernel_type"].filter(theirs)).to_pylist())


def _copyable(rows: pa.Table, kernel: str) -> pa.Table:
    return rows.filter(pc.match_substring_regex(rows["input_shapes"], COPIED_SHAPES[kernel]))


def published_tables(
    rows: pa.Table, respelling: Respelling, findings: list[Finding]
) -> Iterator[tuple[str, pa.Table, int]]:
    """The name of each table of a stack's operators, the table, and how many of its rows are measurements.

    It completes the mapping with what `verify` needs: the total of each table's copies, and what was withheld.
    """
    mapping, own = respelling.mapping, list[Finding]()
    for name, table, measured in _tables(rows, respelling, own):
        if name in mapping.get(DECLARATION, ()):
            mapping[DECLARATION][name][TOTAL] = round(_total_us(table), 3)
        yield name, table, measured
    findings += own
    # Another writer's rivals are that database's fault, which `verify` finds there.
    faults = {"shadowed"} | ({"attention-padding"} if attention.KERNEL not in foreign_kernels(mapping, rows) else set())
    if withheld := [f"{each.place}: {each.message}" for each in own if each.check in faults]:
        mapping[WITHHELD] = withheld


def _total_us(table: pa.Table) -> float:
    copies = table.filter(table[COPY].is_valid()) if COPY in table.column_names else table.slice(0, 0)
    columns = ((copies, AVERAGE), (copies, MEDIAN), (table, MEASURED))
    return sum(pc.sum(part[name]).as_py() or 0.0 for part, name in columns if name in part.column_names)


def _tables(rows: pa.Table, respelling: Respelling, findings: list[Finding]) -> Iterator[tuple[str, pa.Table, int]]:
    counts: Counter[str] = Counter()
    times: dict[str, list[tuple[Case, float]]] = {}
    in_place = {spelling.table: spelling for spelling in respelling.spellings if spelling.in_place}
    sources = {kernel for spelling in respelling.spellings for kernel in spelling.sources}
    sources |= {attention.KERNEL} if respelling.families else set()
    for kernel, selected, table in kernel_tables(rows, respelling.mapping, findings):
        # Our own rows of a kernel that is only an alternate were measured for another operator.
        theirs = selected.filter(pc.not_equal(selected["source"], "microbench"))
        counts[kernel] = len(_copyable(selected, kernel) if kernel in COPIED_SHAPES else theirs)
        if kernel in sources:
            times[kernel] = _times_of(_copyable(selected, kernel))
        if kernel == attention.KERNEL and respelling.families:
            table = _with_attention_copies(table, times[kernel], respelling, findings)
        if kernel in in_place:
            copies = _copy_table(in_place[kernel], dict(times[kernel]), findings)
            table = _with_copies(table, times[kernel], ["experts" in case.attrs for case, _ in times[kernel]], copies)
        yield kernel, table, len(selected)
    for spelling in (spelling for spelling in respelling.spellings if not spelling.in_place):
        own = dict(timed for kernel in spelling.sources for timed in times.get(kernel, ()))
        yield spelling.table, _copy_table(spelling, own, findings), 0
    findings += _cut_off(respelling, counts, times)


def _cut_off(
    respelling: Respelling, counts: Mapping[str, int], times: Mapping[str, list[tuple[Case, float]]]
) -> Iterator[Finding]:
    """Warns of the rows that an operator asked for before it was sent to copies, and that have none."""
    cases = {kernel: [case for case, _ in own] for kernel, own in times.items()}
    copied = {each.case for spelling in respelling.spellings for each in spelling.spelled(cases)}
    left = Counter(counts) - Counter(case.kernel_type for case in copied)
    entries = respelling.mapping["operator_mappings"]
    ops = (op for each in respelling.spellings if not (each.alternate or each.shapes) for op in each.ops)
    lost = {kernel: op for op in ops for kernel in kernels_of(entries.get(op, {}).get(MEASURED_AS, {})) if left[kernel]}
    for kernel, op in lost.items():
        message = f"{left[kernel]} rows no longer answer {op}, which is sent to copies that they cannot join"
        yield Finding("unanswered", "warning", message, f"{kernel}.csv")


def _times_of(rows: pa.Table) -> list[tuple[Case, float]]:
    """Each selected row's case, with the time that the simulator takes from it."""
    times = pc.round(pc.coalesce(rows["average"], rows["mean_us"]), 6).to_pylist()
    return list(zip(map(Case.from_json, rows.select(list(CASE_COLUMNS)).to_pylist()), times, strict=True))


def _copy_table(spelling: Spelling, times: Mapping[Case, float], findings: list[Finding]) -> pa.Table:
    """A spelling's table, from the times of the published rows of its kernels."""
    spelled = spelling.spelled(
        {kernel: [case for case in times if case.kernel_type == kernel] for kernel in spelling.sources}
    )
    unclear = confused(spelled)
    if unclear and not spelling.pooled:
        message = (
            f"{len(unclear)} measurements, such as {unclear[0].case}, are left to the simulator's estimate, because "
            "it cannot tell them from another model's; give those models a store each"
        )
        findings.append(Finding("shadowed", "warning", message, f"{spelling.table}.csv"))
        mixed_up = {each.seen for each in unclear}
        spelled = [each for each in spelled if each.seen not in mixed_up]
    column = AVERAGE if spelling.exact else MEDIAN
    # Of rows that are spelled alike, the first kernel's and then the largest comes first, and it alone is copied.
    distinct = {(*each.inputs, *each.outputs): each for each in reversed(spelled)}
    # A smaller row answers the sizes that it pads to, so each must follow those that it would shadow.
    ordered = sorted(distinct.values(), key=_size, reverse=True)
    alike = Counter(map(_curve, ordered))
    records = [
        _cells(each) | {column: times[each.case], COPY: each.case.kernel_type}
        for each in ordered
        # The interpolator gives no answer from a single row, even at that row's own size.
        for _ in range(2 if column == MEDIAN and (spelling.pooled or alike[_curve(each)] == 1) else 1)
    ]
    texts = [(heading, pa.string()) for heading in CELL_COLUMNS]
    durations = [(heading, pa.float64()) for heading in dict.fromkeys([AVERAGE, column])]
    return pa.Table.from_pylist(records, pa.schema([*texts, *durations, (COPY, pa.string())]))


def _size(spelled: Spelled) -> tuple[int, ...]:
    return tuple(spec.numel for spec in (*spelled.outputs[:1], *spelled.inputs))


def _curve(spelled: Spelled) -> tuple[Any, ...]:
    """What copies share between which the interpolator moves. It drops a leading 1, which can change their axes."""
    shape = spelled.inputs[0].shape
    return spelled.work, spelled.inputs[0].dtype, shape[-1], len(shape) - (shape[0] == 1)


def _cells(spelled: Spelled) -> dict[str, Any]:
    cells = (*to_cells(spelled.inputs), *to_cells(spelled.outputs))
    return {
        heading: asked_spelling(cell) if cell and name.endswith("dtypes") else cell
        for (heading, name), cell in zip(CELL_COLUMNS.items(), cells, strict=True)
    }


def _with_attention_copies(
    table: pa.Table, times: list[tuple[Case, float]], respelling: Respelling, findings: list[Finding]
) -> pa.Table:
    """The attention table with its re-spelled families hidden from the exact look-up, and their copies appended.

    `times` has an item for each of the table's rows.
    """
    copied: dict[attention.Point, float] = {}
    hidden, lost = [], []
    points = [attention.point_of(case) for case, _ in times]
    mixed_up = attention.indistinct(filter(None, points))
    for (case, us), point, source in zip(times, points, table["Source"].to_pylist(), strict=True):
        hide = attention.family_of(case) in respelling.families and (point is not None or respelling.answers_ranges)
        hidden.append(hide)
        if hide and point and point not in mixed_up:
            copied.setdefault(point, us)
        elif hide:
            lost.append(("shadowed" if source == "microbench" else "unanswered", bool(point), case))
    for (check, has_point), count in Counter(each[:2] for each in lost).items():
        example = next(case for *kind, case in lost if kind == [check, has_point])
        why = _SAME_TOKENS if has_point else _NO_BATCH
        message = f"{count} rows, such as {example}, do not answer: {why}"
        findings.append(Finding(check, "warning", message, f"{attention.KERNEL}.csv"))
    return _with_copies(table, times, hidden, pa.Table.from_pylist(list(_attention_records(copied))))


def _with_copies(table: pa.Table, times: list[tuple[Case, float]], hidden: list[bool], copies: pa.Table) -> pa.Table:
    """The table with the `hidden` rows' times in a column that the simulator does not read, followed by the copies."""
    mask = pa.array(hidden)
    if MEDIAN in table.column_names:
        # Rows that are kept as written bring this column as text.
        table = with_columns(table, **{MEDIAN: table[MEDIAN].cast(pa.float64())})
    durations = (name for name in table.column_names if name.endswith("Duration(us)"))
    blanked = {name: pc.if_else(mask, None, table[name]) for name in durations}
    measured = pc.if_else(mask, pa.array([us for _, us in times]), None)
    return pa.concat_tables([with_columns(table, **blanked, **{MEASURED: measured}), copies], promote_options="default")


def _attention_records(times: Mapping[attention.Point, float]) -> Iterator[dict[str, Any]]:
    for copy in attention.copies_of(times):
        family = copy.family
        attrs = {
            "avg_seq_len": copy.length,
            "batch_size": copy.batch,
            "input_layout": "TND" if family.sparse_mode else "BNSD_NBSD",
            "num_key_value_heads": family.kv_heads,
            "sparse_mode": family.sparse_mode,
        }
        yield {
            "Input Shapes": f"{copy.tokens},{family.heads},{copy.dim}",
            "Input Data Types": family.dtype,
            **{attribute_column(name): None if value is None else str(value) for name, value in attrs.items()},
            MEDIAN: round(copy.us, 6),
            COPY: attention.KERNEL,
        }
