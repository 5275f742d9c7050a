"""The calls of Qwen3.5 and Qwen3-Next, whose kernels take other tensors than the simulator passes.

Their rows answer through copies, which `respelling/by_tokens.py` spells as the simulator asks.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from opledger.collectors.operators.catalogue import Catalogue
from opledger.core.case import Case
from opledger.core.tensors import TensorSpec
from opledger.simulators.tensorcast.respelling.by_tokens import PHASED_LAYER
from opledger.simulators.tensorcast.traces.calls import Call, Query, Values

# The simulator's optimiser does not tell a model that its requests have a state. Each decode then calls a prompt's
# kernel in place of one of these, with a token for each request.
_WITHOUT_STATE = {"CausalConv1dUpdate": "CausalConv1d", "RecurrentGatedDeltaRule": "ChunkGatedDeltaRule"}


def translated(call: Call, kernel: str) -> Query | None:
    """The row that answers the call, if its entry names a kernel whose slots are known to differ from the call's."""
    own, translate = _TRANSLATIONS.get(call.name, ("", None))
    return translate(call, kernel) if translate and own == kernel else None


def as_the_optimiser_decodes(case: Case, catalogue: Catalogue) -> Iterator[Case]:
    """The case that the optimiser asks for in place of a decode's, if it is another."""
    if kernel := _WITHOUT_STATE.get(case.kernel_type):
        yield catalogue[kernel].complete(Case.of(kernel, case.inputs))


def _row(kernel: str, *inputs: TensorSpec, attrs: Mapping[str, Any] | None = None) -> Query:
    return Query((kernel,), inputs, mode="row", attrs=attrs or {})


def _tokens_first(spec: TensorSpec) -> TensorSpec:
    """The simulator has (1, tokens, ...) for a prefill, and (requests, 1, ...) for a decode."""
    return TensorSpec((math.prod(spec.shape[:2]), *spec.shape[2:]), spec.dtype) if len(spec.shape) > 2 else spec


def _flattened(call: Call, kernel: str) -> Query:
    return _row(kernel, *map(_tokens_first, call.inputs))


def _gating(call: Call, kernel: str) -> Query:
    """The simulator passes every rank the weights of all heads."""
    *activations, a_log, dt_bias = (_tokens_first(call.arg(index, TensorSpec)) for index in range(6))
    return _row(kernel, *activations, *(TensorSpec((call.arg(6, int),), x.dtype) for x in (a_log, dt_bias)))


def _convolution(call: Call, kernel: str) -> Query:
    (batch, channels, tokens), dtype = call.shape(0, 3), call.args[0].dtype
    return _row(kernel, *(TensorSpec((rows, channels), dtype) for rows in (batch * tokens, call.arg(1, int))))


def _whole_layer(call: Call, kernel: str) -> Query:
    """A step whose first position is not 0 is taken for a decode."""
    positions = call.arg(2, Values).shown if call.args[2:3] != (None,) else ()
    names = ("key_heads", "value_heads", "key_dim", "value_dim", "conv_width")
    attrs = {name: call.arg(index, int) for index, name in enumerate(names, 3)}
    phase = "decode" if positions and positions[0] else "prefill"
    return _row(PHASED_LAYER[phase], _tokens_first(call.arg(0, TensorSpec)), attrs=attrs)


_TRANSLATIONS: dict[str, tuple[str, Callable[[Call, str], Query]]] = {
    "linear_attention": (PHASED_LAYER["prefill"], _whole_layer),
    "linear_attn_causal_conv": ("CausalConv1d", _convolution),
    "linear_attn_causal_conv_update": ("CausalConv1dUpdate", _convolution),
    "linear_attn_chunk_gated_delta_rule": ("ChunkGatedDeltaRule", _flattened),
    "linear_attn_fused_gdn_gating": ("FusedGdnGating", _gating),
    "linear_attn_gated_rmsnorm": ("GatedRmsNorm", _flattened),
    "linear_attn_recurrent_gated_delta_rule": ("RecurrentGatedDeltaRule", _flattened),
}
