"""Suites: YAML lists of what to measure. docs/suites.md describes the format."""

import itertools
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from opledger.collectors.operators import Operator
from opledger.collectors.operators.catalogue import Catalogue
from opledger.core.case import Case
from opledger.core.collective import BYTE_GRID, KERNEL_TYPES
from opledger.core.errors import InputError, InvalidCase
from opledger.core.tensors import dtype_name, parse_specs
from opledger.core.topology import MAX_RANKS
from opledger.documents.paths import user_path
from opledger.documents.strict_yaml import Document, OneOrMore, Schema, suggest
from opledger.simulators.registry import DATABASE
from opledger.tasks.config import is_suite_path
from opledger.tasks.planning.sweeps import Family, candidate_positions, sizes_of

# The most cases of operators, and of collectives, in one suite, counting the candidates of refined sweeps.
MAX_CASES = 200_000
# The most traces that one suite's sweeps may make.
_MOST_TRACES = 2000
# The largest size along a refined variable.
_LARGEST_SIZE = 2**36
_LARGEST_MESSAGE = 2**40
# The most sizes that a refined variable may list.
_MOST_LISTED = 100
# The most curves in one refined sweep. The refiner compares every curve with every other.
_MOST_CURVES = 2000
# Message sizes that refining adds are multiples of this many bytes, unless the suite gives `multiple_of`.
_BYTE_MULTIPLE = 512
_BUILT_IN = Path(__file__).parent / "suites"


def _no_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"YAML takes this word for {str(value).lower()}; write a number, or put the word in quotes")
    return value


def _bytes(value: Any) -> Any:
    if not isinstance(value, str):
        return _no_boolean(value)
    match = re.fullmatch(r"(\d+)\s*(?:([kmg])ib|b)?", value.strip().lower())
    if not match:
        raise ValueError(f"{value!r} is not a size; write it like 4096, 64KiB or 2MiB")
    return int(match[1]) * 1024 ** " kmg".index(match[2] or " ")


_Op = Annotated[
    Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all"], BeforeValidator(lambda op: str(op).lower())
]
_Dtype = Annotated[Literal["bf16", "fp16", "fp32", "int8"], BeforeValidator(lambda name: dtype_name(str(name)))]
_Value = str | int | float | bool


class Refine(Schema):
    """Lets the run add sizes between those listed for `along`, where a straight line would be wrong."""

    along: str
    multiple_of: PositiveInt | None = None
    effort: Annotated[float, Field(gt=0, le=100)] = 1.0


_Refine = Annotated[Refine, BeforeValidator(lambda value: {"along": value} if isinstance(value, str) else value)]


class Sweep(Schema):
    kernel: str
    inputs: Annotated[
        str, BeforeValidator(lambda slots: "; ".join(map(str, slots)) if isinstance(slots, list) else slots)
    ]
    outputs: str | None = None
    attrs: dict[str, _Value | list[int]] = {}
    sweep: dict[str, Annotated[OneOrMore[Annotated[int | str, BeforeValidator(_no_boolean)]], Field(min_length=1)]] = {}
    refine: _Refine | None = None

    def positions(self) -> list[int]:
        """The candidates along the refined variable."""
        assert self.refine
        along = self.refine.along
        if along not in self.sweep:
            raise InvalidCase(f"`sweep` has no {along}; {suggest(along, self.sweep) if self.sweep else 'add it'}")
        return _positions(along, self.sweep[along], self.refine.multiple_of or 1)


