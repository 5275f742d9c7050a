"""What an operator declares."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from opledger.collectors.operators.faults import explained
from opledger.collectors.operators.inputs import Maker
from opledger.collectors.operators.lazy import Tensor
from opledger.collectors.operators.reference import Expected, Picker
from opledger.collectors.operators.tokens import TokenAxes, grown, guessed_axes
from opledger.core.case import Case
from opledger.core.errors import InvalidCase
from opledger.core.tensors import DTYPES, HOLE, TensorSpec

# One launch of the kernel, returning a tensor or a tuple of them. Only this is timed.
Call = Callable[[], Any]


@dataclass(frozen=True)
class Reference:
    """How the kernel is reached on Ascend: its entry under `torch_npu_reference`."""

    api: str
    aclnn: tuple[str, ...] = ()


@dataclass(frozen=True)
class DryRun:
    """What was done for a kernel without its device. `outputs`, if any were computed, are checked like a call's."""

    reason: str
    outputs: Any = None
    files: Mapping[str, str] = field(default_factory=dict)


class Operator:
    """Subclass this to declare an operator. `tensors` has one item for each input slot, None where absent."""

    kernel_type: ClassVar[str]
    ascend: ClassVar[Reference | None] = None
    # The simulator operators that this kernel answers, such as "aten.tanh.default". A subclass of a built-in kernel
    # does not inherit them.
    serves: tuple[str, ...] = ()
    # Raise it when a change makes earlier timings incomparable. A plugin that sets none gets its source's checksum.
    version: int = 1
    # Whether some inputs may have no elements, as those of an expert without tokens do.
    takes_empty_inputs: ClassVar[bool] = False
    # Whether the NPU call leaves torch's stream, so that events would time the host and only a profiler will do.
    needs_profiler: ClassVar[bool] = False
    # Whether to check every launch, for faults that come and go. Only for profiled calls with outputs on the host.
    checks_every_launch: ClassVar[bool] = False
    # Whether an exception can leave its library unfit for other cases, which then get a new worker.
    restarts_after_error: ClassVar[bool] = False
    # The one Ascend generation that has the kernel, such as "A3", if not all do.
    built_for: ClassVar[str] = ""

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        """Validates the inputs with `require` and returns the outputs. `case.outputs` holds any that were asked for."""
        raise InvalidCase("declares no `outputs`")

    def attributes(self, case: Case) -> Mapping[str, Any]:
        """The case's attributes, validated and with defaults filled in."""
        require(not case.attrs, f"takes no attributes, but has {', '.join(case.attrs)}")
        return {}

    def layout(self, case: Case) -> Sequence[TensorSpec]:
        """The input slots as the profiler lists them, for a kernel that has slots which a suite may leave out."""
        return case.inputs

    def token_axes(self, case: Case) -> TokenAxes:
        """For each input slot that has an axis of tokens, that axis. A kernel with none gets no padded sizes.

        By default it is the first axis of the activation, and of the inputs that have to grow with it.
        """
        return guessed_axes(case, self.complete)

    def with_tokens(self, case: Case, tokens: int) -> Case:
        """The completed case at another token count. Override it if more than the token axes must change."""
        return grown(case, self.token_axes(case), tokens, self.complete)

    def ascend_limit(self, case: Case) -> str:
        """The documented limit of the Ascend kernel that the case is beyond, if any.

        Limits move between releases, so such a case is planned with a warning, and is still tried.
        """
        return ""

    def distributed(self, case: Case, distribution: str) -> Case:
        """The case to launch in its place, where a run's `kv_lengths` or `routing` bears on this kernel."""
        return case

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        return [make.like(spec) for spec in case.inputs]

    def portable(self, case: Case, tensors: list[Any]) -> Call:
        """The call in plain torch. An operator without one is skipped on other devices than an NPU."""
        raise NotImplementedError(f"{self.kernel_type} exists only on Ascend")

    def npu(self, case: Case, tensors: list[Any]) -> Call:
        return self.portable(case, tensors)

    def dry_run(self, case: Case, tensors: list[Any]) -> DryRun:
        """For a kernel with no portable call: what can be checked on other devices. Such a case is `untimed`."""
        raise NotImplementedError(f"{self.kernel_type} exists only on Ascend")

    def listings(self, case: Case, tensors: list[Any]) -> Mapping[str, str]:
        """Texts to keep with the run, by file name, such as generated code. Called before the first launch."""
        return {}

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> Sequence[Expected | Tensor | None]:
        """One item for each output, computed in float64 without the call's own torch operator. None skips one."""
        raise InvalidCase(f"{self.kernel_type} declares no `reference`, and a kernel that is not checked is not timed")

    def flops(self, case: Case) -> int:
        """The least arithmetic that the kernel must do, which the peak check relies on."""
        return 0

    def bytes_moved(self, case: Case) -> int:
        """The least memory that the kernel must read and write, which the peak check relies on."""
        return sum(spec.nbytes for spec in (*case.inputs, *case.outputs))

    def footprint(self, case: Case) -> int:
        """The device memory that measuring takes, with room for the call's temporaries."""
        return 2 * sum(spec.nbytes for spec in case.inputs) + 4 * sum(spec.nbytes for spec in case.outputs)

    def ranks(self, case: Case) -> int:
        """How many processes launch the kernel together, as torch.distributed's default group."""
        return 1

    @property
    def ascend_only(self) -> bool:
        """Whether other devices can do nothing with it."""
        return type(self).portable is Operator.portable and type(self).dry_run is Operator.dry_run

    @property
    def runs_dry(self) -> bool:
        """Whether other devices check it without timing it."""
        return type(self).portable is Operator.portable and not self.ascend_only

    @property
    def is_composition(self) -> bool:
        """Whether it is a built-in kernel whose portable call only imitates the fused one of a serving stack."""
        return type(self).__module__.startswith("opledger.") and type(self).npu is not Operator.npu

    def complete(self, case: Case) -> Case:
        """The case, validated and with its attributes, slots and outputs filled in."""
        built_in = type(self).__module__.startswith("opledger.")
        try:
            for spec in case.inputs:
                require(spec.absent or spec.dtype in DTYPES, f"cannot build {spec.dtype} tensors")
                least = 0 if self.takes_empty_inputs else 1
                require(all(size >= least for size in spec.shape), f"{spec} has no elements")
            whole = Case.of(case.kernel_type, case.inputs, case.outputs, self.attributes(case))
            whole = replace(whole, inputs=tuple(self.layout(whole)))
            outputs = tuple(self.outputs(whole))
            # A row that describes another use of the kernel must not be given this one's time.
            for asked, output in zip(case.outputs[:1], outputs, strict=False):
                require(asked.absent or asked.numel == output.numel, f"gives {output}, not {asked}")
            whole = replace(whole, outputs=outputs)
            if not built_in:
                # Planning asks these later, where a slip in a user's code could not be put down to its case.
                for count in (self.flops, self.bytes_moved, self.footprint, self.ranks):
                    require(type(count(whole)) is int, f"`{count.__name__}` must return a whole number")
            return whole
        except InvalidCase as error:
            raise InvalidCase(f"{case}: {error}") from None
        except Exception as error:
            if built_in:
                raise
            raise InvalidCase(f"{case}: {explained(error, type(self).__module__)}") from error


