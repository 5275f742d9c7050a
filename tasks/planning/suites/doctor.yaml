description: One tiny case of each family of kernels, and of each common kernel that comes from ATB or vllm-ascend.

operators:
  - {kernel: MatMulV2, inputs: "bf16[16,256]; bf16[256,256]"}
  - {kernel: QuantBatchMatmulV3, inputs: "int8[16,256]; int8[256,256]:nz; fp32[256]"}
  - {kernel: GroupedMatmul, inputs: "bf16[16,256]; bf16[4,256,256]"}
  - {kernel: RmsNorm, inputs: "bf16[16,512]; bf16[512]"}
  - {kernel: AddRmsNormBias, inputs: "bf16[16,512]; bf16[16,512]; bf16[512]"}
  - {kernel: SwiGlu, inputs: "bf16[16,512]"}
  - {kernel: Sigmoid, inputs: "bf16[16,512]"}
  - {kernel: DynamicQuant, inputs: "bf16[16,512]"}
  - {kernel: SoftmaxV2, inputs: "fp32[16,512]"}
  - {kernel: TensorMove, inputs: "bf16[16,512]"}
  - {kernel: GatherV2, inputs: "bf16[1000,256]; int64[16]"}
  - {kernel: ApplyRotaryPosEmb, inputs: "bf16[1,16,4,128]; bf16[1,16,2,128]"}
  - {kernel: _triton_rope, inputs: "bf16[1,16,4,128]; bf16[1,16,2,128]"}
  - kernel: split_qkv_rmsnorm_rope_kernel
    inputs: bf16[16,768]; bf16[100,128]; int64[16]
    attrs: {kv_hidden_size: 128}
  - kernel: ReshapeAndCacheNdKernel
    inputs: bf16[16,1,256]; bf16[16,1,256]; bf16[2,128,2,128]; bf16[2,128,2,128]; int64[16]
  - kernel: FusedInferAttentionScore
    inputs: bf16[2,4,128]; bf16[4,128,256]; bf16[4,128,256]
    attrs: {avg_seq_len: 129}
  - kernel: RINGMLAPrefillBF16Kernel
    inputs: bf16[16,2,128]; bf16[16,2,64]; bf16[16,2,128]; bf16[16,2,64]; bf16[16,2,128]
    attrs: {batch_size: 1}
  - kernel: KvRmsNormRopeCache
    inputs: bf16[4,1,1,576]; bf16[512]; bf16[4,1,1,64]; bf16[4,1,1,64]; int64[4]; bf16[2,128,1,64]; bf16[2,128,1,512]
  - kernel: mla_preprocess_0_mix_aic
    inputs: bf16[2,7168]
    attrs: {local_num_heads: 8, q_lora_rank: 1536}
  - kernel: LightningIndexer
    inputs: bf16[2,64,128]; bf16[4,128,1,128]
    attrs: {avg_seq_len: 129}
  - kernel: SparseFlashAttention
    inputs: bf16[2,8,512]; bf16[4,128,1,512]
    attrs: {avg_seq_len: 129}
  - {kernel: MoeGatingTopK, inputs: "fp32[16,256]", attrs: {k: 8}}
  - kernel: FusedMoE
    inputs: bf16[4,128]; bf16[4,128]; bf16[128,256]; bf16[128,256]
    attrs: {experts: 2, pool: 4, top_k: 2}
  - kernel: DispatchFFNCombine
    inputs: bf16[16,7168]; int8[2,7168,4096]; int8[2,2048,7168]; int32[16,2]
    attrs: {ep_size: 2}
  - kernel: QkvProjectionNorm
    inputs: bf16[16,256]; bf16[512,256]; bf16[128]; bf16[128]
    attrs: {num_key_value_heads: 1}
  - {kernel: Conv3D, inputs: "bf16[16,3,2,16,16]; bf16[64,3,2,16,16]; bf16[64]"}
  - {kernel: CausalConv1dUpdate, inputs: "bf16[2,1024]; bf16[4,1024]"}
  - {kernel: GatedRmsNorm, inputs: "bf16[16,4,128]; bf16[16,4,128]; bf16[128]"}
  - {kernel: HcPost, inputs: "bf16[4,4096]; bf16[4,4,4096]; fp32[4,4]; fp32[4,4,4]"}
  - {kernel: EngineStep, inputs: "bf16[1000,256]; int64[2]", attrs: {requests: 2}}

collectives:
  - {ranks: 2, bytes: 64KiB}
