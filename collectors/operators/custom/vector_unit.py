"""What the vector unit of Atlas A2 and A3 accepts. pyasc checks little of it, and a device then computes nonsense."""

from collections.abc import Sequence

from opledger.collectors.operators.declaration import require
from opledger.core.tensors import DTYPES

BLOCK_BYTES = 32
REPEAT_BYTES = 256
BUFFER_BYTES = 192 * 1024
# The instruction takes up to 255, but pyasc passes the number as a signed byte.
MAX_REPEATS = 127

_FLOATS = ("fp16", "fp32")
UNARY_DTYPES = {
    **dict.fromkeys(("Abs", "Exp", "Ln", "Reciprocal", "Rsqrt", "Sqrt"), _FLOATS),
    "Relu": (*_FLOATS, "int32"),
    "Not": ("int16",),
}

_ROUNDED = ("rint", "floor", "ceil", "round", "trunc")
# The rounding modes of each conversion. `none` is rint wherever a value has to change.
CASTS: dict[tuple[str, str], tuple[str, ...]] = {
    ("fp32", "fp16"): ("none", *_ROUNDED, "odd"),
    **dict.fromkeys([("fp16", "int8"), ("fp16", "uint8"), ("int16", "fp16"), ("int32", "fp32")], ("none", *_ROUNDED)),
    **dict.fromkeys([("fp32", target) for target in ("fp32", "int16", "int32", "int64")], _ROUNDED),
    **dict.fromkeys([("fp16", "int16"), ("fp16", "int32"), ("int64", "fp32")], _ROUNDED),
    **dict.fromkeys([("fp16", "fp32"), ("int8", "fp16"), ("uint8", "fp16"), ("int16", "fp32")], ("none",)),
    **dict.fromkeys([("int32", "int16"), ("int32", "int64"), ("int64", "int32")], ("none",)),
}


def lanes(*dtypes: str) -> int:
    """The elements of one repeat. The widest operand decides."""
    return REPEAT_BYTES // max(DTYPES[dtype].size for dtype in dtypes)


def check_mask(mask: int | Sequence[int], lanes: int) -> None:
    """A contiguous mask counts the first lanes. A bit mask has a bit for each, the low word first."""
    if isinstance(mask, int):
        require(1 <= mask <= lanes, f"mask {mask} is not within 1 to {lanes}, the elements of one repeat")
        return
    words = "two words" if lanes > 64 else "one or two words"
    fits = len(mask) in ((2,) if lanes > 64 else (1, 2)) and all(0 <= word < 2**64 for word in mask)
    require(fits, f"a bit mask for {lanes} elements is {words} of 64 bits, not {list(mask)}")
    require(any(mask), "a bit mask of zeros selects nothing")
    require(
        not mask_bits(mask) >> lanes,
        f"bit mask [{', '.join(map(hex, mask))}] has bits beyond the {lanes} elements of one repeat",
    )


def mask_bits(mask: int | Sequence[int]) -> int:
    return 2**mask - 1 if isinstance(mask, int) else sum(word << 64 * index for index, word in enumerate(mask))


def check_repeats(repeats: int) -> None:
    require(0 <= repeats <= MAX_REPEATS, f"{repeats} repeats are not within pyasc's 0 to {MAX_REPEATS}")


def check_aligned(what: str, nbytes: int) -> None:
    require(nbytes % BLOCK_BYTES == 0, f"{what} is {nbytes} bytes, which is not a multiple of {BLOCK_BYTES}")


def check_buffers(nbytes: int) -> None:
    require(nbytes <= BUFFER_BYTES, f"its buffers take {nbytes} bytes, and the unified buffer has {BUFFER_BYTES}")


def check_dtype(instruction: str, dtype: str) -> None:
    allowed = UNARY_DTYPES[instruction]
    require(dtype in allowed, f"{instruction} takes {' or '.join(allowed)}, not {dtype}")


def check_cast(source: str, target: str, rounding: str) -> None:
    targets = [to for origin, to in CASTS if origin == source]
    require(target in targets, f"Cast takes {source} to {', '.join(targets) or 'nothing'}, not to {target}")
    modes = CASTS[source, target]
    require(rounding in modes, f"Cast from {source} to {target} rounds by {', '.join(modes)}, not by {rounding}")
