"""Small valid cases for every operator, and invalid ones with the words that their refusal must hold."""

from opledger.collectors.operators.catalogue import load_catalogue
from opledger.core.case import Case
from opledger.core.tensors import parse_specs

CATALOGUE = load_catalogue()


def case(kernel, inputs, outputs=None, **attrs):
    return Case.of(kernel, parse_specs(inputs), parse_specs(outputs) if outputs else (), attrs)


FIA = "FusedInferAttentionScore"
CACHE = "bf16[3,16,2,32]; bf16[3,16,2,32]"

VALID = [
    case("MatMulV2", "bf16[33,64]; bf16[48,64]"),
    case("MatMulV2", "fp32[1,64]; fp32[64,40]"),
    case("MatMulV2", "fp16[20,64]; fp16[64,64]:nz"),
    case("BatchMatMulV2", "bf16[6,20,32]; bf16[6,32,24]"),
    case("BatchMatMulV2", "fp16[2,3,32]; fp16[2,8,32]"),
    case("QuantBatchMatmulV3", "int8[20,64]; int8[64,96]:nz; fp32[96]"),
    case("QuantBatchMatmulV3", "int8[3,64]; int8[32,64]; fp32[32]; -; int32[32]; fp32[3]"),
    case("RmsNorm", "bf16[100,64]; bf16[64]"),
    case("RmsNorm", "fp32[4,8,128]; fp32[128]"),
    case("AddRmsNormBias", "bf16[5,64]; bf16[5,64]; bf16[64]"),
    case("AddRmsNormBias", "fp16[5,64]; fp16[5,64]; fp16[64]; fp16[64]"),
    case("AddRmsNorm", "bf16[5,64]; bf16[5,64]; bf16[64]"),
    case("SwiGlu", "bf16[70,128]"),
    case("Add", "bf16[70,64]; bf16[70,64]"),
    case("Add", "int64[7]"),
    case("Mul", "fp32[2,8,64]; fp32[2,8,1]"),
    case("Mul", "bf16[8,64]; bf16[]"),
    case("GatherV2", "bf16[1000,32]; int64[2,40]; int64[1]"),
    case("Index", "bf16[1000,32]; int64[40]"),
    case("_triton_rope", "bf16[1,40,4,64]; bf16[1,40,2,64]"),
    case("ApplyRotaryPosEmb", "fp16[2,3,4,128]; fp16[2,3,1,128]"),
    case("ReshapeAndCacheNdKernel", f"bf16[40,1,64]; bf16[40,1,64]; {CACHE}; int64[40]"),
    case(FIA, "bf16[4,4,64]; bf16[13,16,128]; bf16[13,16,128]", avg_seq_len=33),
    case(FIA, "bf16[20,4,64]; bf16[2,16,64]; bf16[2,16,64]", avg_seq_len=20, batch_size=1),
    case(
        FIA,
        "fp16[9,4,64]; fp16[9,16,128]; fp16[9,16,128]",
        actual_seq_lengths_values=[1, 6, 9],
        actual_seq_lengths_kv_values=[40, 17, 3],
    ),
    case(FIA, "bf16[3,8,1,512]; bf16[9,1,16,512]; bf16[9,1,16,512]; bf16[3,8,1,64]; bf16[9,1,16,64]", avg_seq_len=40),
    case(
        FIA,
        "bf16[24,2,128]; bf16[24,2,128]; bf16[24,2,128]; bf16[24,2,64]; bf16[24,2,64]",
        avg_seq_len=12,
        batch_size=2,
        kv_cache_mode="contiguous",
    ),
]

INVALID = [
    (case("MatMulV2", "bf16[4,64]; bf16[48,32]"), "no axis of 64"),
    (case("MatMulV2", "bf16[4,64]; fp32[48,64]"), "must be bf16"),
    (case("MatMulV2", "bf16[4,64]"), "takes the inputs x; weight"),
    (case("MatMulV2", "bf16[4,64]; bf16[4,64]", colour="red"), "takes no attributes"),
    (case("BatchMatMulV2", "bf16[2,4,64]; bf16[3,64,8]"), "shape [2,*,*]"),
    (case("QuantBatchMatmulV3", "bf16[4,64]; int8[64,32]; fp32[32]"), "x must be int8"),
    (case("QuantBatchMatmulV3", "int8[4,64]; int8[64,32]; fp32[64]"), "shape [32]"),
    (case("RmsNorm", "bf16[4,64]; bf16[32]"), "gamma must have shape [64]"),
    (case("AddRmsNormBias", "bf16[4,64]; bf16[5,64]; bf16[64]"), "residual"),
    (case("SwiGlu", "bf16[4,63]"), "even"),
    (case("Add", "bf16[4,64]; bf16[3,64]"), "broadcast"),
    (case("GatherV2", "bf16[10,4]; fp32[3]"), "int32 or int64"),
    (case("_triton_rope", "bf16[1,4,4,64]; bf16[1,5,2,64]"), "the key"),
    (case("ReshapeAndCacheNdKernel", f"bf16[49,1,64]; bf16[49,1,64]; {CACHE}; int64[49]"), "only 48 slots"),
    (case(FIA, "bf16[4,4,64]; bf16[11,16,128]; bf16[11,16,128]", avg_seq_len=33), "first axis of 12"),
    (case(FIA, "bf16[4,3,64]; bf16[13,16,128]; bf16[13,16,128]", avg_seq_len=33), "multiple of the key's"),
    (case(FIA, "bf16[4,4,64]; bf16[13,16,128]; bf16[13,16,128]"), "avg_seq_len"),
]
