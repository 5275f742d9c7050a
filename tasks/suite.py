"""Suites: YAML lists of what to measure. docs/suites.md describes the format."""

import itertools
import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from opledger.collectors.operators import Operator
from opledger.collectors.operators.catalogue import Catalogue
from opledger.core.case import Case
from opledger.core.collective import BYTE_GRID, KERNEL_TYPES
from opledger.core.errors import InputError, InvalidCase
from opledger.core.tensors import dtype_name, parse_specs
from opledger.documents.strict_yaml import Document, OneOrMore, Schema, suggest
from opledger.tasks.config import is_suite_path
from opledger.tasks.demand import Trace, read_trace, resized

MAX_CASES = 200_000
_BUILT_IN = Path(__file__).parent / "suites"


def _bytes(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"(\d+)\s*(?:([kmg])ib|b)?", value.strip().lower())
    if not match:
        raise ValueError(f"{value!r} is not a size; write it like 4096, 64KiB or 2MiB")
    return int(match[1]) * 1024 ** " kmg".index(match[2] or " ")


_Op = Annotated[
    Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all"], BeforeValidator(lambda op: str(op).lower())
]
_Dtype = Annotated[Literal["bf16", "fp16", "fp32", "int8"], BeforeValidator(lambda name: dtype_name(str(name)))]
_Value = str | int | float | bool


class Sweep(Schema):
    kernel: str
    inputs: Annotated[
        str, BeforeValidator(lambda slots: "; ".join(map(str, slots)) if isinstance(slots, list) else slots)
    ]
    outputs: str | None = None
    attrs: dict[str, _Value | list[int]] = {}
    sweep: dict[str, Annotated[OneOrMore[int | str], Field(min_length=1)]] = {}


class CollectiveSweep(Schema):
    """Without `ranks` or `tiers`: every one that the cluster can reach."""

    ops: OneOrMore[_Op] = list(KERNEL_TYPES)  # type: ignore[arg-type]
    dtypes: OneOrMore[_Dtype] = ["bf16"]
    bytes: OneOrMore[Annotated[PositiveInt, BeforeValidator(_bytes)]] = list(BYTE_GRID)
    ranks: OneOrMore[Annotated[int, Field(ge=2)]] | None = None
    tiers: OneOrMore[NonNegativeInt] | None = None


class TraceSweep(Schema):
    trace: str
    tokens: OneOrMore[PositiveInt] = []
    contexts: OneOrMore[NonNegativeInt] = []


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
        total = sum(math.prod(map(len, entry.sweep.values())) for entry in content.operators)
        if total > MAX_CASES:
            raise document.error(
                ["operators"], f"makes {total:,} cases, and the limit is {MAX_CASES:,}; split the suite"
            )
        return cls(document, content)

    def beside(self, name: str) -> Path:
        return self.document.path.absolute().parent / Path(name).expanduser()

    @property
    def plugins(self) -> list[str]:
        return [str(self.beside(name)) if name.endswith(".py") else name for name in self.content.plugins]

    def traces(self) -> Iterator[Trace]:
        for entry in self.content.traces:
            trace = read_trace(self.beside(entry.trace))
            for tokens, context in itertools.product(entry.tokens or [None], entry.contexts or [None]):
                yield resized(trace, tokens, context)

    def operator_cases(self, catalogue: Catalogue) -> Iterator[Case]:
        for index, entry in enumerate(self.content.operators):
            try:
                yield from _swept(entry, catalogue[kernel_named(entry.kernel, catalogue)])
            except InvalidCase as error:
                raise self.document.error(["operators", index], str(error)) from None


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
        variables = dict(zip(entry.sweep, values, strict=True))
        attrs = {
            name: variables.get(value, value) if isinstance(value, str) else value
            for name, value in entry.attrs.items()
        }
        outputs = parse_specs(entry.outputs, variables) if entry.outputs else ()
        yield operator.complete(Case.of(operator.kernel_type, parse_specs(entry.inputs, variables), outputs, attrs))
