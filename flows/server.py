"""Prefect's settings, and its embedded server. Nothing here imports Prefect before the settings are in place."""

import fcntl
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from subprocess import Popen
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

from opledger.core.errors import OpledgerError

# These must be set on servers, workers and clients alike. deployments/prefect.env repeats them for services.
NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
}
# The tag of our deployments and their runs. Nothing without it is ever removed or marked as crashed.
TAG = "opledger"
_CONSOLE_LEVEL = "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL"
# The embedded server has no pages, and no flow of ours uses Prefect's blocks, which take seconds to register.
_EMBEDDED = {"PREFECT_SERVER_UI_ENABLED": "false", "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false"}
# Seconds that a server has to answer after it is started. A first start creates the database.
START_S = 300
_STOP_S = 5
# The embedded server, as a program whose argument is the descriptor of its socket. It schedules nothing. After its
# imports it waits for a byte on stdin, and only then opens the database.
_SERVER = """\
import gc, socket, sys
gc.disable()
import uvicorn
from prefect.server.api.server import create_app
config = uvicorn.Config(create_app(ephemeral=True, final=True), log_level="error", lifespan="on")
gc.freeze()
gc.enable()
if sys.stdin.read(1):
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
"""
# A program that waits for its stdin to close, and then sends SIGTERM to the process in its argument. opledger writes a
# byte first when it exits in good order, and then the program does nothing.
_WATCHDOG = "import os, sys; sys.stdin.read() or os.kill(int(sys.argv[1]), 15)"


def configure_prefect(verbose: bool = False) -> None:
    """Only with `verbose` does Prefect log to the console. It adds a traceback to each error that opledger reports."""
    level = "DEBUG" if verbose else os.environ.get(_CONSOLE_LEVEL, "CRITICAL")
    os.environ.update({_CONSOLE_LEVEL: level} | NO_TELEMETRY | loopback_without_proxy())


def loopback_without_proxy() -> dict[str, str]:
    """The variables that keep Prefect's clients from sending a local server's traffic and password to a proxy."""
    listed = [host for name in ("no_proxy", "NO_PROXY") for host in os.environ.get(name, "").split(",") if host]
    hosts = ["*"] if "*" in listed else dict.fromkeys([*listed, "127.0.0.1", "localhost"])
    return dict.fromkeys(("no_proxy", "NO_PROXY"), ",".join(hosts))


def new_login() -> str:
    """Whoever can use Prefect's API can run commands as this user, and loopback is open to every local user."""
    return f"opledger:{secrets.token_urlsafe(18)}"


@contextmanager
def prefect_api() -> Iterator[None]:
    """The server that Prefect's settings name, or else the embedded one, which ends with this process."""
    with starting_prefect() as api, api:
        yield


@contextmanager
def starting_prefect(verbose: bool = False) -> Iterator[AbstractContextManager[None]]:
    """Yields `prefect_api` for later. The embedded server gets through its imports in the meantime."""
    configure_prefect(verbose)
    with ExitStack() as stack:
        # Prefect's files may name a server too, but reading them takes as long as the head start saves.
        early = None if os.environ.get("PREFECT_API_URL") else stack.enter_context(_EmbeddedServer())
        yield _api(early)


@contextmanager
def _api(early: "_EmbeddedServer | None") -> Iterator[None]:
    from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, get_current_settings, temporary_settings

    from opledger.flows.logs import run_logs

    settings = get_current_settings()
    if settings.api.url:
        if early:
            early.close()
        _require_answer(settings.api.url)
        with run_logs():
            yield
        return
    with early or _EmbeddedServer() as server:
        server.serve(settings.home)
        ours: dict[Any, str] = {PREFECT_API_URL: server.url, PREFECT_API_AUTH_STRING: server.login}
        # The variables are for the processes that this one starts.
        variables = {setting.name: value for setting, value in ours.items()}
        with temporary_settings(ours), patch.dict(os.environ, variables), run_logs():
            try:
                yield
            finally:
                _flush_records()


class _EmbeddedServer(ExitStack):
    """A server on the user's own Prefect database. Its process starts at once, and answers after `serve`.

    It has a session of its own, because Ctrl-C reaches a whole process group. With its server gone, Prefect would wait
    for ever to report the interruption.
    """

    def __init__(self) -> None:
        super().__init__()
        self.login = new_login()
        environment = os.environ | {"PREFECT_SERVER_API_AUTH_STRING": self.login} | _EMBEDDED
        if home := environment.get("PREFECT_HOME"):
            environment["PREFECT_HOME"] = str(Path(home).expanduser().absolute())
        self._errors = self.enter_context(tempfile.TemporaryFile("w+", errors="replace"))  # noqa: SIM115
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.url = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
            # In the user's own directory it would import their modules and read their files as its settings.
            self._process = Popen(
                [sys.executable, "-c", _SERVER, str(listener.fileno())], env=environment, cwd=sys.prefix,
                stdin=subprocess.PIPE, stdout=self._errors, stderr=self._errors, bufsize=0,
                pass_fds=[listener.fileno()], start_new_session=True,
            )  # fmt: skip
        self.enter_context(self._process)
        self.enter_context(ending_with_us(self._process.pid))
        self.callback(stop, self._process, _STOP_S)

    def serve(self, home: Path) -> None:
        import httpx

        assert self._process.stdin
        home.mkdir(parents=True, exist_ok=True)
        # Two first starts would both migrate the database.
        with (home / "opledger-start.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                self._process.stdin.write(b".")
                # The socket listens already, so the answer comes when the server is ready.
                httpx.get(f"{self.url}/health", timeout=START_S, trust_env=False)
            except (httpx.TransportError, BrokenPipeError):
                self._errors.seek(0)
                lines = reversed(self._errors.readlines())
                cause = next((line for line in lines if "Error" in line), "it does not answer")
                message = f"Prefect's embedded server did not start ({cause.strip()}); try an empty PREFECT_HOME"
                raise OpledgerError(message) from None


def stop(process: "Popen[bytes]", patience_s: float) -> None:
    process.terminate()
    try:
        process.wait(patience_s)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


@contextmanager
def ending_with_us(pid: int) -> Iterator[None]:
    """Terminates the process `pid` if this process is killed inside the block."""
    command = [sys.executable, "-c", _WATCHDOG, str(pid)]
    with Popen(command, stdin=subprocess.PIPE, start_new_session=True) as watchdog:
        try:
            yield
        finally:
            watchdog.communicate(b".")


def _require_answer(url: str) -> None:
    import httpx
    from prefect.client.orchestration import get_client

    server = f"the Prefect server at {urlsplit(url).netloc.rpartition('@')[2]}"
    try:
        with get_client(sync_client=True) as client:
            # The health check would answer without a password.
            client.hello()
    except httpx.HTTPStatusError as error:
        status = error.response.status_code
        remedy = "set PREFECT_API_AUTH_STRING to its user:password" if status == 401 else "its address ends in /api"
        raise OpledgerError(f"{server} answers with status {status}; {remedy}") from None
    except httpx.TransportError:
        raise OpledgerError(f"{server} does not answer; start it, or unset PREFECT_API_URL") from None


def _flush_records() -> None:
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    EventsWorker.drain_all(timeout=5)
    APILogWorker.drain_all(timeout=5)
