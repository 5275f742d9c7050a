"""A channel: the standard input and output of a program that runs a host's agent, however it was started."""

import re
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Protocol


class Channel(Protocol):
    """One thread may write while another reads."""

    def write(self, data: bytes) -> None:
        """Sends to the program's input. Once the program has ended, the data is dropped."""

    def end_input(self) -> None: ...

    def lines(self) -> Iterator[bytes]:
        """The program's output, until it ends."""

    def close(self, patience_s: float) -> str:
        """Waits for the program to end, kills it if it does not, and returns one line on why it ended."""


class ProcessChannel:
    """A program on this machine, which may be `ssh`. Raises OSError if it cannot be started."""

    def __init__(self, argv: Sequence[str]) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._popen = subprocess.Popen(
            argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._errors, start_new_session=True
        )

    def write(self, data: bytes) -> None:
        assert self._popen.stdin
        with suppress(BrokenPipeError):
            self._popen.stdin.write(data)
            self._popen.stdin.flush()

    def end_input(self) -> None:
        assert self._popen.stdin
        with suppress(BrokenPipeError):
            self._popen.stdin.close()

    def lines(self) -> Iterator[bytes]:
        assert self._popen.stdout
        with self._popen.stdout:
            yield from self._popen.stdout

    def kill(self) -> None:
        self._popen.kill()

    def close(self, patience_s: float) -> str:
        try:
            self._popen.wait(patience_s)
        except subprocess.TimeoutExpired:
            self.kill()
        with self._errors:
            self._errors.seek(0)
            return last_words(self._popen.wait(), self._errors.read().decode(errors="replace"))


def last_words(code: int, log: str) -> str:
    """Why a process ended, in one line."""
    if code < 0:
        hint = ", which the kernel also sends when memory runs out" if code == -signal.SIGKILL else ""
        return f"killed by {signal.Signals(-code).name}{hint}"
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    telling = [line for line in lines if re.search(r"\w(Error|Exception)\b|Fatal Python error", line)]
    return (telling or lines or [f"exited with status {code}"])[-1][:500]
