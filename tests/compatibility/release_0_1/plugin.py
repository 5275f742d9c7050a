"""A user's plugin, written for opledger 0.1.0. It must work as it stands: never edit it to make a test pass."""

from opledger.collectors.operators import (
    Expected,
    Operator,
    Reference,
    TensorSpec,
    exact,
    expect,
    integer_attributes,
    require,
    slots,
    torch,
)


class Softsign(Operator):
    """The least that a declaration needs."""

    kernel_type = "UserSoftsign"
    serves = ("user.softsign.default",)

    def outputs(self, case):
        return case.inputs

    def portable(self, case, tensors):
        return lambda: torch.nn.functional.softsign(tensors[0])

    def reference(self, case, tensors, pick):
        x = exact(tensors[0])
        return [x / (1 + x.abs())]


class ScaledRowSum(Operator):
    """A declaration with an attribute, inputs and costs of its own, and a reference for a sample of the rows."""

    kernel_type = "UserScaledRowSum"
    ascend = Reference("torch.sum", ("aclnnReduceSum",))
    version = 3

    def attributes(self, case):
        return integer_attributes(case, scale=2)

    def outputs(self, case):
        x, _ = slots(case, "x", "bias", optional=1)
        expect(x, "x", (None, None), "fp32")
        require(case.attrs["scale"] > 0, "scale must be positive")
        return [TensorSpec((x.shape[0], 1), x.dtype)]

    def inputs(self, case, make):
        return [make.uniform(case.inputs[0], 1, 2)]

    def portable(self, case, tensors):
        return lambda: tensors[0].sum(1, keepdim=True) * case.attrs["scale"]

    def reference(self, case, tensors, pick):
        sums = exact(pick.rows(tensors[0])) @ torch.ones(case.inputs[0].shape[1], 1, dtype=torch.float64)
        return [Expected(sums * case.attrs["scale"], lambda output: exact(pick.rows(output)), rtol=1e-4)]

    def listings(self, case, tensors):
        return {"kernel.txt": f"sum of {case.inputs[0].numel} elements"}

    def flops(self, case):
        return case.inputs[0].numel

    def bytes_moved(self, case):
        return case.inputs[0].nbytes
