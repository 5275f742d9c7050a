"""Published stores of made-up times, and databases as other writers leave them."""

from made_up import A3, case, record, timed

from opledger.core.collective import Collective
from opledger.core.statistics import Statistics
from opledger.storage.location import store_at
from opledger.storage.runs import RunDirectory
from opledger.tasks.publishing.publish import publish

HEADER = "Input Shapes,Input Data Types,Input Formats,Output Shapes,Output Data Types,Average Duration(us)"


def inputs(m, n=512, dtype="bf16"):
    return f"{dtype}[{m},1024]; {dtype}[{n},1024]"


def product(m, microseconds, n=512, dtype="bf16", spread=0.01, **fields):
    statistics = Statistics(20, microseconds, microseconds, spread=spread)
    return timed(case("MatMulV2", inputs(m, n, dtype)), microseconds, statistics=statistics, **fields)


def all_reduce(message_bytes, microseconds, tier=2, dtype="bf16"):
    reduced = Collective("all_reduce", dtype, message_bytes, 2, tier).case
    statistics = Statistics(20, microseconds, microseconds, spread=0.04)
    return timed(reduced, microseconds, statistics=statistics, ranks=(0, {2: 1, 1: 2}[tier]))


def night(root, *measurements, stack=A3, findings=(), state="finished"):
    """Records and publishes a run. Returns its id."""
    store = store_at(root)
    directory = RunDirectory(store.runs / record(store, stack, *measurements, grid=(48, 8, 2)))
    manifest = {"kind": "run", "state": state, "cluster": "lab", "stack": str(stack), "worker_seconds": 12.0}
    directory.write("manifest", manifest)
    directory.add_findings(findings)
    publish(store)
    return directory.id


def foreign(directory, mapping="{aten.mm.default: {kernel_type: MatMulV2}}", **tables):
    """Each table is a list of lines, the header first."""
    directory.mkdir(parents=True)
    (directory / "op_mapping.yaml").write_text(f"operator_mappings: {mapping}\n")
    for kernel, lines in tables.items():
        (directory / f"{kernel}.csv").write_text("\n".join(lines) + "\n", encoding="utf-8-sig")
    return directory


def foreign_product(m, microseconds):
    return f'"""{m},1024;512,1024""",DT_BF16;DT_BF16,ND;ND,"{m},512",DT_BF16,{microseconds}'
