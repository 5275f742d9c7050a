"""A capture's kernels grouped by type, shapes, dtypes and formats, in about 40 bytes of memory a row."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from opledger.collectors.captures.batch import COLLECTIVE_CORES, TENSOR_COLUMNS, Batch, Text
from opledger.collectors.captures.collectives import Transfer
from opledger.collectors.captures.counters import Floats
from opledger.collectors.captures.kernels import map_kernels
from opledger.collectors.captures.layout import Capture
from opledger.core.gate import waits
from opledger.core.statistics import Statistics

Indices = NDArray[np.intp]
TransferOf = Callable[[str], Transfer]

_COLLECTIVE_TYPE = re.compile(r"hcom_[A-Za-z0-9]+_")


class Key(NamedTuple):
    """What the kernel rows of one group have in common."""

    kernel_type: str
    # Empty unless the kernel has no type.
    name: str
    # The cells of TENSOR_COLUMNS.
    tensors: tuple[str, ...]
    # Whether a collective's own row already holds the time of these rows.
    duplicate: bool
    # Rows that took no time are kept apart, so that they cannot pull a median down.
    instant: bool
    # None unless the kernel is a collective.
    transfer: Transfer | None
    # Whether the rows' durations are missing or impossible. They count as instant too.
    untimed: bool


@dataclass(frozen=True)
class Group:
    key: Key
    core_type: str
    op_state: str
    statistics: Statistics
    # The mean of each counter over the rows that have it.
    counters: Mapping[str, float]
    # Each call's time, in the order of the file. It is kept only for kernels that wait on other ranks.
    calls_us: Floats | None = field(compare=False)

    @property
    def total_us(self) -> float:
        return self.statistics.sample_count * self.statistics.mean_us


@dataclass
class Summary:
    """A capture's kernel groups and devices. `blanked` counts each counter's impossible values."""

    groups: list[Group] = field(default_factory=list)
    devices: set[int] = field(default_factory=set)
    # The earliest and latest start of the rows that are not duplicates. It is empty if the capture has no timestamps.
    span_ns: tuple[int, ...] = ()
    blanked: Counter[str] = field(default_factory=Counter)


def summarise(capture: Capture, transfer_of: TransferOf = lambda name: Transfer(), strict: bool = True) -> Summary:
    return _merge(map_kernels(capture, partial(_reduce, transfer_of=transfer_of), strict))


def summarise_batches(batches: Iterable[Batch]) -> Summary:
    return _merge(_reduce(batch, lambda name: Transfer()) for batch in batches)


@dataclass(frozen=True)
class _Reduced:
    """One batch after grouping, ready to be merged with the others.

    `codes` and `duration_us` have an entry for each row, and a code is an index into `keys`. `cores`, `states` and the
    arrays in `counters` have an entry for each key.
    """

    keys: list[Key]
    cores: list[str]
    states: list[str]
    codes: Indices
    duration_us: Floats
    # For each counter, an array of two rows: the sum of its values for each key, and the number of those values.
    counters: dict[str, Floats]
    summary: Summary


def _reduce(batch: Batch, transfer_of: TransferOf) -> _Reduced:
    text, instant = batch.text, batch.duration_us == 0
    collective = text["core_type"].matches(f"^({'|'.join(COLLECTIVE_CORES)})$")
    collective |= text["kernel_type"].matches("^hcom_") | text["name"].matches("^hcom_")
    untyped = text["kernel_type"].matches("^$")
    labels, label_codes = _labels(text["name"], untyped, collective, batch.duplicate, transfer_of)
    keyed = [text[name] for name in ("kernel_type", *TENSOR_COLUMNS)]
    marks = (label_codes, batch.duplicate, instant, batch.untimed)
    codes, examples = _factorise([*(column.codes for column in keyed), *marks])

    types, *tensors = (column.take(examples).to_pylist() for column in keyed)
    keys = [
        Key(kernel_type or labels[label][0], labels[label][1], cells, duplicate, zero, labels[label][2], untimed)
        for kernel_type, cells, label, duplicate, zero, untimed in zip(
            types,
            zip(*tensors, strict=True),
            *(values[examples].tolist() for values in marks),
            strict=True,
        )
    ]
    cores, states = (text[name].take(examples).to_pylist() for name in ("core_type", "op_state"))
    starts = batch.integers["start_ns"][(batch.integers["start_ns"] >= 0) & ~batch.duplicate]
    summary = Summary(
        devices=set(pc.unique(batch.integers["device_id"]).to_pylist()) - {-1},
        span_ns=(int(starts.min()), int(starts.max())) if len(starts) else (),
        blanked=Counter(batch.blanked),
    )
    counters = dict(_counter_sums(batch, codes, len(keys)))
    return _Reduced(keys, cores, states, codes, batch.duration_us, counters, summary)


def _labels(
    names: Text,
    untyped: NDArray[np.bool_],
    collective: NDArray[np.bool_],
    duplicate: NDArray[np.bool_],
    transfer_of: TransferOf,
) -> tuple[list[tuple[str, str, Transfer | None]], Indices]:
    """Derives from each row's name the parts of its key that no other column gives.

    Returns the distinct (type, name, transfer) labels, and each row's index into them. Only collectives and kernels
    without a type need a label, so most rows get the empty one.
    """
    labels: dict[tuple[str, str, Transfer | None], int] = {("", "", None): 0}
    codes = np.zeros(len(untyped), np.intp)
    for rows, is_collective in ((untyped & (~collective | duplicate), False), (collective & ~duplicate, True)):
        used, inverse = np.unique(names.codes[rows], return_inverse=True)
        found = []
        for name in names.values.take(used).to_pylist():
            # At profiler level 0 a collective has no type, but its name begins with one.
            typed = _COLLECTIVE_TYPE.match(name) if is_collective else None
            label = (typed[0] if typed else "", "" if typed else name, transfer_of(name) if is_collective else None)
            found.append(labels.setdefault(label, len(labels)))
        codes[rows] = np.array(found, np.intp)[inverse]
    return list(labels), codes


def _factorise(columns: list[NDArray[np.generic]]) -> tuple[Indices, Indices]:
    """Numbers the distinct combinations of the columns' values. Returns each row's code, and each code's first row."""
    packed = np.column_stack(columns).astype(np.int32, copy=False)
    rows, width = packed.shape
    encoded = pc.dictionary_encode(pa.Array.from_buffers(pa.binary(4 * width), rows, [None, pa.py_buffer(packed)]))
    codes = encoded.indices.to_numpy().astype(np.intp)
    first = np.full(len(encoded.dictionary), rows)
    np.minimum.at(first, codes, np.arange(rows))
    return codes, first


