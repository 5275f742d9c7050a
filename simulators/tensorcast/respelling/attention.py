"""Copies of attention rows that give every batch and length its own time.

The simulator's exact look-up ignores the batch, and takes a row for any query whose token count pads to the row's or
from it. So the measured rows of a family are hidden from that look-up, and copies serve its interpolator instead. The
interpolator moves along the KV length, but never along the token count, which must match with padding. Hence:

- Each batch from the smallest to the largest measured gets copies, interpolated between its two neighbours.
- A prefill's copies have their tokens rounded up to a multiple of 64, so that one pair serves that band of prompts.
- Where one query can see another's copies, `_side_by_side` keeps them apart along the axis of head sizes.

With the rows hidden, a size that no copy covers misses openly. The simulator's own remedies do not serve: under
`require_semantic_unique` a lone row of 32 still answers batch 20, and matching its input shapes interpolates nothing.
For latent attention it logs `attention sub-kernel miss` before it interpolates, which is harmless.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opledger.collectors.operators.builtin.attention.fused import KEY_ROPE
from opledger.core.case import Case
from opledger.core.tensors import profiler_dtype
from opledger.simulators.common.steps import times_between
from opledger.simulators.tensorcast.matching.keys import asked_spelling
from opledger.simulators.tensorcast.matching.padding import LARGEST_BLOCK, block_of, padded_sizes

KERNEL = "FusedInferAttentionScore"

# The key of the lines whose requests have nothing cached. Other lines are keyed by each request's new tokens.
_PREFILL = 0
# How far from the true head size the copies for a whole number of blocks lie. The larger the block, the more other
# copies its query sees, so the nearer its own must be. All other copies lie farther out than these.
_NEAR = {64: 1, 32: 2, 16: 3, 8: 4}
_FAR = 5
# No step has more tokens or a longer context, so a row that says so gets no copies.
_MOST_TOKENS = 2**24

# The measured times of one kind of request: for each batch, the time at each KV length.
_Lines = Mapping[int, Mapping[int, float]]


class Family(NamedTuple):
    """What a query and a row must agree in, besides their sizes."""

    dtype: str
    heads: int
    dim: int
    kv_heads: int
    sparse_mode: int


@dataclass(frozen=True)
class Point:
    """The sizes of an attention case. The simulator asks for `latent` attention without saying the batch."""

    family: Family
    latent: bool
    tokens: int
    batch: int
    length: int

    @property
    def kind(self) -> int:
        """The new tokens of each request, or _PREFILL if they are all that it has."""
        each = self.tokens // self.batch
        return _PREFILL if each == self.length else each


class Copy(NamedTuple):
    """One row for the interpolator. `dim` is the head size as written, and `batch` is None for latent attention."""

    family: Family
    tokens: int
    dim: int
    batch: int | None
    length: int
    us: float


def family_of(case: Case) -> Family | None:
    """None for a row that does not say enough, as some of other writers do not."""
    query, attrs = case.inputs[0], case.attrs
    kv_heads, sparse_mode = attrs.get("num_key_value_heads"), attrs.get("sparse_mode")
    if len(query.shape) not in (3, 4) or type(kv_heads) is not int or type(sparse_mode) is not int:
        return None
    return Family(asked_spelling(profiler_dtype(query.dtype)), query.shape[1], query.shape[-1], kv_heads, sparse_mode)


def point_of(case: Case) -> Point | None:
    """None for a case that cannot be copied, because its batch is unknown or its tokens are shared out unevenly."""
    family, batch, length = family_of(case), case.attrs.get("batch_size"), case.attrs.get("avg_seq_len")
    if family is None or type(batch) is not int or type(length) is not int:
        return None
    tokens, roped = case.inputs[0].shape[0], any(spec.shape for spec in case.inputs[KEY_ROPE : KEY_ROPE + 1])
    if not all(0 < size <= _MOST_TOKENS for size in (tokens, batch, length)) or tokens % batch:
        return None
    # The copies say the layout by the sparse mode, as the simulator does: a latent decode alone has mode 0.
    if family.sparse_mode == 0 and case.attrs.get("input_layout") == "TND":
        return None
    return Point(family, roped or family.sparse_mode == 0, tokens, batch, length)


def indistinct(points: Iterable[Point]) -> set[Point]:
    """The latent decodes whose token counts lie among those of another number of new tokens for each request.

    The simulator sees only the tokens, so 4 requests of 2 are the same query as 2 of 4.
    """
    groups: dict[tuple[Family, int], list[Point]] = defaultdict(list)
    for point in points:
        if point.latent and point.kind != _PREFILL:
            groups[point.family, point.kind].append(point)
    found: set[Point] = set()
    for first, second in itertools.combinations(groups.values(), 2):
        counts = [[point.tokens for point in group] for group in (first, second)]
        if first[0].family == second[0].family and max(map(min, counts)) <= min(map(max, counts)):
            found.update(first, second)
    return found


def rival_families(points: Iterable[Point]) -> set[Family]:
    """The families in which the exact look-up would take one row for another's query."""
    tied: dict[tuple[Family, int], list[int]] = defaultdict(list)
    for point in set(points):
        tied[point.family, point.length].append(point.tokens)
    return {family for (family, _), tokens in tied.items() if len(set(tokens)) < len(tokens) or _meet(set(tokens))}


