# Changes to vllm0.23.yaml for the newer reader. They follow its source, and have not been run against it.

settings:
  interpolation_policy:
    kernel_overrides:
      AddRmsNormBias: {generic_compute: {co_varying_input_indices: [1]}}
      HcPost: {generic_compute: {co_varying_input_indices: [1, 2, 3]}}

rules:
  - {ops: aten.where.self, kernels: SelectV2, query_mode: elementwise}
  - {ops: aten.convolution, kernels: Conv2D, kernel_types_by_input_rank: {3: [Conv1D], 5: [Conv3D]}}

  # DeepSeek-V4. The reader rewrites these calls to the tensors that a profiler records.
  - {ops: tensor_cast.compressor, kernels: Compressor, query_mode: v4_physical, physical_projection: &requests {contract: v4_requests_v2}}
  - {ops: tensor_cast.sparse_attn_sharedkv, kernels: SparseAttnSharedkv, query_mode: v4_physical, physical_projection: *requests}
  - {ops: tensor_cast.quant_lightning_indexer, kernels: VllmQuantLightningIndexer, query_mode: attention_lightning_indexer}
  - {ops: tensor_cast.scatter_nd_update_mla, kernels: ScatterNdUpdateV2, query_mode: scatter_nd_update_mla}
  - &packed
    ops: tensor_cast.grouped_matmul_quant.packed
    kernels: GroupedMatmul
    query_mode: v4_grouped_moe
    physical_projection: {contract: ascend_v4_grouped_v1}
  - {<<: *packed, ops: tensor_cast.grouped_matmul_quant_swiglu.quantized, kernels: GroupedMatmulSwigluQuant}
  - {ops: tensor_cast.apply_rope_inplace, kernels: InplacePartialRotaryMul, tc_input_count: 3}
  - {ops: tensor_cast.hc_post, kernels: HcPost, tc_input_count: 4}
  - {ops: tensor_cast.moe_gating_top_k_hash, kernels: MoeGatingTopKHash, tc_input_count: 3}

amended:
  tensor_cast.attention: {varlen_encoder_kernel_type: UnpadFlashAttention}
  # MLA's preprocessing now includes two projections. Without this key, the parts that have rows would pass for all.
  tensor_cast.mlapo: {require_all_sub_kernels: true}
