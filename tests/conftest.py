import gc
import json
import os
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

from opledger.cli.main import main
from opledger.flows.server import configure_prefect, prefect_api

pytest_plugins = ["capture_fixtures", "chromium", "models", "webhook"]

# These files run first, so that no test process is left with a long one while the other has nothing to do.
_LONG_FILES = (
    "test_installed.py",
    "test_kernel_mode.py",
    "test_faults.py",
    "test_real_economy.py",
    "test_validating.py",
    "test_public_surface.py",
    "test_own_kernels.py",
    "test_doctor.py",
    "test_format_1.py",
    "test_store_full_disk.py",
    "test_store_snapshots.py",
)

# As in the console script. With Prefect, pandas and torch loaded, each full collection is slow.
gc.set_threshold(100_000)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# Each test process has its own Prefect database and device locks, and never a developer's server.
_HOME = tempfile.TemporaryDirectory(prefix="opledger-tests-", ignore_cleanup_errors=True)
for _name in [name for name in os.environ if name.startswith("PREFECT_")]:
    del os.environ[_name]
os.environ.update(PREFECT_HOME=f"{_HOME.name}/prefect", OPLEDGER_LOCK_DIR=f"{_HOME.name}/locks")
os.environ.update(AWS_EC2_METADATA_DISABLED="true", XDG_STATE_HOME=f"{_HOME.name}/state")
os.environ.update(XDG_CACHE_HOME=f"{_HOME.name}/cache")
configure_prefect()


def pytest_collection_modifyitems(items):
    places = {name: place for place, name in enumerate(_LONG_FILES)}
    items.sort(key=lambda item: places.get(item.path.name, len(places)))


@pytest.fixture(autouse=True)
def _no_simulator_unless_marked(request, monkeypatch):
    """With the simulator named, every run of a trace would end with an audit."""
    if not request.node.get_closest_marker("simulator"):
        for name in ("TENSORCAST", "AICONFIGURATOR", "FRONTIER"):
            monkeypatch.delenv(f"OPLEDGER_{name}", raising=False)
            monkeypatch.delenv(f"OPLEDGER_{name}_PYTHON", raising=False)


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def opledger(capsys, monkeypatch, tmp_path):
    """Runs a command line in this process, in the test's directory. `run` also needs the `prefect` fixture."""
    monkeypatch.chdir(tmp_path)

    def invoke(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["opledger", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        return Result(ending.value.code or 0, *capsys.readouterr())

    return invoke


@contextmanager
def _embedded_server(template):
    """Migrating Prefect's database takes most of a first start, so the first process leaves a copy at `template`."""
    database = Path(os.environ["PREFECT_HOME"], "prefect.db")
    if template.exists() and not database.exists():
        database.parent.mkdir(exist_ok=True)
        shutil.copy(template, database)
    with prefect_api():
        draft = template.with_suffix(f".{os.getpid()}")
        with closing(sqlite3.connect(database)) as source, closing(sqlite3.connect(draft)) as copy:
            source.backup(copy)
        draft.replace(template)
        yield


@pytest.fixture(scope="session")
def prefect(tmp_path_factory, worker_id):
    """One real Prefect server for the test process and the commands that it starts.

    OPLEDGER_TEST_PREFECT_URL names a running one instead, which saves a developer its start-up.
    """
    from prefect.settings import PREFECT_API_URL, temporary_settings

    url = os.environ.get("OPLEDGER_TEST_PREFECT_URL")
    # Parallel test processes have their directories side by side in that of the whole session.
    own = tmp_path_factory.getbasetemp()
    template = (own if worker_id == "master" else own.parent) / "prefect.db"
    with nullcontext() if url else _embedded_server(template), pytest.MonkeyPatch.context() as patch:
        url = url or os.environ["PREFECT_API_URL"]
        patch.setenv("PREFECT_API_URL", url)
        with temporary_settings({PREFECT_API_URL: url}):
            yield url


@pytest.fixture(scope="session")
def shared_data():
    if not os.environ.get("OPLEDGER_TEST_DATA"):
        pytest.skip("OPLEDGER_TEST_DATA does not name the directory of recorded data")
    return Path(os.environ["OPLEDGER_TEST_DATA"])
