"""Node 0 of a job. It waits for the other nodes to join, and then starts programs on them through their links."""

import itertools
import queue
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from opledger.collectors.jobs.link import SECRET, Link, Refused, tls_context
from opledger.collectors.jobs.place import Place
from opledger.collectors.launch.channel import Channel
from opledger.core.errors import InputError, OpledgerError

# After a node is refused, how long the others have to arrive and be told. With every node's start, that is within two
# minutes.
_TELLING_S = 80.0
# Once every node has been heard, or the run has failed at its start, how long node 0 stays for a straggler.
_LINGER_S = 5.0


class _RemoteChannel:
    """A program on another node. `output` gets each line that it prints, and None at its end."""

    def __init__(self, link: Link | None, number: int) -> None:
        self._link, self._number = link, number
        self.output: queue.Queue[bytes | None] = queue.Queue()
        self._words, self._ended = "it does not answer", threading.Event()

    def send(self, kind: str, payload: bytes = b"", **fields: Any) -> None:
        if self._link and not self._ended.is_set():
            self._link.send(kind, payload, program=self._number, **fields)

    def write(self, data: bytes) -> None:
        self.send("input", data)

    def end_input(self) -> None:
        self.send("end_input")

    def lines(self) -> Iterator[bytes]:
        return iter(self.output.get, None)

    def close(self, patience_s: float) -> str:
        if not self._ended.wait(patience_s):
            threading.Thread(target=self.send, args=["kill"], daemon=True).start()
        return self._words

    def ended(self, words: str) -> None:
        self._words = words
        self._ended.set()
        self.output.put(None)


class Node:
    """Another node of the job. `gone` says why nothing can be started on it any more, if that is so."""

    def __init__(self, link: Link | None, gone: str = "") -> None:
        self.link, self.gone = link, gone
        self._programs: dict[int, _RemoteChannel] = {}
        self._numbers, self._lock = itertools.count(), threading.Lock()

    def start(self, argv: Sequence[str]) -> Channel:
        channel = _RemoteChannel(self.link, number := next(self._numbers))
        with self._lock:
            if self.gone:
                channel.ended(self.gone)
            else:
                self._programs[number] = channel
        channel.send("start", argv=list(argv))
        return channel

    def listen(self) -> None:
        """Passes on what the node's programs print, until its link breaks."""
        assert self.link
        try:
            while True:
                message = self.link.receive()
                if message["kind"] == "output":
                    self._programs[message["program"]].output.put(message["payload"])
                else:
                    self._programs.pop(message["program"]).ended(message["words"])
        except OSError as error:
            self.link.end()
            with self._lock:
                self.gone = f"the node died or was cut off ({error.strerror or error})"
            for channel in self._programs.values():
                channel.ended(self.gone)


@dataclass(frozen=True)
class Member:
    """A node as it introduced itself. One that is late has no address or interpreter."""

    hostname: str
    address: str
    python: str
    node: Node


