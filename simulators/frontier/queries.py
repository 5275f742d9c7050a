"""What Frontier looks up for a dense model."""

import itertools
import math
from collections.abc import Iterable

from opledger.core.workload import Phase, Point, Sizes
from opledger.simulators.exporting.queries import Lookup, Queries
from opledger.simulators.exporting.work import Curve, Work

# It rounds a decode's cached tokens up to a multiple of this.
_KV_STEP = 64
# Between two rows its forests answer with the nearer one's time, so a range has four sizes in each octave. They
# include all of the usual ladder.
_LADDER = sorted({1, 2, 3, *(factor * 2**power for factor in (4, 5, 6, 7) for power in range(48))})
# Every rank computes these whole, and Frontier takes them from the rows of TP 1.
NORMS = ("input_layernorm", "post_attention_layernorm")


class FrontierQueries(Queries):
    def ladder(self, low: int, high: int) -> list[int]:
        first, last = max(size for size in _LADDER if size <= low), min(size for size in _LADDER if size >= high)
        return [size for size in _LADDER if first <= size <= last]

    def by_tokens(self) -> dict[str, Curve]:
        """The operators of linear_op.csv, which go by the step's tokens alone."""
        decoder, tp = self.decoder, self.layout.tp
        heads, width, inner = decoder.attention(tp), decoder.width, decoder.inner // tp
        plain: Curve = ("product", (decoder.qkv_width(tp), width))
        return {
            **dict.fromkeys(NORMS, ("add_norm", (width,))),
            "attn_pre_proj": ("normed_projection", (width, *heads)) if decoder.normalises_heads else plain,
            "attn_rope": ("rope", heads),
            "attn_post_proj": ("product", (width, heads[0] * heads[2])),
            "mlp_up_proj": ("product", (2 * inner, width)),
            "mlp_act": ("swiglu", (inner,)),
            "mlp_down_proj": ("product", (width, inner)),
        }

    def step(self, point: Point) -> list[Lookup]:
        tokens, layers, tp = point.batch * point.new_tokens(self.layout), self.decoder.layers, self.layout.tp
        works = {op: Work(*curve, tokens) for op, curve in self.by_tokens().items()}
        attention = self._attention(point)
        works[f"attn_{point.phase}"] = attention
        if not self.by_engine:
            works["attn_kv_cache_save"] = Work("cache_write", attention.shape[1:], tokens)
        if tp > 1:
            reduced = Work("all_reduce", (tp,), tokens * self.decoder.width)
            works |= dict.fromkeys(("attn_all_reduce", "mlp_all_reduce"), reduced)
        return [Lookup(op, layers, (work,)) for op, work in works.items()]

    def _attention(self, point: Point) -> Work:
        """It prices several prompts as one that has the sum of their squared lengths."""
        heads = self.decoder.attention(self.layout.tp)
        if point.phase == "prefill":
            return Work("prefill", heads, round(math.sqrt(point.batch) * point.context))
        return Work("decode", heads, math.ceil(point.context / _KV_STEP) * _KV_STEP + 1, point.batch)

    def attention(self, phase: Phase) -> Iterable[Work]:
        workload, context = self.workload, self.workload.context
        if phase == "decode":
            pairs = itertools.product(self._sizes(workload.batch), self._sizes(context))
            points = [Point(phase, *pair) for pair in pairs]
            # Every request begins with a prefill, and Frontier does not start without a row of one.
            points += [Point("prefill", 1, context.low)] * ("prefill" not in workload.phases)
        elif not (points := self.listed(phase)):
            longest = math.ceil(math.sqrt(workload.prompts_at_once(context.high) + 1) * context.high)
            if workload.prompts_at_once(context.low) == workload.prompts_at_once(context.high):
                longest = self._attention(Point(phase, workload.prompts_at_once(context.high), context.high)).size
            points = [Point(phase, 1, length) for length in self.ladder(context.low, longest)]
        works = list(map(self._attention, points))
        return works if self.by_engine else [*works, *map(cache_write_of, works)]

    def _sizes(self, sizes: Sizes) -> list[int]:
        return [size for low, high in sizes.spans for size in (self.ladder(low, high) if low < high else [low])]


def cache_write_of(attention: Work) -> Work:
    """Each row of attention.csv also has the time of writing its new tokens to the cache."""
    return Work("cache_write", attention.shape[1:], attention.batch if attention.kind == "decode" else attention.size)
