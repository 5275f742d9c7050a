"""A run's directory: its manifest, plan, journal and findings."""

import fcntl
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opledger.core.errors import InputError
from opledger.core.finding import Finding
from opledger.core.stack import Stack, is_safe_name
from opledger.storage.files import locked, replacing, write_json, writing
from opledger.storage.store import Store

log = logging.getLogger(__name__)

# This file marks a run that another machine made, in a shared store's working copy or after a merge.
ELSEWHERE = ".elsewhere"


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    @property
    def id(self) -> str:
        return self.path.name

    def owned(self) -> AbstractContextManager[None]:
        """The lock that a process holds while it works on this run.

        Raises BlockingIOError if a live process holds it, or if another machine made the run.
        """
        if (self.path / ELSEWHERE).exists():
            raise BlockingIOError(f"run {self.id} belongs to another machine")
        return locked(self.path / ".lock", wait=False)

    def read(self, name: str, build: Callable[[Any], Any] = lambda value: value) -> Any:
        """One of the run's JSON files, as `build` makes it. A file that it cannot use counts as damaged."""
        path = self.path / f"{name}.json"
        try:
            value = json.loads(path.read_bytes())
            return build(_manifest(value) if name == "manifest" else value)
        except (ValueError, TypeError, KeyError, AttributeError, FileNotFoundError, InputError) as error:
            raise InputError(f"{path} is damaged ({error}); restore it, or move the run's directory away") from None

    def write(self, name: str, value: Any) -> None:
        # Plans are long and are written again in each round, and indenting takes several times as long.
        write_json(self.path / f"{name}.json", value, None if name in ("plan", "reserve") else 1)

    def update_manifest(self, **changes: Any) -> None:
        self.write("manifest", self.read("manifest") | changes)

    def findings(self) -> list[Finding]:
        if not (self.path / "findings.json").exists():
            return []
        return list(self.read("findings", lambda records: [Finding(**each) for each in records]))

    def add_findings(self, findings: Iterable[Finding]) -> None:
        self.write("findings", [finding.to_json() for finding in dict.fromkeys([*self.findings(), *findings])])

    def keep(self, case_id: str, files: Mapping[str, str]) -> None:
        """Saves the compiler's output for a case's kernel. `files` maps file names to their text."""
        for name in filter(is_safe_name, files):
            with replacing(self.path / "kernels" / case_id / name) as scratch:
                scratch.write_text(files[name], encoding="utf-8")

    def append_to_journal(self, record: dict[str, Any]) -> None:
        path, line = self.path / "journal.jsonl", (json.dumps(record) + "\n").encode()
        with writing(path), path.open("ab", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            end = file.seek(0, os.SEEK_END)
            try:
                while line:
                    line = line[file.write(line) :]
            except OSError:
                # Remove the partial line. If the disk gets room again, another thread's line would be joined to it.
                file.truncate(end)
                raise

    def recover_journal(self, build: Callable[..., Any] = dict) -> list[Any]:
        """Returns the journal's records, each given to `build` as keywords.

        A last line that a kill cut short is removed from the file. A damaged line is skipped, and so costs one attempt.
        """
        path, records = self.path / "journal.jsonl", []
        with path.open("a+b") as file:
            file.seek(0)
            whole = file.read().rpartition(b"\n")[0]
            file.truncate(len(whole) + bool(whole))
        for number, line in enumerate(whole.splitlines(), 1):
            try:
                records.append(build(**json.loads(line)))
            except (ValueError, TypeError):
                log.warning("line %d of %s is damaged and is skipped; `--resume` measures its case again", number, path)
        return records


def _manifest(value: Any) -> Any:
    Stack.parse(value["stack"])
    if not isinstance(value["state"], str):
        raise ValueError("it has no state")
    return value


def manifests(store: Store) -> Iterator[tuple[RunDirectory, dict[str, Any]]]:
    """The store's runs by the time at which they started, each with its manifest. A damaged one is only named."""
    for path in sorted(store.runs.glob("[!.]*/manifest.json")):
        try:
            manifest = (directory := RunDirectory(path.parent)).read("manifest")
        except InputError as error:
            log.warning("%s", error)
        else:
            yield directory, manifest
