"""Databases of made-up times for TensorCast's newer reader, with the forms of entries and rows that it reads."""

import json
from dataclasses import replace

from made_up import A3
from their_database import AVERAGE, PROFILED, collective, product, write_database

V23 = replace(A3, version="vllm0.23.0rc1_torch2.10.0_cann9.0.1")
V27 = replace(A3, version="vllm0.27.1_torch2.10.0_cann9.1.0")
TENSOR_COLUMNS = [f"{side} {name}" for side in ("Input", "Output") for name in ("Shapes", "Data Types", "Formats")]


def line(shapes, dtypes, outputs, output_dtypes, microseconds, formats=None, column=AVERAGE, **cells):
    """A row whose cells are spelled exactly as given."""
    plain = (";".join(["ND"] * len(cell.split(";"))) for cell in (dtypes, output_dtypes))
    input_formats, output_formats = (given or own for given, own in zip(formats or ("", ""), plain, strict=True))
    texts = (shapes, dtypes, input_formats, outputs, output_dtypes, output_formats)
    return dict(zip(TENSOR_COLUMNS, texts, strict=True)) | {column: microseconds} | cells


def compressor(tokens, context, microseconds, **cells):
    """Rows that differ in `context` have the same tensors."""
    workload = {"Runtime v4_workload": json.dumps({"tokens": tokens, "kv_lengths": [context]})}
    dtypes, formats = "DT_BF16;DT_FLOAT;DT_UNDEFINED;DT_INT32", ("ND;ND;NULL;ND", "")
    return line(f"{tokens},64;4,32;;1", dtypes, "1,32", "DT_BF16", microseconds, formats, **workload | cells)


def experts(tokens, microseconds, weight="INT8", **more):
    """Its empty slots have dtypes, by which the reader recognises the kernel."""
    shapes = f"{tokens},2048;16,2048,4096;;16,4096;;;;16;{tokens}"
    dtypes = f"INT8;{weight};INT32;DT_BF16;FLOAT;FLOAT16;FLOAT16;INT64;FLOAT"
    return line(shapes, dtypes, f"{tokens},4096", "DT_BF16", microseconds, ("ND;FRACTAL_NZ" + ";ND" * 7, ""), **more)


def requests(lengths, microseconds, **cells):
    """A decode, as another writer describes it."""
    described = {
        "avg_seq_len": sum(lengths) // len(lengths),
        "sparse_mode": 3,
        "num_key_value_heads": 2,
        "actual_seq_lengths_kv_values": ",".join(map(str, lengths)),
    }
    cells |= {f"Runtime {name}": value for name, value in described.items()}
    query = f"{len(lengths)},4,16"
    return line(f"{query};8,128,32;8,128,32", "DT_BF16;DT_BF16;DT_BF16", query, "DT_BF16", microseconds, **cells)


def exchange(sent, received, microseconds):
    splits = {"input_split_sizes": json.dumps(sent), "output_split_sizes": json.dumps(received)}
    return collective(2 * sum(sent), microseconds, ranks=2, tier=2) | splits


def _ops(**entries):
    return {f"tensor_cast.{name}.default": entry for name, entry in entries.items()}


