"""A stack's operator tables as they are published: the measured rows, and their re-spelled copies."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from opledger.core.case import CASE_COLUMNS, Case
from opledger.core.finding import Finding
from opledger.core.tensors import to_cells
from opledger.simulators.tensorcast.database.kernel_tables import AVERAGE, CELL_COLUMNS, attribute_column, kernel_tables
from opledger.simulators.tensorcast.mapping.respelled import COPY, MEASURED, MEDIAN
from opledger.simulators.tensorcast.matching.keys import asked_spelling, readable
from opledger.simulators.tensorcast.respelling import attention
from opledger.simulators.tensorcast.respelling.operators import Spelled, Spelling, confused
from opledger.simulators.tensorcast.respelling.plan import KERNELS, Respelling, respelling_of
from opledger.storage.columns import with_columns


def respelling_for(mapping: Mapping[str, Any], rows: pa.Table) -> Respelling:
    """What to re-spell of a stack's publishable rows."""
    rows = rows.select([*CASE_COLUMNS, "source"]).filter(pc.is_in(rows["kernel_type"], pa.array(sorted(KERNELS))))
    ours = ("microbench", "database") if mapping.get("adopted_from") == "opledger" else ("microbench",)
    cases, foreign = defaultdict(list), set()
    for row in rows.filter(readable(rows["input_shapes"])).to_pylist():
        cases[row["kernel_type"]].append(Case.from_json(row))
        if row["source"] not in ours:
            foreign.add(row["kernel_type"])
    return respelling_of(mapping, cases, foreign)


def published_tables(
    rows: pa.Table, respelling: Respelling, findings: list[Finding]
) -> Iterator[tuple[str, pa.Table, int]]:
    """The name of each table of a stack's operators, the table, and how many of its rows are measurements."""
    times: dict[str, list[tuple[Case, float]]] = {}
    in_place = {spelling.table: spelling for spelling in respelling.spellings if spelling.in_place}
    for kernel, selected, table in kernel_tables(rows, respelling.mapping, findings):
        if kernel in KERNELS:
            times[kernel] = _times_of(selected)
        if kernel == attention.KERNEL and respelling.families:
            table = _with_attention_copies(table, times[kernel], respelling, findings)
        if kernel in in_place:
            copies = _copy_table(in_place[kernel], dict(times[kernel]), findings)
            table = _with_copies(table, times[kernel], ["experts" in case.attrs for case, _ in times[kernel]], copies)
        yield kernel, table, len(selected)
    for spelling in (spelling for spelling in respelling.spellings if not spelling.in_place):
        own = dict(timed for kernel in spelling.sources for timed in times.get(kernel, ()))
        yield spelling.table, _copy_table(spelling, own, findings), 0


def _times_of(rows: pa.Table) -> list[tuple[Case, float]]:
    """Each selected row's case, with the time that the simulator takes from it."""
    times = pc.round(pc.coalesce(rows["average"], rows["mean_us"]), 6).to_pylist()
    return list(zip(map(Case.from_json, rows.select(list(CASE_COLUMNS)).to_pylist()), times, strict=True))


def _copy_table(spelling: Spelling, times: Mapping[Case, float], findings: list[Finding]) -> pa.Table:
    """A spelling's table, from the times of the published rows of its kernels."""
    spelled = list(spelling.spell(list(times)))
    unclear = confused(spelled)
    if unclear and not spelling.pooled:
        message = (
            f"{len(unclear)} measurements, such as {unclear[0].case}, are left to the simulator's estimate, because "
            "it cannot tell them from another model's; give those models a store each"
        )
        findings.append(Finding("shadowed", "warning", message, f"{spelling.table}.csv"))
        mixed_up = {each.seen for each in unclear}
        spelled = [each for each in spelled if each.seen not in mixed_up]
    column = AVERAGE if spelling.exact and not unclear else MEDIAN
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
    return spelled.work, spelled.inputs[0].dtype, spelled.inputs[0].shape[-1]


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
    for case, us in times:
        point = attention.point_of(case)
        hide = attention.family_of(case) in respelling.families and (point is not None or respelling.answers_ranges)
        hidden.append(hide)
        if hide and point:
            copied.setdefault(point, us)
        elif hide:
            lost.append(case)
    if lost:
        message = (
            f"{len(lost)} rows, such as {lost[0]}, no longer answer: they would shadow the measured range, and cannot "
            "join it without a known batch of equal requests"
        )
        findings.append(Finding("attention-padding", "warning", message, f"{attention.KERNEL}.csv"))
    return _with_copies(table, times, hidden, pa.Table.from_pylist(list(_attention_records(copied))))


def _with_copies(table: pa.Table, times: list[tuple[Case, float]], hidden: list[bool], copies: pa.Table) -> pa.Table:
    """The table with the `hidden` rows' times in a column that the simulator does not read, followed by the copies."""
    mask = pa.array(hidden)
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
