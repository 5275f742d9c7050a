"""Runs every sample's NPU call on meta tensors and prints what happened, as JSON. Needs the real torch_npu.

usage: python npu_calls.py OLDEST_WHEEL
"""

import contextlib
import functools
import json
import re
import sys
import zipfile

import torch
import torch_npu
import yaml
from operator_samples import CATALOGUE, VALID

from opledger.collectors.operators import Maker, lazy

# The wheel has a schema and no meta kernel for these. The dispatcher still checks their arguments.
SHAPES = {
    "npu::npu_slice": lambda x, offsets, size: x.new_empty(size),
    "atb::npu_ring_mla.out": lambda *inputs, output, softmax_lse, **options: (output, softmax_lse),
    "atb::_npu_reshape_and_cache": lambda *inputs: None,
}


class OldestRelease:
    """The schemas in an earlier wheel, which needs another torch and so cannot be imported here."""

    def __init__(self, path):
        with zipfile.ZipFile(path) as wheel:
            listing = yaml.load(
                wheel.read("torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml"), yaml.CSafeLoader
            )
            atb = re.findall(rb"\0(_?npu_[\w.]+\([ -~]+ -> [ -~]+)", wheel.read("torch_npu/lib/libop_plugin_atb.so"))
        self._schemas = {entry["func"] for entry in listing["custom"]}
        self._schemas |= {schema.decode() for schema in atb}
        self._library = torch.library.Library("oldest", "DEF")

    def refusal(self, name, args, kwargs):
        """Why no schema of that name takes these arguments, or None."""
        for schema in [schema for schema in self._schemas if re.match(rf"{name}[.(]", schema)]:
            self._schemas.remove(schema)
            self._library.define(schema)
        try:
            # The dispatcher looks for a kernel, of which there is none, only once the arguments fit.
            with contextlib.suppress(NotImplementedError):
                getattr(torch.ops.oldest, name)(*args, **kwargs)
        except (AttributeError, RuntimeError) as error:
            return str(error)


class Recorder:
    """Passes calls on to a module and keeps their arguments."""

    def __init__(self, module, calls):
        self._module, self._calls = module, calls

    def __getattr__(self, name):
        return Recorder(self._module.atb, self._calls) if name == "atb" else functools.partial(self._call, name)

    def _call(self, name, *args, **kwargs):
        self._calls.append((name, args, kwargs))
        return getattr(self._module, name)(*args, **kwargs)


def outcome(sample, calls, oldest):
    operator = CATALOGUE[sample.kernel_type]
    case = operator.complete(sample)
    calls.clear()
    try:
        outputs = operator.npu(case, operator.inputs(case, Maker(1, lambda tensor, spec: tensor.to("meta"))))()
    except (RuntimeError, TypeError, ValueError, AttributeError) as error:
        return {"error": f"{type(error).__name__}: {error}"}
    outputs = outputs if isinstance(outputs, tuple) else [outputs]
    return {
        "outputs": [[output.numel(), str(output.dtype)] for output in outputs],
        "oldest": {name: oldest.refusal(name, args, kwargs) for name, args, kwargs in calls},
    }


def main(wheel):
    for name, kernel in SHAPES.items():
        torch.library.impl(name, "Meta", kernel)
    torch.distributed.get_rank = lambda: 0
    # This warning about compiling asks the device for its name.
    torch_npu.op_plugin.meta._meta_registrations._warn_npu_fusion_attention_compile_once = lambda: None
    oldest, calls = OldestRelease(wheel), []
    recorder = Recorder(torch_npu, calls)
    vars(lazy.torch_npu).update(
        {name: getattr(recorder, name) for name in dir(torch_npu) if re.match("_?npu_|atb$", name)}
    )
    x = torch.empty(4, 64, dtype=torch.bfloat16, device="meta")
    torch_npu.npu_dynamic_quant(x, quant_mode="pertoken")
    report = {
        "samples": [outcome(sample, calls, oldest) for sample in VALID],
        "newer argument": oldest.refusal("npu_dynamic_quant", [x], {"quant_mode": "pertoken"}),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1])
