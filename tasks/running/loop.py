"""The loop of a run: measure a shard until its times are settled, check them, record them, and take the next shard."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from opledger.collectors.ascend.profiling import ProfiledJob
from opledger.core.measurement import Measurement
from opledger.tasks.cluster.survey import ProbedCluster
from opledger.tasks.planning.plan import PlannedCase
from opledger.tasks.running.measure import check_capture
from opledger.tasks.running.run import Run
from opledger.tasks.running.schedule import scheduled


@dataclass(frozen=True)
class Steps:
    """The functions that the loop calls. A flow passes them in wrapped as Prefect tasks."""

    measure: Callable[[Run, ProbedCluster, Sequence[PlannedCase], float], Iterable[ProfiledJob]]
    check_capture: Callable[[Run, ProfiledJob], None] = check_capture
    check: Callable[[Run, Sequence[PlannedCase], float], list[Measurement]] = Run.check
    record: Callable[[Run, Sequence[Measurement]], None] = Run.record


def carry_out(run: Run, site: ProbedCluster, until: float, steps: Steps) -> None:
    """Returns once every planned case is in the ledger. Measuring stops at the monotonic time `until`."""
    for shard in scheduled(run, site, until):
        for cases in run.rounds(shard, until):
            for job in steps.measure(run, site, cases, until):
                steps.check_capture(run, job)
        steps.record(run, steps.check(run, shard, until))
