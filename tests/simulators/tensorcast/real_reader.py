"""Asks TensorCast's own reader for every row of a stack's database.

    PYTHONPATH=$OPLEDGER_TENSORCAST $OPLEDGER_TENSORCAST_PYTHON real_reader.py STACK_DIRECTORY

Each row is turned back into the call that a simulated model makes, on meta tensors. This runs in the simulator's
interpreter and imports nothing of opledger, so it shares no assumption with the writer or with `verify`.

It prints a JSON line for each query, with the row's `place`, the `op` asked, the row's `own_us`, the reader's
`answer_us`, and a `fault` if the two differ. A row that cannot be asked for is a fault too. Any fault exits with 1.
"""

import csv
import itertools
import json
import math
import sys
from functools import reduce
from pathlib import Path

import tensor_cast.ops  # noqa: F401 (importing it registers the operators in torch.ops.tensor_cast)
import torch
import yaml
from tensor_cast.device import CommGrid, DeviceProfile, InterconnectTopology
from tensor_cast.performance_model.op_invoke_info import OpInvokeInfo
from tensor_cast.performance_model.profiling_database import ProfilingDataSource

TORCH_DTYPES = {
    "BF16": torch.bfloat16,
    "BOOL": torch.bool,
    "FLOAT": torch.float32,
    "FLOAT16": torch.float16,
    "FP16": torch.float16,
    "INT8": torch.int8,
    "INT32": torch.int32,
    "INT64": torch.int64,
}
EPSILON = 1e-6


class Row:
    """One line of a table, and the grid of the devices that it was measured on."""

    def __init__(self, cells, grid):
        self.cells, self.grid = cells, grid

    @property
    def own_us(self):
        """The microbenchmark's time, or else the profile's. A collective has the last column alone."""
        for heading in ("Average Duration(us)", "Profiling Average Duration(us)", "Duration(us)"):
            if (time := float(self.cells.get(heading) or 0)) > 0:
                return time
        raise ValueError("the row has no time")

    def integers(self, heading):
        return [int(text) for text in self.cells[heading].split(",")]

    def tensors(self, side="Input"):
        """The tensors in their logical shapes, without the absent ones and the scalars."""
        columns = (self.cells[f"{side} {name}"].strip('"').split(";") for name in ("Shapes", "Data Types", "Formats"))
        tensors = []
        for shape, dtype, layout in zip(*columns, strict=True):
            if shape:
                sizes = [int(size) for size in shape.split(",")]
                if layout == "FRACTAL_NZ":
                    *batch, column_tiles, row_tiles, tile_rows, tile_columns = sizes
                    sizes = [*batch, row_tiles * tile_rows, column_tiles * tile_columns]
                tensors.append(empty(sizes, dtype))
        return tensors


def empty(shape, dtype):
    return torch.empty(shape, dtype=TORCH_DTYPES[dtype.removeprefix("DT_")], device="meta")


def batched(activation):
    """A model's activations are (1, tokens, hidden), where a kernel's are (tokens, hidden)."""
    return activation[None] if activation.ndim == 2 else activation


def arithmetic(row):
    """A row with one tensor was measured with a scalar for its second operand."""
    return [*row.tensors(), 2.0][:2]


def product(row):
    """The simulator's weight is (K, N), however the kernel stores it."""
    x, weight = row.tensors()[:2]
    return x, weight if weight.shape[-2] == x.shape[-1] else weight.mT


def quantised_product(row):
    weight_scale, (output,) = row.tensors()[2], row.tensors("Output")
    return *product(row), weight_scale, None, None, None, None, output.dtype


def norm(row):
    x, *others = row.tensors()
    return batched(x), *others, EPSILON


def swiglu(row):
    (gate_and_up,) = row.tensors()
    return batched(gate_and_up).chunk(2, dim=-1)


def embedding(row):
    table, token_ids = row.tensors()[:2]
    return table, token_ids[None] if token_ids.ndim == 1 else token_ids


def index(row):
    tensors = row.tensors()
    return tensors[0], [tensors[-1]]


def rope(row):
    """The simulator passes the kernel's two tensors in the other order, with the heads before the tokens."""
    first, second = row.tensors()[:2]
    angles = first[:, :, 0]
    return second.transpose(1, 2), first.transpose(1, 2), angles, angles


def cache_write(row):
    key, value, key_cache, value_cache, slots = row.tensors()
    return key.flatten(1), value.flatten(1), torch.stack([key_cache, value_cache]), slots


def attention(row):
    """The lengths are real tensors, from which the reader works out the mean that it looks for."""
    query, key, value = row.tensors()[:3]
    caches = (cache.unflatten(2, (-1, query.shape[-1])) for cache in (key, value))
    starts = torch.tensor([0, *row.integers("Runtime actual_seq_lengths_values")])
    contexts = torch.tensor(row.integers("Runtime actual_seq_lengths_kv_values"))
    block_table = empty((len(contexts), math.ceil(contexts.max() / key.shape[1])), "INT64")
    return query.flatten(1), *caches, None, block_table, starts, contexts, starts.diff()


def message(row):
    return empty([int(row.cells["message_bytes"])], "INT8").view(empty([], row.cells["dtype"]).dtype)


def group(row):
    """Ranks whose outermost differing axis of the grid is the row's tier."""
    size, tier = int(row.cells["num_devices"]), int(row.cells["topology_tier"])
    block = torch.arange(math.prod(row.grid[tier:])).view(row.grid[tier], -1)
    if size > block.numel():
        raise ValueError(f"grid {row.grid} has no group of {size} at tier {tier}")
    return sorted(block.T.flatten()[:size].tolist())


