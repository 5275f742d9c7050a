"""Finding the rows of one table that answer a question: the row itself, or the two on either side of it."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from opledger.core.collective import is_collective
from opledger.core.errors import InputError, OpledgerError
from opledger.simulators.tensorcast.database.collective_tables import SPLIT_COLUMNS
from opledger.simulators.tensorcast.database.reader import Sheet
from opledger.simulators.tensorcast.lookup.rows import canonical, label, measured_rows, outline
from opledger.simulators.tensorcast.mapping.readers import Reading
from opledger.simulators.tensorcast.matching.keys import Lookup
from opledger.storage.columns import Integers

# Attributes that are sizes, along which an answer may be interpolated. Any other attribute must be equal.
SIZE_ATTRS = ("avg_seq_len", "message_bytes")
# A question that leaves one of these out has no answer, even if the table holds only one value of it.
_NEEDED_ATTRS = (*SIZE_ATTRS, "num_devices", "ep_size")
# Attributes that may change along with the interpolated size, provided that they equal it in each row.
# In a decode, for example, `batch_size` is the number of tokens.
_FOLLOWING_ATTRS = (*SIZE_ATTRS, "batch_size", "num_tokens")

Attrs = Mapping[str, Any]
# Positions of rows, each with its weight in the answer.
Blend = Sequence[tuple[int, float]]


class NotMeasured(OpledgerError, LookupError):
    """The database has neither the row nor rows on both sides of it."""


@dataclass(frozen=True)
class _Family:
    """Rows whose inputs have the same dtypes and numbers of axes, so that one may interpolate among them.

    `sizes[axis, member]` holds the sizes of every input's axes, followed by the size attributes.
    """

    positions: Integers
    sizes: Integers


@dataclass(frozen=True)
class _Line:
    """The rows that differ from a question in one size alone, in ascending order of that size.

    The size may occur on several `axes`, as T does in `bf16[T,64]; bf16[T,64]`. `asked` is its value in the question.
    """

    axes: list[int]
    asked: int
    sizes: Integers
    positions: Integers


class Table:
    """One kernel's rows, searched by their measured key. A row's position is its place in `rows`, not in the file."""

    def __init__(self, sheet: Sheet, lookup: Lookup, reading: Reading) -> None:
        rows, self.reading = measured_rows(sheet, other_columns=bool(reading.unknown)), reading
        self.kernel, self.rows, self.lookup, self._sheet = sheet.path.stem, rows, lookup, sheet
        self.inputs: list[str] = rows["inputs"].tolist()
        self.outputs: list[str] = rows["outputs"].tolist()
        parsed = {text: json.loads(text) for text in rows["attrs"].unique()}
        self.attrs: list[Attrs] = [parsed[text] for text in rows["attrs"].tolist()]
        self.attr_names = {name for attrs in parsed.values() for name in attrs}
        self.needed = [name for name in _NEEDED_ATTRS if name in self.attr_names]
        self.size_attrs = [name for name in SIZE_ATTRS if name in self.attr_names]
        # The simulator ignores the inputs after these, so a question may leave them out.
        self.compared = None if lookup.mode == "elementwise" or reading.unknown else lookup.compared
        self.latency_us: list[float] = rows["latency_us"].tolist()
        # Built on first use, once for each number of inputs that a question names.
        self._indexes: dict[int, dict[tuple[Any, ...], list[int]]] = {}
        self._families: dict[int, dict[str, _Family]] = {}

    def written_cells(self) -> pa.Table:
        """Each row's shapes, dtypes, formats and attributes as the file has them, which is what the simulator sees."""
        return self._sheet.kernel_rows().take(self.rows["sheet_position"].to_numpy())

    def label(self, position: int) -> str:
        attrs = self.attrs[position]
        shown = attrs if is_collective(self.kernel) else {name: attrs[name] for name in self.needed if name in attrs}
        slots = self.inputs[position].split(";")
        return label(";".join(slots[: 3 if self.lookup.mode == "attention" else 8]), shown)

    def find(self, inputs: str, outputs: str, attrs: Attrs) -> Blend:
        """The exact row, or else the two to interpolate between.

        Raises NotMeasured if there is neither, and InputError for a question that is malformed or fits several rows.
        """
        outputs = outputs and canonical(outputs)
        exact = self._exact(inputs.replace(" ", ""), outputs, attrs)
        if not exact:
            inputs = canonical(inputs)
            if absent := [name for name in self.needed if not is_count(attrs.get(name))]:
                raise InputError(f"{self.kernel} needs the attribute {absent[0]}, as a whole number")
            exact = self._exact(inputs, outputs, attrs)
        return ((self._only(exact), 1.0),) if exact else self._between(inputs, outputs, attrs)

    def leading(self, count: int) -> list[str]:
        """Each row's first `count` inputs, or all of them if `count` leaves out one that the simulator compares."""
        if self.compared is None or count < self.compared:
            return self.inputs
        return [";".join(inputs.split(";")[:count]) for inputs in self.inputs]

    def _exact(self, inputs: str, outputs: str, attrs: Attrs) -> list[int]:
        count = inputs.count(";") + 1
        if count not in self._indexes:
            index = defaultdict(list)
            needed = ([str(attrs.get(name)) for attrs in self.attrs] for name in self.needed)
            for position, key in enumerate(zip(self.leading(count), *needed, strict=True)):
                index[key].append(position)
            self._indexes[count] = index
        key = (inputs, *[str(attrs.get(name)) for name in self.needed]) if self.needed else (inputs,)
        found = self._indexes[count].get(key, [])
        if attrs or outputs:
            found = [
                at
                for at in found
                if attrs.items() <= self.attrs[at].items()
                and outputs in ("", self.outputs[at])
                and not _unasked_splits(attrs, self.attrs[at])
            ]
        # A row with exactly these inputs goes before rows that only start with them.
        return [at for at in found if self.inputs[at] == inputs] or found if len(found) > 1 else found

    def _only(self, positions: Sequence[int]) -> int:
        if len(positions) > 1:
            described = [{"inputs": self.inputs[at], "outputs": self.outputs[at], **self.attrs[at]} for at in positions]
            first, second = described[:2]
            name = next(name for name in first | second if first.get(name) != second.get(name))
            raise InputError(
                f"{len(positions)} rows of {self.kernel} fit; "
                f"say which by giving {name}, such as {first.get(name)} or {second.get(name)}"
            )
        return positions[0]

    def _between(self, inputs: str, outputs: str, attrs: Attrs) -> Blend:
        """Interpolates linearly along one size. If several would do, it takes the one whose two rows are closest."""
        template, sizes = outline(inputs)
        count = inputs.count(";") + 1
        if count not in self._families:
            self._families[count] = self._families_of(count)
        family = self._families[count].get(template)
        question = f"{self.kernel} {label(inputs, attrs)}{f' giving {outputs}' if outputs else ''} was not measured"
        if self.reading.unknown:
            raise NotMeasured(
                f"{question}, and opledger does not interpolate without a model of {self.reading.unknown}"
            )
        if family is None:
            forms = [label(form.replace("{}", "*"), {}) for form in self._families[count]]
            has = " or ".join(forms[:3]) + "..." * (len(forms) > 3)
            raise NotMeasured(
                f"{question}; the table has {has or 'no rows that can be used; `opledger verify` says why'}"
            )
        if unknown := sorted(set(attrs) - self.attr_names):
            raise NotMeasured(f"{question}; the table has no attribute {unknown[0]}")
        asked = [*sizes, *(attrs[name] for name in self.size_attrs)]
        reasons = []
        blends = []
        for line in _lines(family, np.array(asked, np.int64), len(sizes)):
            split = int(np.searchsorted(line.sizes, line.asked))
            below, above = (
                self._nearest(line, side, outputs, attrs)
                for side in (range(split - 1, -1, -1), range(split, len(line.sizes)))
            )
            if below and above:
                (low, lows), (high, highs) = below, above
                lower, upper = self._only(lows), self._only(highs)
                if self._in_line(lower, upper, low, high, outputs):
                    weight = (line.asked - low) / (high - low)
                    blends.append((high / max(low, 1), line.axes, ((lower, 1 - weight), (upper, weight))))
                else:
                    reasons.append(f"the rows at {low} and {high} differ in more than one size, so no line joins them")
            elif nearest := below or above:
                end = "largest" if below else "smallest"
                reasons.append(
                    f"{line.asked} is outside the measured range, whose {end} size is {nearest[0]} "
                    f"({self.label(nearest[1][0])}), and opledger does not extrapolate"
                )
        if blends:
            return min(blends)[2]
        nothing = f"no row differs from it in one size alone; one row is {self.label(int(family.positions[0]))}"
        raise NotMeasured(f"{question}: {reasons[0] if reasons else nothing}")

    def _families_of(self, count: int) -> dict[str, _Family]:
        members: dict[str, list[list[int]]] = defaultdict(list)
        for position, (inputs, attrs) in enumerate(zip(self.leading(count), self.attrs, strict=True)):
            template, sizes = outline(inputs)
            named = [attrs.get(name, -1) for name in self.size_attrs]
            if all(map(is_count, named)):
                members[template].append([position, *sizes, *named])
        arrays = {template: np.array(rows, np.int64).T.copy() for template, rows in members.items()}
        return {template: _Family(array[0], array[1:]) for template, array in arrays.items()}

    def _nearest(self, line: _Line, steps: range, outputs: str, attrs: Attrs) -> tuple[int, list[int]] | None:
        """Walks along the line by `steps` to the first size with rows that fit the asked outputs and attributes.

        Returns that size and those rows.
        """
        form = outline(outputs)[0]
        for size, alike in itertools.groupby(steps, lambda step: int(line.sizes[step])):
            positions = [
                at
                for at in (int(line.positions[step]) for step in alike)
                if _same_kind(attrs, self.attrs[at], line.asked, size) and form in ("", outline(self.outputs[at])[0])
            ]
            if positions:
                return size, positions
        return None

    def _in_line(self, lower: int, upper: int, low: int, high: int, outputs: str) -> bool:
        """Whether the work grows linearly from one row to the other: no tensor of theirs may grow on two axes."""
        tensors = [f"{self.inputs[at]};{self.outputs[at]}".split(";") for at in (lower, upper)]
        for small, large in itertools.zip_longest(*tensors, fillvalue="?"):
            (form, sizes), (other_form, other_sizes) = outline(small), outline(large)
            if form != other_form or sum(a != b for a, b in zip(sizes, other_sizes, strict=True)) > 1:
                return False
        ends = (outline(text)[1] for text in (self.outputs[lower], outputs, self.outputs[upper]))
        if not all(min(a, b) <= size <= max(a, b) for a, size, b in zip(*ends, strict=False)):
            return False
        # Attributes that are lists hold one length for each request. They change with the size, so are not compared.
        scalars = {name: value for name, value in self.attrs[lower].items() if not isinstance(value, list)}
        return _same_kind(scalars, self.attrs[upper], low, high)


