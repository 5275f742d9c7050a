import os
import shutil
import subprocess
from pathlib import Path

import pytest

COMMIT = "84fec853d6708256ca4fecf143d8b656a3a3496e"


@pytest.fixture(scope="session")
def in_simulator():
    """A function that runs a script in the real simulator's interpreter, in a directory, and returns its process."""
    checkout, python = os.environ.get("OPLEDGER_TENSORCAST"), os.environ.get("OPLEDGER_TENSORCAST_PYTHON")
    if not checkout:
        pytest.skip(f"OPLEDGER_TENSORCAST does not name a checkout of msmodeling {COMMIT[:7]}, which is no package")
    if not python:
        pytest.skip("OPLEDGER_TENSORCAST_PYTHON does not name the simulator's interpreter; .ci/simulator-env makes one")
    checkout = Path(checkout).resolve()
    assert (checkout / "tensor_cast").is_dir(), f"OPLEDGER_TENSORCAST: {checkout} is not a checkout of msmodeling"
    assert shutil.which(python), f"OPLEDGER_TENSORCAST_PYTHON: {python} is not a program"
    if (checkout / ".git").exists():
        head = subprocess.check_output(["git", "-C", checkout, "rev-parse", "HEAD"], text=True).strip()
        assert head == COMMIT, f"OPLEDGER_TENSORCAST: {checkout} is at {head[:7]}; check out {COMMIT[:7]}"
    interpreter = Path(shutil.which(python)).absolute()
    environment = os.environ | {"PYTHONPATH": str(checkout), "HF_HUB_OFFLINE": "1"}

    def run(directory, *arguments):
        # Not from our checkout's root, where `cli` and `tests` are also the names of msmodeling's packages.
        command = [interpreter, "-B", *arguments]
        return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)

    return run
