"""Starting other processes, and waiting for what they do."""

import sys
import time
from contextlib import suppress

import psutil


def in_foreground(command):
    """The command, made to obey Ctrl-C even if the tests run as a background job, whose children ignore SIGINT."""
    script = "import os, signal, sys; signal.signal(signal.SIGINT, signal.SIG_DFL); os.execv(sys.argv[1], sys.argv[1:])"
    return [sys.executable, "-c", script, *command]


def wait_for(condition, what, seconds=600):
    """The limit only ends a test that would wait for ever. It is far beyond what a busy machine needs."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting for {what} after {seconds} s"
        time.sleep(0.05)
    return value


def living(processes):
    def alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return list(filter(alive, processes))
