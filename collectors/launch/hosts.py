"""Where workers run, and the connection to each host's agent."""

import base64
import json
import queue
import re
import shlex
import tarfile
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opledger.collectors.launch.bundle import BOOTSTRAP, bundle
from opledger.collectors.launch.channel import Channel, ProcessChannel
from opledger.core.errors import OpledgerError

Event = dict[str, Any]

# Seconds without a message after which each end of a connection over the network takes the other for dead.
_SILENCE_S = 20.0
# How many SSH logins may be under way at once. By default sshd, as on a jump host, drops some beyond ten.
_LOGINS = 8
# What ssh says of a login that was dropped so, and how often one host's login may be repeated.
_DROPPED = re.compile(r"exchange_identification|Connection (reset|closed) by|MaxStartups")
_LOGIN_RETRIES = 3


class HostError(OpledgerError):
    """A host cannot be reached, or cannot run the worker. Trying again later may help."""


@dataclass(frozen=True)
class Host:
    """A machine that runs workers, and the way to start Python on it.

    It is reached through the command `ssh`, or else through `node`, which starts a program on a node of a scheduler's
    job. With neither, it is this machine. `prefix` goes before the interpreter, such as `docker exec -i NAME`.
    `address` is where ranks on other hosts connect to it, and `interface` is the network interface with that address.
    `connect_s` is how long its agent may take to say hello.
    """

    name: str
    python: str
    ssh: tuple[str, ...] = ()
    prefix: tuple[str, ...] = ()
    address: str = ""
    env: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    connect_s: float = 300.0
    interface: str = ""
    node: Callable[[Sequence[str]], Channel] | None = field(default=None, compare=False, repr=False)

    @property
    def is_remote(self) -> bool:
        return bool(self.ssh or self.node)

    def command(self, *arguments: str) -> list[str]:
        argv = [*self.prefix, self.python, *arguments]
        return [*self.ssh, shlex.join(argv)] if self.ssh else argv


@dataclass(frozen=True)
class Slot:
    """One device of a host.

    `index` is torch's number for it, which depends on the devices that are visible. `identity` is the same for every
    process on the host, and names the device's lock. Hosts that are one computer have the same `machine`.
    """

    host: Host
    index: int
    identity: str
    machine: str = ""

    @property
    def device(self) -> tuple[str, str]:
        """The physical device, which the slots of several hosts may share."""
        return self.machine or self.host.name, self.identity

    def __str__(self) -> str:
        return f"{self.host.name}:{self.identity}"


class _Connection:
    """The channel to one host's agent, with a thread that writes its commands and one that reads its events."""

    def __init__(self, host: Host, archive: bytes, events: "queue.Queue[Event]") -> None:
        self.host, self.heard, self.opened = host, time.monotonic(), time.monotonic()
        # From the agent's hello: its own directory, and a name that agents share if they share their lock files.
        self.home, self.locks = "", ""
        self.running: set[str] = set()
        self.lost = ""
        self._outbox: queue.Queue[bytes | None] = queue.Queue()
        self._outbox.put(archive)
        try:
            self._channel = (host.node or ProcessChannel)(host.command("-c", BOOTSTRAP, str(len(archive))))
        except OSError as error:
            raise HostError(f"{host.name}: cannot run {error.filename}: {error.strerror}") from error
        threading.Thread(target=self._write, daemon=True).start()
        threading.Thread(target=self._read, args=[events], daemon=True).start()

    def send(self, do: str, **arguments: Any) -> None:
        self._outbox.put(json.dumps({"do": do, **arguments}).encode() + b"\n")

    def _write(self) -> None:
        ping = json.dumps({"do": "ping", "patience_s": _SILENCE_S}).encode() + b"\n" if self.host.is_remote else b""
        while True:
            try:
                if (message := self._outbox.get(timeout=_SILENCE_S / 10)) is None:
                    return self._channel.end_input()
            except queue.Empty:
                message = ping
            self._channel.write(message)

    def _read(self, events: "queue.Queue[Event]") -> None:
        for line in self._channel.lines():
            self.heard = time.monotonic()
            # A login shell may print a banner first.
            if line.startswith(b'{"event"') and line.endswith(b"\n") and b'"heartbeat"' not in line[:22]:
                events.put(json.loads(line) | {"host": self.host})
        events.put({"event": "closed", "host": self.host})

    def hang_up(self) -> None:
        self._outbox.put(None)

    def close(self, patience_s: float) -> str:
        """Ends the connection, and returns one line on why its process ended."""
        self.hang_up()
        return self._channel.close(patience_s)


