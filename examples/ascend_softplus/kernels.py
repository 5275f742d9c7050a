"""An ordinary pyasc module. Only the worker imports it."""

import asc


@asc.jit
def softplus(x: asc.GlobalAddress, out: asc.GlobalAddress, rows: int, width: asc.ConstExpr[int]):
    x_memory, out_memory = asc.GlobalTensor(), asc.GlobalTensor()
    x_memory.set_global_buffer(x)
    out_memory.set_global_buffer(out)
    pipe = asc.TPipe()
    incoming, outgoing = asc.TQue(asc.TPosition.VECIN, 2), asc.TQue(asc.TPosition.VECOUT, 2)
    pipe.init_buffer(incoming, 2, width * 4)
    pipe.init_buffer(outgoing, 2, width * 4)
    for row in range(asc.get_block_idx(), rows, asc.get_block_num()):
        values = incoming.alloc_tensor(asc.float32)
        asc.data_copy(values, x_memory[row * width :], count=width)
        incoming.enque(values)

        values, result = incoming.deque(asc.float32), outgoing.alloc_tensor(asc.float32)
        asc.exp(result, values, count=width)
        asc.adds(result, result, 1.0, count=width)
        asc.ln(result, result, count=width)
        outgoing.enque(result)
        incoming.free_tensor(values)

        result = outgoing.deque(asc.float32)
        asc.data_copy(out_memory[row * width :], result, count=width)
        outgoing.free_tensor(result)
