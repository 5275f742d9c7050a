written_for: ATLAS_800_A3_752T_128G_DIE/vllm_ascend/vllm0.15.0_torch2.9.0_cann8.5

settings:
  op_plugin_version: 7.3.0

rules:
  - {ops: profiling.MemSet, kernels: MemSet, zero_cost: true}
  - {ops: profiling.allreduceAicpuKernel, kernels: allreduceAicpuKernel, category: communication}

# Kernels seen in whole-model profiles that no simulator operator asks for. Each becomes a `profiling.<kernel>` entry.
profiled: [
  AddAiCore, AddRmsNormDynamicQuantAiCore, ApplyTopKTopPCustom, ArgMaxV2, AscendQuantV2Aicore,
  [AsStrided, AsStridedAiCore], AsStridedAiCore, BatchMatMulNd, BroadcastTo, DSARandomUniform, Fill, GreaterEqual,
  [Less, LessAiCore], LinearIndex, Log, [LogicalAnd, LogicalAndAiCore], [LogicalNot, LogicalNotAiCore],
  [MaskedFill, MaskedFillAiCore], Muls, Neg, [PadV3, PadV3AiCore], PagedCacheLoadNdKernel,
  reshape_and_cache_200000000, RINGMLAPrefillBF16Kernel, [Slice, SliceAiCore], SoftmaxV2, Sort, [Sub, SubAiCore],
  Tile, TransData, [Transpose, TransposeAiCore], TransposeAiCore,
]
