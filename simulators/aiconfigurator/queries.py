"""What aiconfigurator 0.12 looks up for a dense model or one with experts, under its `vllm` backend."""

import itertools
from collections.abc import Iterable, Iterator

from opledger.core.workload import Phase, Point
from opledger.simulators.common.points import prefill_grid
from opledger.simulators.exporting.queries import Lookup, Queries
from opledger.simulators.exporting.work import Kind, Shape, Work

# The simulator's word for each phase, with which its operators' names begin.
_PREFIXES = {"decode": "generation", "prefill": "context"}


class AiConfiguratorQueries(Queries):
    def step(self, point: Point) -> list[Lookup]:
        decoder, tp, prefix = self.decoder, self.layout.tp, _PREFIXES[point.phase]
        tokens, width, layers = point.batch * point.new_tokens(self.layout), decoder.width, decoder.layers
        heads = decoder.attention(tp)

        def each(op: str, kind: Kind, shape: Shape, size: int = tokens, calls: int = layers) -> Lookup:
            estimated = kind in ("add_norm", "swiglu")
            return Lookup(f"{prefix}_{op}", calls, (Work(kind, shape, size),), estimated)

        lengths = _blended(point.context + 1) if point.phase == "decode" else [point.context]
        lookups = [
            each("add_norm_1", "add_norm", (width,)),
            each("qkv_gemm", "product", (decoder.qkv_width(tp), width)),
            Lookup(f"{prefix}_attention", layers, tuple(Work(point.phase, heads, n, point.batch) for n in lengths)),
            each("proj_gemm", "product", (width, heads[0] * heads[2])),
            each("add_norm_2", "add_norm", (width,)),
        ]
        # It leaves the logits out of the prefill of a model with experts.
        if point.phase == "decode" or not decoder.experts:
            lookups.append(each("logits_gemm", "product", (decoder.vocabulary // tp, width), point.batch, 1))
        lookups += [each("embedding_ar", "all_reduce", (tp,), tokens * width, 1)] * (tp > 1)
        if not decoder.experts:
            inner = decoder.inner // tp
            return [
                *lookups,
                each("gate_ffn1_gemm", "product", (2 * inner, width)),
                each("act_gate", "swiglu", (inner,)),
                each("ffn2_gemm", "product", (width, inner)),
                *(each(op, "all_reduce", (tp,), tokens * width) for op in ("ar_1", "ar_2") if tp > 1),
            ]
        ranks = (self.layout.devices,)
        lookups.append(each("router_gemm", "product", (decoder.experts, width)))
        lookups.append(Lookup(f"{prefix}_moe", layers, (self.experts(tokens * self.layout.dp),)))
        sides: tuple[tuple[str, Kind], ...] = (("pre", "all_gather"), ("post", "reduce_scatter"))
        for side, kind in sides:
            lookups += [each(f"moe_{side}_dispatch", "all_reduce", ranks, tokens * width)] * (tp > 1)
            lookups += [each(f"moe_{side}_dispatch", kind, ranks, tokens * width // tp)] * (self.layout.dp > 1)
        return lookups

    def experts(self, tokens: int) -> Work:
        """One rank's part of the experts' block for so many tokens of all ranks.

        Under expert parallelism it is the mean rank's: its own experts, with their share of each token's choices.
        """
        decoder, ep = self.decoder, self.layout.ep
        top_k, inner = max(1, decoder.top_k // ep), decoder.inner * ep // self.layout.devices
        own = -(-tokens * decoder.top_k // (ep * top_k))
        return Work("experts", (decoder.width, inner, decoder.experts // ep, top_k), own)

    def attention(self, phase: Phase) -> Iterable[Work]:
        heads, workload = self.decoder.attention(self.layout.tp), self.workload
        if phase == "prefill":
            points = self.listed(phase) or prefill_grid(workload)
            return (Work(phase, heads, point.context, point.batch) for point in points)
        pairs = itertools.product(workload.batch.to_measure, sorted(set(self._lengths())))
        return (Work(phase, heads, length, batch) for batch, length in pairs)

    def _lengths(self) -> Iterator[int]:
        """The decodes' lengths, and those beyond each range's ends that the reader blends in."""
        context = self.workload.context
        yield from (size + 1 for size in context.to_measure)
        for low, high in context.spans:
            own = [size + 1 for size in (self.ladder(low, high) if low < high else [low])]
            yield from (min(own[0], _blended(low + 1)[0]), max(own[-1], _blended(high + 1)[-1]))


def _blended(length: int) -> list[int]:
    """The five lengths whose mean time the reader gives for a decode."""
    shortest = max(int(length * 0.9), 1)
    longest = max(int(length * 1.1), shortest)
    return [shortest + (longest - shortest) * part // 4 for part in range(5)]