def is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _unasked_splits(wanted: Attrs, row: Attrs) -> bool:
    """An all-to-all whose ranks get unequal shares answers only a question that names them."""
    return SPLIT_COLUMNS[0] in row and wanted.keys().isdisjoint(SPLIT_COLUMNS)


def _same_kind(wanted: Attrs, row: Attrs, wanted_size: int, row_size: int) -> bool:
    """Whether a row has the wanted attributes, apart from those that change along with the interpolated size."""
    return not _unasked_splits(wanted, row) and all(
        row.get(name) == value or (name in _FOLLOWING_ATTRS and (value, row.get(name)) == (wanted_size, row_size))
        for name, value in wanted.items()
    )


def _lines(family: _Family, asked: Integers, tensor_axes: int) -> Iterator[_Line]:
    """Every line of the family's rows that passes through the asked sizes. Sizes after `tensor_axes` are attributes."""
    differs = family.sizes != asked[:, None]
    changes = differs.sum(axis=0, dtype=np.int16)
    for size in dict.fromkeys(asked.tolist()):
        same_size = np.flatnonzero(asked == size)
        rows = np.flatnonzero((differs[same_size].sum(axis=0, dtype=np.int16) == changes) & (changes > 0))
        while len(rows):
            axes = np.flatnonzero(differs[:, rows[0]])
            alike = (differs[:, rows] == differs[:, rows[:1]]).all(axis=0)
            members, rows = rows[alike], rows[~alike]
            sizes = family.sizes[:, members][axes]
            members = members[(sizes == sizes[0]).all(axis=0)]
            # An attribute must vary alone: if tokens and context grow together, attention grows with their product.
            if len(members) and (len(axes) == 1 or axes[-1] < tensor_axes):
                members = members[np.argsort(family.sizes[axes[0], members], kind="stable")]
                yield _Line(axes.tolist(), size, family.sizes[axes[0], members], family.positions[members])
