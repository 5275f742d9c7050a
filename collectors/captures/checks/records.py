"""A profile's rules for the database, the timeline and the logs."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from opledger.collectors.captures.checks.profile import DatabaseRules, Logs, Timeline, Values
from opledger.collectors.captures.database import CaptureDatabase, open_database, quoted
from opledger.collectors.captures.layout import Capture
from opledger.collectors.captures.sheets import Unreadable
from opledger.collectors.captures.soundness import guarded
from opledger.collectors.captures.timeline import events, mapping
from opledger.core.finding import Finding

_SHOWN_VALUES = 20


def check_database(capture: Capture, rules: DatabaseRules) -> Iterator[Finding]:
    path = capture.database
    if not path:
        if rules.required:
            yield Finding("database-missing", "error", "has no database", str(capture), expected="msprof_*.db")
        return
    with open_database(path) as database:
        for name, table in rules.tables.items():
            columns = database.columns(name)
            lacking = [column for column in table.columns if column not in columns]
            expected, seen = ", ".join(table.columns), ", ".join(columns)
            if not columns:
                yield Finding("database-tables", "error", f"has no table {name}", str(path), expected=name)
            elif lacking or (rules.exact_columns and table.columns and columns != table.columns):
                fault = f"lacks {', '.join(lacking)}" if lacking else f"has columns {seen}, not exactly {expected}"
                yield Finding("database-columns", "error", f"table {name} {fault}", str(path), expected, seen)
        for values in rules.values:
            yield from _check_values(database, values)


def _check_values(database: CaptureDatabase, rule: Values) -> Iterator[Finding]:
    if rule.equals is None:
        return
    subject, place = f"{rule.table}.{rule.column}", str(database.path)
    # SQLite takes a quoted name that is no column for a string.
    if lacking := [name for name in (rule.column, *rule.where) if name not in database.columns(rule.table)]:
        yield Finding("database-values", "error", f"has no column {rule.table}.{lacking[0]}", place)
        return
    conditions = "".join(f" AND CAST({quoted(name)} AS TEXT) = ?" for name in rule.where)
    query = f"SELECT DISTINCT CAST({quoted(rule.column)} AS TEXT) FROM {quoted(rule.table)} WHERE 1{conditions}"
    found = {str(value) for (value,) in database.rows(query, list(rule.where.values()))}
    if not (found >= set(rule.equals) if rule.allow_extra else found == set(rule.equals)):
        expected, seen = ", ".join(rule.equals), ", ".join(sorted(found)[:_SHOWN_VALUES]) or "nothing"
        message = f"{subject} holds {seen}, but should {'include' if rule.allow_extra else 'hold'} {expected}"
        yield Finding("database-values", "error", message, place, expected, seen)


def check_timeline(capture: Capture, rules: Sequence[Timeline]) -> Iterator[Finding]:
    """Checks that the timeline is valid and has an event for each pattern.

    Every file is read to its end even after all patterns have matched, because truncation shows only there.
    """
    export = capture.timeline
    if not export.files:
        if any(rule.required for rule in rules):
            yield Finding("timeline-missing", "error", "has no msprof_*.json or trace_view.json", str(capture))
        return
    waiting = {
        str(pattern): {key: re.compile(pattern.regex(key)) for key in pattern.match}
        for rule in rules
        for pattern in rule.events
    }
    for path in export.files:
        yield from guarded("timeline", partial(_scan_timeline, path, waiting))
    for pattern in waiting:
        yield Finding("timeline-events", "error", f"has no event in which {pattern}", str(export.files[0]), pattern)


def _scan_timeline(path: Path, waiting: dict[str, dict[str, re.Pattern[str]]]) -> Iterator[Finding]:
    empty = True
    for event in events(path):
        empty = False
        for pattern in [pattern for pattern, keys in waiting.items() if _satisfies(event, keys)]:
            del waiting[pattern]
    if empty:
        yield Finding("timeline", "error", "holds no events", str(path))


def _satisfies(event: dict[str, Any], keys: Mapping[str, re.Pattern[str]]) -> bool:
    for key, regex in keys.items():
        value = mapping(event.get("args")).get(key[5:]) if key.startswith("args.") else event.get(key)
        if value is None or not regex.search(str(value)):
            return False
    return True


def check_logs(capture: Capture, rules: Logs) -> Iterator[Finding]:
    if rules.required and not capture.logs:
        yield Finding("logs-missing", "error", "has no mindstudio_profiler_log/*.log", str(capture))
    forbidden = re.compile("|".join(map(re.escape, rules.forbidden)), re.IGNORECASE)
    for path in capture.logs:
        yield from guarded("logs", partial(_scan_log, path, forbidden))


def _scan_log(path: Path, forbidden: re.Pattern[str]) -> Iterator[Finding]:
    try:
        with path.open(encoding="utf-8", errors="replace") as file:
            found = ((number, line.strip()[:300]) for number, line in enumerate(file, 1) if forbidden.search(line))
            for number, line in found:
                more = sum(1 for _ in found)
                message = line + (f" (and {more} more such lines)" if more else "")
                yield Finding("logs", "error", message, f"{path}, line {number}", seen=line)
    except OSError as error:
        raise Unreadable(path, f"cannot be read: {error.strerror}") from error
