"""How a host is attached to the network, so that ranks on other hosts can be told where to find it."""

import array
import fcntl
import socket
import struct
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from ipaddress import IPv6Address
from pathlib import Path
from typing import Any

# Linux's request for all IPv4 addresses, and one record of its answer: the interface's name, and the address.
_SIOCGIFCONF = 0x8912
_RECORD = struct.Struct("16s4x4s16x")
_MOST_ADDRESSES = 4096


def describe_network(names: Sequence[str]) -> dict[str, Any]:
    """`interfaces` gives the interface of each of this host's addresses. `resolved` is what the names mean here."""
    with ThreadPoolExecutor(16) as pool:
        return {"interfaces": _interfaces(), "resolved": dict(zip(names, pool.map(_resolved, names), strict=True))}


def _resolved(name: str) -> list[str]:
    with suppress(OSError):
        found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
        return [str(address[0]) for *_, address in sorted(found, key=lambda each: each[0] != socket.AF_INET)]
    return []


def _interfaces() -> dict[str, str]:
    buffer = array.array("B", bytes(_RECORD.size * _MOST_ADDRESSES))
    with socket.socket() as probe:
        size, _ = struct.unpack("iP", fcntl.ioctl(probe, _SIOCGIFCONF, struct.pack("iP", *buffer.buffer_info()[::-1])))
    records = _RECORD.iter_unpack(buffer.tobytes()[:size])
    found = {socket.inet_ntoa(address): name.partition(b"\0")[0].decode() for name, address in records}
    with suppress(FileNotFoundError):
        lines = map(str.split, Path("/proc/net/if_inet6").read_text().splitlines())
        found |= {str(IPv6Address(int(words[0], 16))): words[-1] for words in lines}
    return found
