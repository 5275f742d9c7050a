"""Small cases for DeepSeek-V4's kernels: valid ones, and invalid ones with the words that their refusal must hold."""

from opledger.core.case import Case
from opledger.core.tensors import parse_specs


def case(kernel, inputs, outputs=None, **attrs):
    return Case.of(kernel, parse_specs(inputs), parse_specs(outputs) if outputs else (), attrs)


def lengths(ends, kv):
    return {"actual_seq_lengths_values": ends, "actual_seq_lengths_kv_values": kv}


INDEXER, ATTENTION, GATING = "VllmQuantLightningIndexer", "SparseAttnSharedkv", "MoeGatingTopKHash"
SMALL_HEAD = {"head_dim": 32, "rope_head_dim": 8}
# A first prefill, a later chunk that starts inside a group, and a decode.
MIXED = lengths([37, 43, 44], [37, 131, 256])
SPLIT = "fp32[3]; fp32[24]"

V4_VALID = [
    case("Compressor", "bf16[44,64]", cmp_ratio=4, **SMALL_HEAD, **MIXED),
    case("Compressor", "fp16[44,64]", cmp_ratio=128, **SMALL_HEAD, **MIXED),
    case(INDEXER, "int8[44,4,32]", topk=8, block_size=16, **MIXED),
    case(ATTENTION, "bf16[44,2,32]", cmp_ratio=4, topk=8, window=16, block_size=16, **MIXED),
    case(ATTENTION, "fp16[44,2,32]", cmp_ratio=128, window=16, block_size=16, **MIXED),
    case(ATTENTION, "bf16[3,2,32]", cmp_ratio=1, avg_seq_len=200),
    case("ScatterNdUpdateV2", "bf16[3,16,1,32]; int32[5,2]; bf16[5,1,32]"),
    case("InplacePartialRotaryMul", "bf16[5,2,96]"),
    case("HcPreInvRms", "bf16[5,4,32]"),
    case("HcPreSinkhorn", f"fp32[5,24]; bf16[5,4,32]; {SPLIT}"),
    case("HcPre", f"bf16[1,5,4,32]; fp32[24,128]; {SPLIT}", sinkhorn_iters=2),
    case("HcPost", "bf16[5,32]; bf16[5,4,32]; fp32[5,4]; fp32[5,4,4]"),
    case("HcHead", "bf16[5,4,32]; fp32[4,128]; fp32[1]; fp32[4]"),
    case(GATING, "fp32[9,16]; bf16[16]", k=3),
    case(GATING, "fp32[9,16]; int64[1,9]; int32[50,3]"),
    case("ClampedSwiGlu", "bf16[5,32]; bf16[5,32]"),
    case("Tile", "bf16[5,1,8]", "bf16[5,4,8]"),
    case("Tile", "int64[9]", repeats=2),
    case("SliceScatter", "bf16[5,16]; bf16[5,12]"),
    case("DynamicQuantFp8", "bf16[5,48]"),
]

V4_INVALID = [
    (case("Compressor", "bf16[4,64]", avg_seq_len=9), "needs the attribute cmp_ratio"),
    (case("Compressor", "bf16[4,64]", avg_seq_len=9, cmp_ratio=8), "4 or 128"),
    (case("Compressor", "bf16[4,64]", avg_seq_len=9, cmp_ratio=4, head_dim=32), "at most head_dim"),
    (case(INDEXER, "bf16[4,4,128]", avg_seq_len=9), "must be int8"),
    (case(INDEXER, "int8[4,4,128]", avg_seq_len=9, topk=0), "positive whole number"),
    (case(INDEXER, "int8[4,4,128]; int8[2,128,1,128]", avg_seq_len=9), "alone, or all 9 slots"),
    (case(ATTENTION, "bf16[4,2,32]", cmp_ratio=4), "needs the attribute avg_seq_len"),
    (case(ATTENTION, "bf16[4,2,32]", avg_seq_len=9, cmp_ratio=128, topk=8), "has no attribute topk"),
    (case("ScatterNdUpdateV2", "bf16[1,4,32]; int32[5,2]; bf16[5,32]"), "only 4 rows"),
    (case("InplacePartialRotaryMul", "bf16[5,2,32]"), "cannot rotate 64 of 32"),
    (case("HcPreInvRms", "bf16[5,128]"), "(tokens, streams, width)"),
    (case("HcPreSinkhorn", f"fp32[5,20]; bf16[5,4,32]; {SPLIT}"), "the mixes must have shape [5,24]"),
    (case("HcPre", f"bf16[5,4,32]; fp32[24,128]; {SPLIT}", sinkhorn_iters=0), "sinkhorn_iters"),
    (case("HcPost", "bf16[5,32]; bf16[5,4,32]; fp32[5,4]; fp32[5,4,3]"), "[5,4,4]"),
    (case("HcHead", "bf16[5,4,32]; fp32[4,32]; fp32[1]; fp32[4]"), "[4,128]"),
    (case(GATING, "fp32[9,16]"), "needs the attribute k"),
    (case(GATING, "fp32[9,16]; int64[9]; int32[50,3]", k=2), "the table must have shape [*,2]"),
    (case("ClampedSwiGlu", "bf16[5,32]; bf16[5,16]"), "up must have shape [5,32]"),
    (case("Tile", "bf16[5,2,8]", "bf16[5,3,8]"), "gives bf16[5,2,8]"),
    (case("SliceScatter", "bf16[5,16]; bf16[4,12]"), "along one axis"),
    (case("DynamicQuantFp8", "bf16[5,48]", "int8[5,48]"), "must be fp8"),
]
