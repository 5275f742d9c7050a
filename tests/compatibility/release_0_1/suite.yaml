plugins: plugin.py
operators:
  - {kernel: UserSoftsign, inputs: "fp32[T,64]", sweep: {T: [16, 48]}}
  - {kernel: UserScaledRowSum, inputs: "fp32[40,8]", attrs: {scale: 5}}
