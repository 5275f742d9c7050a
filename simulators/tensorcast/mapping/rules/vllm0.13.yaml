written_for: ATLAS_800_A3_752T_128G_DIE/vllm_ascend/vllm0.13.0_torch2.8.0_cann8.3

settings:
  op_plugin_version: 7.2.0

unmapped: [
  tensor_cast.dispatch_ffn_combine, tensor_cast.dispatch_ffn_combine_quant, tensor_cast.dispatch_ffn_combine_quant_int4,
  tensor_cast.dispatch_ffn_combine_fp8, tensor_cast.dispatch_ffn_combine_mxfp4,
]

rules:
  # CANN 8.3 has one product kernel and none of the *AiCore variants.
  - {ops: aten.mm, kernels: MatMulV2}
  - {ops: tensor_cast.matmul_all_reduce, parts: [MatMulV2, hcom_allReduce_]}
  - {ops: aten.bmm, kernels: [BatchMatMulV2, batch_matmul_transpose]}
  - {ops: aten.embedding, kernels: [GatherV2, GatherV3], tc_input_count: 2}
  - {ops: aten.add.Tensor, kernels: Add, query_mode: elementwise}
  - {ops: aten.mul.Tensor, kernels: Mul, query_mode: elementwise}
  - {ops: aten.to.dtype, kernels: [Cast, TensorMove]}
  - {ops: tensor_cast.quantize, kernels: AscendQuantV2, tc_input_count: 1}
  - {ops: tensor_cast.all_gather, kernels: hcom_allGather_, category: communication}
  - {ops: tensor_cast.reduce_scatter, kernels: [hcom_reduceScatter_, HcomReduceScatter], category: communication}

  # vllm-ascend had not yet brought its own norm and RoPE kernels.
  - {ops: [tensor_cast.add_rms_norm, tensor_cast.add_rms_norm2], kernels: AddRmsNorm}
  - {ops: tensor_cast.apply_rope, kernels: [InterleaveRope, ApplyRotaryPosEmb]}
  - {ops: tensor_cast.apply_rope_single, kernels: [InterleaveRope, ApplyRotaryPosEmb], tc_input_count: 1}

  # Kernels of their own here, fused away later.
  - {ops: [aten.cat, tensor_cast.cat], kernels: ConcatD}
  - {ops: aten.copy_, kernels: TensorMove}
  - {ops: aten.sigmoid, kernels: Sigmoid}
  - {ops: aten.sum.dim_IntList, kernels: [ReduceSum, ReduceSumD]}
  - {ops: aten.topk, kernels: TopKV2}
  - {ops: aten.where.self, kernels: SelectV2}

  - {ops: profiling.hcom_broadcast_, kernels: hcom_broadcast_, category: communication}

profiled: [
  ApplyRotaryPosEmb, AsStrided, batch_matmul_transpose, BatchMatMulV2, GroupedMatmulSwigluQuant, KvRmsNormRopeCache,
  MoeGatingTopK, MoeTokenPermute, MoeTokenUnpermute, Muls, PadV3, RepeatInterleave, RINGMLAPrefillBF16Kernel, Transpose,
]
