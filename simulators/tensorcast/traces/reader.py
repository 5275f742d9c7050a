"""Reading a trace file as a stream, keeping each distinct call once."""

import codecs
import gzip
import itertools
import math
import zlib
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import ijson

from opledger.core.errors import InputError
from opledger.documents.paths import near_miss
from opledger.simulators.tensorcast.traces.calls import Call, Trace
from opledger.simulators.tensorcast.traces.query_file import read_queries
from opledger.simulators.tensorcast.traces.reprs import parse, parse_inputs

MAX_DISTINCT_CALLS = 100_000
MAX_DISTINCT_CHARACTERS = 2**27

_HOW = "write one by giving the simulator --compile --chrome-trace-file FILE"


def read_trace(path: str | Path) -> Trace:
    """A Chrome trace, or query demands if the name ends in `.jsonl`. A further `.gz` means gzip."""
    name = Path(path).name.lower()
    opener: Any = gzip.open if name.endswith(".gz") else open
    try:
        with opener(path, "rb") as file:
            if not file.peek(1):
                raise InputError(f"{path} is empty; {_HOW}")
            if file.peek(3).startswith(codecs.BOM_UTF8):
                file.read(3)
            start = file.tell()
            if name.removesuffix(".gz").endswith(".jsonl"):
                trace = read_queries(str(path), file)
            else:
                trace = _read_events(str(path), ijson.items(file, "traceEvents.item", use_float=True))
            if not trace.calls:
                file.seek(start)
                raise InputError(f"{path} {_instead(file)}; {_HOW}")
            return trace
    except (OSError, EOFError, zlib.error) as error:
        advice = near_miss(Path(path)) if isinstance(error, FileNotFoundError) else ""
        raise InputError(f"trace {path} cannot be read: {getattr(error, 'strerror', None) or error}{advice}") from None
    except (ijson.JSONError, UnicodeError) as error:
        cause = str(error).splitlines()[0][:80]
        raise InputError(
            f"trace {path} is not whole JSON in UTF-8 ({cause}); "
            "a gzipped trace must end in .gz, and query demands in .jsonl"
        ) from None


def _instead(file: IO[bytes]) -> str:
    start = itertools.islice(ijson.parse(file, multiple_values=True), 10_000)
    if any(prefix in ("misses", "m1") for prefix, _, _ in start):
        return "is a miss report, which lacks dtypes, rank groups and sequence lengths"
    return "holds no operator calls of the simulator"


def _read_events(name: str, events: Iterable[Any]) -> Trace:
    positions: dict[tuple[str, str, str], int] = {}
    calls: list[Call] = []
    counts: list[int] = []
    times: list[float] = []
    order = array("I")
    model, characters = None, 0
    for number, event in enumerate(events):
        try:
            if event["ph"] != "X":
                continue
            # Each performance model of a simulation repeats every call under a pid of its own.
            if not calls:
                model = event.get("pid")
            elif event.get("pid") != model:
                continue
            key = (event["name"], event["args"]["Inputs"], event["args"]["Output"])
            position = positions.get(key)
            if position is None:
                characters += sum(map(len, key))
                _check_size(name, len(calls), characters)
                position = positions[key] = len(calls)
                calls.append(_call(*key))
                counts.append(0)
                times.append(0.0)
            if not 0 <= event["dur"] < math.inf:
                raise ValueError(f"its duration is {event['dur']}")
            times[position] += event["dur"]
        except (KeyError, TypeError):
            raise InputError(
                f"trace {name}, event {number}: needs ph, name, a number dur, args.Inputs and args.Output; {_HOW}"
            ) from None
        except ValueError as error:
            raise InputError(f"trace {name}, event {number}: {error}") from None
        counts[position] += 1
        order.append(position)
    width, routing = _tensor_parallel(calls), _routing(calls)
    tower, related = _tower(calls), _related(calls, order) | _full_attention(calls)
    placed = (
        replace(
            call,
            tensor_parallel=width,
            routing=routing if call.name.startswith("grouped_matmul") else None,
            in_tower=position in tower,
            related=related.get(position, ()),
        )
        for position, call in enumerate(calls)
    )
    return Trace(name, tuple(placed), (*counts,), (*times,), order)


