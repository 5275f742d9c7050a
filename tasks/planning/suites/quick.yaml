description: Every operator of a dense LLM at small sizes, and the four collectives on two ranks.

operators:
  - kernel: MatMulV2
    inputs: bf16[M,1024]; bf16[N,1024]
    sweep: {M: [1, 4, 16, 32, 64], N: [512, 1024]}
  - kernel: BatchMatMulV2
    inputs: bf16[8,M,128]; bf16[8,128,256]
    sweep: {M: [1, 16]}
  - kernel: QuantBatchMatmulV3
    inputs: int8[M,512]; int8[1024,512]; fp32[1024]
    sweep: {M: [1, 16, 32]}
  - kernel: RmsNorm
    inputs: bf16[T,1024]; bf16[1024]
    sweep: &tokens {T: [1, 16, 128]}
  - kernel: AddRmsNormBias
    inputs: bf16[T,1024]; bf16[T,1024]; bf16[1024]
    sweep: *tokens
  - kernel: SwiGlu
    inputs: bf16[T,3072]
    sweep: *tokens
  - kernel: Add
    inputs: bf16[T,1024]; bf16[T,1024]
    sweep: *tokens
  - kernel: Mul
    inputs: bf16[T,1024]; bf16[T,1024]
    sweep: *tokens
  - kernel: GatherV2
    inputs: bf16[32000,1024]; int64[T]
    sweep: *tokens
  - kernel: Index
    inputs: bf16[40960,128]; int64[16]
  - kernel: _triton_rope
    inputs: bf16[1,T,8,128]; bf16[1,T,4,128]
    sweep: *tokens
  - kernel: ReshapeAndCacheNdKernel
    inputs: bf16[T,1,512]; bf16[T,1,512]; bf16[32,128,4,128]; bf16[32,128,4,128]; int64[T]
    sweep: *tokens
  - kernel: FusedInferAttentionScore
    inputs: bf16[4,8,128]; bf16[20,128,512]; bf16[20,128,512]
    attrs: {avg_seq_len: L}
    sweep: {L: [129, 513]}
  - kernel: FusedInferAttentionScore
    inputs: bf16[128,8,128]; bf16[1,128,512]; bf16[1,128,512]
    attrs: {batch_size: 1, avg_seq_len: 128}

collectives:
  - {ranks: 2, bytes: [1KiB, 8KiB, 64KiB, 512KiB, 4MiB]}
  - {ranks: 2, bytes: 64KiB, dtypes: [fp16, fp32, int8]}
