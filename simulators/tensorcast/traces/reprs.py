"""Reading the Python reprs in a trace. They are parsed into a syntax tree and never evaluated."""

import ast
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from opledger.core.tensors import TensorSpec, dtype_name
from opledger.simulators.tensorcast.traces.calls import Values

MAX_CHARACTERS = 2**20

# The simulator asks for float16 tensors as BF16, which is also what the models that it stands for run in.
_MEASURED_AS = {"fp16": "bf16"}
# Meta tensors are most of every repr, and a pattern reads them several times faster than the parser.
_META = re.compile(
    r"tensor\(\.\.\.,\s+device='meta',\s+size=\(([\d, ]*)\)(?:,\s+dtype=torch\.(\w+))?(?:,\s+requires_grad=True)?\)"
)
_NOT_PYTHON = re.compile(r"Parameter containing:\s|<[^<>]*>")


@dataclass(frozen=True)
class Opaque:
    """A value that no look-up depends on, such as a memory format."""


def measured_dtype(spelling: str) -> str:
    name = dtype_name(spelling)
    return _MEASURED_AS.get(name, name)


def parse_inputs(text: str) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Reads `(args) kwargs: {...}`. Raises ValueError for anything else."""
    positional, _, keywords = text.partition(" kwargs: ")
    args, kwargs = parse(positional), parse(keywords) if keywords not in ("", "{}") else {}
    if not isinstance(args, tuple) or not isinstance(kwargs, dict):
        raise ValueError("the inputs are not a tuple of arguments and a dict of keywords")
    return args, kwargs


def parse(text: str) -> Any:
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"a repr of {len(text)} characters is over the limit of {MAX_CHARACTERS}")
    if whole := _META.fullmatch(text):
        return _meta_tensor(_packed(whole)[2:-1].encode())
    source = _NOT_PYTHON.sub(lambda match: "_" if match[0][0] == "<" else "", _META.sub(_packed, text))
    try:
        return _value(ast.parse(source.strip(), mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError(f"{text[:80]!r} is not a repr of tensors and numbers") from None


def _packed(meta: re.Match[str]) -> str:
    """A meta tensor as a bytes literal, which no operator takes as an argument."""
    return f"b'{meta[1]}:{meta[2] or 'float32'}'"


@lru_cache(maxsize=4096)
def _meta_tensor(packed: bytes) -> TensorSpec:
    sizes, dtype = packed.decode("ascii").split(":")
    return TensorSpec(tuple(int(size) for size in sizes.split(",") if size.strip()), measured_dtype(dtype))


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value=bytes(packed)):
            return _meta_tensor(packed)
        case ast.Constant(value=value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
            return -number
        case ast.Tuple(elts=items) | ast.List(elts=items):
            return tuple(map(_value, items))
        case ast.Dict(keys=keys, values=values):
            return {str(_value(key)): _value(item) for key, item in zip(keys, values, strict=True) if key}
        case ast.Attribute(value=ast.Name(id="torch"), attr=name):
            return measured_dtype(name)
        case ast.Call(func=ast.Name(id="tensor"), args=[data], keywords=keywords):
            return _tensor(_value(data), {keyword.arg: _value(keyword.value) for keyword in keywords})
        case ast.Call(func=ast.Attribute(value=ast.Attribute(attr="return_types")), keywords=keywords):
            return tuple(_value(keyword.value) for keyword in keywords)
    return Opaque()


def _tensor(data: Any, keywords: dict[str | None, Any]) -> TensorSpec | Values:
    if data is not ... and data != ():
        if not isinstance(data, tuple):
            return TensorSpec((), "fp32" if isinstance(data, float) else "int64")
        return Values(tuple(item for item in data if item is not ...), elided=... in data)
    size, dtype = keywords.get("size", (0,) if data == () else None), keywords.get("dtype", "fp32")
    if not isinstance(size, tuple) or not all(type(axis) is int and axis >= 0 for axis in size):
        raise ValueError("a tensor has neither values nor a size")
    return TensorSpec(size, str(dtype))
