"""The cases that a simulator will ask for, each with its share of the model's time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from opledger.core.case import Case

# How the reason begins for a call that the reader could take no answer to.
UNREADABLE = "the simulator's reader cannot look it up: "


@dataclass(frozen=True)
class DemandedCase:
    """A case that a model's steps or the traces need.

    `calls` counts its launches in all traces. A case with none is a padded size or a variant of another.
    `largest_share` is its share of the one trace in which it weighs most, and 1 where that is not known.
    """

    case: Case
    calls: int
    share: float
    ops: tuple[str, ...]
    largest_share: float = 1.0


@dataclass(frozen=True)
class Unsupported:
    """An operator or a kernel that cannot be measured. `share` is of the traces' time, and None if no trace asked.

    `state` is `unreadable` if measuring would not help, because the simulator's reader could not take the answer.
    """

    op: str
    reason: str
    share: float | None = None
    state: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "state", "unreadable" if self.reason.startswith(UNREADABLE) else "unsupported")

    @classmethod
    def ranked(cls, shares: Mapping[tuple[str, str], float | None]) -> list["Unsupported"]:
        """One for each pair of an operator and a reason, the largest share first."""
        return sorted((cls(*key, share) for key, share in shares.items()), key=lambda each: -(each.share or 0))


@dataclass(frozen=True)
class Demand:
    """The shares of `needs` and `unsupported`, and `free_share`, add up to 1. Every trace weighs the same."""

    needs: list[DemandedCase]
    unsupported: list[Unsupported]
    free_share: float

    @classmethod
    def merged(cls, demands: Sequence["Demand"]) -> "Demand":
        """Several demands as one, in which each weighs the same."""
        if len(demands) == 1:
            return demands[0]
        needs: dict[Case, DemandedCase] = {}
        for need in (need for demand in demands for need in demand.needs):
            earlier = needs.get(need.case, DemandedCase(need.case, 0, 0.0, (), 0.0))
            share, ops = earlier.share + need.share / len(demands), tuple(sorted({*earlier.ops, *need.ops}))
            largest = max(earlier.largest_share, need.largest_share)
            needs[need.case] = DemandedCase(need.case, earlier.calls + need.calls, share, ops, largest)
        refused = (each for demand in demands for each in demand.unsupported)
        return cls(
            sorted(needs.values(), key=lambda need: -need.share),
            [replace(each, share=each.share and each.share / len(demands)) for each in refused],
            sum(demand.free_share for demand in demands) / len(demands),
        )
