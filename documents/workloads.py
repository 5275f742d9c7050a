"""A workload as people write it, in the configuration or as options."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainValidator, ValidationError, model_validator

from opledger.core.errors import InputError
from opledger.core.workload import ModelWorkload, Phase, Quantization, Sizes
from opledger.documents.fractions import Fraction
from opledger.documents.paths import user_path
from opledger.documents.strict_yaml import Schema, suggest

# The most combinations of TP, DP, EP and predicted tokens, and of those with a batch and a context.
_MOST_LAYOUTS, _MOST_POINTS = 2000, 200_000


def _text(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def _sizes(least: int, most: int) -> PlainValidator:
    def parse(value: Any) -> Sizes:
        return value if isinstance(value, Sizes) else Sizes.parse(_text(value), least, most)

    return PlainValidator(parse, json_schema_input_type=str)


def _words(*choices: str) -> Callable[[Any], list[str]]:
    def parse(value: Any) -> list[str]:
        words = [word.strip().lower() for word in _text(value).split(",")]
        for word in words:
            if word not in choices:
                raise ValueError(f"{word!r} is unknown; {suggest(word, choices)}")
        return [choice for choice in choices if choice in words]

    return parse


def _one_of(*choices: str) -> BeforeValidator:
    return BeforeValidator(lambda value: value if value is None else ",".join(_words(*choices)(value)))


def _tokens(value: Any) -> int:
    sizes = Sizes.parse(str(value), 1, 2**24)
    if sizes.low < sizes.high:
        raise ValueError("should be one number")
    return sizes.low


def _pixels(value: Any) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,4})\s*x\s*(\d{1,4})", str(value).strip().lower(), re.ASCII)
    if not isinstance(value, tuple) and not (match and int(match[1]) and int(match[2])):
        raise ValueError(f"{value!r} is not a height and a width of 1 to 9999 pixels; write it like 720x1280")
    return (int(match[1]), int(match[2])) if match else value


_Degrees = Annotated[Sizes, _sizes(1, 1024)]


class WorkloadSettings(Schema):
    """Each key but `model` is described by the option of its name, in cli/options.py."""

    model: str
    """A directory with a `config.json`."""
    tp: _Degrees = Sizes(((1, 1),))
    dp: _Degrees | None = None
    ep: _Degrees | None = None
    mtp: Annotated[Sizes, _sizes(0, 5)] = Sizes(((0, 0),))
    batch: Annotated[Sizes, _sizes(1, 4096)] = Sizes(((1, 32),))
    context: Annotated[Sizes, _sizes(2, 2**20)] = Sizes(((512, 4096),))
    phase: Annotated[list[Phase], BeforeValidator(_words("decode", "prefill"))] = ["decode", "prefill"]
    quantization: Annotated[Quantization | None, _one_of("none", "w8a8")] = None
    max_batched_tokens: Annotated[int, BeforeValidator(_tokens)] | None = None
    image: Annotated[tuple[int, int], PlainValidator(_pixels, json_schema_input_type=str)] | None = None
    # 1 would be 100%, and is mostly 1% without its sign.
    step_error: Annotated[Fraction, Field(lt=1)] = 0.03
    simulator: Annotated[list[str], BeforeValidator(lambda value: _text(value).split(",") if value else [])] = []

    @model_validator(mode="after")
    def _prompts_fit(self) -> "WorkloadSettings":
        if "prefill" in self.phase and (self.max_batched_tokens or self.context.high) < self.context.high:
            raise ValueError(
                f"the limit of {self.max_batched_tokens} batched tokens would split a prompt of {self.context.high} "
                "into chunks, which are not measured; raise it, or measure only the decode phase"
            )
        return self

    @model_validator(mode="after")
    def _within_limits(self) -> "WorkloadSettings":
        degrees = [sizes.degrees for sizes in (self.tp, self.dp, self.ep) if sizes]
        layouts = math.prod(map(len, [*degrees, self.mtp.every]))
        points = layouts * len(self.batch.to_measure) * len(self.context.to_measure)
        for count, what, most in ((layouts, "layouts", _MOST_LAYOUTS), (points, "points", _MOST_POINTS)):
            if count > most:
                raise ValueError(f"the sizes make {count:,} {what}, and the limit is {most:,}; list fewer of them")
        return self

    def with_options(self, options: Mapping[str, str]) -> "WorkloadSettings":
        """These settings, overridden by the command line's options of the same names."""
        try:
            return WorkloadSettings.model_validate(dict(self) | dict(options))
        except ValidationError as invalid:
            first = invalid.errors()[0]
            option = "".join(f"--{str(name).replace('_', '-')}: " for name in first["loc"][:1])
            raise InputError(f"{option}{first['msg'].removeprefix('Value error, ')}") from None

    def workload(self, name: str) -> ModelWorkload:
        sizes = (self.tp, self.dp, self.ep, self.mtp, self.batch, self.context)
        others = (tuple(self.phase), self.quantization, self.max_batched_tokens, self.step_error)
        return ModelWorkload(name, user_path(self.model), *sizes, *others, tuple(self.simulator), self.image)
