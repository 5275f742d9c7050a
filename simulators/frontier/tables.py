"""Writing Frontier's files: each model with its tables, the all-reduces, and the launcher. Times are in ms."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Any

from opledger.core.finding import Finding
from opledger.simulators.common.interface import Export, Incomplete
from opledger.simulators.exporting.decoder import Decoder
from opledger.simulators.exporting.reader import Contents
from opledger.simulators.exporting.rows import Rows, csv_bytes
from opledger.simulators.exporting.work import ATTENTION, Work
from opledger.simulators.frontier.queries import NORMS, FrontierQueries, cache_write_of

LAUNCHER = "launcher.py"
MODELS = "data/config/models"

# Each tree of a forest sees a random two thirds of the rows, and would give a row that it lacks its neighbour's time.
# With so many copies every tree sees every size, and a table of one size is long enough for cross-validation.
_COPIES = 16
# Frontier checks these against the model. `CUDA_EVENT` is its name for the tables that it uses without graphs.
_ABOUT = {"profiling_precision": "BF16", "model_arch": "generic", "model_architecture_profile": "generic"}
_ABOUT |= {"quant_signature": "none", "measurement_type": "CUDA_EVENT"}
# The block size by which Frontier picks attention's rows unless it is told another.
_BLOCK_SIZE = 16

_Record = dict[str, Any]


def profiling_directory(contents: Contents) -> Export:
    device, rows, findings = contents.stack.device, contents.rows, list[Finding]()
    models: dict[tuple[str, Decoder], dict[int, FrontierQueries]] = defaultdict(dict)
    for queries in (each for each in contents.queries if isinstance(each, FrontierQueries)):
        name = re.sub(r"[^\w.-]|^[.-]|^$", "_", queries.workload.name, flags=re.ASCII)[:100]
        models[name, queries.decoder][queries.layout.tp] = queries
    if not models:
        raise Incomplete(
            "Frontier's tables are a model's own; `opledger run --model DIR --simulator frontier` measures one"
        )
    files, names = {}, []
    for (name, decoder), by_tp in models.items():
        # Models of one name both lose it, so that a command for the earlier one fails and gets no other's times.
        if sum(name == other for other, _ in models) > 1:
            name = f"{name}-{hashlib.sha256(repr(astuple(decoder)).encode()).hexdigest()[:8]}"
        layouts, folder = [by_tp[tp] for tp in sorted(by_tp)], f"data/profiling/compute/{device}/{name}"
        attention = [record for queries in layouts for record in _attention(queries, rows)]
        if not any(record["is_prefill"] for record in attention):
            message = (
                "has no row of a prefill, without which Frontier does not start; --simulator frontier measures one"
            )
            findings.append(Finding("prefill", "warning", message, f"{folder}/attention.csv"))
        files[f"{MODELS}/{name}.json"] = _json(config_of(decoder))
        files[f"{folder}/linear_op.csv"] = _table(_linear(decoder, layouts, rows))
        files[f"{folder}/attention.csv"] = _table(attention)
        names.append(name)
    if reduces := [_all_reduce(work, rows) for work in rows if work.kind == "all_reduce"]:
        files[f"data/profiling/network/{device}/all_reduce.csv"] = _table(reduces)
    described = {"name": device, "num_devices_per_node": contents.device.per_node}
    described |= {
        "fp16_tflops": contents.device.flops_s / 2**40,
        "total_memory_gb": contents.device.memory_bytes / 2**30,
    }
    files |= {"device.json": _json(described), LAUNCHER: Path(__file__).with_name(LAUNCHER).read_bytes()}
    return Export(files, {"device": device, "network": device, "models": sorted(names)}, findings)


def config_of(decoder: Decoder) -> _Record:
    """The model as Frontier reads it. It has only sizes, so that nothing else makes Frontier scale a measured time."""
    return {
        "model_type": decoder.model_type,
        "num_hidden_layers": decoder.layers,
        "hidden_size": decoder.width,
        "intermediate_size": decoder.inner,
        "num_attention_heads": decoder.heads,
        "num_key_value_heads": decoder.kv_heads,
        "head_dim": decoder.head_dim,
        "vocab_size": decoder.vocabulary,
        "max_position_embeddings": decoder.positions,
        "hidden_act": "silu",
        "torch_dtype": "bfloat16",
    }


def _linear(decoder: Decoder, layouts: Sequence[FrontierQueries], rows: Rows) -> Iterator[_Record]:
    times: dict[tuple[int, int], _Record] = defaultdict(dict)
    for queries in layouts:
        for op, curve in queries.by_tokens().items():
            for work in rows.curves[curve]:
                times[1 if op in NORMS else queries.layout.tp, work.size] |= _time(op, work, rows)
    sizes = {"n_head": decoder.heads, "n_kv_head": decoder.kv_heads, "n_embd": decoder.width}
    sizes |= {"n_expanded_embd": decoder.inner, "vocab_size": decoder.vocabulary}
    # Frontier expects a false `use_qk_norm` of these models, although a Qwen3's projection is timed with its norms.
    sizes |= {"use_gated_mlp": True, "use_qk_norm": False}
    for (tp, tokens), own in sorted(times.items()):
        yield {"num_tensor_parallel_workers": tp, "num_tokens": tokens, **sizes, **_ABOUT, **own}


def _attention(queries: FrontierQueries, rows: Rows) -> Iterator[_Record]:
    decoder, tp = queries.decoder, queries.layout.tp
    heads = decoder.attention(tp)
    sizes = {"n_embd": decoder.width, "n_q_head": decoder.heads, "n_kv_head": decoder.kv_heads}
    sizes |= {"block_size": _BLOCK_SIZE, "num_tensor_parallel_workers": tp}

    def record(work: Work, times: _Record) -> _Record:
        prefill = work.kind != "decode"
        lengths = {"prefill_chunk_size": work.size * prefill, "kv_cache_size": 0 if prefill else work.size - 1}
        step = {"batch_size": work.batch, "is_prefill": prefill, "total_tokens": work.size if prefill else work.batch}
        return sizes | lengths | step | _ABOUT | {f"time_stats.attn_{kind}.median": "" for kind in ATTENTION} | times

    for work in (*rows.curves.get(("decode", heads), ()), *rows.curves.get(("prefill", heads), ())):
        # An engine's attention has written the cache, and Frontier takes a missing column for no time.
        saving = {} if rows.by_engine else _time("attn_kv_cache_save", cache_write_of(work), rows)
        yield record(work, _time(f"attn_{work.kind}", work, rows) | saving)
    for work in () if rows.by_engine else rows.curves.get(("cache_write", heads[1:]), ()):
        yield record(work, _time("attn_kv_cache_save", work, rows))


def _all_reduce(work: Work, rows: Rows) -> _Record:
    (ranks,) = work.shape
    sizes = {"collective": "all_reduce", "num_workers": ranks, "devices_per_node": ranks, "size": 2 * work.size}
    return sizes | _time("all_reduce", work, rows)


def _time(op: str, work: Work, rows: Rows) -> _Record:
    return {f"time_stats.{op}.median": rows[work].us / 1000}


def _table(records: Iterable[_Record]) -> bytes:
    copies = [record | {"copy": copy} for record in records for copy in range(_COPIES)]
    header = list({name: None for record in copies for name in record})
    return csv_bytes(header, ([record.get(name, "") for name in header] for record in copies))


def _json(content: _Record) -> bytes:
    return f"{json.dumps(content, indent=1)}\n".encode()