def _counter_sums(batch: Batch, codes: Indices, groups: int) -> Iterator[tuple[str, Floats]]:
    rows = np.bincount(codes, minlength=groups)
    for name, values in batch.counters.items():
        absent = np.flatnonzero(np.isnan(values))
        if len(absent):
            values = values.copy()
            values[absent] = 0
        yield name, np.stack([np.bincount(codes, values, groups), rows - np.bincount(codes[absent], minlength=groups)])


def _merge(parts: Iterable[_Reduced]) -> Summary:
    summary = Summary()
    numbers: dict[Key, int] = {}
    examples: list[tuple[str, str]] = []
    sums: dict[str, Floats] = {}
    codes, durations = [], []
    for part in parts:
        local = np.array([numbers.setdefault(key, len(numbers)) for key in part.keys], np.int32)
        for index in np.flatnonzero(local >= len(examples)):
            if local[index] == len(examples):
                examples.append((part.cores[index], part.states[index]))
        for name, values in part.counters.items():
            held = sums.get(name, np.zeros((2, 0)))
            sums[name] = np.pad(held, ((0, 0), (0, len(numbers)))) if held.shape[1] < len(numbers) else held
            # Two spellings in one batch, such as N/A and an empty cell, may share a key.
            for total, addition in zip(sums[name], values, strict=True):
                np.add.at(total, local, addition)
        codes.append(local[part.codes])
        durations.append(part.duration_us)
        span = (*summary.span_ns, *part.summary.span_ns)
        summary.span_ns = (min(span), max(span)) if span else ()
        summary.devices |= part.summary.devices
        summary.blanked += part.summary.blanked
    if numbers:
        waiting = [waits(key.kernel_type) and not key.duplicate for key in numbers]
        statistics, calls = _statistics(np.concatenate(codes), np.concatenate(durations), waiting)
        figures = zip(statistics, _means(sums, len(numbers)), calls, strict=True)
        for key, (core_type, op_state), own in zip(numbers, examples, figures, strict=True):
            summary.groups.append(Group(key, core_type, op_state, *own))
    return summary


def _means(sums: Mapping[str, Floats], groups: int) -> Iterator[dict[str, float]]:
    means = np.full((groups, len(sums)), -1.0)
    for column, held in zip(means.T, sums.values(), strict=True):
        totals, counts = held[:, :groups]
        np.divide(totals, counts, out=column[: len(totals)], where=counts > 0)
    for row in means.round(6):
        yield {name: mean for name, mean in zip(sums, row.tolist(), strict=True) if mean >= 0}


def _statistics(
    codes: NDArray[np.int32], duration_us: Floats, keep_calls: list[bool]
) -> tuple[list[Statistics], list[Floats | None]]:
    """`Statistics.of` for every group at once, and the calls of the groups that are to keep them."""
    counts = np.bincount(codes)
    starts = np.cumsum(counts) - counts
    # Sorting the code and the row number as one integer is several times quicker than an argsort.
    order = codes.astype(np.int64) << 32
    order |= np.arange(len(codes))
    order.sort()
    order &= 2**32 - 1
    ordered = duration_us[order]
    del order
    calls = []
    for start, count, keep in zip(starts.tolist(), counts.tolist(), keep_calls, strict=True):
        calls.append(ordered[start : start + count].copy() if keep else None)
        ordered[start : start + count].sort()

    def quantile(fraction: float | Floats) -> Floats:
        position = fraction * (counts - 1)
        below, above = (ordered[starts + rounded(position).astype(np.intp)] for rounded in (np.floor, np.ceil))
        return np.asarray(below + (above - below) * (position - np.floor(position)))

    median, mean = quantile(0.5), np.add.reduceat(ordered, starts) / counts
    deviations = np.repeat(mean, counts)
    deviations -= ordered
    std = np.sqrt(np.add.reduceat(np.square(deviations, out=deviations), starts) / counts)
    reach = np.minimum(0.5, 0.98 / np.sqrt(counts))
    scale = np.where(median > 0, median, 1)
    spread = (quantile(0.75) - quantile(0.25)) / scale
    uncertainty = (quantile(0.5 + reach) - quantile(0.5 - reach)) / 2 / scale
    columns = (counts, median, mean, std, ordered[starts], spread, uncertainty)
    return [Statistics(*row) for row in zip(*(column.tolist() for column in columns), strict=True)], calls
