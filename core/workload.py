"""A workload: a model with the layouts in which it is served, and its ranges of batch and context."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Phase = Literal["decode", "prefill"]
Quantization = Literal["none", "w8a8"]

# Without a limit on batched tokens, the simulator's optimiser prefills this many prompts at once.
_PROMPTS_AT_ONCE = 4
# Every power of two, and the size halfway to the next. All workloads measure at these sizes, so that models which
# share a shape share its rows. Each size also pads only to others of the ladder.
_LADDER = sorted({1, *(factor * 2**power for factor in (2, 3) for power in range(48))})
_MOST_LISTED = 256

_NUMBER = r"(\d{1,9})\s*(k?)"
_SPAN = re.compile(rf"{_NUMBER}(?:\s*(?:-|\u2013|\.\.)\s*{_NUMBER})?", re.ASCII | re.IGNORECASE)


def ladder_over(low: float, high: float) -> list[int]:
    """The ladder's sizes from the last at or below `low` to the first at or above `high`."""
    first = max((size for size in _LADDER if size <= low), default=1)
    last = min(size for size in _LADDER if size >= high)
    return [size for size in _LADDER if first <= size <= last]


@dataclass(frozen=True)
class Sizes:
    """Whole numbers, as ascending spans that include both ends. A single number is a span of its own."""

    spans: tuple[tuple[int, int], ...]

    @classmethod
    def parse(cls, text: str, least: int, most: int) -> "Sizes":
        """Reads a number, a range, or a list of either. A `k` after a number means 1,024. Raises ValueError."""
        spans, parts = set(), re.split("[,;]", text.strip().rstrip(","))
        if len(parts) > _MOST_LISTED:
            raise ValueError(f"lists {len(parts):,} sizes, and the limit is {_MOST_LISTED}; write a range instead")
        for part in parts:
            match = _SPAN.fullmatch(part.strip())
            # In `4,096` the comma is far more likely to group digits than to list 4 and 96.
            if not match or re.search(r"\b0\d", part):
                raise ValueError(f"{text!r} is not a number, a list or a range; write it like 4, 1,2,4 or 512-4096")
            low = int(match[1]) * (1024 if match[2] else 1)
            high = int(match[3]) * (1024 if match[4] else 1) if match[3] else low
            if low > high:
                raise ValueError(f"the range {part.strip()} runs backwards; write {high}-{low}")
            if low < least or high > most:
                raise ValueError(f"{part.strip()} is outside {least} to {most}")
            spans.add((low, high))
        return cls(tuple(sorted(spans)))

    @property
    def low(self) -> int:
        return self.spans[0][0]

    @property
    def high(self) -> int:
        return max(high for _, high in self.spans)

    @property
    def to_measure(self) -> list[int]:
        """Each single number, and the ladder over each range."""
        return sorted({size for low, high in self.spans for size in (ladder_over(low, high) if low < high else [low])})

    @property
    def every(self) -> list[int]:
        return sorted({size for low, high in self.spans for size in range(low, high + 1)})

    @property
    def degrees(self) -> list[int]:
        """As degrees of parallelism: each single number, and of each range its ends and the powers of two between."""
        ends = {size for span in self.spans for size in span}
        return [size for size in self.every if size in ends or size & (size - 1) == 0]

    def __contains__(self, size: int) -> bool:
        return any(low <= size <= high for low, high in self.spans)

    def __str__(self) -> str:
        return ",".join(str(low) if low == high else f"{low}-{high}" for low, high in self.spans)


@dataclass(frozen=True, order=True)
class Layout:
    """One way to serve a model: its tensor, data and expert parallelism, and how many tokens it predicts ahead."""

    tp: int = 1
    dp: int = 1
    ep: int = 1
    mtp: int = 0

    @property
    def devices(self) -> int:
        return self.tp * self.dp

    def __str__(self) -> str:
        others = (("DP", self.dp, 1), ("EP", self.ep, 1), ("MTP", self.mtp, 0))
        return ", ".join([f"TP {self.tp}", *(f"{name} {size}" for name, size, plain in others if size != plain)])


@dataclass(frozen=True, order=True)
class Point:
    """One step of one data-parallel rank. `context` is what each decoding request has cached, or each prompt."""

    phase: Phase
    batch: int
    context: int

    def new_tokens(self, layout: Layout) -> int:
        """The tokens that the step computes for each request."""
        return self.context if self.phase == "prefill" else 1 + layout.mtp

    def __str__(self) -> str:
        return f"{self.phase} of batch {self.batch} at context {self.context}"


def published_name(name: str) -> str:
    """A workload's name in what is stored and shown. A model's directory goes by its own name, without the path."""
    path = Path(name).absolute()
    return (path.parent if path.suffix == ".json" else path).name


@dataclass(frozen=True)
class ModelWorkload:
    """`directory` holds the model's config.json. A value of None is left to the model or to the optimiser's default.

    `step_error` is the mean relative error of the step's time at which measuring may stop. 0 asks for the full grid.
    `simulators` are those whose queries are to be answered.
    """

    name: str
    directory: Path
    tp: Sizes
    dp: Sizes | None
    ep: Sizes | None
    mtp: Sizes
    batch: Sizes
    context: Sizes
    phases: tuple[Phase, ...]
    quantization: Quantization | None
    max_batched_tokens: int | None
    step_error: float = 0.0
    simulators: tuple[str, ...] = ()
    # The height and the width in pixels of one image in each prompt. A context includes its tokens.
    image: tuple[int, int] | None = None

    @property
    def is_aimed(self) -> bool:
        """Whether a run chooses among the grid's cases. Sizes that are only listed are all measured."""
        spans = (*self.context.spans, *(self.batch.spans if "decode" in self.phases else ()))
        return self.step_error > 0 and any(low < high for low, high in spans)

    def prompts_at_once(self, context: int) -> int:
        """The most requests that a prefill of prompts of this length can have."""
        allowed = self.max_batched_tokens // context if self.max_batched_tokens else _PROMPTS_AT_ONCE
        return max(1, min(self.batch.high, allowed))
