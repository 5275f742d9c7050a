"""A kernel of your own, in one file. This one is plain torch, so every device times it."""

from opledger.collectors.operators import Operator, exact, expect, slots, torch


class Softplus(Operator):
    kernel_type = "MySoftplus"
    serves = ("aten.softplus.default",)

    def outputs(self, case):
        (x,) = slots(case, "x")
        expect(x, "x", None, "bf16", "fp32")
        return [x]

    def portable(self, case, tensors):
        (x,) = tensors
        return lambda: torch.nn.functional.softplus(x)

    def reference(self, case, tensors, pick):
        return [(exact(tensors[0]).exp() + 1).log()]
