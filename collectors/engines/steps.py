"""Timing an engine's whole steps, and the parts of them that are spent inside and outside its layers."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from time import perf_counter_ns
from typing import Any
from unittest.mock import patch

import torch

from opledger.collectors.devices.base import Step
from opledger.collectors.engines.vllm_api import Vllm, layer_classes
from opledger.collectors.operators.engine import LAYER_OVERHEAD, STEP_OVERHEAD
from opledger.core.workload import Point

# Each set of decoding requests takes so many untimed steps, and then so many timed ones, around the point's context.
_WARM_STEPS, _TIMED_STEPS = 2, 8
# How many tokens a request can have beyond its point's context.
SPARE_TOKENS = _WARM_STEPS + _TIMED_STEPS + 2

# The kernel type under which each kind of layer's time is reported.
_KERNELS = {
    "linear": "MatMulV2",
    "logits": "MatMulV2",
    "embedding": "GatherV2",
    "norm": "RmsNorm",
    "swiglu": "SwiGlu",
    "rope": "_triton_rope",
    "attention": "FusedInferAttentionScore",
    "experts": "FusedMoE",
}
_COLLECTIVES = {"all_reduce": "hcom_allReduce_", "all_gather": "hcom_allGather_"}


class Spans:
    """A profile: the time within some functions, by name, less that within the others that they call.

    `synchronize` is called at both ends of each, so that a device's work counts where it was launched.
    """

    def __init__(self, synchronize: Step) -> None:
        self._synchronize, self._inner_ns = synchronize, 0
        self._us: dict[str, float] = defaultdict(float)

    def around(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            self._synchronize()
            earlier, self._inner_ns, start = self._inner_ns, 0, perf_counter_ns()
            result = function(*args, **kwargs)
            self._synchronize()
            elapsed = perf_counter_ns() - start
            self._us[name] += (elapsed - self._inner_ns) / 1000
            self._inner_ns = earlier + elapsed
            return result

        return timed

    def take(self) -> dict[str, float]:
        """The microseconds under each name since the last call."""
        taken, self._us = self._us, defaultdict(float)
        return dict(taken)

    @contextmanager
    def on(self, methods: Iterable[tuple[Any, str, str]]) -> Iterator[None]:
        """Times each object's method under a name, for the length of the block."""
        with ExitStack() as patches:
            for owner, method, name in methods:
                patches.enter_context(patch.object(owner, method, self.around(name, getattr(owner, method))))
            yield


def layer_methods(engine: Vllm) -> Iterator[tuple[Any, str, str]]:
    """The model's layers and collectives, for `Spans.on`. `_call_impl` is all of a module's call, as a row times it."""
    classes = {kind: layer_classes(kind) for kind in _KERNELS}
    for module in engine.model.modules():
        if kind := next((kind for kind in _KERNELS if isinstance(module, classes[kind])), None):
            yield module, "_call_impl", _KERNELS[kind]
    yield from ((layer, "_call_impl", LAYER_OVERHEAD) for layer in engine.decoder_layers())
    if (group := engine.communicator()).world_size > 1:
        yield from ((group, method, kernel) for method, kernel in _COLLECTIVES.items())


def step_parts(engine: Vllm, point: Point, spans: Spans, serial: int, line_up: Step) -> Iterator[dict[str, float]]:
    """Runs one set of requests, and yields the spans of each timed step. What is in no other span is the step's own.

    The prefill that sets up a decode computes nothing, since the values in a cache do not bear on the time.
    """
    config, decode = engine.config.model_config, point.phase == "decode"
    length = max(1, point.context - _WARM_STEPS - _TIMED_STEPS // 2) if decode else point.context
    draw = random.Random(serial).choices
    prompts = [draw(range(config.get_vocab_size()), k=length) for _ in range(point.batch)]
    step = spans.around(STEP_OVERHEAD, engine.step)
    with engine.serving(prompts, 1 + decode * (_WARM_STEPS + _TIMED_STEPS)):
        if decode:
            with patch.object(engine.model, "forward", without_computing(engine)):
                served = 0
                while served < point.batch:
                    served = engine.step()
            for _ in range(_WARM_STEPS):
                engine.step()
        for _ in range(_TIMED_STEPS if decode else 1):
            spans.take()
            line_up()
            if (served := step()) != point.batch:
                raise RuntimeError(f"vLLM served {served} of the {point.batch} requests in one step")
            yield spans.take()


def without_computing(engine: Vllm) -> Callable[..., torch.Tensor]:
    """A forward pass that gives random hidden states, so that requests go on to different tokens and experts."""
    config = engine.config.model_config

    def forward(*_: Any, positions: torch.Tensor, **__: Any) -> torch.Tensor:
        states = torch.randn(257, config.get_hidden_size(), generator=torch.Generator().manual_seed(0))
        return states.to(positions.device, config.dtype)[torch.arange(positions.shape[-1]) % len(states)]

    return forward
