"""Noticing that a flow run, or its Prefect worker, has died.

Prefect does neither. A run whose machine dies stays in the state Running, and a run whose worker dies keeps going.
"""

import itertools
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from uuid import UUID

import httpx
from prefect.client.orchestration import get_client

HEARTBEAT_LABEL = "opledger.heartbeat"


@contextmanager
def tied_to_worker() -> Iterator[None]:
    """Crashes the run when its worker is gone, because nothing could cancel it any more."""
    worker, ended = os.getppid(), threading.Event()

    def watch() -> None:
        while not ended.wait(0.5):
            if os.getppid() != worker:
                # The worker read these pipes, and a failed write would cut the clean-up short.
                for stream in (1, 2):
                    os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
                return _crash()

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


@contextmanager
def heartbeats(flow_run: UUID, interval_s: float) -> Iterator[None]:
    """Increments a label of the flow run every `interval_s`, which shows the nightly flow that the run is alive.

    If the server already has the run in a final state, this process is ended, which frees the devices for a retry.
    """
    ended = threading.Event()

    def beat() -> None:
        with get_client(sync_client=True) as client:
            for count in itertools.count():
                with suppress(httpx.HTTPError):
                    state = client.read_flow_run(flow_run).state
                    if state and state.is_final() and not ended.is_set():
                        return _crash()
                    client.update_flow_run_labels(flow_run, {HEARTBEAT_LABEL: count})
                if ended.wait(interval_s):
                    return

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
    # The server rewrites all labels at once, so a late beat could undo another label.
    thread.join()


def _crash() -> None:
    os.kill(os.getpid(), signal.SIGTERM)