class Leader:
    """It listens from the moment at which it is built, so nodes can join while node 0 reads its input."""

    def __init__(self, place: Place, secret: str, patience_s: float) -> None:
        self._place, self._patience_s, self._deadline = place, patience_s, time.monotonic() + patience_s
        self._context, self._changed = tls_context(secret, listening=True), threading.Condition()
        self._members: dict[int, Member] = {}
        self._refused: dict[int, str] = {}
        # By rank, what was wrong with a node that had the right secret and was sent away.
        self._objections: dict[int, str] = {}
        # What a node is told if it arrives after the job has begun or ended.
        self._closed = ""
        self._server = _listener(place) if place.size > 1 else None
        if not secret:
            self._deadline = min(self._deadline, time.monotonic() + _TELLING_S)
        if self._server:
            threading.Thread(target=self._accept, args=[self._server], daemon=True).start()

    def gather(self) -> list[Member]:
        """Waits for nodes 1 and up, and returns them in order. Raises an error if one lacks the right secret."""
        others = range(1, self._place.size)
        with self._changed:
            while len(self._members) < len(others) and (left := self._deadline - time.monotonic()) > 0:
                self._changed.wait(left)
            self._closed = f"this node came after node 0 had waited {self._patience_s:g} s, and the job went on"
        if not self._context:
            raise InputError(f"node 0 has no {SECRET}; set it to the same random text on every node")
        if refused := [self._refused[rank] for rank in others if rank in self._refused and rank not in self._members]:
            raise OpledgerError(f"{'; '.join(refused[:3])}; set it to the same random text on every node")
        late = f"it did not join within {self._patience_s:g} s, which is `job.join_timeout`"
        names = dict(enumerate(self._place.names))
        return [
            self._members.get(rank) or Member(names.get(rank, ""), "", "", Node(None, self._objections.get(rank, late)))
            for rank in others
        ]

    def end(self, status: int, reason: str) -> None:
        """Has every node exit with that status. `reason` is why, if it is not 0."""
        with self._changed:
            if not self._closed:
                self._changed.wait_for(lambda: len(self._members) == self._place.size - 1, _LINGER_S)
            self._closed = f"the job has ended{f': {reason}' if reason else ''}"
        nodes = [member.node for member in self._members.values()]
        for node in nodes:
            assert node.link
            node.link.send("end", status=status, reason=reason)
        # Closing first, with a ping unread, would reset the connection and could lose that message.
        deadline = time.monotonic() + _LINGER_S
        while time.monotonic() < deadline and not all(node.gone for node in nodes):
            time.sleep(0.05)
        if self._server:
            with self._server, suppress(OSError):
                self._server.shutdown(socket.SHUT_RDWR)

    def _accept(self, server: socket.socket) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._admit, args=[server.accept()[0]], daemon=True).start()

    def _admit(self, connection: socket.socket) -> None:
        """Serves one connection. Whatever is no node of a job, such as a health check, is dropped."""
        with connection, suppress(OSError):
            try:
                link = Link(connection, self._context, 0)
            except Refused as refusal:
                return self._note(refusal)
            hello, node = link.receive(), Node(link)
            with self._changed:
                if objection := self._objection(hello["rank"], hello["size"]):
                    self._objections[hello["rank"]] = objection
                else:
                    self._members[hello["rank"]] = Member(hello["hostname"], hello["address"], hello["python"], node)
                    self._hurry()
            if objection:
                link.send("end", status=1, reason=objection)
            node.listen()

    def _objection(self, rank: int, size: int) -> str:
        if size != self._place.size:
            return f"this node counts {size} nodes in the job, and node 0 counts {self._place.size}"
        if (earlier := self._members.get(rank)) and not earlier.node.gone:
            return f"{earlier.hostname} has already joined as node {rank}; give each node its own rank"
        return self._closed

    def _note(self, refusal: Refused) -> None:
        with self._changed:
            if 0 < refusal.rank < self._place.size and refusal.rank not in self._members:
                self._refused[refusal.rank] = str(refusal)
                self._hurry()

    def _hurry(self) -> None:
        """Wakes `gather`. A job with a refused node will fail, so it waits only as long as it takes to say so."""
        if self._refused:
            all_heard = len({*self._members, *self._refused}) == self._place.size - 1
            self._deadline = min(self._deadline, time.monotonic() + (_LINGER_S if all_heard else _TELLING_S))
        self._changed.notify_all()


def _listener(place: Place) -> socket.socket:
    """Listens on the master's address if that is one of this machine's, and otherwise on every interface.

    A name is not resolved, since Debian maps a host's own name to 127.0.1.1, where no other host could reach it.
    """
    address = "127.0.0.1" if place.master == "localhost" else place.master
    with suppress(OSError):
        family, *_, own = socket.getaddrinfo(address, place.port, flags=socket.AI_NUMERICHOST)[0]
        return socket.create_server(own, family=family, backlog=place.size + 64)
    both = socket.has_dualstack_ipv6()
    try:
        family = socket.AF_INET6 if both else socket.AF_INET
        return socket.create_server(("", place.port), family=family, backlog=place.size + 64, dualstack_ipv6=both)
    except OSError as error:
        raise OpledgerError(f"node 0 cannot listen on port {place.port} ({error.strerror}); set MASTER_PORT") from None
