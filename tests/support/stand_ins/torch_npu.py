"""A stand-in for torch_npu that computes on the CPU and logs launches for the msprof stand-in. Its times are made up.

$STAND_IN_LAUNCHES is the log. A kernel takes a microsecond and one more for each 1,000 input elements, and the host
takes 40 to launch it. Rank 1 waits as long again in each collective. There, one of 666 bytes also gives a wrong value,
and one of 404 bytes stalls, after creating $STAND_IN_FAULTS/stalled. With $STAND_IN_NO_ROUTE no collective connects,
and with $STAND_IN_NO_ATB that library does not load.
"""

import json
import os
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__version__ = "2.9.0"

_KERNELS = {"mm": "MatMulV3", "sum": "ReduceSum", "copy_": "TensorMove"}
_LAUNCH_US = 40
# The host's time, and the time at which the stream will have run all that is queued.
_clock = SimpleNamespace(host=0.0, device=0.0)
# The tensors in FRACTAL_NZ, by the address of their storage.
_tiled = {}
# CANN reads it once, when it is loaded.
CUSTOM_OPP_PATH = os.environ.get("ASCEND_CUSTOM_OPP_PATH", "")


def _log(kernel, tensors, slowness=1):
    microseconds = slowness * (1 + sum(tensor.numel() for tensor in tensors) / 1000)
    _clock.host += _LAUNCH_US
    _clock.device = max(_clock.device, _clock.host) + microseconds
    if path := os.environ.get("STAND_IN_LAUNCHES"):
        shapes = ";".join(",".join(map(str, tensor.shape)) for tensor in tensors)
        with Path(path).open("a") as file:
            file.write(json.dumps([kernel, microseconds, shapes]) + "\n")


class _Launches(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        # Otherwise the first launch imports torch's compiler, which doubles a worker's start.
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        if func.namespace == "aten" and not func.is_view and tensors:
            name = func.overloadpacket.__name__
            if name == "index_select" and get_npu_format(tensors[0]) == 29:
                raise RuntimeError("index_select does not take an internal format on this chip")
            _log(_KERNELS.get(name, name.title()), tensors)
            if name == "mm" and "out" in (kwargs or {}):
                # This one only keeps the stream busy.
                return kwargs["out"]
        return func(*args, **kwargs or {})


def _collective(name, kernel):
    real = getattr(dist, name)

    def launch(*arguments, **options):
        # HCCL connects in the first call.
        if "STAND_IN_NO_ROUTE" in os.environ:
            raise RuntimeError("EI0006: Getting socket times out.")
        tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
        # An all-to-all is the one with variable sizes only if it is given them.
        name = kernel if arguments[2:] else kernel.replace("alltoallv", "alltoall")
        _log(name, tensors[-1:], slowness=1 + dist.get_rank())
        with _disable_current_modes():
            real(*arguments, **options)
            if dist.get_rank() == 1 and tensors[0].nbytes == 666:
                tensors[0][-1] += 1
            if dist.get_rank() == 1 and tensors[0].nbytes == 404:
                Path(os.environ["STAND_IN_FAULTS"], "stalled").touch()
                time.sleep(3600)

    setattr(dist, name, launch)


def _init_process_group(backend, real=dist.init_process_group, **options):
    assert backend == "hccl"
    Path(os.environ["STAND_IN_FAULTS"], f"rank{options['rank']}.json").write_text(json.dumps(dict(os.environ)))
    if ports := os.environ.get("STAND_IN_TAKEN_PORTS"):
        with Path(ports).open("a+") as file:
            print(os.environ["HCCL_IF_BASE_PORT"], file=file)
            file.seek(0)
            if file.readline().strip() == os.environ["HCCL_IF_BASE_PORT"]:
                raise RuntimeError("EJ0003: Failed to bind the IP port. Reason: the port is bound already.")
    real("gloo", **options)


class _Event:
    def __init__(self, enable_timing):
        assert enable_timing

    def record(self):
        self.us = max(_clock.host, _clock.device)

    def elapsed_time(self, end):
        return (end.us - self.us) / 1000


def _synchronize():
    _clock.host = max(_clock.host, _clock.device)


def _npu_reshape_and_cache(**tensors):
    if "STAND_IN_NO_ATB" in os.environ:
        from_torch = OSError("Could not load this library: torch_npu/lib/libop_plugin_atb.so")
        from_torch.__cause__ = OSError("libatb.so: cannot open shared object file")
        raise OSError(None, "") from from_torch
    raise RuntimeError("the stand-in has no kernel of ATB")


def npu_rms_norm(x, gamma, epsilon):
    _log("RmsNorm", [x, gamma])
    with _disable_current_modes():
        return torch.nn.functional.rms_norm(x, gamma.shape, gamma, epsilon), None


def npu_format_cast(tensor, layout):
    if layout == 29 and npu.config.allow_internal_format:
        _tiled[tensor.untyped_storage().data_ptr()] = tensor
    return tensor


def get_npu_format(tensor):
    return 29 if tensor.untyped_storage().data_ptr() in _tiled else 2


@contextmanager
def _profile(activities, on_trace_ready, experimental_config):
    assert "STAND_IN_LAUNCHES" not in os.environ, "torch_npu.profiler was started under msprof"
    assert experimental_config["profiler_level"] == "Level1"
    capture = Path(on_trace_ready, f"host_{os.getpid()}_{time.time_ns()}_ascend_pt")
    capture.mkdir()
    os.environ["STAND_IN_LAUNCHES"] = str(capture / "launches")
    yield
    del os.environ["STAND_IN_LAUNCHES"]
    os.spawnl(os.P_WAIT, sys.executable, sys.executable, Path(__file__).with_name("msprof.py"), "--analyse", capture)


torch.Tensor.npu = lambda self, index: self
torch.Tensor.cpu = lambda self: self.clone() if get_npu_format(self) == 29 else self
dist.init_process_group = _init_process_group
_collective("all_reduce", "hcom_allReduce_")
_collective("all_to_all_single", "hcom_alltoallv_")

npu = SimpleNamespace(
    is_available=lambda: True,
    device_count=lambda: 2,
    get_device_name=lambda index: "Ascend910_9392",
    get_device_properties=lambda index: SimpleNamespace(total_memory=64 * 2**30, L2_cache_size=2**16),
    utils=SimpleNamespace(get_cann_version=lambda part: "8.5.0"),
    config=SimpleNamespace(allow_internal_format=False),
    set_device=lambda index: _Launches().__enter__(),
    set_compile_mode=lambda jit_compile: None,
    synchronize=_synchronize,
    empty_cache=lambda: None,
    Event=_Event,
)
profiler = SimpleNamespace(
    profile=_profile,
    tensorboard_trace_handler=str,
    _ExperimentalConfig=dict,
    ProfilerActivity=SimpleNamespace(CPU="CPU", NPU="NPU"),
    ProfilerLevel=SimpleNamespace(Level1="Level1"),
    AiCMetrics=SimpleNamespace(PipeUtilization="PipeUtilization"),
)
