# Changes to vllm0.27.yaml for the newer reader. They follow its source, and have not been run against it.

settings:
  interpolation_policy:
    kernel_overrides:
      CausalConv1d: {generic_compute: {shape_normalize: conv_1d_bt}}
      RecurrentKda: {generic_compute: {shape_normalize: varlen_bt, co_varying_input_indices: [1, 2]}}

rules:
  # Kimi K3's delta rule. The simulator and the kernel agree on the order of query, key and value only. The kernel has
  # all requests on one axis, so an exact look-up would take the row of one token for a batch that it pads to.
  - {ops: tensor_cast.linear_attn_recurrent_gated_delta_rule, kernels: RecurrentKda, tc_input_count: 3, skip_base_exact: true}
  - {ops: tensor_cast.linear_attn_chunk_gated_delta_rule, kernels: ChunkKdaFwd, tc_input_count: 3}
  - {ops: [tensor_cast.linear_attn_causal_conv, tensor_cast.linear_attn_causal_conv_update], kernels: CausalConv1d, tc_input_count: 1}

  # W4A8. Torch has no dtype for the weights, so the entry names the one that a profiler records.
  - ops: tensor_cast.grouped_matmul_quant_int4
    kernels: GroupedMatmul
    tc_input_count: 2
    expected_input_dtypes: [INT8, DT_INT4]
    restore_packed_int4: true
    slot_tensor_inputs: true
    ignore_batch_dims: true
    prefer_same_group: true

amended:
  tensor_cast.static_quant_linear_int4: {expected_input_dtypes: [INT8, INT8], restore_packed_int4: true}
