"""Synthetic captures in msprof's layout. No hardware made these numbers."""

import csv
import json
import sqlite3
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass, field

from opledger.collectors.captures.checks.profile import load_profiles

STACK = "ATLAS_800_A3_752T_128G_DIE/vllm_ascend/vllm0.15.0_torch2.9.0_cann8.5"
TIME = "20260716124548"
START_NS = 1_784_177_144_514_943_513
HCCL_DTYPES = {"INT8": 0, "INT32": 2, "FP16": 3, "FP32": 4, "BFP16": 11}
HEADER = [
    *("Device_id", "Model ID", "Task ID", "Stream ID", "Op Name", "OP Type", "OP State", "Task Type"),
    *("Task Start Time(us)", "Task Duration(us)", "Task Wait Time(us)", "Block Num", "Mix Block Num"),
    *("Input Shapes", "Input Data Types", "Input Formats", "Output Shapes", "Output Data Types", "Output Formats"),
    *("aiv_time(us)", "aiv_vec_ratio", "cube_utilization(%)"),
]


@dataclass
class Kernel:
    type: str = "Add"
    us: float = 10.0
    shapes: str = "16,512;16,512"
    dtypes: str = "DT_BF16;DT_BF16"
    name: str = ""
    core: str = "AI_VECTOR_CORE"
    # Cells of op_summary to overwrite.
    cells: dict = field(default_factory=dict)


@dataclass
class Hcom:
    op: str = "allReduce"
    us: float = 50.0
    count: int = 1024
    dtype: str = "BFP16"
    rank_size: int = 2
    group: str = "group_0"


def workload():
    return [Kernel("Fill", 2.5, "1;", "INT64;FLOAT"), Kernel(us=10), Kernel(us=14), Kernel(us=11), Hcom()]


def write_csv(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)
    return path


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.reader(file))


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new, 1))


