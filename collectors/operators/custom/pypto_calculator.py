"""The arithmetic of PyPTO's CPU interpreter, which the wheel ships as source. Running this file builds it.

PyPTO itself would build it again in every process, and crashes when it interprets without it.
"""

import fcntl
import hashlib
import os
import shutil
import subprocess
import tempfile
from importlib import import_module, metadata
from pathlib import Path

_LIBRARY = "libtile_fwk_calculator.so"


def calculator() -> Path:
    """The library, which is built on first use and kept in the user's cache."""
    torch, source = import_module("torch"), metadata.distribution("pypto").locate_file("pypto/lib/calculator")
    settings = {
        "PY3_MOD_TORCH_VERSION": torch.__version__,
        "PY3_MOD_TORCH_ROOT_PATH": Path(torch.__path__[0]).resolve(),
        "PY3_MOD_TORCH_C_GLIBCXX_USE_CXX11_ABI": int(torch.compiled_with_cxx11_abi()),
        # It only calls into torch, so optimising gains nothing. As one unit, torch's headers are read once.
        "CMAKE_BUILD_TYPE": "None",
        "CMAKE_UNITY_BUILD": "ON",
    }
    options = [f"-D{name}={value}" for name, value in settings.items()]
    key = hashlib.sha256(repr([metadata.version("pypto"), *options]).encode()).hexdigest()[:16]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "opledger", f"pypto-{key}")
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / _LIBRARY).exists():
            _build(str(source), options, folder)
    return folder / _LIBRARY


def _build(source: str, options: list[str], folder: Path) -> None:
    if not shutil.which("cmake"):
        raise NotImplementedError("PyPTO's CPU interpreter is built on first use; install cmake and g++ on the host")
    with tempfile.TemporaryDirectory(dir=folder) as build, (folder / "build.log").open("w") as log:
        for arguments in (["-S", source, "-B", build, *options], ["--build", build]):
            if subprocess.run(["cmake", *arguments], stdout=log, stderr=log).returncode:
                raise RuntimeError(f"PyPTO's CPU interpreter does not build; see {log.name}")
        Path(build, _LIBRARY).rename(folder / _LIBRARY)


if __name__ == "__main__":
    print(calculator())
