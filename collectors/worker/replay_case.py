"""A whole trace as one case, so that the supervisor looks after its replay as it does after one kernel."""

from collections.abc import Sequence

from opledger.core.case import Case

# No operator can have this name.
REPLAY = "(replay)"


def replay_case(launches: Sequence[Case], seconds: float) -> Case:
    positions = {case: position for position, case in enumerate(dict.fromkeys(launches))}
    order = [positions[case] for case in launches]
    return Case.of(
        REPLAY, (), (), {"cases": [case.to_json() for case in positions], "order": order, "seconds": seconds}
    )
