# What either reader can use. vllm0.23-newer.yaml has the rest.
written_for: ATLAS_800_A3_752T_128G_DIE/vllm_ascend/vllm0.23.0rc1_torch2.10.0_cann9.0.1
extends: vllm0.18

settings:
  op_plugin_version: 7.4.0
  query_selection_policy:
    kernel_overrides:
      Compressor: {require_semantic_unique: true}
      HcPost: {require_semantic_unique: true}
      HcPre: {require_semantic_unique: true}
      SparseAttnSharedkv: {require_semantic_unique: true}
      VllmQuantLightningIndexer: {require_semantic_unique: true}

rules:
  # CANN 9.0 launches kernels for what the earlier stacks count as free.
  - {ops: aten.div.Tensor, kernels: RealDiv, query_mode: elementwise}
  - {ops: aten.sigmoid, kernels: Sigmoid, query_mode: elementwise}
  - {ops: aten.sum.dim_IntList, kernels: ReduceSum, tc_input_count: 1}

  # W4A8 experts, and the exchange of tokens under expert parallelism. The kernels that can be measured stay behind.
  - {ops: tensor_cast.grouped_matmul_quant_swiglu, kernels: [GroupedMatmulSwigluQuantV2, GroupedMatmulSwigluQuant]}
  - ops: [
      tensor_cast.grouped_matmul_quant_int4_swiglu, tensor_cast.grouped_matmul_fp8_swiglu,
      tensor_cast.grouped_matmul_mxfp4_swiglu,
    ]
    kernels: GroupedMatmulSwigluQuantV2
  - {ops: tensor_cast.init_routing_v2, kernels: [MoeDistributeDispatchV2, MoeTokenPermute], tc_input_count: 2}
  - {ops: tensor_cast.unpermute_tokens, kernels: [MoeDistributeCombineV2, MoeTokenUnpermute], tc_input_count: 1}

  # Operators that only the newer simulator calls.
  - {ops: tensor_cast.batch_matmul_quant, kernels: QuantBatchMatmulV3, tc_input_count: 2}
  - {ops: tensor_cast.hc_pre_v3, kernels: HcPre, composite: true, decomposer: true}
  - {ops: tensor_cast.materialize, kernels: TensorMove}
  - {ops: tensor_cast.mrope_cache_lookup, kernels: [GatherV2, GatherV3, GatherV2AiCore], tc_input_count: 2}
  - {ops: tensor_cast.v4_indexer_query_quant, composite: true, decomposer: true, require_all_sub_kernels: true}

# Further names under which this stack launches an operator. They follow the kernels that its entry has already.
alternates:
  aten.bmm: [batch_matmul_transpose_0, batch_matmul_transpose]
  tensor_cast.apply_rope: [_triton_rope_siso, _triton_rope_siso_2, _triton_rope_siso_3]
  tensor_cast.reshape_and_cache: [reshape_and_cache_201000000]

profiled: [DequantSwigluQuant]
