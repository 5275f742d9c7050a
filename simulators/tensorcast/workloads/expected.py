"""What the measurements say that a case takes, to hold the simulator's answer against."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from operator import eq

from opledger.collectors.operators.catalogue import Catalogue
from opledger.core.case import Case
from opledger.core.collective import is_collective
from opledger.core.tensors import TensorSpec
from opledger.simulators.common.reference import blend
from opledger.simulators.tensorcast.traces.calls import without_batch
from opledger.simulators.tensorcast.workloads.curves import ELEMENTWISE, place_of

# Rows whose work is this close to a case's do the same work, such as a norm of (4, 8, 128) and one of (32, 128).
_SAME_WORK = 1.05
# How far an interpolated time may lie outside those of the neighbours. The simulator pools the curves of some kernels,
# and noise can then put its neighbours a little outside ours.
_BETWEEN = 1.25
# The tables round their times.
_ROUNDING = 1.01
# The attributes that put attention of one shape on different curves.
_ATTENTION_FORM = ("num_key_value_heads", "kv_cache_mode", "cmp_ratio", "head_dim")

_Work = tuple[float, float]


@dataclass(frozen=True)
class Expected:
    """The least and the most time that a true answer can have. `measured` says whether a row does this very work."""

    low_us: float
    high_us: float
    measured: bool


@dataclass(frozen=True)
class _Row:
    case: Case
    us: float
    work: _Work
    curve: Hashable
    sizes: tuple[float, ...]

    @property
    def batch_and_size(self) -> tuple[float, float]:
        return math.prod(self.sizes[:-1]), self.sizes[-1]


class Expectations:
    """The times of completed cases, by which others are judged. Nothing here follows the simulator's matching rules."""

    def __init__(self, times: Iterable[tuple[Case, float]], catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self._rows: dict[Hashable, list[_Row]] = defaultdict(list)
        for case, us in times:
            self._rows[_table(case)].append(self._row(case, us))

    def _row(self, case: Case, us: float = math.nan) -> _Row:
        attrs = case.attrs
        if is_collective(case.kernel_type):
            return _Row(case, us, (0, attrs["message_bytes"]), _table(case), (attrs["message_bytes"],))
        operator = self._catalogue[case.kernel_type]
        work = (operator.flops(case), operator.bytes_moved(case))
        if "avg_seq_len" in attrs and "batch_size" in attrs:
            query, batch, length = case.inputs[0], attrs["batch_size"], attrs["avg_seq_len"]
            new = query.shape[0] / batch
            form = (*map(attrs.get, _ATTENTION_FORM), "prefill" if new == length else new)
            return _Row(case, us, work, (query.shape[1:], *form), (batch, length))
        if case.kernel_type in ELEMENTWISE:
            # The simulator matches the output, and interpolates among the rows whose inputs broadcast alike.
            output = case.outputs[0]
            return _Row(case, us, (0, output.nbytes), _broadcasting(case.inputs, output), (output.nbytes,))
        place = place_of(case, self._catalogue)
        return _Row(case, us, work, place.curve if place else case, (place.size if place else 0,))

    def has(self, case: Case) -> bool:
        """Whether this very case was measured."""
        return any(row.case == case for row in self._rows.get(_table(case), ()))

    def blend(self, case: Case) -> dict[Case, float]:
        """The measured cases whose weighted times give this one's."""
        if self.has(case):
            return {case: 1.0}
        asked, rows = self._row(case), self._rows.get(_table(case), [])
        return blend(*asked.batch_and_size, {row.batch_and_size: row.case for row in rows if row.curve == asked.curve})

    def of(self, case: Case) -> Expected | None:
        """None if no row does the case's work, and its curve has none on both sides of it."""
        asked, rows = self._row(case), self._rows.get(_table(case), [])
        alike = [row.us for row in rows if _within(row.work, asked.work, asked.work)]
        if case.kernel_type in ELEMENTWISE:
            # It interpolates along the size of all tensors, and takes the median of the rows that are equal in that.
            elements, forms = _elements(case), _forms(case)
            alike += (row.us for row in rows if _elements(row.case) == elements and _forms(row.case) & forms)
        on_curve = [row for row in rows if row.curve == asked.curve]
        below = [row.work for row in on_curve if all(a <= b for a, b in zip(row.sizes, asked.sizes, strict=True))]
        above = [row.work for row in on_curve if all(a >= b for a, b in zip(row.sizes, asked.sizes, strict=True))]
        if len(asked.sizes) > 1:
            # Attention's time does not follow from its work alone, so only a row of its batch and length is alike.
            alike = [row.us for row in on_curve if row.sizes == asked.sizes]
        if any(row.case == case for row in on_curve):
            return Expected(min(alike) / _ROUNDING, max(alike) * _ROUNDING, True)
        near = alike + [row.us for row in rows if below and above and _within(row.work, max(below), min(above))]
        return Expected(min(near) / _BETWEEN, max(near) * _BETWEEN, bool(alike)) if near else None


def _table(case: Case) -> Hashable:
    """The rows among which a case's neighbours are. A collective's dtype does not matter, and its group does."""
    if is_collective(case.kernel_type):
        return case.kernel_type, case.attrs["num_devices"], case.attrs["topology_tier"]
    return case.kernel_type, case.inputs[0].nbytes // max(case.inputs[0].numel, 1)


def _broadcasting(inputs: Iterable[TensorSpec], output: TensorSpec) -> Hashable:
    return output.dtype, *(tuple(map(eq, spec.shape[::-1], output.shape[::-1])) for spec in inputs if spec.shape)


def _forms(case: Case) -> set[Hashable]:
    """An elementwise case's ways of broadcasting. The simulator may take one token for a batch, and drop that axis."""
    output = case.outputs[0]
    return {_broadcasting(case.inputs, output), _broadcasting(map(without_batch, case.inputs), without_batch(output))}


def _elements(case: Case) -> int:
    return sum(spec.numel for spec in (*case.inputs, *case.outputs) if spec.shape)


def _within(work: _Work, low: _Work, high: _Work) -> bool:
    return all(least / _SAME_WORK <= own <= most * _SAME_WORK for own, least, most in zip(work, low, high, strict=True))
