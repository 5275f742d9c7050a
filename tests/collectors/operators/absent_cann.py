"""Builds libraries that satisfy the loader in place of CANN's, so that torch_npu imports: python absent_cann.py DIR

Every function in them reports failure. Nothing that runs over them can pass for a device's result.
"""

import importlib.metadata
import subprocess
import sys
from pathlib import Path

LIBRARIES = ("ascendcl", "acl_op_compiler", "acl_tdt_channel", "atb", "ge_runner", "graph", "hccl")
PREFIXES = ("acl", "Hccl", "Msprof", "rt", "_ZN3atb")
INTERNAL_ERROR = 500000
# These return pointers, for which failure is null.
POINTERS = ("aclCreate", "aclopCreate", "aclGetRecentErrMsg", "aclrtGetSocName")


def imported_functions():
    binaries = [file.locate() for file in importlib.metadata.files("torch-npu") if file.suffix == ".so"]
    listing = subprocess.check_output(["nm", "--dynamic", "--undefined-only", "--portability", *binaries], text=True)
    return sorted({line.split()[0] for line in listing.splitlines() if line.startswith(PREFIXES)})


def build(directory):
    directory.mkdir(parents=True, exist_ok=True)
    source = directory / "failing.c"
    results = {name: 0 if name.startswith(POINTERS) else INTERNAL_ERROR for name in imported_functions()}
    source.write_text("".join(f"long {name}(void) {{ return {result}; }}\n" for name, result in results.items()))
    first, *others = (directory / f"lib{name}.so" for name in LIBRARIES)
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", first], check=True)
    for library in others:
        library.write_bytes(first.read_bytes())


if __name__ == "__main__":
    build(Path(sys.argv[1]))