class CollectiveSweep(Schema):
    """A sweep of collectives. Without `ranks` or `tiers`, it covers every group size or tier that the cluster has."""

    ops: OneOrMore[_Op] = list(KERNEL_TYPES)  # type: ignore[arg-type]
    dtypes: OneOrMore[_Dtype] = ["bf16"]
    bytes: OneOrMore[Annotated[PositiveInt, Field(le=_LARGEST_MESSAGE), BeforeValidator(_bytes)]] = list(BYTE_GRID)
    ranks: OneOrMore[Annotated[int, Field(ge=2, le=MAX_RANKS)]] | None = None
    tiers: OneOrMore[NonNegativeInt] | None = None
    refine: _Refine | None = None

    @property
    def listed_bytes(self) -> list[int]:
        """The sizes that are always measured. Refining keeps only the default grid's ends, to leave itself a budget."""
        return [self.bytes[0], self.bytes[-1]] if self.refine and "bytes" not in self.model_fields_set else self.bytes

    def count(self, groups: int) -> int:
        """How many cases and candidates it makes, for so many combinations of a group's size and tier."""
        return groups * len(self.ops) * len(self.dtypes) * len(self.positions() if self.refine else self.bytes)

    def positions(self) -> list[int]:
        assert self.refine
        if self.refine.along != "bytes":
            raise InvalidCase(f"collectives are refined along `bytes`, not {self.refine.along}")
        return _positions("bytes", self.listed_bytes, self.refine.multiple_of or _BYTE_MULTIPLE)


def _positions(name: str, listed: Sequence[int | str], multiple: int) -> list[int]:
    sizes = {size for size in listed if isinstance(size, int) and 0 < size <= _LARGEST_SIZE}
    if len(sizes) < max(2, len(set(listed))):
        raise InvalidCase(f"{name} must list two or more sizes from 1 to {_LARGEST_SIZE:,}, the ends of its range")
    if len(sizes) > _MOST_LISTED:
        raise InvalidCase(f"{name} lists {len(sizes)} sizes, and the limit for refining is {_MOST_LISTED}")
    return candidate_positions(sizes, multiple)


class TraceSweep(Schema):
    trace: str
    tokens: OneOrMore[Annotated[PositiveInt, Field(le=2**24), BeforeValidator(_no_boolean)]] = []
    contexts: OneOrMore[Annotated[NonNegativeInt, Field(le=2**24), BeforeValidator(_no_boolean)]] = []


class _SuiteFile(Schema):
    description: str = ""
    plugins: OneOrMore[str] = []
    operators: list[Sweep] = []
    collectives: list[CollectiveSweep] = []
    traces: list[TraceSweep] = []
    databases: OneOrMore[str] = []


@dataclass(frozen=True)
class Suite:
    document: Document
    content: _SuiteFile

    @classmethod
    def load(cls, name: str) -> "Suite":
        """`name` is a built-in suite, a YAML file, or a database directory whose rows are to be measured again."""
        built_in = {path.stem: path for path in _BUILT_IN.glob("*.yaml")}
        path = built_in.get(name.lower(), Path(name))
        if not is_suite_path(name) and not path.exists():
            raise InputError(f"there is no suite {name}; {suggest(name, built_in)} A file's name ends in .yaml")
        database = path.parent if path.name == "op_mapping.yaml" else path
        if database.is_dir():
            return cls(Document(database, {}, None), _SuiteFile(databases=[str(database.absolute())]))
        document = Document.read(path)
        content = document.validate(_SuiteFile)
        if not (content.operators or content.collectives or content.traces or content.databases):
            raise document.error([], "lists nothing to measure; add `operators` or `collectives`")
        counts = _candidate_counts(document, "operators", content.operators)
        _candidate_counts(document, "collectives", content.collectives)
        total = 0
        for index, entry in enumerate(content.operators):
            along = entry.refine and entry.refine.along
            curves = math.prod(len(values) for name, values in entry.sweep.items() if name != along)
            if along and curves > _MOST_CURVES:
                message = f"has {curves:,} curves, and the limit is {_MOST_CURVES:,}; split the sweep"
                raise document.error(["operators", index, "refine"], message)
            total += curves * counts.get(index, 1)
        suite = cls(document, content)
        suite.require_at_most("operators", total)
        groups = ((each, len(each.ranks or [2]) * len(each.tiers or [0])) for each in content.collectives)
        suite.require_at_most("collectives", sum(each.count(least) for each, least in groups))
        traces = sum(len(each.tokens or [0]) * len(each.contexts or [0]) for each in content.traces)
        suite.require_at_most("traces", traces, _MOST_TRACES, "traces")
        return suite

    def require_at_most(self, key: str, count: int, limit: int = MAX_CASES, what: str = "cases") -> None:
        if count > limit:
            raise self.document.error([key], f"makes {count:,} {what}, and the limit is {limit:,}; split the suite")

    def beside(self, name: str) -> Path:
        return self.document.path.absolute().parent / user_path(name)

    @property
    def plugins(self) -> list[str]:
        """Files and packages beside the suite as paths, and installed modules by name."""
        plugins = []
        for name in self.content.plugins:
            path = self.beside(name) if name.endswith(".py") else self.beside(name) / "__init__.py"
            plugins.append(str(path.resolve()) if name.endswith(".py") or path.is_file() else name)
        return plugins

    def traces(self, catalogue: Catalogue | None = None) -> Iterator[Any]:
        for entry in self.content.traces:
            trace = DATABASE.read_trace(self.beside(entry.trace))
            sizes: list[Sequence[int | None]] = [entry.tokens, entry.contexts]
            for tokens, context in itertools.product(*(each or [None] for each in sizes)):
                yield DATABASE.resized(trace, tokens, context, catalogue)

    def operator_cases(self, catalogue: Catalogue) -> Iterator[Case]:
        for index, entry in enumerate(self.content.operators):
            try:
                yield from _swept(entry, catalogue[kernel_named(entry.kernel, catalogue)])
            except InvalidCase as error:
                raise self.document.error(["operators", index], str(error)) from None

    def operator_families(self, catalogue: Catalogue) -> Iterator[tuple[Family, list[Case]]]:
        for entry in self.content.operators:
            if entry.refine:
                others = {name: values for name, values in entry.sweep.items() if name != entry.refine.along}
                curves = [dict(zip(others, values, strict=True)) for values in itertools.product(*others.values())]
                operator = catalogue[kernel_named(entry.kernel, catalogue)]
                yield family_of(entry, curves, partial(_case, entry, operator))


