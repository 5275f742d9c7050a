"""Small ledgers whose databases are easy to recognise: one Add row for each number of tokens."""

from types import SimpleNamespace

from made_up import CPU, case, record, rows, timed

from opledger.collectors.launch.attempt import Attempt
from opledger.collectors.launch.hosts import Host, Slot
from opledger.core.collective import Collective
from opledger.core.hardware import grid_of
from opledger.core.measurement import Provenance
from opledger.core.topology import ClusterShape
from opledger.tasks.config import ClusterConfig
from opledger.tasks.config_schema import Cluster, HistorySettings, Keep
from opledger.tasks.planning.plan import Plan, PlannedCase
from opledger.tasks.publishing.publish import publish
from opledger.tasks.running.run import Run

# The method of `attempt`, so that its rows and those of `measure` share a table.
EVENTS = {"timing": "event", "operator_version": 1}


def add(tokens):
    return case("Add", f"bf16[{tokens},1024]; bf16[{tokens},1024]")


def measure(store, times, stack=CPU):
    """`times` maps tokens to microseconds."""
    return record(store, stack, *(timed(add(tokens), time, **EVENTS) for tokens, time in times.items()))


def measure_all_reduce(store, stack, microseconds):
    innermost_tier = len(grid_of(stack.device)) - 1
    record(
        store, stack, timed(Collective("all_reduce", "bf16", 1024, 2, innermost_tier).case, microseconds, ranks=(0, 1))
    )


def measure_and_publish(store, times, keep=None):
    measure(store, times)
    return publish(store, keep).snapshot


def published(database, stack=CPU):
    table = rows(database / str(stack) / "Add.csv")
    return {int(row["Input Shapes"].split(",")[0]): float(row["Average Duration(us)"]) for row in table}


def contents(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def start_run(store, *tokens):
    site = SimpleNamespace(
        target=ClusterConfig("test", Cluster(), Keep(), HistorySettings()),
        shape=ClusterShape(CPU, (2,), frozenset({0, 1}), memory_bytes=2**30),
        provenance=Provenance(grid=(2,)),
        facts={"cache_bytes": 0},
        peak=None,
        slots={rank: Slot(Host("test", "python"), rank, f"core{rank}") for rank in (0, 1)},
        lost={},
    )
    return Run.create(store, site, Plan([], [PlannedCase(add(each)) for each in tokens]), already_measured=0)


def attempt(tokens, microseconds):
    return Attempt(add(tokens).id, "ok", rank_samples_us=[[microseconds] * 20], timing="event")
