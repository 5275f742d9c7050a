"""The base of kernels written in pyasc: tracing them anywhere, and launching them on an NPU or CANN's simulator."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import dropwhile
from typing import Any
from unittest.mock import patch

from opledger.collectors.operators.custom.ascend_c import check_ascend_c
from opledger.collectors.operators.custom.extras import require_extra
from opledger.collectors.operators.declaration import Call, DryRun, Operator, require
from opledger.collectors.operators.lazy import lazy_import, torch_npu
from opledger.core.case import Case
from opledger.core.errors import InvalidCase

_config, _runtime = lazy_import("asc.runtime.config"), lazy_import("asc.lib.runtime")
_jit, _errors = lazy_import("asc.runtime.jit"), lazy_import("asc.codegen.errors")

# The simulator follows every cycle of every core, so larger cases are only traced.
_SIMULATED_BYTES = 256 * 1024


class PyascKernel(Operator):
    """Declare `launch` in place of `portable` and `npu`."""

    needs_profiler = True

    def launch(self, case: Case, tensors: list[Any]) -> Call:
        """Allocates the outputs beside the inputs. The call runs `kernel[cores](...)` and returns them."""
        raise InvalidCase(f"{self.kernel_type} declares no `launch`")

    def listings(self, case: Case, tensors: list[Any]) -> Mapping[str, str]:
        return {f"kernel{index or ''}.cpp": source for index, source in enumerate(self._trace(case, tensors))}

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        self._check(case, tensors)
        _use_npu(torch_npu.npu.current_device())
        call = self.launch(case, tensors)

        def in_order() -> Any:
            # pyasc launches on a stream of its own, which must not overtake the inputs or the opening marker.
            torch_npu.npu.synchronize()
            return call()

        return in_order

    def dry_run(self, case: Case, tensors: list[Any]) -> DryRun:
        self._check(case, tensors)
        traced = "traced to Ascend C, whose constant arguments are legal; its values are not checked"
        # The simulator's libraries load only from the library path, which also says what chip is simulated.
        chip = re.search(r"simulator/(Ascend[^/:]+)/lib", os.environ.get("LD_LIBRARY_PATH", ""))
        if not chip:
            return DryRun(f"{traced} without an NPU or CANN's simulator")
        if sum(spec.nbytes for spec in case.inputs) > _SIMULATED_BYTES:
            return DryRun(f"{traced}, because it is too large for CANN's simulator")
        _use_simulator(chip[1])
        call, start = self.launch(case, tensors), _runtime.current_tick()
        outputs = call()
        require(outputs is not None, "the call must return its outputs")
        estimate = f"estimate, not a measurement: {_runtime.current_tick() - start} simulated ticks"
        return DryRun(f"checked on CANN's simulator of {chip[1]}; {estimate}", outputs)

    def _check(self, case: Case, tensors: list[Any]) -> None:
        for source in self._trace(case, tensors):
            check_ascend_c(source)

    def _trace(self, case: Case, tensors: list[Any]) -> list[str]:
        """The Ascend C of each launch in one call. Nothing reaches CANN."""
        require_extra("asc", "pyasc", "1.1.1")
        try:
            with _tracing() as sources:
                self.launch(case, tensors)()
        except _errors.CodegenError as error:
            # The source begins with the decorators, and the line is counted from the `def`.
            lines = list(dropwhile(lambda text: not text.lstrip().startswith("def "), error.src))
            line = lines[getattr(error.node, "lineno", 1) - 1].strip()
            raise InvalidCase(f"pyasc cannot compile `{line}`: {error.error_message}") from error
        require(sources, "its call launches no pyasc kernel; write it like kernel[cores](x, out)")
        return sources


@contextmanager
def _tracing() -> Iterator[list[str]]:
    """pyasc has no switch for stopping after its own passes, so its last two stages are taken out for a while."""
    sources: list[str] = []
    function, run = _jit.JITFunction, _jit.JITFunction._run
    replacements: list[tuple[Any, str, Callable[..., Any]]] = [
        # Neither answered from the cache of binaries nor put into it.
        (function, "_run", lambda self, *args, **options: run(self, *args, **options | {"always_compile": True})),
        (function.compiler, "run_compilation", lambda _, source, __: sources.append(source)),
        (function, "_run_launcher", lambda *_: None),
        (sys.modules["asc.lib.runtime"], "current_stream", lambda *_: None),
    ]
    with ExitStack() as stack:
        # These two are looked for at once, and never run.
        stack.enter_context(patch.dict(os.environ, PYASC_COMPILER=sys.executable, PYASC_LINKER=sys.executable))
        for owner, name, replacement in replacements:
            stack.enter_context(patch.object(owner, name, replacement))
        yield sources


@cache
def _use_npu(index: int) -> None:
    """Once only: pyasc resets the device when it is chosen again, and torch's tensors would go with that."""
    _config.set_platform(_config.Backend.NPU, device_id=index)


@cache
def _use_simulator(chip: str) -> None:
    _config.set_platform(_config.Backend.Model, _config.Platform(chip), check=False)
    require(_runtime.is_available(), f"CANN's simulator of {chip} does not load; source the toolkit's set_env.sh")