def reduce_scatter(row):
    """The row's size is that of one rank's output."""
    return message(row).repeat(len(group(row))), 0, 0, group(row)


def all_to_all(row):
    splits = [len(part) for part in message(row).tensor_split(len(group(row)))]
    return message(row), splits, splits, 0, group(row)


# The arguments of each operator's call. An operator of one tensor needs no entry.
ARGUMENTS = {
    "aten.add.Tensor": arithmetic,
    "aten.bmm.default": product,
    "aten.clamp.default": lambda row: (*row.tensors(), 0.0),
    "aten.div.Tensor": arithmetic,
    "aten.embedding.default": embedding,
    "aten.index.Tensor": index,
    "aten.mm.default": product,
    "aten.mul.Tensor": arithmetic,
    "tensor_cast.add_rms_norm.default": norm,
    "tensor_cast.add_rms_norm2.default": norm,
    "tensor_cast.all_gather.default": lambda row: (message(row), 0, 0, group(row)),
    "tensor_cast.all_reduce.default": lambda row: (message(row), 0, group(row)),
    "tensor_cast.all_to_all.default": all_to_all,
    "tensor_cast.apply_rope.default": rope,
    "tensor_cast.attention.default": attention,
    "tensor_cast.reduce_scatter.default": reduce_scatter,
    "tensor_cast.reshape_and_cache.default": cache_write,
    "tensor_cast.rms_norm.default": norm,
    "tensor_cast.static_quant_linear.default": quantised_product,
    "tensor_cast.swiglu.default": swiglu,
}


def operator_named(name):
    """None for a name that neither torch nor the simulator has."""
    return reduce(lambda parent, part: getattr(parent, part, None), name.split("."), torch.ops)


def takes_one_tensor(name):
    operator = operator_named(name)
    return operator is not None and sum("Tensor" in str(each.type) for each in operator._schema.arguments) == 1


def operators_for(kernel, entries):
    """The operators to ask: those that the mapping gives this kernel, or else those that have it as an alternate."""
    own = [name for name, entry in entries.items() if entry.get("kernel_type") == kernel]
    alternate = [name for name, entry in entries.items() if kernel in entry.get("alternate_kernel_types", ())]
    return [name for name in own or alternate if name in ARGUMENTS or takes_one_tensor(name)]


def call_of(name, row):
    operator = operator_named(name)
    arguments = tuple(ARGUMENTS.get(name, Row.tensors)(row))
    # A row does not record scalars such as a power's exponent. The reader ignores them, but the operator needs them.
    complete = all(each.has_default_value() for each in operator._schema.arguments[len(arguments) :])
    return OpInvokeInfo(operator, arguments, {}, operator(*arguments) if complete else row.tensors("Output")[0])


def ask(reader, name, row):
    if name is None:
        return {"fault": "no operator that this script can call is mapped to the table"}
    try:
        own_us, call = row.own_us, call_of(name, row)
    except (IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        return {"fault": f"the row cannot be turned into a call: {error!r}"}
    answer = reader.lookup(call)
    if answer is None:
        return {"own_us": own_us, "fault": f"the reader has no answer: {reader.last_miss_reason}"}
    times = {"own_us": own_us, "answer_us": answer.latency_us}
    if answer.source.name != "MEASURED":
        return times | {"fault": f"the answer is {answer.source.name}"}
    return times if math.isclose(own_us, answer.latency_us) else times | {"fault": "another row answers"}


def device_of(mapping):
    """The simulator's own profile of the device, or a new one. The reader takes nothing from it but the grid."""
    if known := DeviceProfile.all_device_profiles.get(mapping["device"]):
        return known
    shape = mapping["grid_shape"]
    links = dict.fromkeys(range(len(shape)), InterconnectTopology(bandwidth_bytes_ps=1, latency_s=1))
    return DeviceProfile(mapping["device"], "any", CommGrid(torch.arange(math.prod(shape)).view(shape), links))


def queries(directory):
    mapping = yaml.safe_load((directory / "op_mapping.yaml").read_bytes())
    device = device_of(mapping)
    reader, grid = ProfilingDataSource(directory, device), list(device.comm_grid.grid.shape)
    folders = (directory, directory / mapping.get("communication_data_ref", "."))
    # A re-spelled table is asked through the rows that it copies, so each of those must still come back.
    entries = {name: entry.get("measured_as", entry) for name, entry in mapping["operator_mappings"].items()}
    for table in sorted({path.resolve() for folder in folders for path in folder.glob("*.csv")}):
        if table.stem.startswith("respelled_"):
            continue
        names = operators_for(table.stem, entries) or [None]
        lines = csv.DictReader(table.read_text(encoding="utf-8-sig").splitlines())
        for (line, cells), name in itertools.product(enumerate(lines, start=2), names):
            yield {"place": f"{table.name}:{line}", "op": name} | ask(reader, name, Row(cells, grid))


def main():
    if len(sys.argv) != 2 or not Path(sys.argv[1], "op_mapping.yaml").is_file():
        print(f"usage: {sys.argv[0]} STACK_DIRECTORY, which holds an op_mapping.yaml", file=sys.stderr)
        return 2
    asked = list(queries(Path(sys.argv[1])))
    for query in asked:
        print(json.dumps(query))
    rows, faults = len({query["place"] for query in asked}), sum("fault" in query for query in asked)
    print(f"{rows} rows, {len(asked)} queries, {faults} faults", file=sys.stderr)
    return 1 if faults or not rows else 0


if __name__ == "__main__":
    sys.exit(main())
