"""A node of a job other than node 0. It joins, runs the programs that node 0 asks for, and ends when it is told to."""

import queue
import socket
import sys
import threading
import time
from collections.abc import Sequence

from opledger.collectors.jobs.link import SECRET, Link, Refused, tls_context
from opledger.collectors.jobs.place import Place
from opledger.collectors.launch.channel import ProcessChannel
from opledger.core.errors import InputError, OpledgerError

# How long a node without a secret tries to tell node 0 so.
_TELLING_S = 80.0
# Seconds that a program has to end after its input does.
_ENDING_S = 10.0


class _Program:
    """A program that runs for node 0. Threads feed it and read it, so that one that stalls cannot stall the link."""

    def __init__(self, link: Link, number: int, argv: Sequence[str]) -> None:
        self.channel = ProcessChannel(argv)
        self.input: queue.Queue[bytes | None] = queue.Queue()
        self.reader = threading.Thread(target=self._read, args=[link, number], daemon=True)
        self.reader.start()
        threading.Thread(target=self._write, daemon=True).start()

    def _write(self) -> None:
        for data in iter(self.input.get, None):
            self.channel.write(data)
        self.channel.end_input()

    def _read(self, link: Link, number: int) -> None:
        for line in self.channel.lines():
            link.send("output", line, program=number)
        link.send("exit", program=number, words=self.channel.close(_ENDING_S))
        self.input.put(None)


def follow(place: Place, secret: str, patience_s: float) -> tuple[int, str]:
    """Serves node 0 until the job ends. Returns the status that node 0 ends with, and its reason."""
    link = _joined(place, secret, patience_s if secret else min(patience_s, _TELLING_S))
    hostname = socket.gethostname()
    link.send("hello", rank=place.rank, size=place.size, hostname=hostname, address=link.address, python=sys.executable)
    programs: dict[int, _Program] = {}
    try:
        while (message := link.receive())["kind"] != "end":
            kind, number = message["kind"], message["program"]
            if kind == "start":
                programs = {key: program for key, program in programs.items() if program.reader.is_alive()}
                try:
                    programs[number] = _Program(link, number, message["argv"])
                except OSError as error:
                    link.send("exit", program=number, words=f"cannot run {error.filename}: {error.strerror}")
            elif number in programs and kind == "kill":
                programs[number].channel.kill()
            elif number in programs:
                programs[number].input.put(message["payload"] if kind == "input" else None)
        return message["status"], message["reason"]
    except OSError as error:
        raise OpledgerError(f"node 0 died or was cut off ({error.strerror or error})") from None
    finally:
        link.end()
        for program in programs.values():
            program.input.put(None)
        for program in programs.values():
            program.reader.join(_ENDING_S)
            program.channel.kill()


def _joined(place: Place, secret: str, patience_s: float) -> Link:
    """Tries until node 0 answers. It may start later, and its name may not resolve before that."""
    context, deadline = tls_context(secret, listening=False), time.monotonic() + patience_s
    remedy = "set it to the same random text on every node"
    while True:
        try:
            return Link(socket.create_connection((place.master, place.port), timeout=10), context, place.rank)
        except Refused as refusal:
            raise (OpledgerError if secret else InputError)(f"{refusal}; {remedy}") from None
        except (OSError, UnicodeError) as error:
            if time.monotonic() < deadline:
                time.sleep(0.5)
            elif not secret:
                raise InputError(f"node {place.rank} has no {SECRET}; {remedy}") from None
            else:
                raise OpledgerError(
                    f"node 0 did not answer at {place.master}, port {place.port}, within {patience_s:g} s, "
                    f"which is `job.join_timeout` ({error})"
                ) from None
