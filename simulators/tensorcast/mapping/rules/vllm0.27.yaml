# What either reader can use. vllm0.27-newer.yaml has the rest.
# msmodeling's modes grouped_moe and moe_distribute are left out: they answer only GLM-5's unfused multi-token prediction.
written_for: ATLAS_800_A3_752T_128G_DIE/vllm_ascend/vllm0.27.1_torch2.10.0_cann9.1.0
extends: vllm0.23

settings:
  op_plugin_version: 7.3.0
  latency_policy:
    kernel_overrides:
      DispatchFFNCombine: {prefer_profiling_rows: true}
      mla_preprocess_0_mix_aic: {prefer_profiling_rows: true}
  query_selection_policy:
    kernel_overrides:
      FusedInferAttentionScoreV2Sink: {require_semantic_unique: true}
  interpolation_policy:
    kernel_overrides:
      FusedInferAttentionScoreV2Sink: {axis_transform: sqrt_seq}

alternates:
  tensor_cast.attention: [FusedInferAttentionScoreV2Sink]
  tensor_cast.attention_quant: [FusedInferAttentionScoreV2Sink]

# Kimi K3's kernels. The older simulator lacks that model, and must not take its delta rule for that of Qwen3.5.
profiled: [CausalConv1d, ChunkKdaFwd, DequantSituQuant, FusedInferAttentionScoreV2Sink, RecurrentKda, ScatterPaKvCache]
