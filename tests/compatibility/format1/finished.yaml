collectives:
- bytes:
  - 1024
  - 65536
  ops:
  - all_reduce
  - all_gather
  ranks: 2
operators:
- inputs: fp32[T,64]; fp32[T,64]
  kernel: Add
  sweep:
    T:
    - 1
    - 8
    - 64
- inputs: bf16[M,64]; bf16[32,64]
  kernel: MatMulV2
  sweep:
    M:
    - 1
    - 16
