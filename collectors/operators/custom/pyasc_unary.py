"""The declarations of the pyasc suite: one vector instruction each, applied to a tensor tile by tile."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from opledger.collectors.operators import (
    Call,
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
    torch_dtype,
)
from opledger.collectors.operators.custom import PyascKernel
from opledger.collectors.operators.custom import vector_unit as unit
from opledger.collectors.operators.custom.rounding import rounded, spacing
from opledger.core.tensors import dtype_name

_kernels = lazy_import("opledger.collectors.operators.custom.pyasc_tiles")

# The vector cores of the largest chips.
_MAX_CORES = 48

_FORMULAS: dict[str, Callable[[Tensor], Tensor]] = {
    "Abs": lambda x: x.abs(),
    "Exp": lambda x: x.exp(),
    "Ln": lambda x: x.log(),
    "Not": lambda x: -x - 1,
    "Reciprocal": lambda x: 1 / x,
    "Relu": lambda x: x * (x > 0),
    "Rsqrt": lambda x: x**-0.5,
    "Sqrt": lambda x: x**0.5,
}


class _Tiled(PyascKernel):
    forms: ClassVar[tuple[str, ...]]
    defaults: ClassVar[Mapping[str, Any]] = {}

    def attributes(self, case: Case) -> dict[str, Any]:
        defaults = {"form": "count", "tile": 2048, "cores": 8, **self.defaults}
        unknown = ", ".join(sorted(set(case.attrs) - set(defaults)))
        require(not unknown, f"has no attribute {unknown}; it takes {', '.join(defaults)}")
        attrs = defaults | dict(case.attrs)
        (x,) = slots(case, "x")
        require(x.format == "ND" and x.numel < 2**30, "x must be ND and have fewer than 2^30 elements")
        require(attrs["form"] in self.forms, f"form must be one of {', '.join(self.forms)}, not {attrs['form']!r}")
        for name, most in (("tile", x.numel), ("cores", _MAX_CORES)):
            value = attrs[name]
            require(type(value) is int and 1 <= value <= most, f"{name} must be within 1 to {most}, not {value!r}")
        require(x.numel % attrs["tile"] == 0, f"{x.numel} elements are not whole tiles of {attrs['tile']}")
        return attrs

    def _fitted(self, case: Case, *outputs: TensorSpec) -> Sequence[TensorSpec]:
        """The outputs, if a tile of every operand suits the vector unit."""
        tile, lanes = case.attrs["tile"], unit.lanes(case.inputs[0].dtype, outputs[0].dtype)
        sizes = [spec.nbytes * tile / case.inputs[0].numel for spec in (case.inputs[0], *outputs)]
        for what, size in zip(("a tile", "a tile's result"), sizes, strict=False):
            unit.check_aligned(what, int(size))
        unit.check_buffers(2 * int(sum(sizes)))
        if case.attrs["form"] != "count":
            require(tile % lanes == 0, f"a tile of {tile} is not whole repeats of {lanes} elements")
            unit.check_repeats(tile // lanes)
        return outputs

    def _launcher(self, case: Case, x: Tensor, kernel: Any, **constants: Any) -> Call:
        outputs = [torch.zeros(spec.shape, dtype=torch_dtype(spec.dtype), device=x.device) for spec in case.outputs]
        tile, tiles = case.attrs["tile"], x.numel() // case.attrs["tile"]
        repeats = 0 if case.attrs["form"] == "count" else tile // _lanes(case)
        constants |= {"tile": tile, "out_tile": outputs[0].numel() // tiles, "repeats": repeats}

        def call() -> list[Tensor]:
            kernel[min(case.attrs["cores"], tiles)](x, *outputs, tiles, **constants)
            return outputs

        return call


def _lanes(case: Case) -> int:
    return unit.lanes(case.inputs[0].dtype, case.outputs[0].dtype)


class _Elementwise(_Tiled):
    instruction: ClassVar[str]
    forms = ("count", "mask", "bits")
    defaults: ClassVar[Mapping[str, Any]] = {"mask": None}
    # Exact, unless the instruction approximates. None is a few roundings of the dtype.
    rtol: ClassVar[float | None] = 0.0

    def attributes(self, case: Case) -> dict[str, Any]:
        attrs = super().attributes(case)
        form, mask = attrs["form"], attrs.pop("mask")
        lanes = unit.lanes(case.inputs[0].dtype, self._result(case.inputs[0], attrs).dtype)
        if form == "count":
            require(mask is None, "the count form has no mask; set `form` to mask or bits")
            return attrs
        if mask is None:
            mask = lanes if form == "mask" else list(reversed(divmod(2**lanes - 1, 2**64)))
        kind, wanted = (int, "a number of elements") if form == "mask" else (list, "a list of words, the low one first")
        require(type(mask) is kind, f"in the {form} form, mask is {wanted}, not {mask!r}")
        unit.check_mask(mask, lanes)
        # The instruction reads two words, even where only the first counts.
        return attrs | {"mask": mask if form == "mask" else [*mask, 0][:2]}

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        return self._fitted(case, self._result(case.inputs[0], case.attrs))

    def launch(self, case: Case, tensors: list[Any]) -> Call:
        # What the instruction leaves unwritten is zeroed first, so that the whole output can be checked.
        clear = not all(_selected(case)) or case.outputs[0].numel > case.inputs[0].numel
        constants = {"instruction": self.instruction, "mask": case.attrs.get("mask"), "clear": clear}
        kernel = _kernels.pyasc_elementwise
        return self._launcher(case, tensors[0], kernel, **constants, conversion=self._conversion(case))

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> list[Expected]:
        selected = torch.tensor(_selected(case))
        values = self._values(case, exact(tensors[0])).reshape(-1, len(selected)) * selected
        return [Expected(self._laid_out(case, values), rtol=self.rtol)]

    def _result(self, x: TensorSpec, attrs: Mapping[str, Any]) -> TensorSpec:
        unit.check_dtype(self.instruction, x.dtype)
        return x

    def _conversion(self, case: Case) -> Any:
        return None

    def _values(self, case: Case, x: Tensor) -> Tensor:
        return _FORMULAS[self.instruction](x)

    def _laid_out(self, case: Case, values: Tensor) -> Tensor:
        return values.reshape(case.outputs[0].shape)


def _selected(case: Case) -> list[bool]:
    """Which elements of a repeat the instruction computes."""
    if "mask" not in case.attrs:
        return [True]
    return [bool(unit.mask_bits(case.attrs["mask"]) >> lane & 1) for lane in range(_lanes(case))]


class _OfPositive(_Elementwise):
    rtol: ClassVar[float | None] = None

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        return [make.uniform(case.inputs[0], 0.25, 4.0)]


class Abs(_Elementwise):
    kernel_type, instruction = "PyascAbs", "Abs"


class Relu(_Elementwise):
    kernel_type, instruction = "PyascRelu", "Relu"


class BitwiseNot(_Elementwise):
    kernel_type, instruction = "PyascBitwiseNot", "Not"

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        return [make.integers(case.inputs[0], -(2**15), 2**15)]


class Exp(_Elementwise):
    kernel_type, instruction, rtol = "PyascExp", "Exp", None


class Ln(_OfPositive):
    kernel_type, instruction = "PyascLn", "Ln"


class Sqrt(_OfPositive):
    kernel_type, instruction = "PyascSqrt", "Sqrt"


# The vendor says of these two only that they miss 0.1% in fp16 and 0.01% in fp32.
class Reciprocal(_OfPositive):
    kernel_type, instruction, rtol = "PyascReciprocal", "Reciprocal", 2**-7


class Rsqrt(_OfPositive):
    kernel_type, instruction, rtol = "PyascRsqrt", "Rsqrt", 2**-7


class Cast(_Elementwise):
    kernel_type, instruction = "PyascCast", "Cast"
    defaults = {"mask": None, "to": "fp16", "rounding": "none"}

    def attributes(self, case: Case) -> dict[str, Any]:
        attrs = super().attributes(case)
        return attrs | {"to": dtype_name(attrs["to"])}

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        """Within the target's range, on its numbers and at quarters between them: ties tell the modes apart."""
        (x,), target = case.inputs, case.attrs["to"]
        if "int" in x.dtype:
            bound = min(2**26, *(torch.iinfo(torch_dtype(each)).max for each in (x.dtype, target) if "int" in each))
            return [make.integers(x, 0 if x.dtype == "uint8" else -bound, bound)]
        quarters = 2**14 if (x.dtype, target) == ("fp32", "fp16") else 400
        return [make.integers(x, 0 if target == "uint8" else -quarters, quarters) / 4]

    def _result(self, x: TensorSpec, attrs: Mapping[str, Any]) -> TensorSpec:
        target = dtype_name(str(attrs["to"]))
        unit.check_cast(x.dtype, target, attrs["rounding"])
        return TensorSpec(x.shape, target)

    def _conversion(self, case: Case) -> Any:
        return case.attrs["rounding"]

    def _values(self, case: Case, x: Tensor) -> Tensor:
        target = case.attrs["to"]
        # From fp32 to fp32 the instruction rounds to whole numbers.
        step = 1 if "int" in target or target == case.inputs[0].dtype else spacing(x, target)
        return rounded(x / step, case.attrs["rounding"]) * step


