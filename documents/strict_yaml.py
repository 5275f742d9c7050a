"""YAML in which duplicate and unknown keys are errors, and every error names its file, key and line."""

import difflib
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from opledger.core.errors import InputError
from opledger.documents.paths import unreadable
from opledger.documents.yaml_loading import Loader, TextLoader, require_bounded

MAX_BYTES = 16 * 2**20

# The path to a value in a document, as mapping keys and list indices.
Key = Sequence[str | int]
_Item = TypeVar("_Item")
_Model = TypeVar("_Model", bound=BaseModel)

# A list that may be written as its only item.
OneOrMore = Annotated[list[_Item], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]


class Schema(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


def suggest(word: str, choices: Iterable[str]) -> str:
    """Advice for an error about an unknown name: the closest of `choices`, or all of them if none is close."""
    by_lower = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower(), by_lower, n=1)
    return f"did you mean {by_lower[close[0]]}?" if close else f"choose from {', '.join(sorted(by_lower.values()))}"


@dataclass(frozen=True)
class Document:
    """A parsed YAML file. It keeps the node tree, so that an error can name the line of a key."""

    path: Path
    data: Any
    _root: yaml.Node | None

    @classmethod
    def read(cls, path: Path, as_text: bool = False) -> "Document":
        """With `as_text`, numbers and words such as `no` stay as they were typed, and the schema converts them."""
        try:
            if path.stat().st_size > MAX_BYTES:
                raise InputError(f"{path} is larger than {MAX_BYTES // 2**20} MiB, the limit for a YAML file")
            require_bounded(content := path.read_bytes())
            loader = (TextLoader if as_text else Loader)(content)
            root = loader.get_single_node()
            for key, first, second in _duplicates(root, (), set()):
                raise _error(key, f"already set on line {first}; remove one", path, second)
            return cls(path, loader.construct_document(root) if root else {}, root)
        except OSError as error:
            raise unreadable(path, error) from error
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            tabbed = any(re.match(rb" *\t", text) for text in content.splitlines()[line - 1 : line])
            problem = "the line is indented with a tab; use spaces" if tabbed else error.problem
            raise InputError(f"not valid YAML: {problem} ({path}, line {line})") from error
        except (yaml.YAMLError, ValueError) as error:
            raise InputError(f"{path} is not YAML text in UTF-8: {str(error).splitlines()[0]}") from error

    def error(self, key: Key, message: str) -> InputError:
        return _error(key, message, self.path, self._line(key))

    def validate(self, model: type[_Model]) -> _Model:
        try:
            return model.model_validate(self.data)
        except ValidationError as invalid:
            errors = (self.error(error["loc"], _explain(error, model)) for error in invalid.errors())
            raise InputError("\n".join(map(str, errors))) from None

    def as_typed(self, name: str) -> str:
        """The text of a top-level value, in which the version 8.10 is not the number 8.1. It is empty for null."""
        pairs = self._root.value if isinstance(self._root, yaml.MappingNode) else ()
        texts = (node.value for key, node in pairs if key.value == name and isinstance(node, yaml.ScalarNode))
        return "" if self.data.get(name) is None else str(next(texts, self.data[name]))

    def _line(self, key: Key) -> int:
        node, line = self._root, 0
        for part in key:
            if isinstance(node, yaml.MappingNode):
                for name, value in node.value:
                    if name.value == str(part):
                        node, line = value, name.start_mark.line
                        break
            elif isinstance(node, yaml.SequenceNode) and isinstance(part, int) and part < len(node.value):
                node = node.value[part]
                line = node.start_mark.line
        return line + 1


def _error(key: Key, message: str, path: Path, line: int) -> InputError:
    """Any URL but an example is cut after its scheme. Those of `notify` hold secrets, and may be under a wrong key."""
    said = re.sub(r"(?<=://)(?!BUCKET/PREFIX|HOST/PATH)\S+", "...", f"{_dotted(key)}: {message}")
    return InputError(f"{said} ({path}, line {line})")


def _dotted(key: Key) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key).lstrip(".") or "top level"


def _duplicates(node: yaml.Node | None, key: Key, visited: set[int]) -> Iterator[tuple[Key, int, int]]:
    """Yields each key that is set twice in one mapping, with both line numbers."""
    if id(node) in visited:
        return
    visited.add(id(node))
    if isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            yield from _duplicates(item, (*key, index), visited)
    elif isinstance(node, yaml.MappingNode):
        lines: dict[str, int] = {}
        for name_node, value in node.value:
            name, line = str(name_node.value), name_node.start_mark.line + 1
            if name in lines:
                yield (*key, name), lines[name], line
            lines[name] = line
            yield from _duplicates(value, (*key, name), visited)


def _explain(error: Any, model: type[BaseModel]) -> str:
    if error["type"] == "extra_forbidden":
        return f"unknown key; {suggest(str(error['loc'][-1]), _keys_at(model, error['loc'][:-1]))}"
    if error["type"] == "missing":
        return "is required; add it"
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    expected = "should be `key: value` lines" if error["type"] in ("model_type", "dict_type") else error["msg"]
    retyped = error["type"] == "string_type" and not isinstance(error["input"], list | dict)
    return f"{expected.removeprefix('Input ')}, but is {error['input']!r:.60}{'; put it in quotes' * retyped}"


def _keys_at(model: type[BaseModel], key: Key) -> Iterable[str]:
    """The keys that `model` accepts at `key`."""
    schema = model.model_json_schema()

    def resolved(node: dict[str, Any]) -> dict[str, Any]:
        node = node.get("anyOf", [node])[0]
        return dict(schema["$defs"][node["$ref"].rpartition("/")[2]]) if "$ref" in node else node

    node = resolved(schema)
    for part in key:
        child = node.get("properties", {}).get(part) or node.get("items") or node.get("additionalProperties")
        node = resolved(child if isinstance(child, dict) else {})
    return list(node.get("properties", ()))
