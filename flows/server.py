"""Prefect's settings, and its embedded server. Nothing here imports Prefect before the settings are in place."""

import fcntl
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from subprocess import Popen
from typing import Any
from urllib.parse import urlsplit

from opledger.core.errors import OpledgerError

# These must be set on servers, workers and clients alike. deployments/prefect.env repeats them for services.
NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
}
_DEFAULTS = {
    "PREFECT_SERVER_EPHEMERAL_ENABLED": "true",
    # A first start creates the database, and has missed the default of 20 s on two cores.
    "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "300",
    # Prefect prints a traceback for every error, and opledger reports them itself.
    "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL",
}
# A program that waits for its stdin to close, and then sends SIGTERM to the process in its argument. opledger writes a
# byte first when it exits in good order, and then the program does nothing.
_WATCHDOG = "import os, sys; sys.stdin.read() or os.kill(int(sys.argv[1]), 15)"


def configure_prefect() -> None:
    os.environ.update(_DEFAULTS | dict(os.environ) | NO_TELEMETRY)


@contextmanager
def prefect_api() -> Iterator[None]:
    """The server that Prefect's settings name, or else the embedded one, which ends with this process."""
    configure_prefect()
    from prefect.server.api.server import SubprocessASGIServer
    from prefect.settings import get_current_settings

    from opledger.flows.logs import run_logs

    settings = get_current_settings()
    if settings.api.url:
        _require_answer(settings.api.url)
        with run_logs():
            yield
        return
    server = SubprocessASGIServer()
    settings.home.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            # Two first starts would both migrate the database.
            with (settings.home / "opledger-start.lock").open("w") as lock, _started_apart(stack):
                fcntl.flock(lock, fcntl.LOCK_EX)
                server.start()
            with run_logs():
                yield
        except RuntimeError as error:
            if server.running:
                raise
            message = f"Prefect's embedded server did not start: {error} Try an empty PREFECT_HOME."
            raise OpledgerError(message) from error
        finally:
            _flush_records()
            server.stop()


@contextmanager
def _started_apart(stack: ExitStack) -> Iterator[None]:
    """Puts each process that the block starts into a session of its own, for which Prefect has no option.

    Ctrl-C reaches a whole process group. With its server gone, Prefect would wait for ever to report the interruption.
    """

    def start(*arguments: Any, **options: Any) -> Any:
        process = Popen(*arguments, **options, start_new_session=True)
        stack.enter_context(ending_with_us(process.pid))
        return process

    vars(subprocess)["Popen"] = start
    try:
        yield
    finally:
        vars(subprocess)["Popen"] = Popen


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
