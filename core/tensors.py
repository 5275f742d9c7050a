"""Tensor descriptions, and their spellings in suites and in profiler tables."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from opledger.core.errors import InvalidCase


class Dtype(NamedTuple):
    torch_name: str
    size: int
    profiler_name: str


DTYPES = {
    "bf16": Dtype("bfloat16", 2, "DT_BF16"),
    "fp16": Dtype("float16", 2, "FLOAT16"),
    "fp32": Dtype("float32", 4, "FLOAT"),
    "fp64": Dtype("float64", 8, "DOUBLE"),
    "int8": Dtype("int8", 1, "INT8"),
    "uint8": Dtype("uint8", 1, "UINT8"),
    "int16": Dtype("int16", 2, "INT16"),
    "int32": Dtype("int32", 4, "INT32"),
    "int64": Dtype("int64", 8, "INT64"),
    "bool": Dtype("bool", 1, "BOOL"),
}
FLOATS = ("bf16", "fp16", "fp32")
NZ = "FRACTAL_NZ"
MAX_AXES, MAX_ELEMENTS = 32, 2**50

_SPELLINGS = {
    spelling: name
    for name, dtype in DTYPES.items()
    for spelling in (name, dtype.torch_name, dtype.profiler_name.lower().removeprefix("dt_"))
} | {"half": "fp16", "bfp16": "bf16", "undefined": "undefined"}


def dtype_name(spelling: str) -> str:
    """Our name for a torch, profiler or suite dtype. One that we do not know keeps its spelling."""
    spelling = spelling.strip()
    return _SPELLINGS.get(spelling.lower().removeprefix("torch.").removeprefix("dt_"), spelling)


def profiler_dtype(name: str) -> str:
    if name == "undefined":
        return "DT_UNDEFINED"
    return DTYPES[name].profiler_name if name in DTYPES else name


@dataclass(frozen=True)
class TensorSpec:
    """The shape, dtype and memory format of one of a kernel's inputs or outputs.

    `shape` is the stored shape, as a profiler reports it. In Ascend's tiled FRACTAL_NZ format that differs from
    `logical_shape`.
    """

    shape: tuple[int, ...]
    dtype: str
    format: str = "ND"

    @property
    def absent(self) -> bool:
        return self.dtype == "undefined"

    @property
    def logical_shape(self) -> tuple[int, ...]:
        if self.format != NZ or len(self.shape) < 4:
            return self.shape
        *batch, column_tiles, row_tiles, rows, columns = self.shape
        return (*batch, row_tiles * rows, column_tiles * columns)

    @property
    def numel(self) -> int:
        return 0 if self.absent else math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * DTYPES[self.dtype].size if self.dtype in DTYPES else 0

    def tiled(self) -> "TensorSpec":
        """This ND tensor as FRACTAL_NZ, or unchanged when its last two axes are not whole tiles."""
        columns = 32 // DTYPES[self.dtype].size
        if self.format == NZ or len(self.shape) < 2 or self.shape[-2] % 16 or self.shape[-1] % columns:
            return self
        *batch, height, width = self.shape
        return replace(self, shape=(*batch, width // columns, height // 16, 16, columns), format=NZ)

    def __str__(self) -> str:
        if self.absent:
            return "-"
        return f"{self.dtype}[{','.join(map(str, self.logical_shape))}]{':nz' if self.format == NZ else ''}"


# An optional input or output that is left out, but keeps its position.
HOLE = TensorSpec((), "undefined", "NULL")


def to_cells(specs: Sequence[TensorSpec]) -> tuple[str, str, str]:
    """Spells tensors as the three cells of a profiler's table: their shapes, data types and formats."""
    return (
        ";".join(",".join(map(str, spec.shape)) for spec in specs),
        ";".join(profiler_dtype(spec.dtype) for spec in specs),
        ";".join(spec.format for spec in specs),
    )


def from_cells(shapes: str, dtypes: str, formats: str) -> tuple[TensorSpec, ...]:
    """The reverse of `to_cells`, in any profiler's dialect. Raises ValueError for a shape that is not integers."""
    cells = [cell.strip().strip('"').split(";") for cell in (shapes, dtypes, formats)]
    if cells[0] == cells[1] == [""]:
        return ()
    slots = max(len(cells[0]), len(cells[1]))
    padded = ([text.strip() for text in cell] + [""] * slots for cell in cells)
    return tuple(
        TensorSpec(
            tuple(int(size) for size in shape.strip("()").split(",") if size.strip()),
            dtype_name(dtype or "undefined"),
            layout.removeprefix("FORMAT_") or "ND",
        )
        for _, shape, dtype, layout in zip(range(slots), *padded, strict=False)
    )


def parse_specs(text: str, variables: Mapping[str, object] | None = None) -> tuple[TensorSpec, ...]:
    """Read `bf16[M,2*K]; int8[64,K]:nz; -`. A dash is an absent input; names take their values from `variables`."""
    return tuple(_parse_spec(slot.strip(), variables or {}) for slot in text.strip().rstrip(";").split(";"))


def _parse_spec(text: str, variables: Mapping[str, object]) -> TensorSpec:
    if text == "-":
        return HOLE
    match = re.fullmatch(r"([\w.]+)\s*\[([^\]]*)\]\s*(:\s*nz)?", text, re.IGNORECASE)
    if not match:
        raise InvalidCase(f"{text!r} is not a tensor; write it like bf16[16,1024], and separate tensors with ;")
    dtype = dtype_name(str(variables.get(match[1], match[1])))
    if dtype not in DTYPES:
        raise InvalidCase(f"{dtype!r} is not a dtype; choose from {', '.join(DTYPES)}")
    spec = TensorSpec(tuple(_size(size, variables) for size in match[2].split(",") if match[2].strip()), dtype)
    if len(spec.shape) > MAX_AXES or spec.numel > MAX_ELEMENTS:
        raise InvalidCase(f"{text:.60} is too large; the limit is {MAX_AXES} axes and {MAX_ELEMENTS:,} elements")
    if match[3] and spec.tiled() is spec:
        raise InvalidCase(f"{spec} is not whole FRACTAL_NZ tiles (16 rows of 32 bytes); remove :nz or change the shape")
    return spec.tiled() if match[3] else spec


def _size(text: str, variables: Mapping[str, object]) -> int:
    factors = [str(variables.get(factor.strip(), factor.strip())) for factor in text.split("*")]
    for factor in factors:
        if not re.fullmatch(r"[1-9][0-9]{0,11}", factor):
            raise InvalidCase(f"size {factor!r} is neither a positive whole number nor a name under `sweep`")
    return math.prod(map(int, factors))