class CastDeq(_Elementwise):
    """int16 to int8. Each 16 results go into the first half of a block of 32, so the output has twice the elements."""

    kernel_type, instruction = "PyascCastDeq", "CastDeq"
    _SCALE, _OFFSET = 0.5, 3

    def inputs(self, case: Case, make: Maker) -> list[Any]:
        # Even and small, so that nothing is rounded or saturates.
        return [make.integers(case.inputs[0], -120, 120) * 2]

    def _result(self, x: TensorSpec, attrs: Mapping[str, Any]) -> TensorSpec:
        expect(x, "x", None, "int16")
        return TensorSpec((x.numel // 16, 32), "int8")

    def _conversion(self, case: Case) -> Any:
        return self._SCALE, self._OFFSET

    def _values(self, case: Case, x: Tensor) -> Tensor:
        return x * self._SCALE + self._OFFSET

    def _laid_out(self, case: Case, values: Tensor) -> Tensor:
        return torch.nn.functional.pad(values.reshape(-1, 16), (0, 16))


class GatherMask(_Tiled):
    """The outputs are the elements kept, and for each tile the count that the instruction returned."""

    kernel_type = "PyascGatherMask"
    forms = ("count", "repeat")
    defaults = {"pattern": 2}
    from_register: ClassVar[bool] = False
    # The first element that each pattern keeps, and the step to the next.
    _PATTERNS = {1: (0, 2), 2: (1, 2), 3: (0, 4), 4: (1, 4), 5: (2, 4), 6: (3, 4), 7: (0, 1)}

    def outputs(self, case: Case) -> Sequence[TensorSpec]:
        (x,), pattern = case.inputs, case.attrs["pattern"]
        expect(x, "x", None, "fp16", "fp32", "int16", "int32")
        require(type(pattern) is int and pattern in self._PATTERNS, f"pattern must be within 1 to 7, not {pattern!r}")
        kept = TensorSpec((x.numel // self._PATTERNS[pattern][1],), x.dtype)
        return self._fitted(case, kept, TensorSpec((x.numel // case.attrs["tile"], 8), "int32"))

    def launch(self, case: Case, tensors: list[Any]) -> Call:
        constants = {"pattern": case.attrs["pattern"], "from_register": self.from_register}
        return self._launcher(case, tensors[0], _kernels.pyasc_gather_mask, **constants)

    def reference(self, case: Case, tensors: list[Any], pick: Picker) -> list[Expected]:
        first, step = self._PATTERNS[case.attrs["pattern"]]
        counts = torch.full(case.outputs[1].shape, case.attrs["tile"] // step)
        return [Expected(exact(tensors[0]).flatten()[first::step], rtol=0), Expected(counts)]


class GatherMaskRemainCount(GatherMask):
    """The same, with the count read back from the vector unit's register."""

    kernel_type = "PyascGatherMaskRemainCount"
    from_register = True
