"""A whole trace, or an engine's step, as one case, so that the supervisor looks after it as it does after a kernel."""

from collections.abc import Sequence

from opledger.core.case import Case

# No operator can have these names.
REPLAY, ENGINE_STEP = "(replay)", "(engine step)"


def replay_case(launches: Sequence[Case], seconds: float) -> Case:
    positions = {case: position for position, case in enumerate(dict.fromkeys(launches))}
    order = [positions[case] for case in launches]
    return Case.of(
        REPLAY, (), (), {"cases": [case.to_json() for case in positions], "order": order, "seconds": seconds}
    )
