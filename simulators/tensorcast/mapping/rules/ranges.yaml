# Changes for a stack that `run --model` has measured, whose database must answer every size within a range.
# Each of the keys that are dropped here makes the simulator match single shapes, and miss all between them.

settings:
  answers_ranges: true
  interpolation_policy:
    kernel_overrides:
      QuantBatchMatmulV3: {max_interpolation_dim: 1}

rules:
  # Multi-token prediction copies a few token ids, to the device and within it. They are free, as `aten.copy` is.
  - {ops: [prims.device_put, aten.select_scatter], zero_cost: true}

# Keys to set in the entries that a stack has already. `null` drops one.
amended:
  # The subcategory interpolates only tiled weights, and the projections apply only to an exact match.
  tensor_cast.static_quant_linear:
    {compute_subcategory: null, expected_input_formats: null, tp_linear_projection: null, query_mode: null,
     mtp_projection_kernel_type: null}
  # The subcategory asks for a dtype and a scale that no row has, and the choice by rank applies only to an exact match.
  tensor_cast.dynamic_quantize_symmetric: &plain_quantiser
    {compute_subcategory: null, kernel_types_by_input_rank: null, alternate_kernel_types: null}
  tensor_cast.dynamic_quantize_asymmetric: *plain_quantiser
  # The cache write that ignores the pool's size is never interpolated, and the fused kernel ends at 1,024 tokens.
  tensor_cast.mlapo: {decomposer_options: null}
  tensor_cast.mlapo_quant: {decomposer_options: null}
  # An unfused RoPE negates (heads, tokens, dim), and only an elementwise operator is interpolated along a second axis.
  aten.neg: {query_mode: elementwise}
  # Its other inputs have tokens too.
  tensor_cast.shift_and_update_input_ids: {tc_input_count: 1}
