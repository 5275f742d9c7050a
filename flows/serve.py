"""A server and the workers on one machine. Nothing here imports Prefect before the settings are in place."""

import fcntl
import os
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import httpx

from opledger.core.errors import InputError, OpledgerError
from opledger.flows.server import NO_TELEMETRY, START_S, TAG, ending_with_us, loopback_without_proxy, new_login, stop

if TYPE_CHECKING:
    from opledger.flows.watch import NightWatch

_HOST = "127.0.0.1"
# Seconds that a process has to end after SIGTERM, before it is killed.
_STOP_S = 45
_DATABASE_VARIABLES = ("PREFECT_SERVER_DATABASE_CONNECTION_URL", "PREFECT_API_DATABASE_CONNECTION_URL")
_SERVER_SETTINGS = {"PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false"}


class Services(ExitStack):
    """Prefect's server and workers. They are stopped in reverse order, since a worker hangs without its server."""

    def __init__(self, home: Path, port: int) -> None:
        """Points this process, and those that it starts, at a server that keeps its state in `home`."""
        super().__init__()
        self.home, self.password, self.address = home, home / "password", f"http://{_HOST}:{port}"
        self._port, self._processes = port, dict[str, subprocess.Popen[bytes]]()
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.password.touch(mode=0o600)
        login = self.password.read_text().strip() or new_login()
        self.password.write_text(f"{login}\n")
        # An inherited address would outrank PREFECT_HOME, and put this server on another's database.
        database = dict.fromkeys(_DATABASE_VARIABLES, f"sqlite+aiosqlite:///{home / 'prefect.db'}")
        os.environ.update(
            NO_TELEMETRY | _SERVER_SETTINGS | database | loopback_without_proxy(),
            PREFECT_HOME=str(home),
            PREFECT_API_URL=f"{self.address}/api",
            PREFECT_API_AUTH_STRING=login,
            PREFECT_SERVER_API_AUTH_STRING=login,
            PREFECT_SERVER_UI_STATIC_DIRECTORY=str(home / "ui"),
        )

    def start_server(self) -> None:
        try:
            fcntl.flock(self.enter_context((self.home / "lock").open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another `opledger serve` uses {self.home}; stop it, or set PREFECT_HOME") from None
        with socket.socket() as probe:
            if probe.connect_ex((_HOST, self._port)) == 0:
                raise InputError(f"port {self._port} is in use; stop what listens there, or choose another with --port")
        self._start("server", "server", "start", "--host", _HOST, "--port", str(self._port))
        deadline = time.monotonic() + START_S
        while time.monotonic() < deadline:
            self._check()
            with suppress(httpx.TransportError):
                httpx.get(f"{self.address}/api/health", trust_env=False)
                return
            time.sleep(0.5)
        raise OpledgerError(f"Prefect's server did not start within {START_S} s; see {self.home / 'server.log'}")

    def work(self, pools: Sequence[str], watch: "NightWatch") -> None:
        """Runs a worker for each pool until this process is interrupted, or one of the processes ends."""
        _close_leftover_runs()
        for pool in pools:
            self._start(f"worker-{pool}", "worker", "start", "--type", "process", "--pool", pool)
        try:
            while True:
                self._check()
                watch.look()
                time.sleep(1)
        except OpledgerError as error:
            watch.stopped(str(error))
            raise

    def _start(self, name: str, *arguments: str) -> None:
        with (self.home / f"{name}.log").open("ab") as log:
            self._processes[name] = process = subprocess.Popen(
                [sys.executable, "-m", "prefect", *arguments],
                stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=self.home, start_new_session=True,
            )  # fmt: skip
        self.enter_context(ending_with_us(process.pid))
        self.callback(stop, process, _STOP_S)

    def _check(self) -> None:
        for name, process in self._processes.items():
            if process.poll() is not None:
                raise OpledgerError(f"Prefect's {name} has stopped; see {self.home / name}.log")


def _close_leftover_runs() -> None:
    """Marks the runs of our deployments that an earlier `opledger serve` left unfinished as crashed.

    A worker that stops kills its runs without telling the server. They would stay Running.
    """
    from prefect.client.orchestration import get_client
    from prefect.client.schemas.filters import FlowRunFilter
    from prefect.states import Crashed

    states = {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}}
    started = FlowRunFilter.model_validate({"state": states, "tags": {"all_": [TAG]}})
    with get_client(sync_client=True) as client:
        for run in client.read_flow_runs(flow_run_filter=started):
            if run.deployment_id:
                client.set_flow_run_state(run.id, Crashed(message="`opledger serve` was stopped."), force=True)
