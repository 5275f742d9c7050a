"""Where workers run, and the connection to each host's agent."""

import base64
import json
import queue
import re
import shlex
import signal
import subprocess
import tarfile
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from opledger.collectors.launch.bundle import BOOTSTRAP, bundle
from opledger.core.errors import OpledgerError

Event = dict[str, Any]

# Seconds without a message after which each end of an SSH connection takes the other for dead.
_SILENCE_S = 20.0
# Seconds that a remote agent has to send its first message, which covers logging in and receiving the archive.
_CONNECT_S = 120.0


class HostError(OpledgerError):
    """A host cannot be reached, or cannot run the worker. Trying again later may help."""


@dataclass(frozen=True)
class Host:
    """A machine that runs workers, and the way to start Python on it.

    `ssh` is the command that reaches it, and is empty for this machine. `prefix` goes before the interpreter, such as
    `docker exec -i NAME` or `srun`. `address` is where ranks on other hosts connect to it.
    """

    name: str
    python: str
    ssh: tuple[str, ...] = ()
    prefix: tuple[str, ...] = ()
    address: str = ""
    env: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)

    def command(self, *arguments: str) -> list[str]:
        argv = [*self.prefix, self.python, *arguments]
        return [*self.ssh, shlex.join(argv)] if self.ssh else argv


@dataclass(frozen=True)
class Slot:
    """One device of a host.

    `index` is torch's number for it, which depends on the devices that are visible. `identity` is the same for every
    process on the host, and names the device's lock.
    """

    host: Host
    index: int
    identity: str

    def __str__(self) -> str:
        return f"{self.host.name}:{self.identity}"


class _Connection:
    """The process that runs one host's agent, with a thread that writes its commands and one that reads its events."""

    def __init__(self, host: Host, archive: bytes, events: "queue.Queue[Event]") -> None:
        self.host, self.hostname, self.home, self.heard = host, "", "", time.monotonic()
        self.running: set[str] = set()
        self.lost = ""
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._outbox: queue.Queue[bytes | None] = queue.Queue()
        self._outbox.put(archive)
        try:
            self._popen = subprocess.Popen(
                host.command("-c", BOOTSTRAP, str(len(archive))),
                stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._errors, start_new_session=True,
            )  # fmt: skip
        except OSError as error:
            raise HostError(f"{host.name}: cannot run {error.filename}: {error.strerror}") from error
        threading.Thread(target=self._write, args=[self._popen.stdin], daemon=True).start()
        threading.Thread(target=self._read, args=[self._popen.stdout, events], daemon=True).start()

    def send(self, do: str, **arguments: Any) -> None:
        self._outbox.put(json.dumps({"do": do, **arguments}).encode() + b"\n")

    def _write(self, stdin: IO[bytes]) -> None:
        ping = json.dumps({"do": "ping", "patience_s": _SILENCE_S}).encode() + b"\n" if self.host.ssh else b""
        with suppress(BrokenPipeError), stdin:
            while True:
                try:
                    if (message := self._outbox.get(timeout=_SILENCE_S / 10)) is None:
                        return
                except queue.Empty:
                    message = ping
                stdin.write(message)
                stdin.flush()

    def _read(self, stdout: IO[bytes], events: "queue.Queue[Event]") -> None:
        with stdout:
            for line in stdout:
                self.heard = time.monotonic()
                # A login shell may print a banner first.
                if line.startswith(b'{"event"') and line.endswith(b"\n"):
                    events.put(json.loads(line) | {"host": self.host})
        events.put({"event": "closed", "host": self.host})

    def hang_up(self) -> None:
        self._outbox.put(None)

    def close(self, patience_s: float) -> str:
        """Ends the connection, and returns one line on why its process ended."""
        self.hang_up()
        try:
            self._popen.wait(patience_s)
        except subprocess.TimeoutExpired:
            self._popen.kill()
        with self._errors:
            self._errors.seek(0)
            return last_words(self._popen.wait(), self._errors.read().decode(errors="replace"))


