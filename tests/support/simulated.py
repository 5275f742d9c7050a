"""Synthetic traces, spelled as the simulator spells its own, and the plans that they give."""

import itertools
import json
import math
from pathlib import Path

from made_up import CPU

from opledger.collectors.operators.catalogue import load_catalogue
from opledger.simulators.tensorcast.database.writer import current_mapping
from opledger.simulators.tensorcast.traces import cases_of, demand_of, read_trace
from opledger.storage.store import Store

CATALOGUE = load_catalogue()
GRID = (48, 8, 2)


class Text(str):
    """Shown without quotes, as a tensor's repr is."""

    def __repr__(self):
        return str(self)


def t(*shape, dtype="float16"):
    return Text(f"tensor(..., device='meta', size={shape}{'' if dtype == 'float32' else f', dtype=torch.{dtype}'})")


def weight(*shape):
    return Text(f"Parameter containing:\n{t(*shape)[:-1]},\n       requires_grad=True)")


def int8(*shape):
    return t(*shape, dtype="int8")


def ids(*shape):
    return t(*shape, dtype="int64")


def host(values):
    return Text(f"tensor({values})")


ONE, HALF = Text("tensor(1.)"), Text("torch.float16")


def event(op, args, output=None, dur=10):
    namespace, name, *overload = op.split(".") if "." in op else ("tensor_cast", op)
    described = {"Inputs": f"{tuple(args)} kwargs: {{}}", "Output": repr(output)}
    name = ".".join([namespace, name, *(overload or ["default"])])
    return {"name": name, "ph": "X", "dur": dur, "pid": 0, "args": described}


def write(path, events):
    heading = {"name": "process_name", "ph": "M", "pid": 0, "args": {"name": "analytic (PID: 0)"}}
    path.write_text(json.dumps({"traceEvents": [heading, *events]}))
    return path


def mm(rows, depth, width, dur=10):
    return event("aten.mm", [t(rows, depth), t(depth, width)], t(rows, width), dur)


def quant_linear(rows, depth, width, *group):
    op = "static_quant_linear_all_reduce" if group else "static_quant_linear"
    return event(op, [int8(rows, depth), int8(depth, width), ONE, None, ONE, None, None, HALF, *group], t(rows, width))


def lengths(requests, length, context):
    """The block table, and the requests' starts, KV lengths and query lengths."""
    starts = list(itertools.accumulate([length] * requests, initial=0))
    table = ids(requests, math.ceil((context + length) / 128))
    return [table, host(starts), host([context + length] * requests), host([length] * requests)]


def attention(requests, length, context):
    query, cache = t(requests * length, 256), t(math.ceil(requests * (context + length + 1) / 128), 128, 2, 64)
    return event("attention", [query, cache, cache, None, *lengths(requests, length, context)], query)


def dense_model(requests, length, context):
    """One layer on one of two ranks: 4 query heads and 2 KV heads of 64, a width of 192 and 500 words."""
    n, blocks = requests * length, math.ceil(requests * (context + length + 1) / 128)
    hidden, flat, table, cache = t(1, n, 192), t(n, 192), t(1, n, 64), t(2, blocks, 128, 2, 64)
    last_tokens = [event("aten.index.Tensor", [hidden, [None, ids(requests)]], t(1, requests, 192))]
    return [
        event("aten.embedding", [weight(500, 192), ids(1, n)], hidden),
        event("aten.index.Tensor", [t(4096, 64), [ids(n)]], t(n, 64)),
        event("rms_norm", [hidden, weight(192), 1e-6], hidden),
        event("aten.view", [hidden, [n, 192]], flat, dur=0),
        mm(n, 192, 512),
        event("rms_norm", [t(1, n, 4, 64), weight(64), 1e-6], t(1, n, 4, 64)),
        event("apply_rope", [t(1, 2, n, 64), t(1, 4, n, 64), table, table], (t(1, n, 2, 64), t(1, n, 4, 64))),
        event("reshape_and_cache", [t(n, 128), t(n, 128), cache, ids(n)]),
        attention(requests, length, context),
        mm(n, 256, 192),
        event("all_reduce", [flat, 0, [0, 1]], flat),
        event("add_rms_norm2", [hidden, flat, weight(192), 1e-6], (hidden, hidden)),
        event("swiglu", [t(1, n, 320), t(1, n, 320)], t(1, n, 320)),
        event("aten.add.Tensor", [hidden, flat], hidden),
        *(last_tokens if length > 1 else []),
        mm(requests, 192, 250),
        event("all_gather", [t(1, requests, 250), -1, 0, [0, 1]], t(1, requests, 500)),
        event("aten.copy_", [cache, cache], cache, dur=0),
    ]


