"""A clock for the supervisor that stands still while work is healthy, so that no test has to beat a real deadline.

`python hangs.py DIRECTORY ARGUMENTS...` runs opledger on this clock, for a suite with the faulty operator Hang.
"""

import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from opledger.collectors.launch.supervisor import Supervisor

# Seconds that pass with each reading of the clock during a hang.
_STEP_S = 300


@contextmanager
def clock_moved_by_hang(directory, is_hanging_case=None):
    """Time passes only during one hang: in the case that `is_hanging_case` picks, or else in a profiler's export.

    The process that hangs must first create directory/stalled. Use it for runs with one lane.
    """
    initialise = Supervisor.__init__

    def hangs(launch):
        # The file is not enough: the supervisor may not yet have heard of the cases before the one that hangs.
        if launch.failure or launch.ended or not (directory / "stalled").exists():
            return False
        if is_hanging_case is None:
            return launch.ranks[0].done
        return launch.in_case and is_hanging_case(launch.cases[len(launch.attempts)])

    def with_clock(supervisor, *arguments, **options):
        now = 0

        def clock():
            nonlocal now
            now += _STEP_S * any(map(hangs, supervisor.launches))
            return now

        initialise(supervisor, *arguments, **options, clock=clock)

    with patch.object(Supervisor, "__init__", with_clock):
        yield


if __name__ == "__main__":
    from opledger.cli.main import script

    with clock_moved_by_hang(Path(sys.argv.pop(1)), lambda case: case.kernel_type == "Hang"):
        script()
