"""A trace, its calls, and the table look-ups that a call turns into."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from opledger.collectors.operators.lengths import MAX_REQUESTS
from opledger.core.errors import InputError
from opledger.core.tensors import TensorSpec
from opledger.simulators.common.demand import UNREADABLE

T = TypeVar("T")


class Unanswerable(InputError):
    """No row that can be measured would answer a call. The message says why."""


class Unreadable(Unanswerable):
    """The simulator's reader could take no answer for a call, whatever were measured."""

    def __init__(self, why: str) -> None:
        super().__init__(UNREADABLE + why)


@dataclass(frozen=True)
class Values:
    """A host tensor that a repr spells out. If it is `elided`, `shown` holds only its two ends."""

    shown: tuple[Any, ...]
    elided: bool = False


@dataclass(frozen=True)
class Query:
    """One search of the simulator: through `kernels` in order, comparing the first `compared` inputs or all.

    `mode` is `inputs`, `elementwise`, `attention` (described by `attrs` alone), or `row` where the inputs are the
    kernel's own slots already.
    """

    kernels: tuple[str, ...]
    inputs: tuple[TensorSpec, ...] = ()
    outputs: tuple[TensorSpec, ...] = ()
    compared: int | None = None
    mode: str = "inputs"
    attrs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Call:
    """One distinct call. In `args` and `output`, tensors are TensorSpec or Values, and lists are tuples.

    A query-demand file records the search and not the call, and that is `asked`.
    """

    op: str
    args: tuple[Any, ...] = ()
    output: Any = None
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    tensor_parallel: int | None = None
    asked: Query | None = None
    # For a product of experts: how many the device has, and to how many each token goes, where the trace shows both.
    routing: tuple[int, int] | None = None
    # Whether a vision tower makes the call, whose sizes go by the step's images and not by its tokens.
    in_tower: bool = False
    # Other calls of the step, which show what this one's arguments leave open: for DeepSeek-V4's attention those of
    # its layer, for a compressor all compressors, and for a whole layer of linear attention the first full one.
    related: tuple["Call", ...] = ()

    @property
    def name(self) -> str:
        """`mm` for `aten.mm.default`."""
        return self.op.split(".")[1] if "." in self.op else self.op

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The tensors that the simulator matches: lists flattened, scalars left out."""
        return tuple(spec for spec in tensors_in(self.args) if spec.shape)

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return tensors_in(self.output if isinstance(self.output, tuple) else [self.output])

    def arg(self, index: int, kind: type[T]) -> T:
        if not -len(self.args) <= index < len(self.args) or not isinstance(self.args[index], kind):
            raise Unanswerable(f"argument {index} is not what this operator takes in the simulator's known releases")
        value: T = self.args[index]
        return value

    def shape(self, index: int, axes: int) -> tuple[int, ...]:
        shape = self.arg(index, TensorSpec).shape
        if len(shape) != axes or not all(shape):
            raise Unanswerable(f"argument {index} has shape {list(shape)}, and should have {axes} axes, none empty")
        return shape

    def lengths(self, index: int, requests: int) -> list[int]:
        """One length for each request. A repr shows only the ends of more than 1000, which must then be alike."""
        values = self.arg(index, Values)
        if not values.shown or not all(type(value) is int and value > 0 for value in values.shown):
            raise Unanswerable("the requests' lengths are not positive whole numbers")
        if not values.elided:
            return list(values.shown)
        if len(set(values.shown)) > 1 or requests > MAX_REQUESTS:
            raise Unanswerable(
                f"the trace shows only the ends of {requests} requests' lengths, which works for up to {MAX_REQUESTS} "
                "equal ones; call torch.set_printoptions(threshold=1_000_000) before simulating"
            )
        return [values.shown[0]] * requests


@dataclass(frozen=True)
class Trace:
    """`order` holds a position in `calls` for each event. `counts` and `times_us` hold each call's totals.

    A query-demand file has no order, counts or times: `order` is empty, and each call counts once and takes 1.
    """

    name: str
    calls: tuple[Call, ...]
    counts: tuple[int, ...]
    times_us: tuple[float, ...]
    order: Sequence[int]

    @cached_property
    def tokens(self) -> int | None:
        """The tokens of the step, if its first write to a paged cache shows them."""
        writes = (call.inputs for call in self.calls if call.name in ("reshape_and_cache", "concat_and_cache_mla"))
        return next((inputs[0].shape[0] for inputs in writes if inputs), None)

    def shares(self, traces: int = 1) -> list[float]:
        """Each call's part of the estimated time, where that many traces weigh the same. Without times, counts do."""
        weights = self.times_us if any(self.times_us) else self.counts
        whole = sum(weights) * traces
        return [weight / whole for weight in weights]


def tensors_in(values: Sequence[Any]) -> tuple[TensorSpec, ...]:
    flat = (item for value in values for item in (value if isinstance(value, tuple) else [value]))
    return tuple(item for item in flat if isinstance(item, TensorSpec))


def without_batch(spec: TensorSpec) -> TensorSpec:
    """The simulator wraps activations in a batch of one, which kernels do not see."""
    return TensorSpec(spec.shape[1:], spec.dtype) if len(spec.shape) > 2 and spec.shape[0] == 1 else spec
