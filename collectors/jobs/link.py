"""A link between two nodes of a job: messages over TLS 1.3, in which both ends prove the job's secret.

Each end derives the same Ed25519 key from the secret, presents its certificate, and trusts no other. The secret itself
is never sent. Before the handshake each end sends one greeting in the clear, which serves only to explain a refusal.
"""

import hashlib
import io
import json
import os
import socket
import ssl
import struct
import threading
from contextlib import suppress
from datetime import datetime, timezone
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

SECRET = "OPLEDGER_JOB_SECRET"

# A greeting has this protocol's name, the sender's rank, and whether it has a secret at all.
_GREETING, _PROTOCOL = struct.Struct("!14sI?"), b"opledger-job/1"
# Seconds between pings, and seconds without any byte after which the other end is taken for dead.
_PING_S, _SILENCE_S = 2.0, 60.0
_CHUNK_BYTES = 2**16


class Refused(Exception):
    """The other end is a node of a job, and the two do not share a secret. `rank` is what it claims to be."""

    def __init__(self, rank: int, message: str) -> None:
        super().__init__(message)
        self.rank = rank


def tls_context(secret: str, listening: bool) -> ssl.SSLContext | None:
    """The settings for this node's links, or None without a secret."""
    if not secret:
        return None
    # The certificate is public, so scrypt makes each guess at the secret costly.
    seed = hashlib.scrypt(os.fsencode(secret), salt=_PROTOCOL, n=2**15, r=8, p=1, maxmem=2**26, dklen=32)
    key, name = Ed25519PrivateKey.from_private_bytes(seed), x509.Name.from_rfc4514_string("CN=opledger job")
    first, last = (datetime(year, 1, 1, tzinfo=timezone.utc) for year in (1970, 9999))
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, first, last).sign(key, None)
    pem = serialization.Encoding.PEM
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if listening else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=certificate.public_bytes(pem).decode())
    # The ssl module takes a key only from a file. This one is in memory.
    with os.fdopen(os.memfd_create("opledger-key"), "wb", buffering=0) as file:
        file.write(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
        file.write(certificate.public_bytes(pem))
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return context


class Link(io.RawIOBase):
    """One end of an authenticated connection. Any thread may send, and one receives.

    Building one raises Refused, or OSError if the other end is no node or goes away. Later, any altered byte raises
    OSError too.
    """

    def __init__(self, connection: socket.socket, context: ssl.SSLContext | None, rank: int) -> None:
        self._socket, self.address = connection, str(connection.getsockname()[0]).removeprefix("::ffff:")
        connection.settimeout(_SILENCE_S)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        # OpenSSL's state must not be used by two threads at once, so it works on buffers, apart from the socket.
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._state, self._sending, self._ended = threading.Lock(), threading.Lock(), threading.Event()
        other, has_secret = self._greet(rank, context is not None)
        if context is None or not has_secret:
            raise Refused(other, f"node {other if context else rank} has no {SECRET}")
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=rank == 0)
        try:
            self._shake_hands()
        except ssl.SSLError:
            raise Refused(other, f"node {max(rank, other)} and node 0 have different values of {SECRET}") from None
        self._stream = io.BufferedReader(self, _CHUNK_BYTES)
        threading.Thread(target=self._ping, daemon=True).start()

    def _greet(self, rank: int, has_secret: bool) -> tuple[int, bool]:
        self._socket.sendall(_GREETING.pack(_PROTOCOL, rank, has_secret))
        greeting = b""
        while len(greeting) < _GREETING.size:
            greeting += self._received(_GREETING.size - len(greeting))
        protocol, other, has_secret = _GREETING.unpack(greeting)
        if protocol != _PROTOCOL or (other == 0) == (rank == 0):
            raise ConnectionError("something else than a job's node answers there")
        return other, has_secret

    def _shake_hands(self) -> None:
        while True:
            try:
                with suppress(ssl.SSLWantReadError):
                    return self._tls.do_handshake()
            finally:
                self._socket.sendall(self._outgoing.read())
            self._incoming.write(self._received(_CHUNK_BYTES))

    def _received(self, most: int) -> bytes:
        if not (data := self._socket.recv(most)):
            raise ConnectionError("the connection was closed")
        return data

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            with self._state, suppress(ssl.SSLWantReadError):
                data = self._tls.read(len(buffer))
                buffer[: len(data)] = data
                return len(data)
            data = self._received(_CHUNK_BYTES)
            with self._state:
                self._incoming.write(data)

    def send(self, kind: str, payload: bytes = b"", **fields: Any) -> None:
        """Sends one message. If that fails, the link is ended, which the receiving thread then learns."""
        message = memoryview(json.dumps({"kind": kind, "bytes": len(payload), **fields}).encode() + b"\n" + payload)
        with self._sending:
            try:
                for start in range(0, len(message), _CHUNK_BYTES):
                    with self._state:
                        self._tls.write(message[start : start + _CHUNK_BYTES])
                        sealed = self._outgoing.read()
                    self._socket.sendall(sealed)
            except OSError:
                self.end()

    def receive(self) -> dict[str, Any]:
        """The next message: its `kind`, `payload` and other fields. Raises OSError once the link is broken."""
        while line := self._stream.readline():
            message: dict[str, Any] = json.loads(line)
            if message["kind"] != "ping":
                return message | {"payload": self._stream.read(message["bytes"])}
        raise ConnectionError("the connection was closed")

    def _ping(self) -> None:
        while not self._ended.wait(_PING_S):
            self.send("ping")

    def end(self) -> None:
        self._ended.set()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
