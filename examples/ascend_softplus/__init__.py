"""Kernels of your own, in a package: the same function in pyasc and in PyPTO."""

from opledger.collectors.operators import Operator, exact, expect, lazy_import, require, slots, torch
from opledger.collectors.operators.custom import PyascKernel, PyptoProgram

# Planning loads this file too, where the vendor's packages need not be installed.
kernels = lazy_import("ascend_softplus.kernels")
pypto = lazy_import("pypto")


class Softplus(Operator):
    """What the two share. It has no kernel_type, so it is not a kernel itself."""

    def outputs(self, case):
        (x,) = slots(case, "x")
        expect(x, "x", (None, None), "fp32")
        require(x.shape[1] % 8 == 0, "a row must be whole blocks of 32 bytes")
        return [x]

    def reference(self, case, tensors, pick):
        return [(exact(tensors[0]).exp() + 1).log()]


class InPyasc(Softplus, PyascKernel):
    kernel_type = "MySoftplusPyasc"

    def launch(self, case, tensors):
        (x,) = tensors
        out = torch.empty_like(x)
        rows, width = x.shape

        def call():
            kernels.softplus[min(rows, 8)](x, out, rows, width)
            return out

        return call


class InPypto(Softplus, PyptoProgram):
    kernel_type = "MySoftplusPypto"

    def program(self, case, x, out):
        rows, width = x.shape
        pypto.set_vec_tile_shapes(1, width)
        for row in pypto.loop(rows, name="rows", idx_name="row"):
            values = pypto.view(x, [1, width], [row, 0])
            pypto.assemble(pypto.log(pypto.exp(values) + 1.0), [row, 0], out)
