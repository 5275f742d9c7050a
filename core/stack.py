"""A stack: the hardware, framework and versions that a number is filed under."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from opledger.core.errors import InputError

DeviceKind = Literal["cpu", "cuda", "npu"]

_SAFE_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.+-]{0,127}")
_COMMUNICATION_LIBRARIES = ("hccl", "nccl", "gloo")
_WHOLE_NAME = "DEVICE/framework/version, such as ATLAS_800_A3_752T_128G_DIE/vllm_ascend/vllm0.15.0_torch2.9.0_cann8.5"


def is_safe_name(name: str) -> bool:
    """Whether `name` can be one component of a path inside the store."""
    return _SAFE_NAME.fullmatch(name) is not None


@dataclass(frozen=True, order=True)
class Stack:
    device: str
    framework: str
    version: str

    def __post_init__(self) -> None:
        for part in (self.device, self.framework, self.version):
            if not is_safe_name(part):
                raise InputError(f"stack {str(self)!r}: {part!r} may hold only letters, digits and _ . + -")
        if self.framework in _COMMUNICATION_LIBRARIES:
            raise InputError(f"stack {self}: {self.framework} names the communication tables, not a framework")

    @classmethod
    def parse(cls, text: str) -> "Stack":
        parts = text.strip().strip("/").split("/")
        if len(parts) != 3:
            raise InputError(f"stack {text!r} is not {_WHOLE_NAME}")
        return cls(*parts)

    def __str__(self) -> str:
        return f"{self.device}/{self.framework}/{self.version}"

    @property
    def versions(self) -> dict[str, str]:
        """The components in the name: `vllm0.15.0_cann8.5` gives {"vllm": "0.15.0", "cann": "8.5"}."""
        matches = (re.fullmatch(r"([a-z]+)(\d.*)", token) for token in self.version.split("_"))
        return {match[1]: match[2] for match in matches if match}

    @property
    def kind(self) -> DeviceKind:
        """The kind of device, inferred from the stack's name alone."""
        device = self.device.upper()
        if device.startswith("CPU"):
            return "cpu"
        if device.startswith(("ATLAS", "ASCEND")) or "cann" in self.versions or "ascend" in self.framework:
            return "npu"
        return "cuda"

    @property
    def communication_library(self) -> str:
        """The directory of the stack's communication tables below its device's, such as `hccl/v8.5`.

        It is inferred from the stack's name alone.
        """
        library, component = {"npu": ("hccl", "cann"), "cuda": ("nccl", "nccl"), "cpu": ("gloo", "torch")}[self.kind]
        return f"{library}/v{self.versions.get(component, self.version)}"


def stacks_like(text: str, known: Iterable[Stack | str]) -> list[str]:
    """The known names that `text` can mean: itself, else itself in another letter case, else all that contain it."""
    wanted, names = text.strip().strip("/"), list(dict.fromkeys(map(str, known)))
    return (
        [name for name in names if name == wanted]
        or [name for name in names if name.lower() == wanted.lower()]
        or [name for name in names if wanted.lower() in name.lower()]
    )


def pick_stack(text: str, known: Iterable[Stack | str], where: str, or_new: bool = False) -> str:
    """The whole name of the one known stack that a user means by `text`. `where` says in an error who knows them.

    With `or_new`, a whole name is never taken for a part of a longer one, since `torch2.1` is not `torch2.13`.
    """
    names = list(dict.fromkeys(map(str, known)))
    like = stacks_like(text, names)
    if or_new and text.strip().strip("/").count("/") == 2:
        whole = str(Stack.parse(text))
        like = [name for name in like if name.lower() == whole.lower()] or [whole]
    if len(like) > 1:
        raise InputError(f"{where} has several stacks like {text!r}; choose from {', '.join(like)}")
    if not like:
        held = f"; it has {', '.join(names)}" if names else ""
        new = f"; name a new one in full, as {_WHOLE_NAME}" if or_new else ""
        raise InputError(f"{where} has no stack like {text!r}{held}{new}")
    return like[0]
