"""Host-wide device locks. Workers inherit them, so a lock lasts until the last process that used the device is gone."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path


def machine() -> str:
    """A name that all processes of one computer share, whatever their containers and host names."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def lock_space() -> str:
    """A name that two processes share if they use the same lock files."""
    status = _directory().stat()
    return f"{machine()}:{status.st_dev}:{status.st_ino}"


def _directory() -> Path:
    # TMPDIR is ignored, because all users of the host must use the same lock files.
    directory = Path(os.environ.get("OPLEDGER_LOCK_DIR", "/tmp/opledger-locks"))
    with suppress(FileExistsError):
        directory.mkdir(parents=True)
        directory.chmod(0o1777)
    return directory


def open_lock(name: str) -> int:
    """A descriptor of a device's lock file. Once it is locked, so is every copy that a child has inherited."""
    path = _directory() / f"{name}.lock"
    with suppress(FileExistsError):
        path.touch(exist_ok=False)
        path.chmod(0o444)
    return os.open(path, os.O_RDONLY)


def try_lock(descriptor: int) -> bool:
    """Takes the lock, unless another process has it."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
