collectives:
- bytes:
  - 1024
  - 2048
  - 4096
  - 8192
  - 16384
  - 32768
  ops: reduce_scatter
  ranks: 2
operators:
- inputs: fp32[T,64]; fp32[64]
  kernel: RmsNorm
  sweep:
    T:
    - 1
    - 2
    - 3
    - 4
    - 5
    - 6
