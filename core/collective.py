"""The collectives: their names, sizes and bandwidths."""

from dataclasses import dataclass

from opledger.core.case import Case
from opledger.core.errors import InvalidCase
from opledger.core.tensors import DTYPES, TensorSpec

KERNEL_TYPES = {
    "all_reduce": "hcom_allReduce_",
    "all_gather": "hcom_allGather_",
    "reduce_scatter": "hcom_reduceScatter_",
    "all_to_all": "hcom_alltoallv_",
}
OPS = {kernel_type: op for op, kernel_type in KERNEL_TYPES.items()}
# The collectives whose `message_bytes` is one rank's share of the whole array.
IN_SHARES = ("all_gather", "reduce_scatter")
TABLE_DTYPES = {"bf16": "DT_BF16", "fp16": "DT_FP16", "fp32": "DT_FLOAT", "int8": "DT_INT8"}
TABLE_COLUMNS = ("message_bytes", "num_devices", "dtype", "topology_tier", "Duration(us)", "bandwidth_gbps")
# The attributes that every collective's case has. An adopted row's may have more.
SIZES = ("message_bytes", "num_devices", "topology_tier")
# The default message sizes: every power of two from 1 KiB to 512 MiB.
BYTE_GRID = tuple(2**power for power in range(10, 30))


def is_collective(kernel_type: str) -> bool:
    return kernel_type.startswith("hcom_")


@dataclass(frozen=True)
class Collective:
    """One collective operation of a given size, among `num_devices` ranks that span `topology_tier`.

    `message_bytes` is the size of one rank's input, except for reduce_scatter, where it is that of one rank's output.
    """

    op: str
    dtype: str
    message_bytes: int
    num_devices: int
    topology_tier: int

    def __post_init__(self) -> None:
        if self.dtype not in TABLE_DTYPES:
            raise InvalidCase(f"collectives run in {', '.join(TABLE_DTYPES)}, not {self.dtype}")
        size = DTYPES[self.dtype].size
        if self.message_bytes <= 0 or self.message_bytes % size:
            raise InvalidCase(f"{self.message_bytes} bytes is not a whole number of {self.dtype} elements")
        if self.op == "all_to_all" and self.count < self.num_devices:
            raise InvalidCase(f"{self.message_bytes} bytes of {self.dtype} cannot be split {self.num_devices} ways")

    @classmethod
    def from_case(cls, case: Case) -> "Collective":
        return cls(OPS[case.kernel_type], case.inputs[0].dtype, *(case.attrs[name] for name in SIZES))

    @property
    def count(self) -> int:
        return self.message_bytes // DTYPES[self.dtype].size

    @property
    def case(self) -> Case:
        sent = self.count * (self.num_devices if self.op == "reduce_scatter" else 1)
        received = self.count * (self.num_devices if self.op == "all_gather" else 1)
        attrs = {name: getattr(self, name) for name in SIZES}
        inputs, outputs = ([TensorSpec((count,), self.dtype)] for count in (sent, received))
        return Case.of(KERNEL_TYPES[self.op], inputs, outputs, attrs)

    def bandwidths_gb_s(self, duration_us: float) -> tuple[float, float]:
        """Algorithm and bus bandwidth as nccl-tests defines them: over the whole array, in decimal GB/s."""
        ranks = self.num_devices
        whole = self.message_bytes * (ranks if self.op in IN_SHARES else 1)
        algorithm = whole / duration_us / 1000
        return algorithm, algorithm * (2 if self.op == "all_reduce" else 1) * (ranks - 1) / ranks
