"""Loading YAML without its surprises: words that become other values, and small files that stand for huge ones."""

import re
from typing import NamedTuple

import yaml

MAX_DEPTH = 64
# The most that aliases may add to a document, counting each value and each of its characters.
MAX_ALIASED = 1_000_000

_TAG = "tag:yaml.org,2002:"
# YAML 1.1 takes 010 for 8, and 12:30 for 750.
_OTHER_BASE = re.compile(r"[-+]?(0[\d_]+|.*:.*)")


class Loader(yaml.CSafeLoader):
    """Types values as PyYAML does, except that what it would read in base 8 or 60 stays text."""

    def resolve(self, kind: type[yaml.Node], value: str, implicit: tuple[bool, bool]) -> str:
        tag = str(super().resolve(kind, value, implicit))
        return f"{_TAG}str" if self._stays_text(tag.removeprefix(_TAG), value) else tag

    def _stays_text(self, kind: str, value: str) -> bool:
        return kind in ("int", "float") and bool(_OTHER_BASE.fullmatch(value))


class TextLoader(Loader):
    """Leaves every value but `null` as it was typed, for a schema that knows which are numbers and which are words."""

    def _stays_text(self, kind: str, value: str) -> bool:
        return kind in ("int", "float", "bool", "timestamp", "value")


class _Extent(NamedTuple):
    size: int
    depth: int


def require_bounded(content: bytes) -> None:
    """Raises a YAML error if a document nests too deeply, or its aliases stand for too much. Nothing is built."""
    anchored: dict[str, _Extent] = {}
    # The lists and mappings that have begun and not ended, each with its anchor and its extent so far.
    opened: list[tuple[str | None, _Extent]] = [(None, _Extent(0, 0))]
    aliased = 0
    for event in yaml.parse(content, yaml.CSafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            anchored.pop(event.anchor or "", None)
            opened.append((event.anchor, _Extent(1, 0)))
            anchor, extent = None, _Extent(0, 0)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, inner = opened.pop()
            extent = _Extent(inner.size, inner.depth + 1)
        elif isinstance(event, yaml.ScalarEvent):
            anchor, extent = event.anchor, _Extent(1 + len(event.value), 0)
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchored:
                raise _refusal(event, f"the alias *{event.anchor} names no anchor that has ended before it")
            anchor, extent = None, anchored[event.anchor]
            aliased += extent.size
        else:
            continue
        if anchor:
            anchored[anchor] = extent
        own, outer = opened[-1]
        opened[-1] = (own, _Extent(outer.size + extent.size, max(outer.depth, extent.depth)))
        if len(opened) - 1 + extent.depth > MAX_DEPTH:
            raise _refusal(event, f"it is nested too deeply; the limit is {MAX_DEPTH} levels")
        if aliased > MAX_ALIASED:
            raise _refusal(event, f"its aliases expand too far; the limit is {MAX_ALIASED:,} characters")


def _refusal(event: yaml.Event, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)  # type: ignore[arg-type]
