# Changes for a stack with rows of an engine's whole layer of experts. One of the simulator's calls stands for it.

rules:
  - {ops: tensor_cast.grouped_matmul_swiglu, kernels: FusedMoE}
  # The router's softmax and choice, moving tokens to their experts and back, the second product, and the weighted sum.
  - ops: [
      aten.amax, aten.constant_pad_nd, aten.div.Tensor, aten.exp, aten.mul.Tensor, tensor_cast.grouped_matmul,
      tensor_cast.init_routing_v2, tensor_cast.moe_gating_top_k_softmax, tensor_cast.unpermute_tokens,
    ]
    zero_cost: true
