"""Whether Ascend cards are healthy and idle, from `npu-smi info`."""

import re
from collections.abc import Collection, Iterator, Sequence

from opledger.collectors.launch.hosts import HostConnections, Slot, last_words
from opledger.core.finding import Finding


def card_findings(connections: HostConnections, slots: Sequence[Slot], tolerated: Collection[str]) -> Iterator[Finding]:
    """Runs `npu-smi info` on each host, and yields a finding for each card that is unhealthy or in use.

    Call it while holding the device locks. Otherwise another opledger run would be reported as a foreign process.
    """
    hosts = [host for host in dict.fromkeys(slot.host for slot in slots) if not connections.lost(host)]
    for ending in connections.call(hosts, 60, ["npu-smi", "info"]):
        host = ending["host"]
        if ending["code"]:
            message = f"npu-smi fails ({last_words(ending['code'], ending['log'])}); put the driver's tools on PATH"
            yield Finding("npu-smi", "error", message, host.name)
            continue
        devices = {int(slot.identity.removeprefix("npu")) for slot in slots if slot.host == host}
        yield from read_table(ending["log"], devices, host.name, tolerated)


def read_table(text: str, devices: Collection[int], host: str, tolerated: Collection[str] = ()) -> Iterator[Finding]:
    """Parses the output of `npu-smi info` into findings about `devices`.

    The output lists the chips in the order of their logical ids. Output that cannot be parsed is an error, and is never
    taken to mean that a card is idle.
    """
    cards, heading, processes = text.partition("Process id")
    chips = re.findall(r"^\|\s*(\d+)\s+\S+\s*\|\s*([A-Za-z]+)\s*\|.*\n\|\s*(\d+)\b", cards, re.MULTILINE)
    users = re.findall(r"^\|\s*(\d+)\s+(\d+)\s*\|\s*(\d+)\s*\|([^|]*)\|", processes, re.MULTILINE)
    if not heading or not (users or "No running processes" in processes):
        message = "npu-smi shows no process table, so the cards may be busy; check that `npu-smi info` prints one"
        yield Finding("npu-busy", "error", message, host)
    for device in sorted(devices):
        place = f"{host}:npu{device}"
        if device >= len(chips):
            message = f"npu-smi lists {len(chips)} chips, and this is not among them; check ASCEND_RT_VISIBLE_DEVICES"
            yield Finding("npu-health", "error", message, place)
            continue
        card, health, chip = chips[device]
        if health != "OK":
            message = f"health is {health}; see `npu-smi info -t health -i {card}`, or leave the card out of `devices`"
            yield Finding("npu-health", "warning" if health in tolerated else "error", message, place, "OK", health)
        for pid, name in ((pid, name) for *where, pid, name in users if where == [card, chip]):
            message = f"in use by process {pid} {name.strip()}; stop it, or leave the card out of `devices`"
            yield Finding("npu-busy", "error", message, place)