def unfused_norm(n):
    x, scale = t(1, n, 192, dtype="float32"), t(1, n, 1, dtype="float32")
    return [
        event("aten.pow.Tensor_Scalar", [x, 2], x),
        event("aten.mean.dim", [x, [-1], True], scale),
        event("aten.rsqrt", [scale], scale),
        event("aten.mul.Tensor", [x, t(192, dtype="float32")], x),
        event("gelu", [t(1, n, 320), "tanh"], t(1, n, 320)),
    ]


def quantised_layer(n):
    hidden, quantised = t(1, n, 192), int8(1, n, 192)
    return [
        event("rms_norm_quant", [hidden, weight(192), ONE, None, 1e-6], quantised),
        quant_linear(n, 192, 512),
        event("quantize", [t(n, 256), ONE, None], int8(n, 256)),
        quant_linear(n, 256, 192, 0, [0, 1]),
        event("add_rms_norm_quant2", [hidden, t(n, 192), weight(192), ONE, None, 1e-6], (quantised, hidden)),
    ]


def experts():
    tokens = [t(3, 64), t(0, 64), t(5, 64)]
    return [
        event("moe_gating_top_k_softmax", [t(4, 32, dtype="float32"), 2], (t(4, 2, dtype="float32"), ids(4, 2))),
        event("init_routing_v2", [t(4, 64), ids(4, 2)], t(8, 64)),
        event("all_to_all", [t(8, 64), [4, 4], [8, 0], 0, [0, 2]], t(8, 64)),
        event("grouped_matmul_swiglu", [tokens, [t(64, 96)] * 3, [None] * 3], t(8, 48)),
        event("unpermute_tokens", [t(8, 64), ids(4, 2)], t(4, 2, 64)),
        event("aten.sum.dim_IntList", [t(4, 2, 64), [-2]], t(4, 64)),
        event("aten.cat", [[t(3, 64), t(5, 64)]], t(8, 64)),
    ]


def fused_experts(ranks):
    def stage(*shape):
        return [[int8(*shape)] * 2, [ONE] * 2, [None] * 2, [None] * 2, HALF]

    args = [t(3, 256), ids(3, 2), *stage(256, 128), *stage(64, 256), 0, list(range(ranks))]
    return event("dispatch_ffn_combine_quant", args, t(3, 2, 256))


def latent_attention(requests, length, context):
    n, cache = requests * length, t(9, 128, 576)
    weights = [t(2, 128, 512), t(2, 512, 128), t(512, 512), 128]
    return event("multihead_latent_attention", [t(n, 2, 192), cache, *lengths(requests, length, context), *weights])


def latent_prologue(op, matrix):
    weights = [matrix(64, 256), t(64), matrix(384, 64), matrix(576, 256), t(512)]
    return event(op, [t(3, 256), t(1, 3, 64), t(1, 3, 64), *weights, 2, 192, 128, 64, 512, 64])


class Planner:
    """Plans events through a file, under a stack's built-in rules."""

    _mappings = {}

    def __init__(self, directory: Path):
        self._directory = directory

    def trace(self, events):
        return read_trace(write(self._directory / "trace.json", events))

    def arguments(self, stack):
        if stack not in self._mappings:
            self._mappings[stack] = current_mapping(Store(self._directory / "empty"), stack)
        return self._mappings[stack], CATALOGUE, stack.kind, GRID

    def demand(self, *traces, stack=CPU):
        return demand_of(
            [self.trace(each) if isinstance(each, list) else each for each in traces], *self.arguments(stack)
        )

    def cases(self, one_event, stack=CPU):
        return cases_of(self.trace([one_event]).calls[0], *self.arguments(stack))


def asked(demand):
    """The cases that the simulator looked up, without the padded sizes and variants that come with them."""
    assert demand.unsupported == []
    return {need.case for need in demand.needs if need.calls}
