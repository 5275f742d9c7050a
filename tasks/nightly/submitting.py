"""Collecting a cluster through its scheduler: a job measures and records, and this process waits for it."""

import logging
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

from opledger.collectors.jobs.submission import Kubernetes, Scheduler, Slurm
from opledger.collectors.launch.hosts import HostError
from opledger.core.errors import OpledgerError
from opledger.storage.runs import RunDirectory, manifests
from opledger.tasks.config import ClusterConfig
from opledger.tasks.nightly.setup import Setup
from opledger.tasks.running.request import Request

log = logging.getLogger(__name__)

# The seconds between two questions to the scheduler grow from the first of these to the second.
_POLL_S, _LONGEST_POLL_S = 1.0, 15.0
# A job that outlasts its budget by this share of it is cancelled.
_GRACE = 0.05


def scheduler_of(setup: Setup, target: ClusterConfig) -> Scheduler | None:
    job, tag = target.cluster.job, setup.tag(f"cluster {target.name}")
    if job.sbatch:
        return Slurm(Path(job.sbatch), tag)
    return Kubernetes(Path(job.kubectl), tag) if job.kubectl else None


def run_as_job(scheduler: Scheduler, request: Request, options: Sequence[str]) -> RunDirectory:
    """Has a job carry out `opledger run` with these options, and returns the run that it recorded.

    Time in the queue counts against the request's budget, or without one against `collect.timeout`. However this
    function ends, no job is left.
    """
    until = request.until if request.until < math.inf else request.started + request.target.cluster.collect.timeout
    allowed_s, name = until - request.started, f"night-{uuid4().hex[:12]}"
    arguments = [*options, f"--night={name}", f"--until={time.time() + until - time.monotonic():.0f}"]
    # A worker that was killed may have left its job.
    scheduler.cancel()
    try:
        job = scheduler.submit(arguments)
        log.info("submitted %s", job)
        ending = _ending(scheduler, until + _GRACE * allowed_s)
    finally:
        try:
            scheduler.cancel()
        except OpledgerError as error:
            log.warning("the job may be left until its time is up: %s", error)
    request.store.refresh()
    if not ending:
        raise OpledgerError(f"{job} had not ended within its {allowed_s:.0f} s, and was cancelled")
    for directory, manifest in manifests(request.store):
        if manifest.get("job") == name and manifest["state"] == "finished":
            return directory
    raise HostError(f"{job} ended ({ending}) with no finished run in {request.store.location}; see the job's output")


def _ending(scheduler: Scheduler, deadline: float) -> str:
    """How the job ended, or an empty string if it had not by the monotonic time `deadline`."""
    wait_s = _POLL_S
    while (left_s := deadline - time.monotonic()) > 0:
        time.sleep(min(wait_s, left_s))
        wait_s = min(1.2 * wait_s, _LONGEST_POLL_S)
        # A scheduler that is away for a while goes on running its jobs.
        with suppress(HostError):
            if ending := scheduler.ending():
                return ending
    return ""
