"""The host engine: a real vLLM around a model of one tiny layer, beside which a job's cases are measured.

Starting it sets the platform up as for serving. Its own steps give the time outside kernels, and its model keeps the
processor's caches as a step would.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch

from opledger.collectors.devices.base import Device, Step
from opledger.collectors.engines.layers import LayerCall, layer_call
from opledger.collectors.engines.steps import SPARE_TOKENS, Spans, layer_methods, step_parts, without_computing
from opledger.collectors.engines.vllm_api import Capacity, Vllm, Workbench
from opledger.collectors.operators import Case, Operator
from opledger.collectors.operators.engine import LAYER_OVERHEAD, STEP_OVERHEAD
from opledger.core.workload import Point

_HEAD_SIZE, _VOCABULARY = 64, 256
# The cached tokens of each request in the steps whose overhead is measured. It hardly depends on them.
_CONTEXT = 256
# A step streams at least this many bytes of weights between two calls of one layer, which clears a core's own cache.
_BYTES_BETWEEN_CALLS = 2 * 2**20
# A case with a larger footprint or more operations than these takes too long for the warmth of its code to matter.
_SMALL_BYTES, _SMALL_FLOPS = 2**27, 10**9


class HostEngine:
    def __init__(self, cases: Sequence[Case], device: Device, place: Mapping[str, Any], cold: bool) -> None:
        """It is made large enough for the cases. With `cold`, weights and KV caches come from memory."""
        self._device, self._cold, heads = device, cold, place["size"]
        points = [Point("decode", 1, _CONTEXT), *filter(None, map(_point_of, cases))]
        length = max(point.context for point in points) + SPARE_TOKENS
        tokens = max(point.batch * point.context for point in points)
        held = max(point.batch * (point.context + _CONTEXT) for point in points) + length
        capacity = Capacity(max(point.batch for point in points), tokens, length, 4 * _HEAD_SIZE * held + 2**20)
        config = {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "torch_dtype": "bfloat16",
            "num_hidden_layers": 1,
            "vocab_size": _VOCABULARY,
            "max_position_embeddings": length,
            **dict.fromkeys(("hidden_size", "intermediate_size"), _HEAD_SIZE * heads),
            **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), heads),
        }
        # vLLM refuses to start unless this share of the device is free, and the cases need nearly all of it.
        self._engine = Vllm(config, capacity, place, enforce_eager=True, gpu_memory_utilization=0.05)
        self._bench: Workbench | None = None
        self._weights = torch.ones(_BYTES_BETWEEN_CALLS // 4)

    @property
    def communicator(self) -> Any:
        return self._engine.communicator()

    @contextmanager
    def calling(self) -> Iterator[Workbench]:
        """The state in which a case's layers are built and called."""
        self._bench = self._bench or Workbench(self._engine)
        with self._bench.calling():
            yield self._bench

    def as_in_a_step(self, operator: Operator, case: Case, tensors: list[Any], layer: LayerCall) -> Step:
        """What leaves the caches as the layer would find them in a step: its weights cold, and its activations warm.

        On a CPU the time of a small layer is mostly that of Python, whose code an earlier layer has run, and other
        layers have since pushed out of the core's own cache.
        """
        assert self._bench
        steps: list[Step] = [self._device.evict_cache] * self._cold
        if self._device.kind == "cpu":
            if operator.footprint(case) < _SMALL_BYTES and operator.flops(case) < _SMALL_FLOPS:
                copies = [tensor.clone() if torch.is_tensor(tensor) else tensor for tensor in tensors]
                steps.append(layer_call(self._bench, case, copies).call)
            steps += [self._bench.forward, self._weights.sum]
        steps += [layer.vary, *(lambda tensor=tensor: tensor.mul_(1) for tensor in layer.activations)]
        return lambda: [step() for step in steps]

    def overhead(self, case: Case) -> Iterator[float]:
        """Endless samples of a case of the time outside kernels, in microseconds."""
        # Steps overwrite the requests that the workbench has copied.
        self._bench = None
        return self._in_a_step(case) if case.kernel_type == STEP_OVERHEAD else self._in_a_layer()

    def _stream_weights(self) -> None:
        """What the kernels of a whole model do to the caches."""
        self._device.evict_cache() if self._cold and self._device.kind == "cpu" else self._weights.sum()

    def _in_a_step(self, case: Case) -> Iterator[float]:
        """The model is replaced by untimed calls that clear the caches, and give logits of the real vocabulary."""
        point, model, spans = _point_of(case), self._engine.model, Spans(self._device.synchronize)
        assert point
        logits = self._device.move(torch.rand(point.batch, case.inputs[0].shape[0]).bfloat16())
        # The sampled token must be one that the host's model has.
        logits[:, 1] = 2

        def compute_logits(states: torch.Tensor) -> torch.Tensor:
            self._stream_weights()
            return logits[: len(states)].clone()

        stubs: dict[str, Any] = {"forward": without_computing(self._engine), "compute_logits": compute_logits}
        stubs = {name: spans.around("model", stub) for name, stub in stubs.items()}
        for serial in range(2**62):
            with patch.multiple(model, **stubs):
                parts = list(step_parts(self._engine, point, spans, serial, lambda: None))
            yield from (each[STEP_OVERHEAD] for each in parts if serial)

    def _in_a_layer(self) -> Iterator[float]:
        """The time in a decoder layer's own Python, between its kernels, each of which clears the core's cache."""
        spans, methods = Spans(self._device.synchronize), list(layer_methods(self._engine))

        def streaming(forward: Any) -> Any:
            return lambda *args: (forward(*args), self._weights.sum())[0]

        products = [layer for layer, _, kernel in methods if kernel == "MatMulV2"]
        for serial in range(2**62):
            with spans.on(methods), _patched(products, streaming):
                parts = list(step_parts(self._engine, Point("decode", 1, _CONTEXT), spans, serial, lambda: None))
            yield from (each[LAYER_OVERHEAD] for each in parts if serial)


@contextmanager
def _patched(layers: Sequence[Any], wrap: Any) -> Iterator[None]:
    for layer in layers:
        layer.forward = wrap(layer.forward)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def _point_of(case: Case) -> Point | None:
    """The step that the engine must be able to hold for a case."""
    if case.kernel_type != STEP_OVERHEAD:
        return None
    requests, tokens = case.attrs["requests"], case.inputs[1].numel
    if requests == tokens:
        return Point("decode", requests, _CONTEXT)
    return Point("prefill", requests, math.ceil(tokens / requests))
