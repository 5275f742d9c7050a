"""Reading query-demands-*.jsonl, in which later releases of the simulator record each search of a table."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from opledger.core.errors import InputError
from opledger.core.tensors import TensorSpec
from opledger.simulators.tensorcast.traces.calls import Call, Query, Trace
from opledger.simulators.tensorcast.traces.reprs import measured_dtype

MAX_LINES = 100_000

# These say how the simulator searched, and nothing about the kernel's work.
_BOOKKEEPING = ("tc_input_count", "composite_query_mode")
_Shapes = list[tuple[Annotated[int, Field(ge=0)], ...]]


class _Line(BaseModel):
    schema_version: Literal[1]
    op_name: str
    kernel_type: str
    query_mode: str
    input_shapes: _Shapes = []
    output_shapes: _Shapes = []
    input_dtypes: list[str] = []
    output_dtypes: list[str] = []
    attributes: dict[str, Any] = {}
    expert_parallel_size: int | None = None
    candidate_rank: int = 0


def read_queries(name: str, lines: Iterable[bytes]) -> Trace:
    calls = []
    for number, text in enumerate(lines, 1):
        if number > MAX_LINES:
            raise InputError(f"trace {name} has more than {MAX_LINES} lines; split it")
        if not text.strip():
            continue
        try:
            line = _Line.model_validate_json(text)
        except ValidationError as error:
            fault = error.errors()[0]
            raise InputError(
                ": ".join([f"trace {name}, line {number}", *map(str, fault["loc"]), fault["msg"]])
            ) from None
        if len(line.input_dtypes) < len(line.input_shapes):
            raise InputError(f"trace {name}, line {number}: input_dtypes needs one item for each of input_shapes")
        # The other ranks repeat the search for each alternate kernel.
        if line.candidate_rank == 0:
            calls.append(Call(line.op_name, asked=_query(line)))
    return Trace(name, tuple(calls), (1,) * len(calls), (1.0,) * len(calls), ())


def _query(line: _Line) -> Query:
    def specs(shapes: _Shapes, dtypes: list[str]) -> tuple[TensorSpec, ...]:
        pairs = zip(shapes, dtypes, strict=False)
        return tuple(TensorSpec(shape, measured_dtype(dtype)) for shape, dtype in pairs if shape)

    attrs = {name: value for name, value in line.attributes.items() if value is not None and name not in _BOOKKEEPING}
    if line.query_mode == "moe_fused":
        attrs.setdefault("ep_size", line.expert_parallel_size)
    attrs["dtype"] = measured_dtype(line.input_dtypes[0]) if line.input_dtypes else "bf16"
    inputs, outputs = specs(line.input_shapes, line.input_dtypes), specs(line.output_shapes, line.output_dtypes)
    return Query((line.kernel_type,), inputs, outputs, len(inputs), line.query_mode.removeprefix("composite_"), attrs)
