"""Writes reference.md from the commands' help texts and the configuration's schema. `make reference` runs it."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo
from typer.main import get_command

from opledger.cli.main import GROUPS, app
from opledger.documents import durations, fractions
from opledger.documents.strict_yaml import Schema
from opledger.documents.workloads import WorkloadSettings
from opledger.tasks.config_schema import Config

PAGE = Path(__file__).with_name("reference.md")

# tests/test_reference.py holds these names against the source.
VARIABLES = {
    "OPLEDGER_TENSORCAST OPLEDGER_FRONTIER": "That simulator's checkout. It wins over `path`.",
    "OPLEDGER_TENSORCAST_PYTHON OPLEDGER_AICONFIGURATOR_PYTHON OPLEDGER_FRONTIER_PYTHON": (
        "That simulator's interpreter. It wins over `python`."
    ),
    "OPLEDGER_JOB_SECRET": "A random secret that the nodes of a `--join` share.",
    "OPLEDGER_LOCK_DIR": "A host's device locks, which its containers must share. Default: `/tmp/opledger-locks`.",
    "OPLEDGER_S3_SINGLE_PUBLISHER": "`1` accepts an S3 server without conditional writes. Let one machine publish.",
    "OPLEDGER_CONFIG": "The configuration's absolute path on a Prefect worker, if not the deployed one.",
    "OPLEDGER_DEPLOYED_CONFIG OPLEDGER_DEPLOYED_STORE": "Set by `deploy`, for the workers.",
}

_TEMPLATE = """\
# Reference

<!-- Written by `make reference`. -->

## Commands

The exit status is 0 if all is good, 1 if checks or cases failed, and 2 for wrong usage or unreadable input.
`opledger --version` prints the version.

{commands}

## Options

These belong to several commands. `SIZES` is a number, a list or a range, such as `1,2,4` or `512-32k`; `k` is 1,024.

{options}

## Settings

The keys of the file that `--config` names, with their defaults in parentheses. Paths are relative to the file. A time
is written like `90s`, `1h30m` or `7d`, and a fraction like `0.25` or `25%`.

{settings}

## Variables

{variables}
"""
_DECLARED = get_command(app).commands
_COMMANDS = {name: _DECLARED[name] for names in GROUPS.values() for name in names}
_TIMES = (durations.seconds, durations.age, durations.retention)


def render() -> str:
    users: dict[str, list[str]] = defaultdict(list)
    for name, command in _COMMANDS.items():
        for option in _parameters(command, "option"):
            users[_option(option)].append(name)
    shared = {line: names for line, names in users.items() if len(names) > 1}
    return _TEMPLATE.format(
        commands="\n".join(_commands(shared)).strip(),
        options="\n".join(_shared_options(shared)).strip(),
        settings="\n".join(_settings(Config)),
        variables="\n".join(f"- {_quoted(names.split())}: {meaning}" for names, meaning in VARIABLES.items()),
    )


def _quoted(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _parameters(command: Any, kind: str) -> list[Any]:
    return [each for each in command.params if each.param_type_name == kind and not each.hidden]


def _meaning(parameter: Any) -> str:
    return parameter.help + f" Default: `{parameter.default}`." * bool(parameter.default)


def _option(option: Any) -> str:
    usage = " ".join(filter(None, (", ".join(option.opts), option.metavar)))
    return f"- `{usage}`: {_meaning(option)}"


def _commands(shared: dict[str, list[str]]) -> Iterator[str]:
    for title, names in GROUPS.items():
        yield f"\n### {title}\n"
        for name in names:
            arguments, options = (_parameters(_COMMANDS[name], kind) for kind in ("argument", "option"))
            required = [f"{each.opts[0]} {each.metavar}" for each in options if each.required]
            usage = " ".join([name, *(each.metavar for each in arguments), *required])
            yield f"- **`{usage}`**: {' '.join(_COMMANDS[name].help.split())}"
            yield from (f"  - `{each.metavar.strip('[].')}`: {_meaning(each)}" for each in arguments if each.help)
            yield from (f"  {line}" for line in map(_option, options) if line not in shared)


def _shared_options(shared: dict[str, list[str]]) -> Iterator[str]:
    by_commands: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for line, names in shared.items():
        by_commands[tuple(names)].append(line)
    for names, lines in sorted(by_commands.items(), key=lambda item: -len(item[0])):
        others = [name for name in _COMMANDS if name not in names]
        yield f"\nAll but {_quoted(others)}:\n" if len(others) < len(names) else f"\n{_quoted(list(names))}:\n"
        yield from lines


def _settings(schema: type[Schema], indent: str = "", outer: tuple[type[Schema], ...] = ()) -> Iterator[str]:
    """A nested list of the schema's keys. `outer` are the schemas whose keys stand at a level further out."""
    like_options = []
    nested = {key: _schema_in(field) for key, field in schema.model_fields.items()}
    for key, field in schema.model_fields.items():
        if not field.description and schema is WorkloadSettings:
            like_options.append(key)
            continue
        assert field.description, f"{schema.__name__}.{key} needs a docstring"
        yield f"{indent}- `{key}`{_default(field)}: {_values(field)}{' '.join(field.description.split())}"
        if not (inner := nested[key]) or inner in outer:
            continue
        if issubclass(schema, inner) or inner in list(nested.values())[: list(nested).index(key)]:
            yield f"{indent}  - {_quoted(list(inner.model_fields))}: As above."
        else:
            yield from _settings(inner, f"{indent}  ", (*outer, *filter(None, nested.values())))
    if like_options:
        yield f"{indent}- {_quoted(like_options)}: As the [options](#options) of those names."


def _parts(annotation: Any) -> Iterator[Any]:
    """A type, and all that it is made of."""
    yield annotation
    for each in get_args(annotation):
        yield from _parts(each)


def _schema_in(field: FieldInfo) -> type[Schema] | None:
    classes = (each for each in _parts(field.annotation) if isinstance(each, type) and not get_origin(each))
    return next((each for each in classes if issubclass(each, Schema)), None)


def _readers(field: FieldInfo) -> list[Any]:
    """The functions that read the key's text, which tell its unit."""
    return [getattr(each, "func", None) for each in field.metadata]


def _values(field: FieldInfo) -> str:
    choices = [word for each in _parts(field.annotation) if get_origin(each) is Literal for word in get_args(each)]
    if len(choices) > 1 and not all(f"`{word}`" in field.description for word in choices):
        return f"{_quoted(choices[:-1])} or `{choices[-1]}`. "
    return "May be `off`. " * (fractions.limit in _readers(field))


def _default(field: FieldInfo) -> str:
    value, readers = field.default, _readers(field)
    if field.is_required():
        return " (required)"
    if _schema_in(field) or value in (None, [], {}):
        return ""
    if any(each in _TIMES for each in readers):
        size, unit = next(each for each in ((86400, "d"), (3600, "h"), (60, "m"), (1, "s")) if value % each[0] == 0)
        value = f"{value / size:g}{unit}"
    elif fractions.fraction in readers or fractions.limit in readers:
        value = f"{value * 100:g}%"
    elif isinstance(value, list):
        value = f"[{', '.join(value)}]"
    return f" (`{str(value).lower() if isinstance(value, bool) else value}`)"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
