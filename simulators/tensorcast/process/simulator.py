"""Finding TensorCast and its interpreter, and running the driver there."""

import hashlib
import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opledger.core.errors import InputError
from opledger.documents.paths import user_path
from opledger.simulators.common.driver import Driver

CHECKOUT_VARIABLE, PYTHON_VARIABLE = "OPLEDGER_TENSORCAST", "OPLEDGER_TENSORCAST_PYTHON"

_DRIVER = Path(__file__).with_name("driver.py")
_READER = "tensor_cast/performance_model/profiling_database/interpolating_data_source.py"
# The releases of torch that msmodeling supports. On a newer one its fusions fail, so it asks for other operators.
_TORCH = ((2, 8), (2, 10))
_VERSIONS = "import importlib.metadata as m; print(m.version('torch'), m.version('transformers'))"


@dataclass(frozen=True)
class Simulator:
    """A checkout of msmodeling with its interpreter. `version` is a digest of all that decides what it asks for."""

    checkout: Path
    python: str
    torch: str
    version: str

    @staticmethod
    def is_named(checkout: str | None) -> bool:
        return bool(os.environ.get(CHECKOUT_VARIABLE) or checkout)

    @classmethod
    def find(cls, checkout: str | None = None, python: str | None = None) -> "Simulator":
        """The simulator that the environment names, or else the one that the configuration's arguments do."""
        if not (named := os.environ.get(CHECKOUT_VARIABLE) or checkout):
            raise InputError(
                f"TensorCast is needed; set {CHECKOUT_VARIABLE} to a checkout of msmodeling, and {PYTHON_VARIABLE} "
                "to the interpreter that runs it"
            )
        root = user_path(named).absolute()
        if not (root / _READER).is_file():
            raise InputError(f"{root} is not a checkout of msmodeling that can read databases: it has no {_READER}")
        wanted = os.environ.get(PYTHON_VARIABLE) or python or str(root / ".venv/bin/python")
        if not (found := shutil.which(user_path(wanted))):
            raise InputError(f"there is no interpreter {wanted}; set {PYTHON_VARIABLE} to the one that runs TensorCast")
        asked = subprocess.run([found, "-c", _VERSIONS], capture_output=True, text=True, stdin=subprocess.DEVNULL)
        if asked.returncode or len(versions := asked.stdout.split()) != 2:
            raise InputError(f"{found} lacks torch or transformers; install msmodeling's requirements.txt there")
        digest = hashlib.sha256(asked.stdout.encode() + _DRIVER.read_bytes())
        for source in sorted((root / "tensor_cast").rglob("*.py")):
            digest.update(source.read_bytes())
        return cls(root, str(Path(found).absolute()), versions[0], digest.hexdigest()[:16])

    def require_whole_models(self) -> None:
        """Single look-ups work on any torch. Simulating a model does not."""
        release = tuple(map(int, re.findall(r"\d+", self.torch)[:2]))
        if not _TORCH[0] <= release <= _TORCH[1]:
            supported = " to ".join(".".join(map(str, each)) for each in _TORCH)
            raise InputError(f"TensorCast simulates models on torch {supported}, but {self.python} has {self.torch}")

    def run(self, *jobs: Mapping[str, Any]) -> list[Any]:
        """Runs the driver for each job, all at once, and returns their results."""
        return Driver("TensorCast", _DRIVER, self.python, self.checkout).run(*jobs)
