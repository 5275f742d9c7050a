"""A plugin of pyasc kernels and PyPTO programs with one fault each."""

from opledger.collectors.operators import exact, lazy_import
from opledger.collectors.operators.custom import PyascKernel, pypto_hazards

asc, pypto = lazy_import("asc"), lazy_import("pypto")


class _Abs(PyascKernel):
    def outputs(self, case):
        return case.inputs

    def reference(self, case, tensors, pick):
        return [exact(tensors[0]).abs()]

    def launch(self, case, tensors):
        @asc.jit
        def absolute(mask: asc.ConstExpr):
            x = asc.LocalTensor(dtype=asc.float16, pos=asc.TPosition.VECIN, addr=0, tile_size=512)
            out = asc.LocalTensor(dtype=asc.float16, pos=asc.TPosition.VECOUT, addr=1024, tile_size=512)
            asc.abs(out, x, mask=mask, repeat_times=1, repeat_params=asc.UnaryRepeatParams(1, 1, 8, 8))

        return lambda: absolute[1, asc.lib.runtime.current_stream()](self.mask)


class IllegalMask(_Abs):
    kernel_type, mask = "IllegalMask", 512


class DoesNotCompile(_Abs):
    kernel_type, mask = "DoesNotCompile", "all"


class OneWrongElement(pypto_hazards.ReadAfterWrite):
    kernel_type = "OneWrongElement"

    def reference(self, case, tensors, pick):
        (golden,) = super().reference(case, tensors, pick)
        golden.values[2, 4] += 2**-10
        return [golden]


class AllZeros(pypto_hazards.WriteAfterWrite):
    kernel_type = "AllZeros"

    def program(self, case, x, out):
        pypto.set_vec_tile_shapes(1, 8)
        for _ in pypto.loop(1, name="once", idx_name="index"):
            pypto.assemble(pypto.view(x, [1, 8], [0, 0]) * 0.0, [0, 0], out)


class VendorSegfault(pypto_hazards.WriteAfterWrite):
    kernel_type = "VendorSegfault"

    def program(self, case, x, out):
        nowhere = pypto.pypto_impl.DeviceTensorData(pypto.DT_FP32, 8, [1024])
        pypto.pypto_impl.SetVerifyData([nowhere], [], [])


class NoTileShape(pypto_hazards.WriteAfterWrite):
    kernel_type = "NoTileShape"

    def program(self, case, x, out):
        for _ in pypto.loop(2, name="twice", idx_name="index"):
            out[:] = pypto.view(x, [1, 8], [0, 0]) + 1.0


class NoLoop(pypto_hazards.WriteAfterWrite):
    kernel_type = "NoLoop"

    def program(self, case, x, out):
        pass
