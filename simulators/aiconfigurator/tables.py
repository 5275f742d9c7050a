"""Writing a systems directory: the device's description, and a Parquet file for each table. Times are in ms."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from opledger.core.finding import Finding
from opledger.core.stack import Stack
from opledger.simulators.aiconfigurator.queries import AiConfiguratorQueries
from opledger.simulators.common.interface import Export
from opledger.simulators.exporting.reader import Contents
from opledger.simulators.exporting.rows import Rows
from opledger.simulators.exporting.work import Kind, Work

# Of its backends, only this one has been run. A stack without an engine is filed under it too.
BACKEND = "vllm"
TABLES: Mapping[Kind, str] = {
    "product": "gemm_perf",
    "prefill": "context_attention_perf",
    "decode": "generation_attention_perf",
    "experts": "moe_perf",
    "all_reduce": "custom_allreduce_perf",
    "all_gather": "nccl_perf",
    "reduce_scatter": "nccl_perf",
}
# The bytes that the simulator counts for one token and one unit of width, in the operators that it estimates.
ESTIMATED_BYTES: Mapping[Kind, int] = {"add_norm": 8, "swiglu": 6}

_FAMILIES = {"gemm": "gemm", "context": "attention", "generation": "attention", "moe": "moe"}
_BF16 = "bfloat16"


def systems_directory(contents: Contents) -> Export:
    stack, rows, findings = contents.stack, contents.rows, list[Finding]()
    records: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for work, keys in (*_keyed(rows), *_keyed_experts(contents)):
        row = rows[work]
        origin = {"implementation": row.implementation, "kernel_type": row.kernel_type}
        origin |= {"case_id": row.case_id, "run_id": row.run_id}
        records[TABLES[work.kind]].append(keys | {"latency": row.us / 1000} | origin)
    files, folders = {}, defaultdict[str, dict[str, Any]](dict)
    for table, own in sorted(records.items()):
        family, library = _FAMILIES.get(table.split("_")[0], "comm"), "nccl" if table == "nccl_perf" else BACKEND
        folder, sink = f"data/{stack.device}/{family}/{library}/{stack.version}", pa.BufferOutputStream()
        pq.write_table(pa.Table.from_pylist(own), sink)
        files[f"{folder}/{table}.parquet"] = sink.getvalue().to_pybytes()
        implementations = sorted({record["implementation"] for record in own})
        folders[folder][table] = {"status": "complete", "implementation": implementations}
    for folder, tables in folders.items():
        runtime = {"framework": folder.split("/")[3], "version": stack.version}
        about = {"schema_version": 1, "runtime": runtime, "tables": tables, "measured_on": _true_names(stack)}
        files[f"{folder}/collection_meta.yaml"] = _yaml(about)
    files[f"{stack.device}.yaml"] = _yaml(_system(contents, findings))
    return Export(files, {"system": stack.device, "backend": BACKEND, "version": stack.version}, findings)


def _true_names(stack: Stack) -> dict[str, str]:
    return {"stack": str(stack), "framework": stack.framework, "collectives": stack.communication_library}


def _keyed(rows: Rows) -> Iterator[tuple[Work, dict[str, Any]]]:
    for work in rows:
        if work.kind == "product":
            yield work, {"gemm_dtype": _BF16, "m": work.size, "n": work.shape[0], "k": work.shape[1]}
        elif work.kind in ("prefill", "decode"):
            heads = dict(zip(("num_heads", "num_key_value_heads", "head_dim"), work.shape, strict=True))
            # A decode's length is `isl` plus `step`.
            lengths = {"isl": 1, "step": work.size - 1} if work.kind == "decode" else {"isl": work.size, "step": 0}
            yield work, {"batch_size": work.batch, **lengths, **heads, "attn_dtype": _BF16, "kv_cache_dtype": _BF16}
        elif work.kind == "all_reduce":
            yield work, {"num_gpus": work.shape[0], "message_size": work.size}
        elif work.kind in ("all_gather", "reduce_scatter"):
            sizes = {"num_gpus": work.shape[0], "message_size": work.size * work.shape[0]}
            yield work, {"op_name": work.kind, "nccl_dtype": "half", **sizes}


def _keyed_experts(contents: Contents) -> Iterator[tuple[Work, dict[str, Any]]]:
    """The experts' rows are keyed by the whole model and its layout, so they are written for each measured one."""
    found: dict[tuple[int, ...], Work] = {}
    for queries in contents.queries:
        decoder, layout = queries.decoder, queries.layout
        if not (isinstance(queries, AiConfiguratorQueries) and decoder.experts):
            continue
        key = (decoder.width, decoder.inner, decoder.top_k, decoder.experts, layout.devices // layout.ep, layout.ep)
        for work in contents.rows.curves.get(queries.experts(1).curve, ()):
            # Where a rank gets only some of the tokens, several numbers of them give it the same work.
            ratio = layout.ep * work.shape[3] / decoder.top_k
            near = range(max(1, int((work.size - 1) * ratio)), int(work.size * ratio) + 2)
            alike = [tokens for tokens in near if queries.experts(tokens) == work]
            found |= {(*key, tokens): work for tokens in alike[:1] + alike[-1:]}
    names = ("hidden_size", "inter_size", "topk", "num_experts", "moe_tp_size", "moe_ep_size", "num_tokens")
    for sizes, work in sorted(found.items()):
        yield work, {"moe_dtype": _BF16, **dict(zip(names, sizes, strict=True)), "distribution": "uniform"}


def _system(contents: Contents, findings: list[Finding]) -> dict[str, Any]:
    device, stack = contents.device, contents.stack
    constant_s, bytes_s = _estimate(contents.rows, device.memory_bytes_s, findings)
    bandwidth = max(device.memory_bytes_s, int(bytes_s) + 1)
    return {
        "data_dir": f"data/{stack.device}",
        "gpu": {
            "mem_bw": bandwidth,
            "mem_bw_empirical_scaling_factor": round(bytes_s / bandwidth, 6),
            "mem_empirical_constant_latency": round(constant_s, 9),
            "mem_capacity": device.memory_bytes,
            "bfloat16_tc_flops": device.flops_s,
        },
        # The keys are required. A link that was not measured gets no bandwidth, so nothing plausible is scaled to it.
        "node": {"num_gpus_per_node": device.per_node, "intra_node_bw": device.link_bytes_s, "inter_node_bw": 0},
        "misc": {"nccl_mem": dict.fromkeys(range(1, 9), 0), "other_mem": 0, "nccl_version": stack.version},
    }


def _estimate(rows: Rows, peak_bytes_s: int, findings: list[Finding]) -> tuple[float, float]:
    """The simulator gives an operator without a table a constant time, plus its bytes over a bandwidth.

    Returns the two that fit the rows of norms and activations with the least relative error.
    """
    works = [work for work in rows if work.kind in ESTIMATED_BYTES]
    if not works:
        message = "no norm or activation is measured, so they are estimated at the best bandwidth, which is too fast"
        findings.append(Finding("estimate", "warning", message))
        return 0.0, peak_bytes_s
    seconds = np.array([rows[work].us / 1e6 for work in works])
    moved = np.array([ESTIMATED_BYTES[work.kind] * work.size * work.shape[0] for work in works])
    terms = np.column_stack([1 / seconds, moved / peak_bytes_s / seconds])
    constant, slowness = np.linalg.lstsq(terms, np.ones(len(works)), rcond=None)[0]
    if constant < 0:
        constant, slowness = 0.0, terms[:, 1].sum() / (terms[:, 1] ** 2).sum()
    if slowness <= 0 or np.ptp(moved) == 0:
        # The rows show no growth with size, so bytes are taken to move at the best rate.
        constant, slowness = max(0.0, np.median(seconds - moved / peak_bytes_s)), 1.0
    return float(constant), float(peak_bytes_s / slowness)


def _yaml(content: Mapping[str, Any]) -> bytes:
    return f"# Written by opledger, from measurements.\n{yaml.safe_dump(content, sort_keys=False)}".encode()
