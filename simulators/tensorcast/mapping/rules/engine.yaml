# Changes for a stack whose attention was measured through an engine's layer. Its rows hold these calls already.

rules:
  # The attention layer writes the cache itself.
  - {ops: tensor_cast.reshape_and_cache, zero_cost: true}
  # The RoPE layer looks its angles up itself, and choosing the tokens to sample is part of the step's overhead.
  - {ops: aten.index.Tensor, zero_cost: true}
