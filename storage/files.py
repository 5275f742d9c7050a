"""Writing files so that a reader, or a crash, never sees half of one."""

import errno
import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

from opledger.core.errors import OpledgerError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a full disk into an error that names `path`, since the system's own error for a write names no file."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise OpledgerError(
            f"the disk is full at {path}; what was written before is intact, so free some space and repeat the command"
        ) from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path that becomes `path` once written. Its leading dot hides it from Parquet readers."""
    scratch = path.with_name(f".{path.name}.{uuid4().hex[:8]}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            if not scratch.is_symlink():
                sync(scratch)
            scratch.replace(path)
            sync(path.parent)
        finally:
            scratch.unlink(missing_ok=True)


def write_json(path: Path, value: Any, indent: int | None = 1) -> None:
    with replacing(path) as scratch:
        scratch.write_text(json.dumps(value, indent=indent, sort_keys=True) + "\n", encoding="utf-8")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[None]:
    """Holds an exclusive file lock, which the system releases if the process dies.

    Without `wait`, raises BlockingIOError if the lock is already held.
    """
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a")
    with file:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
