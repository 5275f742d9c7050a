"""Splitting a run's wall time by what it was used for."""

import time
from typing import Literal, get_args

# starting: connecting to hosts and starting workers. lock_wait: getting the devices' locks and checking their health.
Use = Literal["starting", "lock_wait", "measuring"]


class Stopwatch:
    """Counts the time since it was made towards one use after another, beginning with `starting`."""

    def __init__(self) -> None:
        self._seconds: dict[Use, float] = dict.fromkeys(get_args(Use), 0.0)
        self._use: Use = "starting"
        self._since = time.monotonic()

    def switch_to(self, use: Use) -> None:
        now = time.monotonic()
        self._seconds[self._use] += now - self._since
        self._use, self._since = use, now

    def count_as(self, use: Use, seconds: float) -> None:
        """Moves some seconds of the present use to another."""
        self._seconds[self._use] -= seconds
        self._seconds[use] += seconds

    def totals(self) -> dict[str, float]:
        """The times so far, under the keys of a run's manifest."""
        self.switch_to(self._use)
        by_use = {f"{use}_seconds": seconds for use, seconds in self._seconds.items()}
        return by_use | {"worker_seconds": self._seconds["starting"] + self._seconds["measuring"]}
