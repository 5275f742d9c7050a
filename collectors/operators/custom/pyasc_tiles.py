"""The pyasc suite's kernels. Cores take tiles in turn, and two buffers a queue let copying overlap computing.

pyasc compiles these functions from their source. A `ConstExpr` is fixed at that time, as is any `if` on one. A
helper is compiled once for a kernel, with the types and constants of its first call, so none is called twice.
"""

# mypy: disable-error-code="untyped-decorator"

import asc
from asc.language.core.ir_value import PlainValue

_INSTRUCTIONS = {
    "Abs": asc.abs,
    "CastDeq": asc.cast_deq,
    "Exp": asc.exp,
    "Ln": asc.ln,
    "Not": asc.bitwise_not,
    "Reciprocal": asc.reciprocal,
    "Relu": asc.relu,
    "Rsqrt": asc.rsqrt,
    "Sqrt": asc.sqrt,
}
_ROUNDINGS = {mode.name.removeprefix("CAST_").lower(): mode for mode in asc.RoundMode}


@asc.jit
def copy_in(queue: asc.TQue, address: asc.GlobalAddress, index: int, count: asc.ConstExpr[int]) -> None:
    memory = asc.GlobalTensor()
    memory.set_global_buffer(address + index * count)
    tile = queue.alloc_tensor(address.dtype)
    asc.data_copy(tile, memory, count=count)
    queue.enque(tile)


@asc.jit
def copy_out(queue: asc.TQue, address: asc.GlobalAddress, index: int, count: asc.ConstExpr[int]) -> None:
    memory = asc.GlobalTensor()
    memory.set_global_buffer(address + index * count)
    tile = queue.deque(address.dtype)
    asc.data_copy(memory, tile, count=count)
    queue.free_tensor(tile)


@asc.jit
def pyasc_elementwise(
    x: asc.GlobalAddress,
    out: asc.GlobalAddress,
    tiles: int,
    instruction: asc.ConstExpr[str],
    tile: asc.ConstExpr[int],
    out_tile: asc.ConstExpr[int],
    repeats: asc.ConstExpr[int],
    mask: asc.ConstExpr,
    clear: asc.ConstExpr[bool],
    conversion: asc.ConstExpr,
) -> None:
    """Without a `mask` this is the count form. `conversion` is Cast's rounding, or CastDeq's scale and offset."""
    in_bytes, out_bytes = tile * x.dtype.sizeof(), out_tile * out.dtype.sizeof()
    pipe = asc.TPipe()
    incoming, outgoing = asc.TQue(asc.TPosition.VECIN, 2), asc.TQue(asc.TPosition.VECOUT, 2)
    pipe.init_buffer(incoming, 2, in_bytes)
    pipe.init_buffer(outgoing, 2, out_bytes)
    if instruction == "CastDeq":
        asc.set_deq_scale(conversion[0], conversion[1], True)
    for index in range(asc.get_block_idx(), tiles, asc.get_block_num()):
        copy_in(incoming, x, index, tile)
        source, result = incoming.deque(x.dtype), outgoing.alloc_tensor(out.dtype)
        if clear:
            asc.duplicate(result.reinterpret_cast(asc.int16), 0, count=out_bytes // 2)
            asc.pipe_barrier(asc.PipeID.PIPE_V)
        if mask is None:
            if instruction == "Cast":
                asc.cast(result, source, _ROUNDINGS[conversion], count=tile)
            else:
                _INSTRUCTIONS[instruction](result, source, count=tile)
        else:
            # From one repeat to the next, in blocks of 32 bytes.
            strides = asc.UnaryRepeatParams(1, 1, out_bytes // repeats // 32, in_bytes // repeats // 32)
            if instruction == "Cast":
                asc.cast(result, source, _ROUNDINGS[conversion], mask, repeats, strides)
            else:
                _INSTRUCTIONS[instruction](result, source, mask, repeats, strides)
        outgoing.enque(result)
        incoming.free_tensor(source)
        copy_out(outgoing, out, index, out_tile)


@asc.jit
def pyasc_gather_mask(
    x: asc.GlobalAddress,
    out: asc.GlobalAddress,
    counts: asc.GlobalAddress,
    tiles: int,
    tile: asc.ConstExpr[int],
    out_tile: asc.ConstExpr[int],
    repeats: asc.ConstExpr[int],
    pattern: asc.ConstExpr[int],
    from_register: asc.ConstExpr[bool],
) -> None:
    """With no `repeats` this is the count form. A tile's count fills one block of `counts`, the least a copy moves."""
    pipe = asc.TPipe()
    incoming, outgoing = asc.TQue(asc.TPosition.VECIN, 2), asc.TQue(asc.TPosition.VECOUT, 2)
    counted = asc.TQue(asc.TPosition.VECOUT, 2)
    pipe.init_buffer(incoming, 2, tile * x.dtype.sizeof())
    pipe.init_buffer(outgoing, 2, out_tile * x.dtype.sizeof())
    pipe.init_buffer(counted, 2, 32)
    memory = asc.GlobalTensor()
    memory.set_global_buffer(counts)
    for index in range(asc.get_block_idx(), tiles, asc.get_block_num()):
        copy_in(incoming, x, index, tile)
        source, result = incoming.deque(x.dtype), outgoing.alloc_tensor(x.dtype)
        if repeats == 0:
            kept = asc.gather_mask(result, source, pattern, True, tile, asc.GatherMaskParams(1, 1, 8, 0))
        else:
            kept = asc.gather_mask(result, source, pattern, False, 0, asc.GatherMaskParams(1, repeats, 8, 0))
        if from_register:
            # pyasc returns a bare handle here, which none of its other calls accepts.
            kept = PlainValue(asc.get_gather_mask_remain_count())
        block = counted.alloc_tensor(asc.int32)
        asc.duplicate(block, kept, count=8)
        counted.enque(block)
        outgoing.enque(result)
        incoming.free_tensor(source)
        copy_out(outgoing, out, index, out_tile)
        block = counted.deque(asc.int32)
        asc.data_copy(memory[index * 8 :], block, count=8)
        counted.free_tensor(block)