def _check_size(name: str, calls: int, characters: int) -> None:
    if calls >= MAX_DISTINCT_CALLS or characters > MAX_DISTINCT_CHARACTERS:
        raise InputError(
            f"trace {name} has more than {MAX_DISTINCT_CALLS} distinct calls, or more than "
            f"{MAX_DISTINCT_CHARACTERS >> 20} MiB of them; split it"
        )


def _call(op: str, inputs: str, output: str) -> Call:
    if not all(isinstance(text, str) for text in (op, inputs, output)):
        raise ValueError("its name, Inputs and Output must be text")
    args, kwargs = parse_inputs(inputs)
    return Call(op, args, parse(output), kwargs)


def _routing(calls: list[Call]) -> tuple[int, int] | None:
    """The experts on one device and those of one token, from the router and the group that exchanges tokens."""
    chosen = {call.inputs[1].shape[-1] for call in calls if call.name == "init_routing_v2" and call.inputs[1:]}
    routers = (call for call in calls if call.name == "topk" or call.name.startswith("moe_gating_top_k"))
    experts = max((call.inputs[0].shape[-1] for call in routers if call.inputs), default=0)
    groups = (call.args[-1] for call in calls if call.name == "all_to_all" and call.args)
    pool = experts // max((len(group) for group in groups if isinstance(group, tuple) and group), default=1)
    return (pool, min(pool, *chosen)) if pool and len(chosen) == 1 else None


def _tower(calls: list[Call]) -> range:
    """The positions of a vision tower's calls.

    It runs between the embedding of the prompts and the next call on their tokens, and begins with a convolution.
    """
    patches = next((at for at, call in enumerate(calls) if call.name == "convolution"), 0)
    ids = next((call.inputs[-1].shape for call in calls[:patches] if call.name == "embedding" and call.inputs), None)
    on_tokens = [at for at, call in enumerate(calls) if ids and any(x.shape[:2] == ids for x in call.inputs)]
    after = next((at for at in on_tokens if at > patches), 0)
    return range(max((at for at in on_tokens if at < patches), default=0) + 1, after)


def _related(calls: list[Call], order: Sequence[int]) -> dict[int, tuple[Call, ...]]:
    """The related calls of those that have any, by position. A layer's are the ones since the attention before it."""
    if not any(call.name == "sparse_attn_sharedkv" for call in calls):
        return {}
    compressors = {at: call for at, call in enumerate(calls) if call.name == "compressor"}
    related, layer = dict.fromkeys(compressors, tuple(compressors.values())), list[Call]()
    for position in order:
        if calls[position].name == "sparse_attn_sharedkv":
            related.setdefault(position, tuple(layer))
            layer.clear()
        elif calls[position].name in ("compressor", "quant_lightning_indexer", "scatter_nd_update_mla"):
            layer.append(calls[position])
    return related


def _full_attention(calls: list[Call]) -> dict[int, tuple[Call, ...]]:
    """The step's first paged attention, for each position of a linear attention."""
    paged = [call for call in calls if call.name in ("attention", "attention_quant") and call.args[6:7] != (None,)]
    return {at: tuple(paged[:1]) for at, call in enumerate(calls) if call.name == "linear_attention"}


def _tensor_parallel(calls: list[Call]) -> int | None:
    """The size of the groups that reduce, which is the tensor-parallel size. None if they differ."""
    reducing = (call for call in calls if call.name.endswith(("all_reduce", "reduce_scatter")) and call.args)
    sizes = {len(call.args[-1]) for call in reducing if isinstance(call.args[-1], tuple)} or {1}
    return sizes.pop() if len(sizes) == 1 else None