def require(condition: object, message: str) -> None:
    if not condition:
        raise InvalidCase(message)


def slots(case: Case, *names: str, optional: int = 0) -> tuple[TensorSpec, ...]:
    """The case's inputs, one for each name. The last `optional` may be absent, and then come back as holes."""
    given = (*case.inputs, *[HOLE] * optional)
    needed = len(names) - optional
    fits = len(given) >= len(names) and not any(spec.absent for spec in given[:needed])
    wanted = "; ".join([*names[:needed], *(f"optional {name}" for name in names[needed:])])
    require(fits and all(spec.absent for spec in given[len(names) :]), f"takes the inputs {wanted}")
    return given[: len(names)]


def requested(case: Case, why: str) -> TensorSpec:
    """The first output that the case asks for, where the inputs do not settle it."""
    require(case.outputs and not case.outputs[0].absent, f"needs its output, which gives {why}")
    require(case.outputs[0].dtype in DTYPES, f"cannot build {case.outputs[0].dtype} tensors")
    return case.outputs[0]


def integer_attributes(case: Case, **defaults: int | None) -> dict[str, int]:
    """The named attributes, which must be whole numbers and the only ones. One whose default is None is needed."""
    unknown = sorted(set(case.attrs) - set(defaults))
    require(not unknown, f"has no attribute {', '.join(unknown)}; it takes {', '.join(defaults)}")
    attrs: dict[str, Any] = {**defaults, **case.attrs}
    for name, value in attrs.items():
        require(value is not None, f"needs the attribute {name}")
        require(type(value) is int, f"{name} must be a whole number, not {value!r}")
    return attrs


def expect(spec: TensorSpec, name: str, shape: Sequence[int | None] | None, *dtypes: str) -> None:
    """Requires one of `dtypes` and the logical `shape`, in which None is any size."""
    require(not dtypes or spec.dtype in dtypes, f"{name} must be {' or '.join(dtypes)}, not {spec.dtype}")
    if shape is None:
        require(spec.shape, f"{name} needs at least one axis")
        return
    actual = spec.logical_shape
    fits = len(actual) == len(shape) and all(want in (None, size) for want, size in zip(shape, actual, strict=True))
    require(fits, f"{name} must have shape [{','.join('*' if size is None else str(size) for size in shape)}]")
