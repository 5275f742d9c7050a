"""The supervisor's agent on a host. It holds the device locks, starts and ends processes, and relays their messages.

Commands arrive on stdin and events leave on stdout, a JSON line each, so any channel will do.
When stdin closes, however the supervisor ended, it kills what it started and removes its directory. It never
imports torch, so nothing that a kernel does can stop it from doing so.
"""

import base64
import fcntl
import io
import json
import math
import os
import queue
import shlex
import shutil
import signal
import subprocess
import sys
import tarfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from opledger.collectors.worker.locks import lock_space, open_lock, try_lock
from opledger.collectors.worker.messages import JOURNAL_FILE, OrderSender

# Seconds between the events that tell the supervisor that this host is alive.
HEARTBEAT_S = 1.0
# Seconds between two looks at the processes and their journals.
_POLL_S = 0.02
# How much of the end of a process's output is sent with its `exit` event.
_LOG_TAIL_BYTES = 16_384


class _Process:
    """A started process, in a process group and a directory of its own. It inherits the device locks."""

    def __init__(self, directory: Path, argv: list[str], env: dict[str, str], locks: list[int]) -> None:
        self.directory = directory
        (directory / JOURNAL_FILE).touch()
        self.journal = (directory / JOURNAL_FILE).open("rb")
        self.partial = b""
        self.orders = OrderSender(directory)
        # Whether it was still running when the supervisor asked for its end.
        self.stopped = False
        with (directory / "log").open("wb") as log:
            self.popen = subprocess.Popen(
                argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=directory, env=env,
                pass_fds=locks, start_new_session=True, umask=0o027,
            )  # fmt: skip

    def events(self) -> list[dict[str, Any]]:
        *lines, self.partial = (self.partial + self.journal.read()).split(b"\n")
        return [json.loads(line) for line in lines]

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.popen.pid, signal.SIGKILL)

    def log(self) -> str:
        with (self.directory / "log").open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
            return log.read().decode(errors="replace")


class _Chunks(io.RawIOBase):
    """A file that sends what is written to it to the supervisor, as `chunk` events."""

    def __init__(self, name: str) -> None:
        self._name = name

    def write(self, data: Any) -> int:
        _emit(event="chunk", name=self._name, data=base64.b64encode(data).decode())
        return len(data)


class HostAgent:
    """Serves one supervisor. The command `{"do": NAME, ...}` calls the method `_do_NAME` with its other keys."""

    def __init__(self, bundle: Path) -> None:
        self._bundle, self._home = bundle, bundle.parent
        self._processes: dict[str, _Process] = {}
        # The open lock files, by device. Not all need be locked yet.
        self._locks: dict[str, int] = {}
        self._wanted: list[str] | None = None
        self._patience_s = math.inf

    def serve(self) -> None:
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, lambda *_: sys.exit(1))
        commands: queue.Queue[dict[str, Any] | None] = queue.Queue()
        threading.Thread(target=_read_commands, args=[commands], daemon=True).start()
        alive = (self._home / "alive").open("w")
        fcntl.flock(alive, fcntl.LOCK_EX)
        try:
            # A login script may have printed something without ending its line.
            print()
            _emit(event="hello", home=str(self._home), locks=lock_space())
            heard = beaten = time.monotonic()
            while time.monotonic() - heard < self._patience_s or not commands.empty():
                with suppress(queue.Empty):
                    if (command := commands.get(timeout=_POLL_S)) is None:
                        return
                    getattr(self, f"_do_{command.pop('do')}")(**command)
                    heard = time.monotonic()
                self._take_locks()
                self._relay()
                if time.monotonic() - beaten > HEARTBEAT_S:
                    _emit(event="heartbeat")
                    beaten = time.monotonic()
        finally:
            for process in self._processes.values():
                process.kill()
                process.popen.wait()
            shutil.rmtree(self._home, ignore_errors=True)

    def _do_ping(self, patience_s: float) -> None:
        """A broken network closes no pipe, so a remote agent also gives up after this much silence."""
        self._patience_s = patience_s

    def _do_open_locks(self, names: list[str]) -> None:
        """Lets workers that start before the devices are locked inherit the locks all the same."""
        self._locks |= {name: open_lock(name) for name in names if name not in self._locks}

    def _do_lock(self, names: list[str]) -> None:
        self._do_open_locks(names)
        self._wanted = sorted(names)
        self._take_locks()
        if self._wanted:
            _emit(event="waiting", device=self._wanted[0])

    def _take_locks(self) -> None:
        while self._wanted and try_lock(self._locks[self._wanted[0]]):
            self._wanted.pop(0)
        if self._wanted == []:
            self._wanted = None
            _emit(event="locked")

    def _do_unlock(self) -> None:
        while self._locks:
            os.close(self._locks.popitem()[1])

    def _do_start(self, name: str, argv: list[str], job: Any, env: dict[str, str], defaults: dict[str, str]) -> None:
        """Runs `argv` followed, if there is a job, by the worker's command line."""
        directory = self._home / name
        (directory / "output").mkdir(parents=True, mode=0o750)
        environment = defaults | dict(os.environ) | env
        if job:
            (directory / "job.json").write_text(json.dumps(job), encoding="utf-8")
            worker = [sys.executable, str(self._bundle), str(directory)]
            if argv:
                # msprof refuses a program that is a symbolic link, as a virtual environment's python is.
                script = directory / "worker.sh"
                script.write_text(f"#!/bin/sh\nexec {shlex.join(worker)}\n", encoding="utf-8")
                script.chmod(0o750)
                worker = [str(script)]
            argv = [*argv, *worker]
        try:
            self._processes[name] = _Process(directory, argv, environment, list(self._locks.values()))
        except OSError as error:
            _emit(event="exit", name=name, code=127, log=f"cannot run {argv[0]}: {error.strerror}")

    def _do_order(self, name: str, order: Any) -> None:
        if process := self._processes.get(name):
            process.orders.send(order)

    def _do_kill(self, name: str, pid: int | None) -> None:
        """Kills the process's whole group, or with `pid` only that worker, so that its profiler can still export."""
        if process := self._processes.get(name):
            process.stopped |= process.popen.poll() is None
            with suppress(ProcessLookupError):
                if pid is None:
                    process.kill()
                else:
                    os.kill(pid, signal.SIGKILL)

    def _do_send(self, name: str) -> None:
        with tarfile.open(fileobj=_Chunks(name), mode="w|", bufsize=2**20) as archive:
            archive.add(self._home / name / "output", arcname=".")
        _emit(event="sent", name=name)

    def _relay(self) -> None:
        for name, process in list(self._processes.items()):
            code = process.popen.poll()
            for event in process.events():
                _emit(**event, name=name)
            if code is not None:
                process.kill()
                process.journal.close()
                process.orders.close()
                del self._processes[name]
                has_output = any((process.directory / "output").iterdir())
                stopped = process.stopped and code in (0, -signal.SIGKILL)
                _emit(event="exit", name=name, code=code, log=process.log(), has_output=has_output, stopped=stopped)


def _read_commands(commands: "queue.Queue[dict[str, Any] | None]") -> None:
    # Not through sys.stdin: a thread that blocks in its buffer aborts the interpreter's shutdown.
    with os.fdopen(os.dup(0), "rb") as stream:
        for line in stream:
            if line.endswith(b"\n"):
                commands.put(json.loads(line))
    commands.put(None)


def _emit(**event: Any) -> None:
    print(json.dumps(event), flush=True)
