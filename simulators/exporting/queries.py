"""A simulator's look-ups in one step, and the work that answers all steps of a workload."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from opledger.core.workload import Layout, ModelWorkload, Phase, Point, ladder_over
from opledger.simulators.exporting.decoder import Decoder, Model
from opledger.simulators.exporting.work import ATTENTION, Curve, Work

# Where only listed sizes are asked for, up to so many prompts at once are each measured at their own size.
_FEW_PROMPTS = 8


@dataclass(frozen=True)
class Lookup:
    """So many `calls` of an operator, under the simulator's name for it. A call takes the mean time of `works`.

    The simulator has no table for an `estimated` one. Its works only give the rates of the estimate.
    """

    op: str
    calls: int
    works: tuple[Work, ...]
    estimated: bool = False


class Queries(ABC):
    """What a simulator looks up for a decoder in one layout. `by_engine` says that attention's rows write the cache."""

    def __init__(self, model: Model, layout: Layout, by_engine: bool) -> None:
        self.workload: ModelWorkload = model.workload
        self.decoder: Decoder = model.decoder
        self.layout, self.by_engine = layout, by_engine

    @abstractmethod
    def step(self, point: Point) -> list[Lookup]: ...

    @abstractmethod
    def attention(self, phase: Phase) -> Iterable[Work]:
        """The rows of attention that cover the phase, with any others that the simulator needs beside them."""

    def crossings(self, others: Iterable[Work]) -> Iterator[Work]:
        """The rows by which other workloads' lines of attention come to span this one's ranges, where they cross them.

        A reader that met a shorter line would leave the rows, and so spoil this workload's answers.
        """
        workload, shape = self.workload, self.decoder.attention(self.layout.tp)
        others = [work for work in others if work.shape == shape]
        for phase in workload.phases:
            own = [work for work in self.attention(phase) if work.kind == phase]
            theirs = [work for work in others if work.kind == phase]
            if phase == "decode":
                batches = {work.batch for work in own} | {w.batch for w in theirs if w.batch in workload.batch}
                sizes = {work.size for work in own} | {w.size for w in theirs if w.size - 1 in workload.context}
                yield from (Work(phase, shape, size, batch) for batch in sorted(batches) for size in sorted(sizes))
            else:
                for size in sorted({work.size for work in theirs if work.size in workload.context}):
                    shorter = max(work.size for work in own if work.size <= size)
                    yield from (Work(phase, shape, size, work.batch) for work in own if work.size == shorter)

    def ladder(self, low: int, high: int) -> list[int]:
        """The sizes at which a range is measured."""
        return ladder_over(low, high)

    def grid(self, phase: Phase) -> list[Work]:
        """The work of a phase: listed sizes exactly, and ranges on the ladder."""
        listed = self.listed(phase)
        sizes: dict[Curve, set[int]] = defaultdict(set)
        estimated = set()
        for lookup in (lookup for point in listed or self._extremes(phase) for lookup in self.step(point)):
            for work in (work for work in lookup.works if work.kind not in ATTENTION):
                sizes[work.curve].add(work.size)
                estimated |= {work.curve} if lookup.estimated else set()
        works = list(self.attention(phase))
        for curve, own in sizes.items():
            chosen = sorted(own) if listed else self.ladder(min(own), max(own))
            works += (Work(*curve, size) for size in ((chosen[0], chosen[-1]) if curve in estimated else chosen))
        return list(dict.fromkeys(works))

    def listed(self, phase: Phase) -> list[Point]:
        """Points with every number of tokens that the phase has, if those are only a few listed ones. Else none."""
        batch, context = self.workload.batch, self.workload.context
        if any(low < high for low, high in (batch if phase == "decode" else context).spans):
            return []
        if phase == "decode":
            return [Point(phase, size, context.low) for size in batch.to_measure]
        prompts = {length: self.workload.prompts_at_once(length) for length in context.to_measure}
        points = (Point(phase, count, length) for length, most in prompts.items() for count in range(1, most + 1))
        return list(points) if max(prompts.values()) <= _FEW_PROMPTS else []

    def _extremes(self, phase: Phase) -> Iterator[Point]:
        """Steps with the fewest and the most tokens and requests. Only their sizes count, and not their attention."""
        workload, batch, context = self.workload, self.workload.batch, self.workload.context
        if phase == "decode":
            yield from (Point(phase, size, context.low) for size in (batch.low, batch.high))
        else:
            yield from (Point(phase, count, context.low) for count in (1, workload.prompts_at_once(context.low)))
            most = workload.max_batched_tokens or workload.prompts_at_once(context.high) * context.high
            yield Point(phase, 1, min(batch.high * context.high, most))


def attention_of(queries: Sequence[Queries]) -> set[Work]:
    """The rows of attention that several workloads need in one table."""
    own = {work for each in queries for phase in each.workload.phases for work in each.attention(phase)}
    return own | {work for each in queries for work in each.crossings(own)}
