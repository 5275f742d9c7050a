description: Each unary vector instruction of pyasc as a whole kernel, in each of its forms, by size and tile.

plugins: opledger.collectors.operators.custom.pyasc_unary

operators:
  - kernel: PyascAbs
    inputs: fp16[N]
    attrs: &tiled {form: F, tile: T}
    sweep: &forms {N: [16384, 1048576], T: [512, 4096], F: [count, mask, bits]}
  - {kernel: PyascExp, inputs: "fp16[N]", attrs: *tiled, sweep: *forms}
  - {kernel: PyascLn, inputs: "fp16[N]", attrs: *tiled, sweep: *forms}
  - {kernel: PyascBitwiseNot, inputs: "int16[N]", attrs: *tiled, sweep: *forms}
  - {kernel: PyascReciprocal, inputs: "fp16[N]", attrs: *tiled, sweep: *forms}
  - {kernel: PyascRelu, inputs: "fp16[N]", attrs: *tiled, sweep: *forms}
  - {kernel: PyascRsqrt, inputs: "fp16[N]", attrs: *tiled, sweep: *forms}
  - {kernel: PyascSqrt, inputs: "fp16[N]", attrs: *tiled, sweep: *forms}
  - {kernel: PyascCastDeq, inputs: "int16[N]", attrs: *tiled, sweep: *forms}
  - {kernel: PyascCast, inputs: "fp32[N]", attrs: *tiled, sweep: *forms}

  # A mask that leaves part of each repeat out.
  - {kernel: PyascAbs, inputs: "fp16[16384]", attrs: {form: mask, mask: 100}}
  - {kernel: PyascAbs, inputs: "fp16[16384]", attrs: {form: bits, mask: [0x5555555555555555, 0xFF]}}
  - {kernel: PyascRelu, inputs: "fp32[16384]", attrs: {form: bits, mask: [0xFFFF0000FFFF0000]}}

  - kernel: PyascCast
    inputs: fp32[16384]
    attrs: {to: fp16, rounding: R, form: F}
    sweep: {R: [rint, floor, ceil, round, trunc, odd], F: [count, mask, bits]}
  - kernel: PyascCast
    inputs: fp16[16384]
    attrs: {to: int32, rounding: R, form: mask}
    sweep: {R: [rint, floor, ceil, round, trunc]}

  - kernel: PyascGatherMask
    inputs: fp16[N]
    attrs: *tiled
    sweep: &gathers {N: [16384, 1048576], T: [512, 4096], F: [count, repeat]}
  - {kernel: PyascGatherMaskRemainCount, inputs: "fp16[N]", attrs: *tiled, sweep: *gathers}
  - kernel: PyascGatherMask
    inputs: fp16[16384]
    attrs: {form: repeat, pattern: P}
    sweep: {P: [1, 2, 3, 4, 5, 6, 7]}
