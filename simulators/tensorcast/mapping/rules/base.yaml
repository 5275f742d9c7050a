# The entries, on any stack, that need more than a kernel's name. An operator that simply goes to one kernel is in the
# `serves` of that kernel's declaration. A rule here wins over a declaration, and an overlay replaces whole rules.
#
# ops:     operators; one without an overload means `.default`
# kernels: the kernel type, then its alternates
# parts:   a composite's kernels
# Any other key goes into op_mapping.yaml as it is.

settings:
  communication_fallback: analytic
  interpolation_policy:
    kernel_overrides:
      MatMulV2: {max_interpolation_dim: 1}
      MatMulV3: {max_interpolation_dim: 1}
      MatMulCommon: {max_interpolation_dim: 1}
      FusedInferAttentionScore: {axis_transform: sqrt_seq}
      SparseFlashAttention: {axis_transform: linear}
      GatherV2: {generic_compute: {axis: output_numel}}
      Index: {generic_compute: {axis: output_numel}}
      ConcatD: {generic_compute: {axis: output_numel}}

# These launch no kernel.
views: [
  aten._unsafe_view, aten.alias, aten.as_strided, aten.detach, aten.expand, aten.permute, aten.select.int,
  aten.slice.Tensor, aten.split.Tensor, aten.split_with_sizes, aten.squeeze.dim, aten.squeeze.dims, aten.t,
  aten.transpose.int, aten.unsqueeze, aten.view, tensor_cast.mla_merge_phase_outputs,
]

