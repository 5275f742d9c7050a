"""Databases of made-up times, in the style of msmodeling's collection tools."""

import csv

import yaml
from made_up import A3

from opledger.core.tensors import parse_specs, to_cells

AVERAGE, PROFILED = "Average Duration(us)", "Profiling Average Duration(us)"
ENTRIES = {
    "aten.mm.default": {"kernel_type": "MatMulV2", "alternate_kernel_types": ["MatMulV3", "MatMulCommon"]},
    "aten.add.Tensor": {"kernel_type": "Add", "query_mode": "elementwise"},
    "tensor_cast.rms_norm.default": {"kernel_type": "RmsNorm"},
    "tensor_cast.attention.default": {"kernel_type": "FusedInferAttentionScore", "query_mode": "attention_special"},
    "tensor_cast.all_reduce.default": {"kernel_type": "hcom_allReduce_", "category": "communication"},
}


def row(inputs, outputs, average=0, profiled=0, **cells):
    tensors = {}
    for side, specs in (("Input", inputs), ("Output", outputs)):
        shapes, dtypes, formats = to_cells(parse_specs(specs))
        tensors |= {f"{side} Shapes": f'"{shapes}"', f"{side} Data Types": dtypes, f"{side} Formats": formats}
    return {
        "OP State": "dynamic",
        "Accelerator Core": "MIX_AIC",
        **tensors,
        AVERAGE: average,
        PROFILED: profiled,
    } | cells


def product(tokens, *times, **cells):
    return row(f"bf16[{tokens},64]; bf16[32,64]", f"bf16[{tokens},32]", *times, **cells)


def norm(tokens, *times, **cells):
    return row(f"bf16[{tokens},64]; bf16[64]", f"bf16[{tokens},64]", *times, **cells)


def attention(context, *times, **cells):
    inputs = "bf16[2,4,16]; bf16[8,128,32]; bf16[8,128,32]"
    return row(inputs, "bf16[2,4,16]", *times, **{"Runtime avg_seq_len": context} | cells)


def collective(message_bytes, microseconds, ranks=16, tier=1):
    key = {"message_bytes": message_bytes, "num_devices": ranks, "dtype": "DT_BF16", "topology_tier": tier}
    return key | {"Duration(us)": microseconds}


def write_database(root, stack=A3, entries=None, header=None, library="hccl/v8.5", **tables):
    directory, shared = root / str(stack), root / stack.device / library
    mapping = {"device": stack.device, "communication_data_ref": f"../../{library}/", **(header or {})}
    for folder in (directory, shared):
        folder.mkdir(parents=True, exist_ok=True)
    (directory / "op_mapping.yaml").write_text(
        yaml.safe_dump(mapping | {"operator_mappings": ENTRIES | (entries or {})})
    )
    for kernel, rows in tables.items():
        with ((shared if kernel.startswith("hcom_") else directory) / f"{kernel}.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, list({heading: None for cells in rows for heading in cells}))
            writer.writeheader()
            writer.writerows(rows)
    return directory
