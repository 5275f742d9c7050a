"""Checking the Ascend C that pyasc writes against the vector unit's limits.

pyasc gives each value a variable and each call a line. Only what is constant there can be checked.
"""

import re
from dataclasses import dataclass, replace

from opledger.collectors.operators.custom import vector_unit as unit
from opledger.collectors.operators.declaration import require
from opledger.core.errors import InvalidCase
from opledger.core.tensors import DTYPES

# Unsigned types have the limits of their signed ones.
_DTYPES = {"half": "fp16", "float": "fp32", "uint8_t": "uint8", "int8_t": "int8"} | {
    f"{sign}int{bits}_t": f"int{bits}" for sign in ("", "u") for bits in (16, 32, 64)
}
_CONSTANT = re.compile(r"constexpr u?int\d+_t (\w+) = (-?\d+);")
_WORDS = re.compile(r"uint64_t (\w+)\[\] = \{(.*)\};")
_STRIDES = re.compile(r"(?:Unary|Binary)RepeatParams (\w+)\b")
_QUEUE = re.compile(r"T(?:Que|QueBind|Buf)<TPosition::VEC.*> (\w+);")
_RESERVATION = re.compile(r"\w+\.InitBuffer\((.*)\);")
_TENSOR = re.compile(r"LocalTensor<(\w+)> (\w+) = (.*);")
_CALL = re.compile(r"(\w+)(?:<(.*)>)?\((.*)\);")


def check_ascend_c(source: str) -> None:
    """Raises InvalidCase at the first line that a device would not accept."""
    reader = _Reader(counter_mode="SetMaskCount" in source)
    for number, line in enumerate(source.replace("AscendC::", "").splitlines(), 1):
        try:
            reader.read(line.strip())
        except InvalidCase as error:
            raise InvalidCase(f"{error} (line {number} of its Ascend C)") from None


@dataclass(frozen=True)
class _Local:
    """A tensor in the unified buffer: its distance from an aligned address, and its room if that is known."""

    dtype: str
    offset: int = 0
    nbytes: int | None = None


class _Reader:
    def __init__(self, counter_mode: bool) -> None:
        self._counter_mode = counter_mode
        self._constants: dict[str, int] = {}
        self._bit_masks: dict[str, list[int]] = {}
        self._strides: set[str] = set()
        self._queues: dict[str, int | None] = {}
        self._locals: dict[str, _Local] = {}
        self._reserved = 0

    def read(self, line: str) -> None:
        if match := _CONSTANT.fullmatch(line):
            self._constants[match[1]] = int(match[2])
        elif match := _WORDS.fullmatch(line):
            if words := self._values(match[2].split(", ")):
                self._bit_masks[match[1]] = words
        elif match := _STRIDES.match(line):
            self._strides.add(match[1])
        elif match := _QUEUE.fullmatch(line):
            self._queues[match[1]] = None
        elif match := _RESERVATION.fullmatch(line):
            self._reserve(*match[1].split(", "))
        elif (match := _TENSOR.fullmatch(line)) and match[1] in _DTYPES:
            self._locals[match[2]] = self._local(_DTYPES[match[1]], match[3])
        elif match := _CALL.fullmatch(line):
            self._call(match[1], match[2] or "", match[3].split(", "))

    def _values(self, names: list[str]) -> list[int]:
        """Empty unless all are constants."""
        return [self._constants[name] for name in names] if self._constants.keys() >= set(names) else []

    def _reserve(self, queue: str, *sizes: str) -> None:
        if queue in self._queues and (values := self._values(list(sizes))):
            copies, nbytes = [1, *values][-2:]
            self._queues[queue] = nbytes = nbytes + -nbytes % unit.BLOCK_BYTES
            self._reserved += copies * nbytes
            unit.check_buffers(self._reserved)

    def _local(self, dtype: str, origin: str) -> _Local:
        size, (first, *rest) = DTYPES[dtype].size, re.findall(r"\w+", origin)
        if first == "LocalTensor" and "::VEC" in origin and (values := self._values(rest[-2:])):
            address, elements = values
            unit.check_aligned("a tensor's address", address)
            unit.check_buffers(address + elements * size)
            return _Local(dtype, 0, elements * size)
        if (parent := self._locals.get(first)) is None:
            return _Local(dtype, 0, self._queues.get(first))
        skipped = self._constants.get(rest[0], 0) * size if origin.endswith("]") else 0
        return replace(parent, dtype=dtype, offset=parent.offset + skipped)

    def _call(self, name: str, template: str, arguments: list[str]) -> None:
        operands = [self._locals[argument] for argument in arguments if argument in self._locals]
        repeated = arguments[-1] in self._strides
        if not operands or not (repeated or name in (*unit.UNARY_DTYPES, "Cast", "CastDeq", "DataCopy")):
            return
        dtypes = [operand.dtype for operand in operands]
        for operand in operands:
            unit.check_aligned(f"the offset of an operand of {name}", operand.offset)
        if name in unit.UNARY_DTYPES:
            unit.check_dtype(name, dtypes[-1])
        # From int32 to fp16 the scale register decides, whatever the mode.
        elif name == "Cast" and len(dtypes) == 2 and dtypes != ["fp16", "int32"]:
            unit.check_cast(dtypes[1], dtypes[0], arguments[2].removeprefix("RoundMode::CAST_").lower())
        if repeated:
            # The first flag of the template says whether the call sets the mask itself.
            sets_mask = re.findall(r"\b[01]\b", template)[:1] != ["0"] and not self._counter_mode
            mask = self._bit_masks.get(arguments[-3], self._constants.get(arguments[-3]))
            if mask is not None:
                unit.check_repeats(self._constants.get(arguments[-2], 0))
                if sets_mask:
                    unit.check_mask(mask, unit.lanes(*dtypes))
        elif (count := self._constants.get(arguments[-1])) is not None:
            self._count(name, count, operands)

    def _count(self, name: str, count: int, operands: list[_Local]) -> None:
        for operand in operands:
            nbytes = count * DTYPES[operand.dtype].size
            if name == "DataCopy":
                unit.check_aligned(f"a copy of {count} elements", nbytes)
            fits = operand.nbytes is None or operand.offset + nbytes <= operand.nbytes
            require(fits, f"{name} of {count} elements overruns a buffer of {operand.nbytes} bytes")
