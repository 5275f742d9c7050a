import json
import os
import sys
import tempfile
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

from opledger.cli.main import main
from opledger.flows.server import configure_prefect, prefect_api

pytest_plugins = ["capture_fixtures"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# Each test process has its own Prefect database and device locks, and never a developer's server.
_HOME = tempfile.TemporaryDirectory(prefix="opledger-tests-", ignore_cleanup_errors=True)
for _name in [name for name in os.environ if name.startswith("PREFECT_")]:
    del os.environ[_name]
os.environ.update(PREFECT_HOME=f"{_HOME.name}/prefect", OPLEDGER_LOCK_DIR=f"{_HOME.name}/locks")
os.environ.update(AWS_EC2_METADATA_DISABLED="true", XDG_STATE_HOME=f"{_HOME.name}/state")
configure_prefect()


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


@pytest.fixture(scope="session")
def prefect():
    """One real Prefect server for the test process and the commands that it starts.

    OPLEDGER_TEST_PREFECT_URL names a running one instead, which saves a developer its start-up.
    """
    from prefect.server.api.server import SubprocessASGIServer
    from prefect.settings import PREFECT_API_URL, temporary_settings

    url = os.environ.get("OPLEDGER_TEST_PREFECT_URL")
    with nullcontext() if url else prefect_api(), pytest.MonkeyPatch.context() as patch:
        url = url or SubprocessASGIServer().api_url
        patch.setenv("PREFECT_API_URL", url)
        with temporary_settings({PREFECT_API_URL: url}):
            yield url


@pytest.fixture(scope="session")
def shared_data():
    if not os.environ.get("OPLEDGER_TEST_DATA"):
        pytest.skip("OPLEDGER_TEST_DATA does not name the directory of recorded data")
    return Path(os.environ["OPLEDGER_TEST_DATA"])
