"""Whether NVIDIA cards are idle and at their full speed, from `nvidia-smi`."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from opledger.collectors.launch.channel import last_words
from opledger.collectors.launch.hosts import HostConnections, Slot
from opledger.core.finding import Finding

_ANSWER_S = 60
_QUERIES = (
    "--query-gpu=uuid,clocks.sm,memory.used,clocks_throttle_reasons.active",
    "--query-compute-apps=gpu_uuid,pid,process_name",
)
# NVML's bits for the reasons that mean a fault. Idling and the power cap lower the clock of a sound card too.
_SLOWDOWNS = {0x08: "its hardware", 0x20: "its temperature", 0x40: "overheating", 0x80: "its power supply"}
# An idle card has up to a few hundred MiB in use.
_IDLE_MIB = 1024


@dataclass
class GpuStates:
    """`clocks_mhz` has each device's SM clock, by its name."""

    findings: list[Finding] = field(default_factory=list)
    clocks_mhz: dict[str, int] = field(default_factory=dict)


def gpu_states(connections: HostConnections, slots: Sequence[Slot]) -> GpuStates:
    """Asks each host about its cards. Call it while holding the device locks. A user's finding has its id as `seen`."""
    hosts = [host for host in dict.fromkeys(slot.host for slot in slots) if not connections.lost(host)]
    answers = (connections.call(hosts, _ANSWER_S, ["nvidia-smi", each, "--format=csv,noheader"]) for each in _QUERIES)
    states = GpuStates()
    for cards, users in zip(*answers, strict=True):
        for slot in (slot for slot in slots if slot.host == cards["host"]):
            card = next((row for row in _rows(cards["log"], slot) if len(row) == 3), None)
            if card is None or users["code"]:
                failed = cards if card is None else users
                cause = last_words(failed["code"], failed["log"]) if failed["code"] else "it is not listed"
                message = f"nvidia-smi cannot tell whether this card is idle ({cause})"
                states.findings.append(Finding("nvidia-smi", "warning", message, str(slot)))
                continue
            if clock := _number(card[0]):
                states.clocks_mhz[str(slot)] = clock
            states.findings += _card_findings(str(slot), card, _rows(users["log"], slot))
    return states


def _rows(text: str, slot: Slot) -> list[list[str]]:
    """The lines about one card, without its UUID, which torch gives without the prefix."""
    uuid = slot.identity.removeprefix("cuda").removeprefix("GPU-")
    return [row[1:] for row in csv.reader(text.splitlines(), skipinitialspace=True) if row[:1] == [f"GPU-{uuid}"]]


def _number(cell: str) -> int:
    """The value of a cell such as `1980 MHz` or `0x0000000000000004`. It is 0 for `[N/A]`."""
    return int(found[0], 0) if (found := re.match(r"0x[0-9a-fA-F]+|[1-9]\d*", cell)) else 0


def _card_findings(place: str, card: Sequence[str], users: Sequence[Sequence[str]]) -> Iterator[Finding]:
    clock, memory, reasons = card
    for user in users:
        message = f"in use by process {' '.join(user)}; stop it, or leave the card out of `devices`"
        yield Finding("gpu-busy", "error", message, place, seen="".join(user[:1]))
    if not users and _number(memory) > _IDLE_MIB:
        message = f"has {memory} in use and shows no process; another container may be on it"
        yield Finding("gpu-busy", "warning", message, place)
    if causes := [cause for bit, cause in _SLOWDOWNS.items() if _number(reasons) & bit]:
        message = f"is slowed to {clock} by {' and '.join(causes)}; see `nvidia-smi -q -d PERFORMANCE`"
        yield Finding("gpu-throttled", "warning", message, place)
