"""What every simulator's reference steps share: their names, and how a size between two measured ones is counted."""

from collections.abc import Collection, Mapping

from opledger.core.case import Case
from opledger.core.workload import Layout, Point


def step_name(point: Point, layout: Layout) -> str:
    return f"{point.phase}, batch {point.batch}, context {point.context}, {layout}"


def blend(batch: float, size: float, curve: Mapping[tuple[float, float], Case]) -> dict[Case, float]:
    """The weights of a curve's cases, which are given by batch and size. There are none beyond the curve's ends.

    They are those of a straight line along each batch's sizes, and then between the two nearest batches.
    """
    lines = {own: _between(size, [at for line, at in curve if line == own]) for own in {line for line, _ in curve}}
    batches = _between(batch, [own for own, line in lines.items() if line])
    return {curve[own, at]: part * weight for own, part in batches.items() for at, weight in lines[own].items()}


def _between(size: float, known: Collection[float]) -> dict[float, float]:
    below = max((own for own in known if own <= size), default=None)
    above = min((own for own in known if own >= size), default=None)
    if below is None or above is None:
        return {}
    if below == above:
        return {below: 1.0}
    upper = (size - below) / (above - below)
    return {below: 1 - upper, above: upper}