def _meet(tokens: set[int]) -> bool:
    return any(not tokens.isdisjoint(padded_sizes(count)) for count in tokens)


def copies_of(times: Mapping[Point, float]) -> Iterator[Copy]:
    groups: dict[tuple[Family, bool], dict[int, dict[int, dict[int, float]]]] = {}
    for point, us in times.items():
        kinds = groups.setdefault((point.family, point.latent), {})
        kinds.setdefault(point.kind, {}).setdefault(point.batch, {})[point.length] = us
    for (family, latent), kinds in sorted(groups.items()):
        yield from _by_token_count(family, latent, kinds)
        if _PREFILL in kinds:
            yield from _in_bands(family, latent, kinds[_PREFILL])


def _by_token_count(family: Family, latent: bool, kinds: Mapping[int, _Lines]) -> Iterator[Copy]:
    """Copies for each token count that a decode can have, or a prefill of prompts that are shorter than a band."""
    short = range(1, LARGEST_BLOCK + 1) if _PREFILL in kinds and min(_lengths(kinds[_PREFILL])) <= LARGEST_BLOCK else ()
    cached = {length for kind in kinds if kind != _PREFILL for length in _lengths(kinds[kind])}
    answers: dict[int | None, dict[int, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
    for kind, lines in sorted(kinds.items()):
        for batch in range(min(lines), max(lines) + 1):
            # The interpolator's triangles stay true only on a regular grid, so lines that meet get the same lengths.
            meets_prompts = short and (latent or batch <= max(kinds[_PREFILL]))
            lengths = short if kind == _PREFILL else sorted({*cached, *short} if meets_prompts else cached)
            for length, us in _times(lines, batch, lengths, kind):
                answers[None if latent else batch][length][batch * (kind or length)] = us
    seen_together = ({tokens for at_length in each.values() for tokens in at_length} for each in answers.values())
    crowded = latent or any(map(_meet, seen_together))
    for said, by_length in answers.items():
        lines_written: dict[int, list[Copy]] = defaultdict(list)
        for length, times in sorted(by_length.items()):
            placed = _side_by_side(times) if crowded else ((tokens, 0, us) for tokens, us in times.items())
            for tokens, offset, us in placed:
                lines_written[tokens].append(Copy(family, tokens, family.dim + offset, said, length, us))
        for line in lines_written.values():
            yield from _at_least_two(line)


def _side_by_side(times: Mapping[int, float]) -> Iterator[tuple[int, int, float]]:
    """Places the times of one KV length so that each token count gets its own. Yields tokens, an offset and a time.

    A query of 16 tokens sees the rows of 1 to 15 tokens, and each of those sees a row of 16. So no row is written with
    a whole number of blocks, or with the true head size. Each time is written on both sides of that size, and the
    interpolator takes the nearest row on either side. The two for 16 tokens are written as 15 and as 14 tokens, and
    nearer than any other. Those two counts each get a second row, which balances the first to their own time.
    """
    guests = {
        tokens - step: (side * _NEAR[block], us)
        for tokens, us in times.items()
        if (block := block_of(tokens))
        for step, side in ((1, 1), (2, -1))
    }
    for tokens, (near, guest) in guests.items():
        yield tokens, near, guest
        if own := times.get(tokens):
            far = -near - np.sign(near).item()
            # The interpolator passes over a time that is not positive. The audit reports what the limit leaves wrong.
            yield tokens, far, max(own + (guest - own) * far / near, own / 1000)
    for tokens, us in times.items():
        if tokens not in guests and not block_of(tokens):
            yield from ((tokens, offset, us) for offset in (-_FAR, _FAR))


def _in_bands(family: Family, latent: bool, lines: _Lines) -> Iterator[Copy]:
    """Copies for the shortest and the longest prompt of each band of tokens, and for the measured ones between."""
    measured = _lengths(lines)
    for batch in range(min(lines), max(lines) + 1):
        edges = range(min(measured) * batch // LARGEST_BLOCK, max(measured) * batch // LARGEST_BLOCK + 1)
        ends = {edge * LARGEST_BLOCK // batch + beyond for edge in edges for beyond in (0, 1)}
        lengths = sorted(length for length in {*measured, *ends, LARGEST_BLOCK + 1} if length > LARGEST_BLOCK)
        bands: dict[int, list[Copy]] = defaultdict(list)
        for length, us in _times(lines, batch, lengths, _PREFILL):
            tokens = -(-batch * length // LARGEST_BLOCK) * LARGEST_BLOCK
            bands[tokens].append(Copy(family, tokens, family.dim, None if latent else batch, length, us))
        for band in bands.values():
            yield from _at_least_two(band)


def _at_least_two(copies: list[Copy]) -> list[Copy]:
    """The interpolator gives no answer from a single row, even at that row's own sizes."""
    return copies * 2 if len(copies) == 1 else copies


def _lengths(lines: _Lines) -> set[int]:
    return {length for line in lines.values() for length in line}


def _times(lines: _Lines, batch: int, lengths: Sequence[int], kind: int) -> list[tuple[int, float]]:
    """A batch's time at each of the lengths that lie between measured ones."""
    times = times_between(lines, batch, lengths, kind == _PREFILL)
    return [(length, us) for length, us in zip(lengths, times.tolist(), strict=True) if not np.isnan(us)]
