clusters:
  bench:
    device: cpu
    stack: CPU_x86_64/pytorch/torch2
history:
  check: false
measure:
  cache: hot
  max_sampling_time: 0.05
  max_spread: off
  max_uncertainty: off
