"""What a capture says about its collectives besides their time: how much they sent, and among whom."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from opledger.collectors.captures.database import CaptureDatabase, open_database
from opledger.collectors.captures.layout import Capture
from opledger.collectors.captures.sheets import Unreadable
from opledger.collectors.captures.timeline import events, mapping, read_json
from opledger.core.errors import InputError

# The profiler's value for an unknown rank: -1 as an unsigned 32-bit integer.
_NO_RANK = 2**32 - 1


@dataclass(frozen=True)
class Transfer:
    """The size and the members of one collective call. A field is zero or empty if the capture does not record it."""

    count: int = 0
    dtype: str = ""
    num_devices: int = 0
    # The members' ranks in the whole job.
    ranks: tuple[int, ...] = ()
    # From communication.json: what this rank put on the links, which depends on the algorithm.
    transit_bytes: int = 0


@dataclass(frozen=True)
class _Recorded:
    name: str
    transfer: Transfer
    group: str
    # How many ranks this one exchanged data with, itself included. In a ring they are only part of the group.
    peers: int = 0


def read_transfers(capture: Capture, world_size: int | None = None) -> dict[str, Transfer]:
    """Maps each collective's kernel name to its transfer.

    The source is the first of these that records any: the database, the timeline, communication.json.
    """
    metadata = read_json(capture.sidecar("profiler_metadata.json"))
    recorded: list[_Recorded] = []
    if capture.database:
        with open_database(capture.database) as database:
            recorded = list(_in_database(database))
            metadata = _database_metadata(database) | metadata
    recorded = recorded or list(_in_timeline(capture))
    stated = _whole(mapping(metadata.get("distributed_args")).get("world_size"))
    groups = mapping(metadata.get("parallel_group_info"))
    shown = stated or max((max(each.transfer.num_devices, each.peers) for each in recorded), default=0)
    if world_size and (shown > world_size or stated not in (0, world_size)):
        raise InputError(
            f"--world-size is {world_size}, but {capture} shows a job of {'' if stated else 'at least '}{shown} ranks; "
            "give the number of ranks that ran, which can be more than were profiled"
        )
    world = world_size or stated
    sized = _by_name((record.name, _with_members(record, groups, world)) for record in recorded)
    return sized or _by_name(_in_communication_json(capture))


def _by_name(transfers: Iterable[tuple[str, Transfer]]) -> dict[str, Transfer]:
    """Indexes transfers by name. A name that is used for two different transfers gets an empty one."""
    found: dict[str, Transfer] = {}
    for name, transfer in transfers:
        if found.setdefault(name, transfer) != transfer:
            found[name] = Transfer()
    return found


def _with_members(record: _Recorded, groups: dict[str, Any], world_size: int) -> Transfer:
    """Fills in the global ranks of a transfer's group, where they can be known.

    A capture numbers ranks within their group. The global ranks are known only if the metadata lists them, or if the
    group is as large as the whole job.
    """
    transfer = record.transfer
    listed = mapping(groups.get(record.group)).get("global_ranks")
    if isinstance(listed, list) and listed and all(isinstance(rank, int) for rank in listed):
        if transfer.num_devices in (0, len(listed)):
            return replace(transfer, num_devices=len(listed), ranks=tuple(sorted(listed)))
    elif world_size and world_size == (transfer.num_devices or record.peers):
        return replace(transfer, num_devices=world_size, ranks=tuple(range(world_size)))
    return transfer


def _whole(value: object) -> int:
    """Returns a plausible positive count, or else 0. The profiler writes an unknown one as -1, signed or unsigned."""
    return value if isinstance(value, int) and 0 < value < 2**40 and value != _NO_RANK else 0


def _in_database(database: CaptureDatabase) -> Iterator[_Recorded]:
    table = "COMMUNICATION_OP"
    if not database.columns(table):
        return
    peers = {}
    if {"groupName", "srcRank", "dstRank"} <= set(database.columns("COMMUNICATION_TASK_INFO")):
        ends = (f"SELECT groupName, {end} AS rank FROM COMMUNICATION_TASK_INFO" for end in ("srcRank", "dstRank"))
        counted = f"SELECT groupName, COUNT(*) FROM ({' UNION '.join(ends)}) WHERE rank >= 0 AND rank < ? GROUP BY 1"
        peers = dict(database.rows(counted, [_NO_RANK]))
    has_dtypes = database.columns("ENUM_HCCL_DATA_TYPE")
    dtypes = dict(database.rows("SELECT id, name FROM ENUM_HCCL_DATA_TYPE")) if has_dtypes else {}
    texts = (database.text(table, name) for name in ("opName", "groupName"))
    numbers = (database.column(table, name) for name in ("groupName", "count", "dataType", "rankSize"))
    for name, group, key, count, dtype, size in database.rows(f"SELECT {', '.join((*texts, *numbers))} FROM {table}"):
        yield _Recorded(name, Transfer(_whole(count), dtypes.get(dtype, ""), _whole(size)), group, peers.get(key, 0))


def _database_metadata(database: CaptureDatabase) -> dict[str, Any]:
    if not database.columns("META_DATA"):
        return {}
    rows = database.rows("SELECT name, value FROM META_DATA WHERE name IN ('parallel_group_info', 'distributed_args')")
    try:
        return {name: json.loads(str(value)) for name, value in rows}
    except ValueError as error:
        raise Unreadable(database.path, f"META_DATA describes the groups in invalid JSON ({error})") from error


def _in_timeline(capture: Capture) -> Iterator[_Recorded]:
    groups: dict[str, str] = {}
    found: list[tuple[str, Transfer, str]] = []
    ends: set[object] = set()
    for event in (event for path in capture.timeline.files for event in events(path)):
        name, args = str(event.get("name")), mapping(event.get("args"))
        if name == "thread_name" and (lane := re.fullmatch(r"Group (.+) Communication", str(args.get("name")))):
            groups[_lane(event)] = lane[1]
        elif "count" in args and "alg_type" in args:
            transfer = Transfer(_whole(args["count"]), str(args.get("data_type", "")), _whole(args.get("rank_size")))
            found.append((name, transfer, _lane(event)))
        else:
            ends.update(args[end] for end in ("src rank", "dst rank") if args.get(end) == 0 or _whole(args.get(end)))
    # An event between two ranks does not name its group, so peers can be counted only if there is just one group.
    peers = len(ends) if len(groups) == 1 else 0
    return (_Recorded(name, transfer, groups.get(lane, ""), peers) for name, transfer, lane in found)


def _lane(event: dict[str, Any]) -> str:
    return f"{event.get('pid')}/{event.get('tid')}"


def _in_communication_json(capture: Capture) -> Iterator[tuple[str, Transfer]]:
    for step in read_json(capture.sidecar("communication.json")).values():
        for operations in mapping(step).values():
            for name, operation in mapping(operations).items():
                links = mapping(mapping(operation).get("Communication Bandwidth Info"))
                # SDMA is the sum of HCCS, PCIE and SIO.
                sizes = (mapping(links.get(link)).get("Transit Size(MB)") for link in ("RDMA", "SDMA"))
                megabytes = sum(size for size in sizes if isinstance(size, int | float) and 0 < size < 1e9)
                yield name.partition("@")[0], Transfer(transit_bytes=round(megabytes * 1e6))
