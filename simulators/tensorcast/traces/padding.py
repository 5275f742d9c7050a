"""The larger sizes that a row would answer through the simulator's padding rule, and so need rows of their own."""

from contextlib import suppress
from dataclasses import replace

from opledger.collectors.operators import Operator
from opledger.core.case import Case
from opledger.core.errors import InvalidCase
from opledger.simulators.tensorcast.traces.calls import without_batch

_FIRST = {0: 0}
_OPERANDS = {0: 0, 1: 0}
# Their rows keep the simulator's batch of one, because their axis counts it.
_REDUCTIONS = ("ReduceMax", "ReduceMean", "ReduceSum")
# For each kernel, the slots that have an axis of tokens, and that axis. Attention is missing on purpose: the simulator
# pads its token count both ways, so a second row would make both ambiguous.
_TOKEN_AXES: dict[str, dict[int, int]] = {
    **dict.fromkeys(["MatMulV2", "MatMulV3", "MatMulCommon", "RmsNorm", "RmsNormQuant", "RmsNormDynamicQuant"], _FIRST),
    **dict.fromkeys(["LayerNormV3", "AscendQuantV2", "DynamicQuant", "SwiGlu", "Swish", "Sigmoid", "Exp"], _FIRST),
    **dict.fromkeys(["Cast", "MoeGatingTopK", "TopKV2", "SoftmaxV2", "Gelu", "Tanh", "Pow", "Rsqrt"], _FIRST),
    **dict.fromkeys(_REDUCTIONS, _FIRST),
    **dict.fromkeys(["AddRmsNorm", "AddRmsNormBias", "AddRmsNormQuant", "AddRmsNormDynamicQuant"], _OPERANDS),
    **dict.fromkeys(["Add", "Sub", "Mul", "Div", "RealDiv"], _OPERANDS),
    "MoeTokenPermute": {0: 0, 1: 0},
    "MoeTokenUnpermute": {0: 0, 1: 0},
    "BatchMatMulV2": {0: 1},
    "TransposeBatchMatMul": {0: 1},
    **dict.fromkeys(["_triton_rope", "ApplyRotaryPosEmb"], dict.fromkeys(range(4), 1)),
    "QuantBatchMatmulV3": {0: 0, 5: 0},
    "GatherV2": {1: 0},
    "ReshapeAndCacheNdKernel": {0: 0, 1: 0, 4: 0},
    "DispatchFFNCombine": {0: 0, 3: 0, 6: 0},
}


def padded_sizes(size: int) -> list[int]:
    """At most four. Those of each of them are among them, so one round is enough."""
    blocks = (8, 16, 32, 64) if size >= 64 else (16, 32, 64)
    return sorted({-(-size // block) * block for block in blocks} - {size})


def padded_cases(case: Case, operator: Operator) -> list[Case]:
    axes = _TOKEN_AXES.get(case.kernel_type, {})
    if case.kernel_type.startswith("MatMul") and len(case.inputs[0].shape) == 1:  # addmm has its bias first.
        axes = {1: 0}
    elif case.kernel_type in _REDUCTIONS and without_batch(case.inputs[0]) != case.inputs[0]:
        axes = {0: 1}
    present = {slot: axis for slot, axis in axes.items() if slot < len(case.inputs) and case.inputs[slot].shape}
    if not present:
        return []
    # An operand with fewer axes, or a size of 1, broadcasts.
    most = max(len(case.inputs[slot].shape) for slot in present) if axes is _OPERANDS else 0
    present = {slot: axis for slot, axis in present.items() if len(case.inputs[slot].shape) >= most}
    tokens = max(case.inputs[slot].shape[axis] for slot, axis in present.items())
    larger = []
    for size in padded_sizes(tokens):
        inputs = list(case.inputs)
        for slot, axis in present.items():
            shape = inputs[slot].shape
            if shape[axis] == tokens:
                inputs[slot] = replace(inputs[slot], shape=(*shape[:axis], size, *shape[axis + 1 :]))
        outputs = [replace(inputs[0], dtype=case.outputs[0].dtype)] if case.kernel_type == "Cast" else []
        # A size that the kernel refuses, such as more tokens than the cache has slots, is never asked for.
        with suppress(InvalidCase):
            larger.append(operator.complete(Case.of(case.kernel_type, inputs, outputs, case.attrs)))
    return larger