class HostConnections:
    """Connections to the agents of some hosts, whose events arrive as one stream.

    When a host is lost, each of its running processes gets an `exit` event with the cause.
    """

    def __init__(self, hosts: Sequence[Host], plugins: Sequence[str] = ()) -> None:
        self._events: queue.Queue[Event] = queue.Queue()
        self._backlog: deque[Event] = deque()
        self._passed_over: deque[Event] = deque()
        self._connections: dict[Host, _Connection] = {}
        self._hosts, self._archive, self._started = list(dict.fromkeys(hosts)), bundle(tuple(plugins)), 0

    def __enter__(self) -> "HostConnections":
        try:
            self._connect(self._hosts, _LOGINS)
            for retry in range(_LOGIN_RETRIES):
                unanswered = (each for each in self._connections.values() if each.host.ssh and not each.home)
                if dropped := [each.host for each in unanswered if _DROPPED.search(each.lost)]:
                    time.sleep(retry)
                    self._connect(dropped, 1)
        except BaseException:
            self.__exit__()
            raise
        return self

    def _connect(self, hosts: Sequence[Host], logins: int) -> None:
        """Returns once each host has said hello or is lost. At most `logins` are logging in through SSH at a time."""

        def waiting() -> int:
            return sum(not each.home and not each.lost for each in self._connections.values())

        for host in hosts:
            while host.ssh and waiting() >= logins:
                self._receive(0.2)
            self._connections[host] = _Connection(host, self._archive, self._events)
        while waiting():
            self._receive(0.2)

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
        # Two hosts may share their lock files. Each is taken once, or this run would wait for itself.
        taken: set[tuple[str, str]] = set()
        for host in sorted({slot.host for slot in slots}, key=lambda host: host.name):
            locks = self._connections[host].locks
            names = {slot.identity for slot in slots if slot.host == host and (locks, slot.identity) not in taken}
            taken |= {(locks, name) for name in names}
            self._connections[host].send("lock", names=sorted(names))
            held = False
            while not self.lost(host) and (event := self._next_about(None) or {}).get("event") != "locked":
                if event.get("event") == "waiting":
                    held = True
                    announce(f"waiting for {event['device']} on {host.name}, which another run is using")
                if held and time.monotonic() > deadline:
                    raise HostError(f"{host.name}: another run has held the devices for {wait_s:.0f} s")

    def open_locks(self, slots: Sequence[Slot]) -> None:
        """Lets the workers that start from now on hold these devices' locks, once `lock` has taken them."""
        for host in {slot.host for slot in slots}:
            self._connections[host].send("open_locks", names=[slot.identity for slot in slots if slot.host == host])

    def unlock(self) -> None:
        """A lock lasts until the workers that inherited it have ended too."""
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

    def order(self, host: Host, name: str, order: Any) -> None:
        self._connections[host].send("order", name=name, order=order)

    def kill(self, host: Host, name: str, pid: int | None = None) -> None:
        self._connections[host].send("kill", name=name, pid=pid)

    def next_event(self, timeout_s: float) -> Event | None:
        if self._passed_over:
            return self._passed_over.popleft()
        if not self._backlog:
            self._receive(timeout_s)
        return self._backlog.popleft() if self._backlog else None

    def _next_about(self, *names: str | None) -> Event | None:
        """The next event if it is about a named process, or for None about none. Others wait for `next_event`."""
        if not self._backlog:
            self._receive(0.2)
        if self._backlog and self._backlog[0].get("name") not in names:
            self._passed_over.append(self._backlog.popleft())
            return None
        return self._backlog.popleft() if self._backlog else None

    def call(self, hosts: Sequence[Host], timeout_s: float, argv: Sequence[str] = (), job: Any = None) -> list[Event]:
        """Runs one process on each host, and returns their `exit` events, each with any `answer` that it gave."""
        names = {self.new_name(): host for host in hosts}
        for name, host in names.items():
            self.start(host, name, argv, job)
        endings: dict[str, Event] = {name: {} for name in names}
        deadline = time.monotonic() + timeout_s
        while running := [name for name in names if "code" not in endings[name]]:
            if event := self._next_about(*names):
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
            while (event := self._next_about(name) or {}).get("event") != "sent":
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
                connection.home, connection.locks = event["home"], event["locks"]
            elif event["event"] == "closed":
                self._lose(connection, None)
            elif not connection.lost:
                self._backlog.append(event)
                if event["event"] == "exit":
                    connection.running.discard(event["name"])
        for connection in self._connections.values():
            host, now = connection.host, time.monotonic()
            if not connection.home and now - connection.opened > host.connect_s:
                self._lose(connection, f"no answer within {host.connect_s:g} s, which is `measure.startup_timeout`")
            elif connection.home and host.is_remote and now - connection.heard > _SILENCE_S:
                self._lose(connection, f"silent for {_SILENCE_S:g} s")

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