class HostConnections:
    """Connections to the agents of some hosts, whose events arrive as one stream.

    When a host is lost, each of its running processes gets an `exit` event with the cause.
    """

    def __init__(self, hosts: Sequence[Host], plugins: Sequence[str] = ()) -> None:
        self._events: queue.Queue[Event] = queue.Queue()
        self._backlog: deque[Event] = deque()
        self._connections: dict[Host, _Connection] = {}
        self._hosts, self._archive, self._started = list(dict.fromkeys(hosts)), bundle(tuple(plugins)), 0

    def __enter__(self) -> "HostConnections":
        try:
            for host in self._hosts:
                self._connections[host] = _Connection(host, self._archive, self._events)
            while any(not each.home and not each.lost for each in self._connections.values()):
                self._receive(0.2)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        living = [each for each in self._connections.values() if not each.lost]
        for connection in living:
            connection.hang_up()
        for connection in living:
            connection.close(patience_s=10)

    def lost(self, host: Host) -> str:
        """Why the host was lost, or an empty string."""
        return self._connections[host].lost

    def home(self, host: Host) -> str:
        return self._connections[host].home

    def lock(self, slots: Sequence[Slot], wait_s: float, announce: Callable[[str], None]) -> None:
        """Takes the devices host by host, in an order that every run shares, so that two runs cannot deadlock.

        Raises HostError if another run still holds one after `wait_s`. A host's slow answer is no error.
        """
        deadline = time.monotonic() + wait_s
        # Two hosts may be names for one machine. Its devices are locked once, or this run would wait for itself.
        taken: set[tuple[str, str]] = set()
        for host in sorted({slot.host for slot in slots}, key=lambda host: host.name):
            machine = self._connections[host].hostname
            names = {slot.identity for slot in slots if slot.host == host and (machine, slot.identity) not in taken}
            taken |= {(machine, name) for name in names}
            self._connections[host].send("lock", names=sorted(names))
            held = False
            while not self.lost(host) and (event := self.next_event(0.2) or {}).get("event") != "locked":
                if event.get("event") == "waiting":
                    held = True
                    announce(f"waiting for {event['device']} on {host.name}, which another run is using")
                if held and time.monotonic() > deadline:
                    raise HostError(f"{host.name}: another run has held the devices for {wait_s:.0f} s")

    def unlock(self) -> None:
        for connection in self._connections.values():
            connection.send("unlock")

    def new_name(self) -> str:
        self._started += 1
        return f"job{self._started}"

    def start(
        self,
        host: Host,
        name: str,
        argv: Sequence[str] = (),
        job: Any = None,
        defaults: Mapping[str, str] | None = None,
    ) -> None:
        """Starts `argv`, a worker for `job`, or that worker under `argv`. Its events carry `name`.

        `defaults` are environment variables that apply unless the host or the configuration sets them.
        """
        connection = self._connections[host]
        if connection.lost:
            self._backlog.append({"event": "exit", "name": name, "host": host, "code": 255, "log": connection.lost})
            return
        connection.running.add(name)
        connection.send("start", name=name, argv=list(argv), job=job, env=dict(host.env), defaults=dict(defaults or {}))

    def kill(self, host: Host, name: str, pid: int | None = None) -> None:
        self._connections[host].send("kill", name=name, pid=pid)

    def next_event(self, timeout_s: float) -> Event | None:
        if not self._backlog:
            self._receive(timeout_s)
        return self._backlog.popleft() if self._backlog else None

    def call(self, hosts: Sequence[Host], timeout_s: float, argv: Sequence[str] = (), job: Any = None) -> list[Event]:
        """Runs one process on each host, and returns their `exit` events, each with the `answer` that it gave, if any.

        Nothing else may be running, because the events of other processes are dropped.
        """
        names = {self.new_name(): host for host in hosts}
        for name, host in names.items():
            self.start(host, name, argv, job)
        endings: dict[str, Event] = {name: {} for name in names}
        deadline = time.monotonic() + timeout_s
        while running := [name for name in names if "code" not in endings[name]]:
            if (event := self.next_event(0.2)) and event.get("name") in names:
                endings[event["name"]] |= event
            elif time.monotonic() > deadline:
                for name in running:
                    self.kill(names[name], name)
                    endings[name] |= {"host": names[name], "code": 124, "log": f"no answer within {timeout_s:g} s"}
        return list(endings.values())

    def fetch(self, host: Host, name: str, destination: Path) -> None:
        """Copies what a finished process left in its output directory."""
        self._connections[host].send("send", name=name)
        with tempfile.TemporaryFile() as stream:
            while (event := self.next_event(0.2) or {}).get("event") != "sent":
                if self.lost(host):
                    raise HostError(self.lost(host))
                if event.get("event") == "chunk":
                    stream.write(base64.b64decode(event["data"]))
            stream.seek(0)
            with tarfile.open(fileobj=stream) as archive:
                archive.extractall(destination, (each for each in archive if each.isfile()), filter="data")

    def _receive(self, timeout_s: float) -> None:
        with suppress(queue.Empty):
            event = self._events.get(timeout=timeout_s)
            connection = self._connections[event["host"]]
            if event["event"] == "hello":
                connection.home, connection.hostname = event["home"], event["hostname"]
            elif event["event"] == "closed":
                self._lose(connection, None)
            elif event["event"] != "heartbeat" and not connection.lost:
                self._backlog.append(event)
                if event["event"] == "exit":
                    connection.running.discard(event["name"])
        for connection in self._connections.values():
            allowed = _SILENCE_S if connection.home else _CONNECT_S
            if connection.host.ssh and time.monotonic() - connection.heard > allowed:
                self._lose(connection, f"silent for {allowed:g} s")

    def _lose(self, connection: _Connection, cause: str | None) -> None:
        if connection.lost:
            return
        words = connection.close(patience_s=1)
        connection.lost = (
            f"{'lost' if connection.home else 'cannot reach'} host {connection.host.name}: {cause or words}"
        )
        for name in connection.running:
            self._backlog.append(
                {"event": "exit", "name": name, "host": connection.host, "code": 255, "log": connection.lost}
            )


def last_words(code: int, log: str) -> str:
    """Why a process ended, in one line."""
    if code < 0:
        hint = ", which the kernel also sends when memory runs out" if code == -signal.SIGKILL else ""
        return f"killed by {signal.Signals(-code).name}{hint}"
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    telling = [line for line in lines if re.search(r"\w(Error|Exception)\b|Fatal Python error", line)]
    return (telling or lines or [f"exited with status {code}"])[-1][:500]
