"""Lanes: which devices measure which cases, and how a device that runs out of work gets more."""

import itertools
import math
from collections import deque
from collections.abc import Sequence

from opledger.collectors.launch.hosts import Slot
from opledger.collectors.launch.pool import Launch
from opledger.core.case import Case

# The seconds of work that a worker is handed at a time. With less it would wait for its next order, and with more it
# would hold cases back from a device that has none.
_HANDED_SECONDS = 0.4
# The fewest and the most cases that a worker holds, whatever their times.
_FEWEST_HANDED, MOST_HANDED = 2, 24


class Lane:
    """A list of cases and the devices that measure them together: one device, or a group's ranks.

    `pending` are the cases without an attempt, of which the first `handed` are with the lane's workers. `movable` are
    the ids of those that another lane may take.
    """

    def __init__(self, slots: Sequence[Slot], cases: Sequence[Case]) -> None:
        self.slots, self.pending, self.handed = list(slots), deque(cases), 0
        self.movable: set[str] = set()
        self.launch: Launch | None = None
        self.deadline = math.inf
        self.fruitless_starts = 0

    @property
    def place(self) -> str:
        return " ".join(map(str, self.slots))

    def hand_out(self, last_case_seconds: float) -> list[Case]:
        """The cases to give the workers now. There are none while they still hold more than half of their fill."""
        fill = min(max(_FEWEST_HANDED, int(_HANDED_SECONDS / max(last_case_seconds, 1e-6))), MOST_HANDED)
        cases = list(itertools.islice(self.pending, self.handed, fill)) if 2 * self.handed <= fill else []
        self.handed += len(cases)
        return cases

    def take_from(self, lanes: Sequence["Lane"]) -> None:
        """Takes over up to half of the cases that wait in the fullest of the other lanes, from its end."""
        others = (lane for lane in lanes if lane is not self and len(lane.pending) > lane.handed and lane.movable)
        for other in sorted(others, key=lambda lane: lane.handed - len(lane.pending)):
            # A lane that has yet to start keeps its first cases, so that every device shows that it works.
            waiting = itertools.islice(other.pending, other.handed or _FEWEST_HANDED, None)
            if movable := [case for case in waiting if case.id in other.movable]:
                taken = movable[len(movable) // 2 :][-MOST_HANDED:]
                ids = {case.id for case in taken}
                other.pending = deque(case for case in other.pending if case.id not in ids)
                self.pending += taken
                other.movable -= ids
                self.movable |= ids
                return
