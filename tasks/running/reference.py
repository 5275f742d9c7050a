"""Leaving the reference steps of a run's models and traces in the store, once it is known which cases have a time."""

import pyarrow.compute as pc

from opledger.core.case import CASE_COLUMNS, Case
from opledger.core.errors import OpledgerError
from opledger.core.finding import Finding
from opledger.core.topology import ClusterShape
from opledger.storage.methods import publishable
from opledger.storage.workloads import reference_steps
from opledger.tasks.planning.plan import Workload
from opledger.tasks.running.run import Run


def save_reference_steps(run: Run, shape: ClusterShape, workload: Workload) -> None:
    """A simulator's failure is only a warning of the run, whose rows are good without the steps."""
    if not workload.simulators:
        return
    rows = publishable(run.store, run.stack).filter(pc.field("source") == "microbench")
    timed = list(map(Case.from_json, rows.select(CASE_COLUMNS).to_pylist()))
    setting, asking = workload.setting(run.store, shape), [workload.questions[name] for name in workload.simulators]
    try:
        steps = [step for each in asking for step in each.reference_steps(setting, timed)]
    except OpledgerError as error:
        message = f"the report will lack this run's workloads: {error}"
        run.directory.add_findings([Finding("steps", "warning", message, str(run.stack))])
    else:
        reference_steps.save(run.store, run.stack, steps)
