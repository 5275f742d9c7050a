"""Where a capture's files are, in the layouts of msprof and torch_npu.profiler."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from opledger.core.errors import InputError
from opledger.documents.paths import near_miss

NO_CAPTURE = "holds no capture: no PROF_ or torch_npu.profiler directory, op_summary, kernel_details or database"

_KERNEL_KINDS = ("op_summary", "kernel_details")
_OUTPUTS = ("ASCEND_PROFILER_OUTPUT", "mindstudio_profiler_output")
_DATABASES = ("ascend_pytorch_profiler*.db", "msprof*.db")
_RAW = re.compile(r"host|device_\d+")
# Old exporters put the device, model and iteration after the kind.
_EXPORTED = re.compile(r"(?P<kind>.+?)(?P<part>(_\d{1,10})*)(_slice_(?P<slice>\d+))?(_(?P<time>\d{14,17}))?")


@dataclass(frozen=True)
class Export:
    """The files that hold one table or timeline.

    `files` are the slices of its newest export, in order. `superseded` are the files of earlier exports, and
    `missing_slices` are the numbers of the slices that the newest lacks.
    """

    files: tuple[Path, ...] = ()
    superseded: tuple[Path, ...] = ()
    missing_slices: tuple[int, ...] = ()


@dataclass(frozen=True)
class Capture:
    """The files that a profiler wrote for one process.

    `outputs` are the folders with its exported tables. `only` is set if the capture is a single file, such as one that
    the user named, and kernels are then read from that table alone.
    """

    root: Path
    outputs: tuple[Path, ...] = ()
    # The PROF_ directories: the root itself, or those inside a torch_npu.profiler directory.
    sessions: tuple[Path, ...] = ()
    only: Path | None = None

    def __str__(self) -> str:
        return str(self.only or self.root)

    def table(self, kind: str) -> Export:
        if kind in _KERNEL_KINDS:
            return self.kernel_table
        return self._export((kind,), ".csv")

    @property
    def kernel_table(self) -> Export:
        if not self.only:
            return self._export(_KERNEL_KINDS, ".csv")
        if self.only.suffix.lower() == ".db":
            return Export()
        whole = _newest(path for path in _files(self.only.parent, ".csv") if _table(path) == _table(self.only))
        sliced = self.only in whole.files and any(_parts(path)["slice"] for path in whole.files)
        return replace(whole, superseded=()) if sliced else Export((self.only,))

    @property
    def timeline(self) -> Export:
        return self._export(("trace_view", "msprof"), ".json")

    @property
    def database(self) -> Path | None:
        if self.only and self.only.suffix.lower() == ".db":
            return self.only
        for pattern in _DATABASES:
            if found := [path for folder in (*self.outputs, *self.sessions) for path in folder.glob(pattern)]:
                return max(found, key=lambda path: path.name)
        return None

    @property
    def raw_directories(self) -> list[Path]:
        return [folder for session in self.sessions for folder in _raw(session)]

    @property
    def logs(self) -> list[Path]:
        return sorted(path for session in self.sessions for path in session.glob("mindstudio_profiler_log/*.log"))

    def sidecar(self, pattern: str) -> Path | None:
        """Finds a file that torch_npu.profiler writes beside its tables, by a glob pattern."""
        folders = (*self.outputs, self.root) if self.outputs else ()
        return next((path for folder in folders for path in sorted(folder.glob(pattern))), None)

    @property
    def rank(self) -> int | None:
        named = self.sidecar("profiler_info_*.json") or self.database
        match = named and re.fullmatch(r"(?:profiler_info|ascend_pytorch_profiler)_(\d+)", named.stem)
        return int(match[1]) if match else None

    def _export(self, kinds: tuple[str, ...], suffix: str) -> Export:
        # torch_npu's tables are made from those of its PROF_ directory, so the first folder that has one wins.
        old = [raw / name for raw in self.raw_directories for name in ("summary", "timeline")]
        for folders in (*([output] for output in self.outputs), old):
            files = [path for folder in folders for path in _files(folder, suffix)]
            for kind in kinds:
                if found := [path for path in files if _parts(path)["kind"].lower() == kind.lower()]:
                    return _newest(found)
        return Export()


def find_captures(path: Path) -> list[Capture]:
    """The captures at or below `path`: one for each rank or PROF_ directory."""
    if not path.exists():
        raise InputError(f"{path} does not exist{near_miss(path)}")
    path = path.resolve() if path.is_dir() else path.absolute()
    try:
        if path.is_dir():
            return [_capture(path.parent)] if path.name in _OUTPUTS else list(_search(path, set()))
        if path.parent.name in _OUTPUTS:
            return [replace(_capture(path.parent.parent), only=path)]
        return [Capture(path.parent, only=path)]
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from error


def _search(folder: Path, visited: set[Path]) -> Iterator[Capture]:
    if folder.resolve() in visited:
        return
    visited.add(folder.resolve())
    if _is_capture(folder):
        yield _capture(folder)
        return
    yield from _loose(folder)
    for child in sorted(folder.iterdir()):
        if child.is_dir() and not child.name.startswith((".", "__MACOSX")):
            yield from _search(child, visited)


def _is_capture(folder: Path) -> bool:
    if folder.name.startswith("PROF_") or any((folder / name).is_dir() for name in _OUTPUTS):
        return True
    marks = ("profiler_info*.json", "FRAMEWORK", "host/start_info*", "device_*/start_info*")
    return any(any(folder.glob(mark)) for mark in marks)


def _capture(root: Path) -> Capture:
    sessions = (root, *sorted(path for path in root.glob("PROF_*") if path.is_dir()))
    outputs = [folder / name for name in _OUTPUTS for folder in sessions if (folder / name).is_dir()]
    return Capture(root, tuple(outputs or [root]), sessions)


def _loose(folder: Path) -> Iterator[Capture]:
    """Yields the captures among files that were copied out of their profiler's directory into `folder`.

    If there is at most one kernel table and one database, they form one capture with the files beside them. Otherwise
    each is a capture of its own.
    """
    tables = [path for path in _files(folder, ".csv") if any(kind in path.name.lower() for kind in _KERNEL_KINDS)]
    databases = sorted(path for pattern in _DATABASES for path in folder.glob(pattern))
    together = Capture(folder, (folder,), (folder,))
    one_table = len(set(map(_table, tables))) <= 1 and set(tables) == set(together.kernel_table.files)
    if (tables or databases) and one_table and len(databases) <= 1:
        yield together
        return
    taken: set[Path] = set()
    for path in (*tables, *databases):
        if path not in taken:
            capture = Capture(folder, only=path)
            taken.update(capture.kernel_table.files)
            yield capture


def _raw(session: Path) -> list[Path]:
    return sorted(path for path in session.iterdir() if _RAW.fullmatch(path.name) and path.is_dir())


def _files(folder: Path, suffix: str) -> list[Path]:
    return sorted(path for path in folder.glob("[!.]*") if path.suffix.lower() == suffix)


def _parts(path: Path) -> dict[str, str]:
    match = _EXPORTED.fullmatch(path.stem)
    return match.groupdict("") if match else {"kind": path.stem, "part": "", "slice": "", "time": ""}


def _table(path: Path) -> str:
    return _parts(path)["kind"] + _parts(path)["part"]


def _slice(path: Path) -> int:
    return int(_parts(path)["slice"] or 0)


def _newest(paths: Iterable[Path]) -> Export:
    """Picks the newest export from among the files of one table.

    Exporting again leaves the earlier files in place, and the slices of one export may have different timestamps. So
    the files are taken in order of time, and a slice number that repeats marks the start of a newer export.
    """
    by_part: dict[tuple[Path, str], list[Path]] = defaultdict(list)
    for path in sorted(paths, key=lambda path: (_parts(path)["time"], _slice(path), path.name)):
        by_part[path.parent, _parts(path)["part"]].append(path)
    files: list[Path] = []
    superseded: list[Path] = []
    missing: list[int] = []
    for _, candidates in sorted(by_part.items()):
        slices: dict[int, Path] = {}
        for path in candidates:
            if _slice(path) in slices:
                superseded += slices.values()
                slices = {}
            slices[_slice(path)] = path
        files += (slices[number] for number in sorted(slices))
        missing += (number for number in range(min(max(slices), 1000)) if number not in slices)
    return Export(tuple(files), tuple(superseded), tuple(missing))