rules:
  # These do work, but a serving stack fuses or avoids them. Every publication reports them.
  - ops: [
      aten.arange.start, aten.bitwise_and.Tensor, aten.cat, aten.copy, aten.copy_, aten.full, aten.ge.Scalar,
      aten.lt.Scalar, aten.sigmoid, aten.sub.Tensor, aten.sum.dim_IntList, aten.topk, aten.where.self,
      prims.convert_element_type, tensor_cast.cat,
    ]
    zero_cost: true

  # Matrix products
  - {ops: aten.mm, kernels: [MatMulV2, MatMulV3, MatMulCommon]}
  - {ops: aten.bmm, kernels: [BatchMatMulV2, TransposeBatchMatMul, BatchMatMulNd]}
  - {ops: aten.convolution, kernels: Conv2D}
  - ops: [
      tensor_cast.static_quant_linear, tensor_cast.static_quant_linear_int4, tensor_cast.fp8_linear,
      tensor_cast.mxfp4_linear,
    ]
    kernels: QuantBatchMatmulV3
    tc_input_count: 2
    compute_subcategory: quantized_matmul
    expected_input_formats: [ND, FRACTAL_NZ]

  # Elementwise arithmetic
  - {ops: aten.add.Tensor, kernels: [Add, AddAiCore], query_mode: elementwise}
  - {ops: aten.mul.Tensor, kernels: [Mul, MulAiCore], query_mode: elementwise}
  - {ops: aten.div.Tensor, kernels: [Div, RealDiv], query_mode: elementwise}
  - {ops: aten.rsub.Scalar, kernels: Sub}

  # Moving data
  - {ops: aten.embedding, kernels: [GatherV2, GatherV3, GatherV2AiCore], tc_input_count: 2}
  - {ops: aten.gather, kernels: GatherV2, tc_input_count: 2}
  - {ops: aten.index.Tensor, kernels: [Index, GatherV2], tc_input_count: 1}
  - {ops: aten.index_select, kernels: [GatherV3, GatherV2]}
  - {ops: aten.scatter.value, kernels: [ScatterElementsV2, ScatterElements], tc_input_count: 2}
  - {ops: aten.constant_pad_nd, kernels: [PadV3, PadV3AiCore], tc_input_count: 1}
  - {ops: aten.to.dtype, kernels: [Cast, TensorMove, CastAiCore]}
  - {ops: aten._to_copy, kernels: Cast}

  # Normalisation and quantisation
  - {ops: aten.native_layer_norm, kernels: LayerNormV3, tc_input_count: 3}
  - {ops: [tensor_cast.add_rms_norm, tensor_cast.add_rms_norm2], kernels: [AddRmsNormBias, AddRmsNorm]}
  - {ops: tensor_cast.quantize, kernels: [AscendQuantV2, AscendQuantV2Aicore], tc_input_count: 1}
  # With `compute_subcategory: compute_scale`, the newer reader would miss these rows for a scale per tensor or float16.
  - {ops: [tensor_cast.dynamic_quantize_symmetric, tensor_cast.dynamic_quantize_asymmetric], kernels: DynamicQuant}
  - {ops: tensor_cast.dynamic_quantize_mxfp4, kernels: DynamicBlockQuant, compute_subcategory: compute_scale}

  # Attention
  - ops: tensor_cast.apply_rope
    kernels: &rope [
      _triton_rope, _triton_rope_1, split_qkv_rmsnorm_rope_kernel, split_qkv_rmsnorm_rope_kernel_0, InterleaveRope,
      ApplyRotaryPosEmb,
    ]
    tc_input_count: 2
  - {ops: tensor_cast.apply_rope_single, kernels: *rope, tc_input_count: 1}
  - {ops: tensor_cast.concat_and_cache_mla, kernels: ReshapeAndCacheNdKernel, tc_input_count: 2}
  - ops: [tensor_cast.attention, tensor_cast.attention_quant]
    kernels: FusedInferAttentionScore
    query_mode: attention_special
  - ops: tensor_cast.multihead_latent_attention
    parts: [TransposeBatchMatMul, FusedInferAttentionScore, MatMulV2, RINGMLAPrefillBF16Kernel]
  - ops: tensor_cast.multihead_latent_attention_quant
    parts: [QuantBatchMatmulV3, FusedInferAttentionScore, MatMulV2, RINGMLAPrefillBF16Kernel]
  - {ops: tensor_cast.mlapo, parts: [MatMulV2, KvRmsNormRopeCache]}
  - {ops: tensor_cast.mlapo_quant, parts: [QuantBatchMatmulV3, KvRmsNormRopeCache]}
  - {ops: [tensor_cast.mla_sparse_attention, tensor_cast.mla_sparse_attention_quant], composite: true, decomposer: true}
  # The newer simulator calls MLA's projections as operators of their own. The older one has none of these.
  - ops: [
      tensor_cast.mla_kv_projection, tensor_cast.mla_kv_projection_quant, tensor_cast.mla_q_absorb_projection,
      tensor_cast.mla_q_absorb_projection_quant, tensor_cast.mla_v_up_projection, tensor_cast.mla_v_up_projection_quant,
    ]
    composite: true
    decomposer: true

  # Gated delta-rule attention. These calls do not look like their kernels' rows, and are answered by copies.
  - {ops: tensor_cast.linear_attention, kernels: [GatedDeltaNetPrefill, GatedDeltaNetDecode]}
  - {ops: tensor_cast.linear_attn_causal_conv, kernels: CausalConv1dPrefill}
  - {ops: tensor_cast.linear_attn_causal_conv_update, kernels: CausalConv1dUpdate}
  - {ops: tensor_cast.linear_attn_fused_gdn_gating, kernels: FusedGdnGating}
  - {ops: tensor_cast.linear_attn_chunk_gated_delta_rule, kernels: ChunkGatedDeltaRule}
  - {ops: tensor_cast.linear_attn_recurrent_gated_delta_rule, kernels: RecurrentGatedDeltaRule}
  - {ops: tensor_cast.linear_attn_gated_rmsnorm, kernels: GatedRmsNorm}

  # DeepSeek-V4's calls that are answered by copies too
  - {ops: tensor_cast.apply_rope_inplace, kernels: InplacePartialRotaryMul}
  - {ops: tensor_cast.compressor, kernels: Compressor}
  - {ops: tensor_cast.quant_lightning_indexer, kernels: VllmQuantLightningIndexer}
  - {ops: tensor_cast.scatter_nd_update_mla, kernels: ScatterNdUpdateV2}
  - {ops: tensor_cast.sparse_attn_sharedkv, kernels: SparseAttnSharedkv}

  # Mixture of experts
  - {ops: tensor_cast.init_routing_v2, kernels: MoeTokenPermute, tc_input_count: 2}
  - {ops: tensor_cast.unpermute_tokens, kernels: MoeTokenUnpermute, tc_input_count: 1}
  - ops: [
      tensor_cast.dispatch_ffn_combine, tensor_cast.dispatch_ffn_combine_quant,
      tensor_cast.dispatch_ffn_combine_quant_int4, tensor_cast.dispatch_ffn_combine_fp8,
      tensor_cast.dispatch_ffn_combine_mxfp4,
    ]
    kernels: DispatchFFNCombine
    query_mode: moe_fused
    tc_input_count: 1

  # Communication, alone and fused with a product
  - {ops: tensor_cast.all_reduce, kernels: hcom_allReduce_, category: communication}
  - {ops: tensor_cast.all_gather, kernels: [hcom_allGather_, allgatherAicpuKernel], category: communication}
  - ops: tensor_cast.reduce_scatter
    kernels: [hcom_reduceScatter_, reduce_scatterAicpuKernel, HcomReduceScatter]
    category: communication
  - {ops: tensor_cast.all_to_all, kernels: hcom_alltoallv_, category: communication}
  - {ops: tensor_cast.matmul_all_reduce, parts: [MatMulV2, MatMulV3, MatMulCommon, hcom_allReduce_]}
  - ops: [
      tensor_cast.static_quant_linear_all_reduce, tensor_cast.static_quant_linear_int4_all_reduce,
      tensor_cast.fp8_linear_all_reduce, tensor_cast.mxfp4_linear_all_reduce,
    ]
    parts: [QuantBatchMatmulV3, hcom_allReduce_]
    tc_input_count: 2
