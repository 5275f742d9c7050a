description: Softplus three ways, as docs/custom-kernels.md describes.

plugins: [softplus.py, ascend_softplus]

operators:
  - kernel: MySoftplus
    inputs: fp32[T,1024]
    sweep: {T: [1, 16]}
  - {kernel: MySoftplusPyasc, inputs: "fp32[16,1024]"}
  - {kernel: MySoftplusPypto, inputs: "fp32[16,1024]"}
