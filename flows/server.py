"""Prefect's settings, and its embedded server. Nothing here imports Prefect before the settings are in place."""

import fcntl
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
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
# Prefect prints a traceback for every error, and opledger reports them itself.
_DEFAULTS = {"PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL"}
# Seconds that a server has to answer after it is started. A first start creates the database.
START_S = 300
_STOP_S = 5
# The embedded server, as a program whose argument is the descriptor of its socket. It schedules nothing.
_SERVER = """\
import socket, sys, uvicorn
from prefect.server.api.server import create_app
config = uvicorn.Config(create_app(ephemeral=True, final=True), log_level="error", lifespan="on")
uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
"""
# A program that waits for its stdin to close, and then sends SIGTERM to the process in its argument. opledger writes a
# byte first when it exits in good order, and then the program does nothing.
_WATCHDOG = "import os, sys; sys.stdin.read() or os.kill(int(sys.argv[1]), 15)"


def configure_prefect() -> None:
    os.environ.update(_DEFAULTS | dict(os.environ) | NO_TELEMETRY | loopback_without_proxy())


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
    configure_prefect()
    from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, get_current_settings, temporary_settings

    from opledger.flows.logs import run_logs

    settings = get_current_settings()
    if settings.api.url:
        _require_answer(settings.api.url)
        with run_logs():
            yield
        return
    login = new_login()
    with _embedded_server(settings.home, login) as url:
        ours: dict[Any, str] = {PREFECT_API_URL: url, PREFECT_API_AUTH_STRING: login}
        # The variables are for the processes that this one starts.
        variables = {setting.name: value for setting, value in ours.items()}
        with temporary_settings(ours), patch.dict(os.environ, variables), run_logs():
            try:
                yield
            finally:
                _flush_records()


@contextmanager
def _embedded_server(home: Path, login: str) -> Iterator[str]:
    """Runs a server on the user's own Prefect database, and yields its address.

    It has a session of its own, because Ctrl-C reaches a whole process group. With its server gone, Prefect would wait
    for ever to report the interruption.
    """
    import httpx

    home.mkdir(parents=True, exist_ok=True)
    environment = os.environ | {"PREFECT_SERVER_API_AUTH_STRING": login, "PREFECT_SERVER_UI_ENABLED": "false"}
    with ExitStack() as stack:
        errors = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
        # Two first starts would both migrate the database.
        with (home / "opledger-start.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            with socket.create_server(("127.0.0.1", 0)) as listener:
                url = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
                server = Popen(
                    [sys.executable, "-c", _SERVER, str(listener.fileno())], env=environment, cwd=home,
                    stdin=subprocess.DEVNULL, stdout=errors, stderr=errors,
                    pass_fds=[listener.fileno()], start_new_session=True,
                )  # fmt: skip
            stack.enter_context(ending_with_us(server.pid))
            stack.callback(stop, server, _STOP_S)
            try:
                # The socket listens already, so the answer comes when the server is ready.
                httpx.get(f"{url}/health", timeout=START_S, trust_env=False)
            except httpx.TransportError:
                errors.seek(0)
                cause = next((line for line in reversed(errors.readlines()) if "Error" in line), "it does not answer")
                message = f"Prefect's embedded server did not start ({cause.strip()}); try an empty PREFECT_HOME"
                raise OpledgerError(message) from None
        yield url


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
