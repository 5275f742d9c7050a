"""The declarations of the pypto suite: tasks that write and read the same memory, and so must be kept in order.

The input is `chain` blocks, and the output a row of blocks of the same width. With `order: independent` the same
tasks each write a block of their own and read only the input, so the difference in time is the cost of ordering.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from opledger.collectors.operators import (
    Case,
    Expected,
    Maker,
    Picker,
    Tensor,
    TensorSpec,
    exact,
    expect,
    lazy_import,
    require,
    slots,
    torch,
)
from opledger.collectors.operators.custom import PyptoProgram

pypto = lazy_import("pypto")

_ORDERS = ("dependent", "independent")
# One task works on a whole block, whose operands share a core's buffer.
_MAX_WIDTH = 8192
_MAX_CHAIN = 256


@dataclass(frozen=True)
class _Step:
    """`count` tasks. The i-th applies `formula` to input block `first + i`, and to the shared block if it `reads`.

    Those that read write a block each. The others write the block that is named `target`.
    """

    name: str
    count: int
    first: int
    formula: Callable[..., Any]
    target: str = ""

    @property
    def reads(self) -> bool:
        return not self.target


def _steps(hazard: str, chain: int) -> list[_Step]:
    consumers, last = chain // 2, chain - 1
    return {
        "waw": [_Step("WAW writer", chain, 0, lambda x: (x + 10.0) * 2.0 + 1.0, "WAW block")],
        "raw": [
            _Step("RAW producer", 1, 1, lambda x: x + 100.0, "shared block"),
            _Step("RAW consumer", consumers, 2, lambda x, shared: shared + x),
        ],
        "war": [
            _Step("WAR first writer", 1, last, lambda x: x + 400.0, "shared block"),
            _Step("WAR reader", chain - consumers, 0, lambda x, shared: shared + x),
            _Step("WAR last writer", 1, last, lambda x: x + 800.0, "shared block"),
        ],
    }[hazard]


class _Hazards(PyptoProgram):
    hazards: ClassVar[tuple[str, ...]]
    pass_tolerance = 0.0

    def attributes(self, case: Case) -> Mapping[str, Any]:
        attrs = {"order": "dependent", **case.attrs}
        require(len(attrs) == 1 and attrs["order"] in _ORDERS, f"takes one attribute, order: {' or '.join(_ORDERS)}")
        return attrs

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        (x,) = slots(case, "x")
        expect(x, "x", (None, None), "fp32")
        require(x.format == "ND", "x must be ND")
        chain, width = x.shape
        require(3 <= chain <= _MAX_CHAIN, f"the chain, x's first axis, must be within 3 to {_MAX_CHAIN}")
        require(width % 8 == 0 and width <= _MAX_WIDTH, f"x's last axis must be a multiple of 8 up to {_MAX_WIDTH}")
        return [TensorSpec((len(self._blocks(case)), width), "fp32")]

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        # All different, so that no task's result passes for another's, and whole, so that fp32 is exact.
        return [make.values(case.inputs[0], torch.arange(case.inputs[0].numel))]

    def program(self, case: Case, *tensors: Any) -> None:
        x, out = tensors
        block, blocks = [1, x.shape[1]], self._blocks(case)
        pypto.set_vec_tile_shapes(*block)
        for step in self._steps(case):
            row, moves = blocks.index(_written(case, step, 0)), step.reads or not _dependent(case)
            for index in pypto.loop(step.count, name=step.name.replace(" ", "_"), idx_name="index"):
                operands = [pypto.view(x, block, [index + step.first, 0])]
                if step.reads:
                    shared = (out, blocks.index("shared block")) if _dependent(case) else (x, 0)
                    operands.append(pypto.view(shared[0], block, [shared[1], 0]))
                pypto.assemble(step.formula(*operands), [index + row if moves else row, 0], out)

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> list[Expected]:
        """The tasks, one after the other."""
        x, blocks = exact(tensors[0]), dict[str, Tensor]()
        for step in self._steps(case):
            for index in range(step.count):
                shared = [blocks["shared block"] if _dependent(case) else x[0]] if step.reads else []
                blocks[_written(case, step, index)] = step.formula(x[step.first + index], *shared)
        width = x.shape[1]
        regions = {name: range(row * width, (row + 1) * width) for row, name in enumerate(blocks)}
        return [Expected(torch.stack(list(blocks.values())), rtol=0, regions=regions)]

    def _steps(self, case: Case) -> list[_Step]:
        return [step for hazard in self.hazards for step in _steps(hazard, case.inputs[0].shape[0])]

    def _blocks(self, case: Case) -> list[str]:
        """The output's blocks, in the order of their first writes."""
        return list({_written(case, step, index): None for step in self._steps(case) for index in range(step.count)})


def _dependent(case: Case) -> bool:
    return bool(case.attrs["order"] == "dependent")


def _written(case: Case, step: _Step, index: int) -> str:
    return step.target if step.target and _dependent(case) else f"{step.name} {index}"


class WriteAfterWrite(_Hazards):
    kernel_type, hazards = "PyptoWriteAfterWrite", ("waw",)


class ReadAfterWrite(_Hazards):
    kernel_type, hazards = "PyptoReadAfterWrite", ("raw",)


class WriteAfterRead(_Hazards):
    kernel_type, hazards = "PyptoWriteAfterRead", ("war",)


class AllHazards(_Hazards):
    kernel_type, hazards = "PyptoAllHazards", ("waw", "raw", "war")
