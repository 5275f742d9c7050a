"""Check profiles: their schema, their parameters, and finding them by name."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from opledger.collectors.captures.batch import TEXT_COLUMNS
from opledger.core.errors import InputError
from opledger.documents.paths import user_path
from opledger.documents.strict_yaml import Document, Key, OneOrMore, Schema, suggest

BUILT_IN = Path(__file__).parent.parent / "profiles"

Words = Annotated[OneOrMore[str], Field(min_length=1)]


class Parameter(Schema):
    default: str | None = None
    choices: list[str] = Field(default_factory=list)


class Rule(Schema):
    # The rule applies only if each of these parameters has one of the listed values.
    when: dict[str, Words] = Field(default_factory=dict)


class Pattern(Rule):
    """Some row or event must satisfy every entry of `match`. A list gives alternatives."""

    match: Annotated[dict[str, Words], Field(min_length=1)]
    exact: bool = False

    def regex(self, column: str) -> str:
        """The regular expression for one column of `match`, in the syntax that Python and Arrow share."""
        texts = (re.sub(r"[][\\.^$|?*+(){}]", r"\\\g<0>", text) for text in self.match[column])
        if self.exact:
            return f"^({'|'.join(texts)})$"
        return "(?i)" + "|".join(text.replace(r"\*", ".*") for text in texts)

    def __str__(self) -> str:
        verb = "is" if self.exact else "matches"
        return " and ".join(f"{column} {verb} {' or '.join(texts)}" for column, texts in self.match.items())


class Kernels(Schema):
    require: list[Literal["types", "shapes", "counters", "collectives"]] = Field(default_factory=list)
    rows: list[Pattern] = Field(default_factory=list)


class Table(Rule):
    required: bool = True
    columns: list[str] = Field(default_factory=list)
    exact_columns: bool = False
    rows: list[Pattern] = Field(default_factory=list)
    non_negative: list[str] = Field(default_factory=list)


class DatabaseTable(Rule):
    columns: list[str] = Field(default_factory=list)


class Values(Rule):
    table: str
    column: str
    equals: Words | None
    allow_extra: bool = False
    where: dict[str, str] = Field(default_factory=dict)


class DatabaseRules(Schema):
    required: bool = True
    exact_columns: bool = False
    tables: dict[str, DatabaseTable] = Field(default_factory=dict)
    values: list[Values] = Field(default_factory=list)


class Timeline(Schema):
    required: bool = True
    events: list[Pattern] = Field(default_factory=list)


class Logs(Schema):
    required: bool = True
    forbidden: Words = Field(default_factory=lambda: ["[ERROR]"])


class Profile(Schema):
    description: str = ""
    extends: str | None = None
    parameters: dict[str, Parameter] = Field(default_factory=dict)
    captures: PositiveInt | None = None
    ranks: PositiveInt | None = None
    kernels: Kernels = Kernels()
    tables: dict[str, Table] = Field(default_factory=dict)
    database: DatabaseRules = DatabaseRules(required=False)
    timeline: Timeline = Timeline(required=False)
    logs: Logs = Logs(required=False)


class _Heading(Schema, extra="ignore"):
    extends: str | None = None
    parameters: dict[str, Parameter] = Field(default_factory=dict)


def built_in_names() -> list[str]:
    return sorted(path.stem for path in BUILT_IN.glob("*.yaml"))


def load_profiles(expect: str, given: Mapping[str, str]) -> list[Profile]:
    """The profile and those that it extends, with parameters filled in and without the rules that do not apply."""
    documents = [Document.read(_locate(expect, Path()), as_text=True)]
    while parent := documents[-1].validate(_Heading).extends:
        path = _locate(parent, documents[-1].path.parent)
        if any(path.samefile(document.path) for document in documents):
            raise documents[-1].error(["extends"], f"{parent} leads back to this profile")
        documents.append(Document.read(path, as_text=True))
    declared: dict[str, Parameter] = {}
    for document in reversed(documents):
        for name, parameter in document.validate(_Heading).parameters.items():
            declared[name] = declared.get(name, parameter).model_copy(update=parameter.model_dump(exclude_unset=True))
    values = _values(expect, declared, given)
    profiles = []
    for document in documents:
        filled = replace(document, data=_substitute(document, document.data, (), values))
        profiles.append(_applicable(filled, filled.validate(Profile), (), declared, values))
        for index, pattern in enumerate(profiles[-1].kernels.rows):
            for column in set(pattern.match) - set(TEXT_COLUMNS):
                key = ("kernels", "rows", index, "match", column)
                raise document.error(key, f"unknown column; {suggest(column, TEXT_COLUMNS)}")
    return profiles


def _locate(name: str, folder: Path) -> Path:
    if name in built_in_names():
        return BUILT_IN / f"{name}.yaml"
    path = folder / user_path(name)
    if not path.exists():
        raise InputError(f"profile {name} is neither a file nor built in; {suggest(name, built_in_names())}")
    return path


def _values(expect: str, declared: Mapping[str, Parameter], given: Mapping[str, str]) -> dict[str, str | None]:
    for name in given:
        if name not in declared:
            remedy = suggest(name, declared) if declared else "it takes none"
            raise InputError(f"profile {expect} has no parameter {name}; {remedy}")
    values = {name: given.get(name, parameter.default) for name, parameter in declared.items()}
    for name, value in values.items():
        if value is not None and (choices := {choice.lower(): choice for choice in declared[name].choices}):
            if value.lower() not in choices:
                raise InputError(f"parameter {name} cannot be {value}; choose from {', '.join(choices.values())}")
            values[name] = choices[value.lower()]
    return values


def _substitute(document: Document, node: Any, key: Key, values: Mapping[str, str | None]) -> Any:
    """Replaces each `${name}` in a document's values with that parameter's value.

    A parameter without a value gives None where `${name}` is the whole text, and is an error within longer text.
    """
    if isinstance(node, dict):
        return {name: _substitute(document, child, (*key, name), values) for name, child in node.items()}
    if isinstance(node, list):
        return [_substitute(document, child, (*key, index), values) for index, child in enumerate(node)]
    if not isinstance(node, str):
        return node
    for name in re.findall(r"\$\{(\w+)\}", node):
        if name not in values:
            raise document.error(key, f"{name} is not under `parameters`")
        if values[name] is None:
            if node == f"${{{name}}}":
                return None
            raise document.error(key, f"parameter {name} has no default; give --set {name}=VALUE")
    return re.sub(r"\$\{(\w+)\}", lambda match: str(values[match[1]]), node)


def _applicable(
    document: Document, node: Any, key: Key, declared: Mapping[str, Parameter], values: Mapping[str, str | None]
) -> Any:
    """Returns `node` without the rules, at any depth, whose `when` conditions do not hold."""

    def applies(rule: object, at: Key) -> bool:
        conditions = rule.when if isinstance(rule, Rule) else {}
        for name, wanted in conditions.items():
            # A misspelt condition would switch its rule off in silence.
            if name not in declared:
                raise document.error((*at, "when", name), f"{name} is not under `parameters`")
            for value in wanted:
                if declared[name].choices and value not in declared[name].choices:
                    raise document.error((*at, "when", name), f"not a choice; {suggest(value, declared[name].choices)}")
        return all(values[name] in wanted for name, wanted in conditions.items())

    def pruned(children: Any) -> dict[Any, Any]:
        kept = ((name, child) for name, child in children if applies(child, (*key, name)))
        return {name: _applicable(document, child, (*key, name), declared, values) for name, child in kept}

    if isinstance(node, Schema):
        return node.model_copy(update=pruned(node))
    if isinstance(node, dict):
        return pruned(node.items())
    return list(pruned(enumerate(node)).values()) if isinstance(node, list) else node