def family_of(
    entry: Sweep | CollectiveSweep, curves: Sequence[Mapping[str, Any]], case_at: Callable[[dict[str, Any]], Case]
) -> tuple[Family, list[Case]]:
    """A refined sweep and its candidates. Each curve is the values of the sweep's other variables."""
    assert entry.refine
    positions, cases = entry.positions(), dict[tuple[int, int], Case]()
    for (row, curve), position in itertools.product(enumerate(curves), positions):
        # A size between the listed ones need not suit the kernel, for instance by not being whole tiles.
        with suppress(InvalidCase):
            cases[row, position] = case_at({**curve, entry.refine.along: position})
    ids = [[cases[row, at].id if (row, at) in cases else None for at in positions] for row in range(len(curves))]
    sizes = sizes_of([list(curve.values()) for curve in curves])
    return Family(positions, sizes, ids, entry.refine.effort), list(cases.values())


def _candidate_counts(document: Document, key: str, entries: Sequence[Sweep | CollectiveSweep]) -> dict[int, int]:
    """Validates each `refine`, and counts the candidates on one of its curves."""
    counts: dict[int, int] = {}
    for index, entry in enumerate(entries):
        try:
            counts |= {index: len(entry.positions())} if entry.refine else {}
        except InvalidCase as error:
            raise document.error([key, index, "refine"], str(error)) from None
    return counts


def kernel_named(name: str, known: Collection[str]) -> str:
    kernel = name if name in known else next((each for each in known if each.lower() == name.lower()), None)
    if kernel is None:
        raise InvalidCase(f"there is no kernel {name}; {suggest(name, known)}")
    return kernel


def _swept(entry: Sweep, operator: Operator) -> Iterator[Case]:
    words = set(re.findall(r"\w+", f"{entry.inputs} {entry.outputs} {list(entry.attrs.values())}"))
    if unused := entry.sweep.keys() - words:
        raise InvalidCase(f"`sweep` has {min(unused)}, which no input or attribute uses; use it or remove it")
    for values in itertools.product(*entry.sweep.values()):
        yield _case(entry, operator, dict(zip(entry.sweep, values, strict=True)))


def _case(entry: Sweep, operator: Operator, variables: Mapping[str, Any]) -> Case:
    attrs = {
        name: variables.get(value, value) if isinstance(value, str) else value for name, value in entry.attrs.items()
    }
    outputs = parse_specs(entry.outputs, variables) if entry.outputs else ()
    return operator.complete(Case.of(operator.kernel_type, parse_specs(entry.inputs, variables), outputs, attrs))
