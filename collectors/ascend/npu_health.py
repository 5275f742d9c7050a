"""Whether Ascend cards are healthy and idle, from `npu-smi info`."""

from collections.abc import Collection, Iterator, Sequence

from opledger.collectors.ascend.npu_smi import Chip, Process, chips_in, idle_cards, processes_in
from opledger.collectors.launch.channel import last_words
from opledger.collectors.launch.hosts import Host, HostConnections, Slot
from opledger.core.finding import Finding, Severity

_ANSWER_S = 60
# The driver holds about 3.4 GB of an idle card of 64 GB, and up to 7 GB of one of 128 GB.
_IDLE_MB, _IDLE_SHARE = 4608, 0.03


def card_findings(connections: HostConnections, slots: Sequence[Slot], tolerated: Collection[str]) -> Iterator[Finding]:
    """Runs `npu-smi info` on each host, and yields a finding for each card that is unhealthy or in use.

    Call it while holding the device locks. Otherwise another opledger run would be reported as a foreign process.
    The finding about a process has its id as `seen`.
    """
    hosts = [host for host in dict.fromkeys(slot.host for slot in slots) if not connections.lost(host)]
    for ending in connections.call(hosts, _ANSWER_S, ["npu-smi", "info"]):
        host = ending["host"]
        if ending["code"]:
            message = f"npu-smi fails ({last_words(ending['code'], ending['log'])}); put the driver's tools on PATH"
            yield Finding("npu-smi", "error", message, host.name)
            continue
        devices = {int(slot.identity.removeprefix("npu")) for slot in slots if slot.host == host}
        yield from read_table(ending["log"], devices, host.name, tolerated)


def physical_ids(connections: HostConnections, hosts: Sequence[Host]) -> dict[Host, list[int]]:
    """Each host's physical ids, by logical id. A host whose table cannot be read has none."""
    endings = connections.call(hosts, _ANSWER_S, ["npu-smi", "info"])
    return {ending["host"]: [chip.physical_id for chip in chips_in(ending["log"])] for ending in endings}


def read_table(text: str, devices: Collection[int], host: str, tolerated: Collection[str] = ()) -> Iterator[Finding]:
    """Turns the output of `npu-smi info` into findings about the devices with those physical ids.

    Output that cannot be read is an error, and is never taken to mean that a card is healthy or idle.
    """
    chips, processes = {chip.physical_id: chip for chip in chips_in(text)}, processes_in(text)
    if processes is None:
        message = "npu-smi shows no process table that can be read, so the cards may be busy; see `npu-smi info`"
        yield Finding("npu-busy", "error", message, host)
    accounted_for = _cards_accounted_for(idle_cards(text), chips.values(), processes or ())
    for device in sorted(devices):
        place = f"{host}:npu{device}"
        if (chip := chips.get(device)) is None:
            cause = f"lists {len(chips)} chips, and not this one; check ASCEND_RT_VISIBLE_DEVICES"
            message = f"npu-smi {cause if chips else 'shows no table of chips that can be read'}"
            yield Finding("npu-health", "error", f"its health is unknown: {message}", place)
            continue
        if (health := chip.health) != "OK":
            remedy = f"see `npu-smi info -t health -i {chip.card}`, or leave the card out of `devices`"
            severity: Severity = "warning" if health in tolerated else "error"
            yield Finding("npu-health", severity, f"health is {health}; {remedy}", place, "OK", health)
        users = [each for each in processes or () if each.card == chip.card and each.chip in (None, chip.number)]
        for user in users:
            message = f"in use by process {user.id} {user.name}; stop it, or leave the card out of `devices`"
            yield Finding("npu-busy", "error", message, place, seen=user.id)
        if not users and processes is not None and not (chip.memory_mb and chip.card in accounted_for):
            lacking = "its processes" if chip.memory_mb else "its memory in use"
            yield Finding("npu-smi", "warning", f"it may be busy: {lacking} cannot be read from `npu-smi info`", place)
        used_mb, total_mb = chip.memory_mb or (0, 0)
        # This only warns, because a worker that has just ended may not have given its memory back yet.
        if not users and used_mb > _IDLE_MB + _IDLE_SHARE * total_mb:
            message = f"has {used_mb:,} of {total_mb:,} MB in use and shows no process; another container may be on it"
            yield Finding("npu-busy", "warning", message, place)


def _cards_accounted_for(idle: set[int], chips: Collection[Chip], processes: Collection[Process]) -> set[int]:
    """The cards that the table of processes speaks of, less those with a process on a chip that is not listed."""
    listed = {(chip.card, number) for chip in chips for number in (chip.number, None)}
    doubtful = {each.card for each in processes if (each.card, each.chip) not in listed}
    return (idle | {each.card for each in processes}) - doubtful
