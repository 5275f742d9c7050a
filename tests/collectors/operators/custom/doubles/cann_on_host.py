"""Stand-ins for CANN's compiler and runtime, beneath the real pyasc: g++ builds its Ascend C, and the host runs that.

It is a plugin, so that a worker loads it. It acts only where $CANN_ON_HOST is set, which tests do for the worker alone.
With the torch_npu stand-in it also logs launches for the msprof stand-in, with a time of 1 us and 1 for each core.
"""

import ctypes
import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

from opledger.collectors.operators import lazy_import
from opledger.collectors.operators.custom import pypto_hazards

_HEADERS = os.environ.get("CANN_ON_HOST")
pypto = lazy_import("pypto")


def log_launch(kernel, microseconds):
    if path := os.environ.get("STAND_IN_LAUNCHES"):
        with Path(path).open("a") as file:
            print(json.dumps([kernel, microseconds, "N/A"]), file=file)


def address_of(argument):
    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(argument.GetDataPtr(), None)


def compile_for_host(compiler, folder, source, binary):
    options = ["-std=c++17", "-shared", "-fPIC", "-w", "-nostdlib", f"-I{_HEADERS}", "-x", "c++"]
    subprocess.run(["g++", *options, source, "-o", binary, "-lgcc"], check=True)


class Runtime:
    """The functions of pyasc's wrapper library that a launch calls."""

    def __init__(self, is_model, soc):
        ticks = itertools.count(0, 1000)
        self.lib = SimpleNamespace(_ZN9tm_engine7tm_timeEv=lambda: next(ticks))
        self.memory, self.opened = {}, False

    def call(self, name, *arguments):
        getattr(self, name.removesuffix("Wrapper"), lambda *_: None)(*arguments)

    def GetSocVersion(self, buffer, size):
        ctypes.memmove(buffer, b"Ascend910_9392", 14)

    def SetDevice(self, index):
        assert not self.opened, "opening the device again resets it"
        self.opened = True

    def Malloc(self, result, size, *_):
        block = ctypes.create_string_buffer(size.value)
        self.memory[ctypes.addressof(block)] = block
        ctypes.c_void_p.from_address(result.value).value = ctypes.addressof(block)

    def Free(self, address):
        del self.memory[address.value]

    def Memcpy(self, target, _, source, size, kind):
        ctypes.memmove(target, source, size.value)

    def DevBinaryRegister(self, description, handle):
        from asc.lib.runtime.support import DevBinary

        binary = DevBinary.from_address(description.value)
        address = ctypes.c_void_p.from_address(description.value + DevBinary.data.offset)
        with tempfile.NamedTemporaryFile(dir=".", delete=False) as file:
            file.write(ctypes.string_at(address, binary.length))
        self.library = ctypes.CDLL(str(Path(file.name).absolute()))
        ctypes.c_void_p.from_address(handle.value).value = 1

    def FunctionRegister(self, handle, name, *_):
        self.name = name.value.decode()

    def KernelLaunch(self, function, cores, arguments, size, *_):
        words = (ctypes.c_uint64 * (size.value // 8)).from_address(arguments.value)
        ctypes.c_int64.in_dll(self.library, "stand_in_cores").value = cores.value
        for core in range(cores.value):
            ctypes.c_int64.in_dll(self.library, "stand_in_core").value = core
            getattr(self.library, self.name)(*map(ctypes.c_uint64, words))
        log_launch(self.name, 1 + cores.value)


class Ordered(pypto_hazards.WriteAfterWrite):
    """For fp32[5,8]. The real PyPTO compiles it, and the launch is a stand-in that takes 7 us."""

    kernel_type = "Ordered"
    lost_race, failure = None, ""

    def program(self, case, x, out):
        pypto.set_options(runtime_options={"run_mode": int(pypto.RunMode.SIM)})
        super().program(case, x, out)
        launches = itertools.count()

        def launch(arguments, _):
            source, target = ((ctypes.c_float * 40).from_address(address_of(argument)) for argument in arguments)
            assert not any(target[:8]), "the last launch's result is still there"
            first = 0 if next(launches) == self.lost_race else 32
            target[:8] = [2 * value + 21 for value in source[first : first + 8]]
            log_launch("PYPTO_Ordered", 7)
            return self.failure

        pypto.pypto_impl.DeviceRunOnceDataFromHost = launch


class Racing(Ordered):
    kernel_type, lost_race = "Racing", 3


class Failing(Ordered):
    kernel_type, failure = "Failing", "device run failed"


if _HEADERS:
    from asc.lib.runtime import state
    from asc.runtime.compiler import Compiler

    os.environ.update(PYASC_COMPILER="g++", PYASC_LINKER="g++")
    Compiler._gen_dst_kernel = compile_for_host
    state.RuntimeInterface = Runtime
    reports = ("msprof_sys_cycle_time", "msprof_report_compact_info", "msprof_report_api")
    state.NPUUtils = lambda **_: SimpleNamespace(**dict.fromkeys(reports, lambda *_: 0))
    if stand_in := sys.modules.get("torch_npu"):
        stand_in.npu.current_device = lambda: 0
        # It cannot tell the host's tensors from the device's. Here only the markers run on the device through torch.
        stand_in._log = lambda kernel, tensors, log=stand_in._log: kernel == "Neg" and log(kernel, tensors)
