"""Whether planning a model's run takes time in proportion to its cases.

    python benchmarks/model_planning.py MODEL DIRECTORY

It needs OPLEDGER_TENSORCAST and OPLEDGER_TENSORCAST_PYTHON, and no device. It plans the model for an Atlas 800 A3 over
narrow and wide ranges at TP 1, and over the wide ones at TP 1, 2, 4 and 8, which its heads must allow. The wide ranges
have dearer cases, since an attention case lists each request's length. Planning is the whole grid, its opening, and one
round of choosing from the roofline's times. The simulator's steps are cached first and not timed. The workloads take
turns, and the least processor time of three counts.
"""

import argparse
import time
from pathlib import Path

from capture_import import STACK

from opledger.tasks.cluster.survey import assumed_shape
from opledger.tasks.planning.aim import Known, Outlook
from opledger.tasks.planning.models import ModelChoice
from opledger.tasks.planning.plan import make_plan
from opledger.tasks.running.begin import with_needs
from opledger.tasks.running.estimate import roofline_us
from opledger.tasks.running.request import Request

WORKLOADS = (
    {"tp": "1", "batch": "1-16", "context": "128-512"},
    {"tp": "1", "batch": "1-512", "context": "16-32k"},
    {"tp": "1,2,4,8", "batch": "1-512", "context": "16-32k"},
)


def planned(request: Request) -> tuple[int, float, float]:
    """The cases of the grid, the seconds that planning took, and those of a round of choosing."""
    started, shape = time.process_time(), assumed_shape(request.target)
    plan = make_plan(request.workload, shape, request.store)
    cases = with_needs(plan, {}, request.target, shape.stack, None)
    made = time.process_time()
    times = {each.case.id: roofline_us(each, shape.stack.kind) for each in cases}
    Outlook(plan.aims[0], Known(times, times, {each.case.id for each in plan.reserve}, {}, 0.02, False)).wanted(0.02)
    return plan.size, made - started, time.process_time() - made


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("directory", type=Path)
    options = parser.parse_args()
    choices = (ModelChoice([options.model], sizes) for sizes in WORKLOADS)
    requests = [Request(str(options.directory), stack=STACK, models=choice) for choice in choices]
    _, *turns = ([planned(request) for request in requests] for _ in range(4))
    *smaller, large = best = [min(own, key=lambda each: each[1] + each[2]) for own in zip(*turns, strict=True)]
    for cases, planning, choosing in best:
        print(f"{cases} cases: {planning:.2f} s to plan, {choosing:.2f} s for a round")
    for small in smaller:
        print(f"{large[0] / small[0]:.1f} times the cases take {sum(large[1:]) / sum(small[1:]):.1f} times as long")


if __name__ == "__main__":
    main()
