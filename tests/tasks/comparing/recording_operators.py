"""A plugin that writes down, in the file $CALLS, which tensors each product and addition gets."""

import os
from pathlib import Path

from opledger.collectors.operators.catalogue import load_catalogue

_BUILT_IN = load_catalogue()


def _recording(kernel):
    class Recording(type(_BUILT_IN[kernel])):
        kernel_type = kernel

        def portable(self, case, tensors):
            call = super().portable(case, tensors)
            if os.environ.get("FAIL"):
                raise RuntimeError("this kernel is broken")

            def recorded():
                with Path(os.environ["CALLS"]).open("a") as file:
                    print(kernel, *(tensor.data_ptr() for tensor in tensors[:2]), file=file)
                return call()

            return recorded

    return Recording


Product, Sum = _recording("MatMulV2"), _recording("Add")