_MATCHED = {"category": "communication", "match_dtype": True}
ENTRIES = {
    V23: _ops(
        compressor={"kernel_type": "Compressor", "query_mode": "v4_physical", "physical_projection": {"contract": "x"}},
        quant_lightning_indexer={
            "kernel_type": "VllmQuantLightningIndexer",
            "query_mode": "attention_lightning_indexer",
        },
        scatter_nd_update_mla={"kernel_type": "ScatterNdUpdateV2", "query_mode": "scatter_nd_update_mla"},
        dynamic_quantize_symmetric={"kernel_type": "DynamicQuant", "compute_subcategory": "compute_scale"},
        grouped_matmul_quant_int4_swiglu={"kernel_type": "GroupedMatmulSwigluQuantV2", "notes": "W4A8"},
        all_reduce={"kernel_type": "hcom_allReduce_", **_MATCHED},
        all_to_all={"kernel_type": "hcom_alltoallv_", "match_split_sizes": True, **_MATCHED},
    )
    | {"tensor_cast.grouped_matmul_quant.packed": {"kernel_type": "GroupedMatmul", "query_mode": "v4_grouped_moe"}},
    V27: _ops(
        grouped_matmul_quant={
            "kernel_type": "GroupedMatmul",
            "query_mode": "grouped_moe",
            "fixed_capacity_first_dim": 6656,
        },
        init_routing_v2={"kernel_type": "MoeDistributeDispatchV2", "query_mode": "moe_distribute"},
        linear_attn_causal_conv={"kernel_type": "CausalConv1d", "tc_input_count": 1},
        linear_attn_recurrent_gated_delta_rule={
            "kernel_type": "RecurrentKda",
            "tc_input_count": 3,
            "skip_base_exact": True,
        },
    ),
}
TABLES = {
    V23: {
        "Compressor": [compressor(1, 128, 5), compressor(16, 128, 9), compressor(1, 4096, 7, Calls="61")],
        "GroupedMatmul": [experts(8, 40, **{"Runtime swiglu_limit": "10.0"}), experts(128, 60, "DT_INT4")],
        "GroupedMatmulSwigluQuantV2": [line("8,64;2,1,4,16,64", "INT8;DT_INT4", "8,32;8", "INT8;FLOAT", 35)],
        "VllmQuantLightningIndexer": [line("1,8,128;;1,8", "INT8;INT8;FLOAT16", "1,1,512", "INT32", 21)],
        "ScatterNdUpdateV2": [line("9,128,1,1;1,2;1,1,1", "FLOAT16;INT32;FLOAT16", "9,128,1,1", "FLOAT16", 3)],
        "DynamicQuant": [
            line("8,64", "DT_BF16", "8,64;8", "INT8;FLOAT", 4),
            line("8,64", "DT_BF16", "8,64;", "INT8;FLOAT", 6),
            line("8,64", "DT_FLOAT16", "8,64;8", "INT8;FLOAT", 8),
        ],
        "Cast": [line("8,1", "FLOAT", "8,1", dtype, time) for dtype, time in (("DT_BF16", 2), ("FLOAT16", 3))],
        "FusedInferAttentionScore": [requests([200], 11), requests([200] * 16, 30), requests([100, 300] * 8, 33)],
        "MatMulV2": [product(300, 7, 9), product(200, 0, 6)],
        "hcom_allReduce_": [
            collective(1024, time) | {"dtype": dtype} for dtype, time in (("INT64", 22), ("DT_BF16", 20), ("FP32", 21))
        ],
        "hcom_alltoallv_": [exchange([500, 12], [500, 3], 15), exchange([256, 256], [256, 256], 12)],
    },
    V27: {
        # The whole buffer would take longer than this at the device's peak, but few of its tokens are real.
        "GroupedMatmul": [experts(6656, 50, column=PROFILED), experts(6656, 45, "DT_INT4", column=PROFILED)],
        "CausalConv1d": [line("16,96;4,96;;9,3,96", "DT_BF16;DT_BF16;DT_UNDEFINED;DT_BF16", "16,96", "DT_BF16", 12)],
        "RecurrentKda": [line("1,16,6,8;1,16,6,8;1,16,6,8", "DT_BF16;DT_BF16;DT_BF16", "1,16,6,8", "DT_BF16", 45)],
    },
}


def write_newer(root, stack, *kernels, **tables):
    """With the usual tables of `kernels` and the given `tables`, or else with all the usual ones."""
    tables |= {kernel: TABLES[stack][kernel] for kernel in (kernels if kernels or tables else TABLES[stack])}
    library = f"hccl/v{stack.versions['cann']}"
    return write_database(root, stack, ENTRIES[stack], library=library, **tables)
