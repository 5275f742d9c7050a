"""What every simulator's reference steps share: their names, and how a size between two measured ones is counted."""

from collections.abc import Mapping

from opledger.core.case import Case
from opledger.core.workload import Layout, Point


def step_name(point: Point, layout: Layout) -> str:
    return f"{point.phase}, batch {point.batch}, context {point.context}, {layout}"


def blend(size: float, curve: Mapping[float, Case]) -> dict[Case, float]:
    """The weights of a straight line between the two nearest cases. There are none beyond the curve's ends."""
    below = max((own for own in curve if own <= size), default=None)
    above = min((own for own in curve if own >= size), default=None)
    if below is None or above is None:
        return {}
    if below == above:
        return {curve[below]: 1.0}
    upper = (size - below) / (above - below)
    return {curve[below]: 1 - upper, curve[above]: upper}