class Prof:
    """A whole PROF_ directory that satisfies `communication-full` when it holds the default workload."""

    def __init__(self, root, kernels=None, start_ns=START_NS, groups=None):
        self.root, self.output = root, root / "mindstudio_profiler_output"
        self.summary, self.database = self.table("op_summary"), root / f"msprof_{TIME}.db"
        self.timeline, self.log = self.output / f"msprof_{TIME}.json", root / "mindstudio_profiler_log/analysis.log"
        for name in ("host/start_info", "host/end_info", "device_0/start_info.0", "device_0/end_info.0"):
            (root / name).parent.joinpath("data").mkdir(parents=True, exist_ok=True)
            (root / name).write_text("{}")
            (root / name).parent.joinpath("data/all_file.complete").touch()
        self.log.parent.mkdir()
        self.log.write_text("[INFO] exported\n")
        kernels = workload() if kernels is None else kernels
        self.timed = [(index, kernel, start_ns + index * 1_000_001) for index, kernel in enumerate(kernels)]
        full = load_profiles("communication-full", {})[0]
        for kind, table in full.tables.items():
            write_csv(
                self.table(kind), [table.columns, ["APP" if name == "Component" else 1 for name in table.columns]]
            )
        write_csv(self.summary, [HEADER, *(_row(*timed) for timed in self.timed)])
        self._write_statistics(full)
        self._write_timeline()
        self._write_database(full, groups)

    def table(self, kind):
        return self.output / f"{kind}_{TIME}.csv"

    def sql(self, script):
        with closing(sqlite3.connect(self.database)) as connection:
            connection.executescript(script)

    def slice(self, first_name=f"op_summary_slice_0_{TIME}.csv"):
        header, *rows = read_csv(self.summary)
        self.summary.unlink()
        names = (first_name, "op_summary_slice_1_20260716124549.csv", "op_summary_slice_2_20260716124551.csv")
        parts = (rows[:2], rows[2:3], rows[3:])
        return [write_csv(self.output / name, [header, *part]) for name, part in zip(names, parts, strict=True)]

    def _write_statistics(self, full):
        times = defaultdict(list)
        for _, kernel, _ in self.timed:
            if isinstance(kernel, Hcom):
                times["communication_statistic", f"hcom_{kernel.op}_"].append(kernel.us)
            elif kernel.core != "COMMUNICATION":
                times["op_statistic", kernel.type, kernel.core].append(kernel.us)
        for kind in ("op_statistic", "communication_statistic"):
            rows = [
                [0, *key[1:], len(us), round(sum(us), 3), min(us), sum(us) / len(us), max(us), 1]
                for key, us in times.items()
                if key[0] == kind
            ]
            write_csv(self.table(kind), [full.tables[kind].columns, *rows])

    def _write_timeline(self):
        events = [
            {"name": "thread_name", "pid": 1, "tid": 0, "ph": "M", "args": {"name": "Group group_0 Communication"}},
            {"name": "HostToDevice1", "cat": "HostToDevice", "ph": "s", "ts": "NUMBER"},
        ]
        for index, kernel, start_ns in self.timed:
            event = {"name": _name(index, kernel), "pid": 1, "tid": 0, "ts": _us(start_ns), "dur": kernel.us}
            if isinstance(kernel, Hcom):
                sizes = {"count": kernel.count, "data_type": kernel.dtype, "rank_size": kernel.rank_size}
                event["args"] = {"alg_type": "MESH", **sizes}
            events.append(event)
        # Old exporters write `ts` as a number, with more digits than a float holds.
        self.timeline.write_text(json.dumps(events).replace('"NUMBER"', _us(START_NS)))

    def _write_database(self, full, groups):
        strings = {}

        def text(value):
            return strings.setdefault(value, len(strings))

        def insert(table, **row):
            marks = ", ".join("?" * len(row))
            connection.execute(f"INSERT INTO {table} ({', '.join(row)}) VALUES ({marks})", list(row.values()))

        with closing(sqlite3.connect(self.database)) as connection, connection:
            connection.execute("BEGIN")
            for name, table in full.database.tables.items():
                # As in the profiler's own schema. Without the key, every look-up of a string scans the table.
                columns = ["id INTEGER PRIMARY KEY", "value"] if name == "STRING_IDS" else table.columns
                connection.execute(f"CREATE TABLE {name} ({', '.join(columns)})")
            for index, kernel, start_ns in self.timed:
                shared = {"startNs": start_ns, "endNs": start_ns + round(kernel.us * 1000), "deviceId": 0}
                name = text(_name(index, kernel))
                if isinstance(kernel, Hcom):
                    shared |= {"opName": name, "opType": text(f"hcom_{kernel.op}_"), "groupName": text(kernel.group)}
                    sizes = {"count": kernel.count, "dataType": HCCL_DTYPES[kernel.dtype], "rankSize": kernel.rank_size}
                    insert("COMMUNICATION_OP", **shared, **sizes)
                    continue
                insert("TASK", **shared, globalTaskId=index, streamId=2, taskId=index)
                columns = ("opType", "opState", "taskType", "inputShapes", "inputDataTypes", "inputFormats")
                columns += ("outputShapes", "outputDataTypes", "outputFormats")
                cells = map(text, (kernel.type, "dynamic", kernel.core, *_tensors(kernel)))
                insert("COMPUTE_TASK_INFO", name=name, globalTaskId=index, **dict(zip(columns, cells, strict=True)))
                insert("TASK_PMU_INFO", globalTaskId=index, name=text("aiv_total_time"), value=kernel.us * 500)
                insert("TASK_PMU_INFO", globalTaskId=index, name=text("aiv_vec_ratio"), value=0.25)
            for name, key in HCCL_DTYPES.items():
                insert("ENUM_HCCL_DATA_TYPE", id=key, name=name)
            for value, key in strings.items():
                insert("STRING_IDS", id=key, value=value)
            if groups:
                listed = {name: {"global_ranks": ranks} for name, ranks in groups.items()}
                insert("META_DATA", name="parallel_group_info", value=json.dumps(listed))


def _us(nanoseconds):
    return f"{nanoseconds // 1000}.{nanoseconds % 1000:03d}"


def _name(index, kernel):
    return f"hcom_{kernel.op}__586_{index}_1" if isinstance(kernel, Hcom) else kernel.name or f"aclnn{kernel.type}"


def _tensors(kernel):
    if kernel.shapes == "N/A":
        return ["N/A"] * 6
    formats = ";".join("ND" for _ in kernel.dtypes.split(";"))
    first = (f'"{kernel.shapes.split(";")[0]}"', kernel.dtypes.split(";")[0], "ND")
    return [f'"{kernel.shapes}"', kernel.dtypes, formats, *first]


def _row(index, kernel, start_ns):
    times = [_us(start_ns) + "\t", kernel.us, 0, 8]
    if isinstance(kernel, Hcom):
        named = [_name(index, kernel), f"hcom_{kernel.op}_", "N/A", "COMMUNICATION"]
        return [0, 4294967295, "N/A", "N/A", *named, *times, *["N/A"] * 10]
    named = [_name(index, kernel), kernel.type, "dynamic", kernel.core]
    row = [0, 4294967295, index, 2, *named, *times, 0, *_tensors(kernel), kernel.us / 2, 0.25, 0]
    return [kernel.cells.get(name, cell) for name, cell in zip(HEADER, row, strict=True)]
