written_for: ATLAS_800_A3_752T_128G_DIE/vllm_ascend/vllm0.18.0_torch2.9.0_cann8.5
extends: vllm0.15

# vLLM's cost of dispatching a collective, by group size, as calibrated by the msmodeling project. It is added on
# export, and only for the stack above: a stack that borrows these rules does not borrow it.
dispatch_overhead_us:
  all_reduce: {16: 7.7}
  all_gather: {16: 14.6, 8: 1.2}
  reduce_scatter: {16: 14.6, 8: 2.0}

settings:
  latency_policy:
    kernel_overrides:
      LightningIndexer: {prefer_profiling_rows: true}
      ScatterNdUpdate: {prefer_profiling_rows: true}
      QuantBatchMatmulV3: {profiling_core_envelope_fallback: {max_duration_to_core_ratio: 1.5}}
  query_selection_policy:
    kernel_overrides:
      FusedInferAttentionScore: {require_semantic_unique: true}
      KvRmsNormRopeCache: {require_semantic_unique: true}
      LightningIndexer: {require_semantic_unique: true}
      SparseFlashAttention: {require_semantic_unique: true}
  interpolation_policy:
    kernel_overrides:
      QuantBatchMatmulV3: {max_interpolation_dim: 1}

unmapped: [profiling.LinearIndex, profiling.RINGMLAPrefillBF16Kernel]

rules:
  - {ops: [aten.bitwise_not, aten.clone, aten.div.Tensor, aten.gather, aten.scatter.value], zero_cost: true}
  - {ops: tensor_cast.shift_and_update_input_ids, kernels: TensorMove, zero_cost: true}
  # The MLA preprocessing kernels write the cache themselves.
  - {ops: tensor_cast.concat_and_cache_mla, zero_cost: true}

  - {ops: [aten.cat, tensor_cast.cat], kernels: ConcatD}
  - {ops: aten.to.dtype, kernels: [Cast, TensorMove, CastAiCore, TensorMoveAiCore]}
  - {ops: aten.bmm, kernels: [BatchMatMulV2, TransposeBatchMatMul, BatchMatMulNd], degenerate_bmm_kernel_type: Mul}
  - ops: tensor_cast.static_quant_linear
    kernels: QuantBatchMatmulV3
    tc_input_count: 2
    compute_subcategory: quantized_matmul
    expected_input_formats: [ND, FRACTAL_NZ]
    query_mode: mtp_projection
    mtp_projection_kernel_type: MatMulV2
    tp_linear_projection: {shard_axis: input, logical_global_dims: [16384], otherwise: physical_local}

  - {ops: aten.native_layer_norm, kernels: [LayerNormV3, LayerNormV3WithImplMode], tc_input_count: 3}
  - {ops: tensor_cast.add_rms_norm2, kernels: [AddRmsNormBias, AddRmsNorm], tc_input_count: 3}
  - {ops: tensor_cast.add_rms_norm_quant2, kernels: [AddRmsNormDynamicQuant, AddRmsNormDynamicQuantAiCore], tc_input_count: 3}
  - {ops: tensor_cast.quantize, kernels: [AscendQuantV2, AscendQuantV2Aicore, DynamicQuant], tc_input_count: 1}
  - ops: tensor_cast.dynamic_quantize_symmetric
    kernels: [DynamicQuant, AscendQuantV2, AscendQuantV2Aicore]
    tc_input_count: 1
    kernel_types_by_input_rank: {3: [AscendQuantV2, AscendQuantV2Aicore, DynamicQuant]}

  - {ops: tensor_cast.reshape_and_cache, kernels: [ReshapeAndCacheNdKernel, reshape_and_cache_200000000]}
  - {ops: [tensor_cast.multihead_latent_attention, tensor_cast.multihead_latent_attention_quant], composite: true, decomposer: true}
  - ops: tensor_cast.mlapo
    parts: [MatMulV2, KvRmsNormRopeCache]
    decomposer: true
    decomposer_options:
      kv_cache_query: &any_pool_size {mode: pool_dim0_agnostic, block_size: 128}
  - ops: tensor_cast.mlapo_quant
    composite: true
    decomposer: true
    require_all_sub_kernels: true
    decomposer_options:
      kv_cache_query: *any_pool_size
      projection_token_partition: tp
      reconstruct_q_heads_by_tp: false
      visible_kernel_regime: {requires_sequence_parallel: true, otherwise: opaque_kernel_query}
      opaque_kernel:
        kernel_type: mla_preprocess_0_mix_aic
        query_mode: mlapo_preprocess
        block_size: 128
        cache_mode: krope_ctkv
        enable_inner_out: true
        quant_mode: per_tensor_quant_asymm
        weight_format: FRACTAL_NZ
        weight_quantized: true
  - ops: [tensor_cast.mla_sparse_attention, tensor_cast.mla_sparse_attention_quant]
    composite: true
    decomposer: true
    decomposer_options:
      dsa_cp_layout: {attention_heads_already_global: true, tail_width_partition: tp}
      prefill_tail_transpose: {kernel_type: Transpose, requires_sequence_parallel: true}
  - ops: tensor_cast.dsa_indexer
    composite: true
    decomposer: true
    primary_kernel_type: LightningIndexer
    alternate_kernel_types: [LightningIndexerVllm]

  - {ops: tensor_cast.moe_gating_top_k_softmax, kernels: MoeGatingTopK, tc_input_count: 1}
  - &fused_experts
    ops: [
      tensor_cast.dispatch_ffn_combine, tensor_cast.dispatch_ffn_combine_quant_int4,
      tensor_cast.dispatch_ffn_combine_fp8, tensor_cast.dispatch_ffn_combine_mxfp4,
    ]
    kernels: DispatchFFNCombine
    query_mode: moe_fused
    project_full_shape: true
  - <<: *fused_experts
    ops: tensor_cast.dispatch_ffn_combine_quant
    embedded_compute:
      - {kernel_type: AddRmsNormBias, input_projection: residual_norm_from_activation}
      - {kernel_type: Cast, input_projection: routing_weight_cast, output_dtype: FLOAT}
    embedded_communication:
      kernel_type: hcom_alltoallv_
      group_type: expert_parallel
      interpolation_method: alpha_beta
      message_bytes_mode: routed_input

  - ops: tensor_cast.reduce_scatter
    kernels: [hcom_reduceScatter_, HcomReduceScatter, reduce_scatterAicpuKernel]
    category: communication
  - ops: tensor_cast.static_quant_linear_all_reduce
    parts: [QuantBatchMatmulV3, hcom_allReduce_]
    tc_input_count: 2
    runtime_comm_variants:
      sequence_parallel:
        source_kernel_type: hcom_allReduce_
        kernel_type: hcom_reduceScatter_
        group_type: tensor_parallel
        interpolation_method: bracket_linear
        message_bytes_mode: per_rank_output

  - {ops: profiling.ConcatD, kernels: ConcatD, zero_cost: true}
  - {ops: profiling.Pack, kernels: Pack, zero_cost: true}
  - {ops: profiling.RealDiv, kernels: RealDiv, zero_cost: true}

profiled: [AttentionUpdate, muls_add_kernel]
