"""A cluster whose times a test dictates. Everything but the workers is real."""

import math
import time
from contextlib import closing
from dataclasses import replace

import pandas as pd
import yaml
from made_up import CPU, rows

from opledger.collectors.launch.attempt import Attempt
from opledger.collectors.launch.hosts import Host, Slot
from opledger.core.collective import is_collective
from opledger.core.topology import ClusterShape
from opledger.tasks.cluster.survey import ProbedCluster
from opledger.tasks.publishing.publish import publish
from opledger.tasks.running.begin import begin
from opledger.tasks.running.loop import Steps, carry_out
from opledger.tasks.running.measure import lanes_for
from opledger.tasks.running.reference import save_reference_steps
from opledger.tasks.running.request import Request, conclude


def sweep(kernel="Add", sizes=(1, 2, 3, 4), **more):
    return {"kernel": kernel, "inputs": "bf16[T,64]; bf16[T,64]", "sweep": {"T": list(sizes)}} | more


def size(case):
    return case.attrs.get("message_bytes") or case.inputs[0].shape[0]


class Cluster:
    """`time_of(case, ranks, earlier)` gives a time, one for each rank, or a failure's status. `earlier` counts the
    run's attempts at that case. `tried` lists each (case, ranks) of the last run."""

    memory_bytes = 2**36

    def __init__(self, directory, operators=(), collectives=(), grid=(1,), **history):
        self.directory, self.grid, self.driver, self.tried = directory, grid, "1.0", []
        self.store, self.timing, self.environment = directory / "store", "event", {}
        self.configure(operators, collectives, **history)

    def configure(self, operators=(), collectives=(), plugins=(), name="test", cache="hot", repeats=1, **history):
        self.cache = cache
        suite = {"operators": list(operators), "collectives": list(collectives), "plugins": list(plugins)}
        cluster = {"devices": list(range(math.prod(self.grid)))}
        config = {
            "clusters": {name: cluster},
            "suites": "suite.yaml",
            "history": history,
            "measure": {"cache": cache, "repeats": repeats},
        }
        for stem, content in (("suite", suite), ("config", config)):
            (self.directory / f"{stem}.yaml").write_text(yaml.safe_dump(content))

    def site(self, request):
        ranks, host = range(math.prod(self.grid)), Host("node", "python")
        facts = {
            "chip": "test",
            "driver": self.driver,
            "libraries": {},
            "environment": self.environment,
            "cache_bytes": 0,
        }
        slots = {rank: Slot(host, rank, f"card{rank}") for rank in ranks}
        return ProbedCluster(
            request.target, ClusterShape(CPU, self.grid, frozenset(ranks), self.memory_bytes), slots, {host: facts}
        )

    def run(
        self, time_of=lambda *_: 100, incremental=False, resume=False, until=math.inf, published=False, models=None
    ):
        request, self.tried = Request(str(self.store), self.directory / "config.yaml", models=models), []
        site, self.launching = self.site(request), request.target.launching("cpu")

        def measure(run, site, cases, until):
            for lane in lanes_for(run, site, cases):
                for case in lane.pending:
                    if time.monotonic() < until:
                        run.add(self._attempt(case, lane.slots, time_of, len(run.attempts.get(case.id, ()))))
            return []

        with closing(begin(request.store, site, request.workload, resume, incremental)) as run:
            carry_out(run, site, until, Steps(measure=measure))
            save_reference_steps(run, site.shape, request.workload)
            return conclude(run, publish(request.store) if published else None, [])

    def _attempt(self, case, slots, time_of, earlier):
        ranks, place = tuple(slot.index for slot in slots), " ".join(map(str, slots))
        times = time_of(case, ranks, earlier)
        self.tried.append((case, ranks))
        if isinstance(times, str):
            return Attempt(case.id, times, "as the test said", place=place)
        samples = [[each] * 10 for each in (times if isinstance(times, list) else [times] * len(ranks))]
        cache = "hot" if is_collective(case.kernel_type) else self.cache
        attempt = Attempt(case.id, "ok", "", False, samples, self.timing, cache, place, device_seconds=1.0)
        return replace(attempt, **self.launching.parts(case.kernel_type))

    @property
    def sizes(self):
        return sorted({size(case) for case, _ in self.tried})

    def ledger(self, summary=None):
        table = pd.read_parquet(self.store / "measurements")
        return table[table.run_id == summary.run_id] if summary else table

    def published(self, kernel="Add"):
        table = rows(self.store / "database" / str(CPU) / f"{kernel}.csv")
        return {int(row["Input Shapes"].split(",")[0]): float(row["Average Duration(us)"]) for row in table}


def found(summary, check):
    return [finding for finding in summary.findings if finding.check == check]
