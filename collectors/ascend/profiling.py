"""Turning a profiled job's captures into timed attempts: fetching, exporting again, checking and attributing.

All of a card's cases in a round share one capture, because starting and exporting it cost far more than a case.
"""

import json
import shutil
import statistics
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from opledger.collectors.ascend.attribution import Attribution, Unattributable
from opledger.collectors.captures.checks import check_capture
from opledger.collectors.captures.kernels import read_kernels
from opledger.collectors.captures.layout import find_captures
from opledger.collectors.launch.attempt import Attempt
from opledger.collectors.launch.hosts import HostConnections, HostError
from opledger.collectors.launch.pool import Launch, Rank, WorkerSettings
from opledger.core.collective import is_collective
from opledger.core.errors import InputError
from opledger.core.finding import Finding

# How many more times a capture is exported and fetched while its kernels cannot be read.
_EXPORT_RETRIES = 2
# The checks that fail when the kernel table lacks rows, and those that fail when the profiler was stopped halfway.
_AFTER_LOST_ROWS = ("op-statistic", "csv-database")
_AFTER_A_CRASH = ("complete", "timeline")


@dataclass(frozen=True)
class ProfiledJob:
    """A job that ran under a profiler.

    Its directory holds a capture for each rank and these fields as `job.json`, which is enough to derive its times
    again.
    """

    directory: Path
    ranks: int
    calls: int
    finished: bool
    kernel_types: list[str]
    attempts: list[Attempt]

    def capture(self, rank: int) -> Path:
        return self.directory / f"rank{rank}"

    def save(self) -> None:
        record = {key: value for key, value in asdict(self).items() if key != "directory"}
        (self.directory / "job.json").write_text(json.dumps(record), encoding="utf-8")

    @classmethod
    def load(cls, directory: Path) -> "ProfiledJob":
        record = json.loads((directory / "job.json").read_bytes())
        return cls(directory, **record | {"attempts": [Attempt(**attempt) for attempt in record["attempts"]]})


def gather(connections: HostConnections, launch: Launch, settings: WorkerSettings, directory: Path) -> ProfiledJob:
    """Copies a job's captures from its hosts into `directory`. Unlock the devices first: exporting needs none."""
    kernel_types = [case.kernel_type for case in launch.cases]
    job = ProfiledJob(
        directory, len(launch.ranks), settings.profiled_calls, not launch.failure, kernel_types, launch.attempts
    )
    directory.mkdir(parents=True)
    job.save()
    for index, rank in enumerate(launch.ranks):
        # A host that is lost leaves that rank without a capture, which fails the job's cases with that cause.
        with suppress(HostError):
            _fetch_exported(connections, rank, settings, job.capture(index))
    return job


def _fetch_exported(connections: HostConnections, rank: Rank, settings: WorkerSettings, destination: Path) -> None:
    host = rank.slot.host
    remote = f"{connections.home(host)}/{rank.name}/output"
    # An export that was killed may have left a table that reads well and is short.
    interrupted = rank.done and rank.ending is not None and rank.ending["code"] == -9
    for retry in range(_EXPORT_RETRIES + 1):
        if retry or interrupted:
            if settings.profiler == "msprof":
                connections.call([host], settings.export_timeout_s, ["msprof", "--export=on", f"--output={remote}"])
            else:
                connections.call([host], settings.export_timeout_s, job={"task": "analyse", "capture": remote})
        shutil.rmtree(destination, ignore_errors=True)
        connections.fetch(host, rank.name, destination)
        with suppress(InputError):
            if not destination.exists() or _attribution(destination):
                return


def _attribution(path: Path) -> Attribution:
    captures = find_captures(path) if path.exists() else []
    if len(captures) != 1:
        raise InputError(f"the profiler left {len(captures)} captures in {path}, not one")
    return Attribution(read_kernels(captures[0]))


def capture_findings(job: ProfiledJob) -> list[Finding]:
    expect = "communication" if is_collective(job.kernel_types[0]) else "operator"
    parameters = {"ranks": str(job.ranks)} if expect == "communication" else {}
    captures = filter(Path.exists, map(job.capture, range(job.ranks)))
    return [finding for capture in captures for finding in check_capture(capture, expect, parameters)]


def attributed(job: ProfiledJob, findings: list[Finding]) -> list[Attempt]:
    """Returns the job's profiled attempts with their times filled in from the captures.

    An attempt that gets no time has the status `missing`, and is marked for a retry.
    """
    attempts = list(_attribute(job))
    # A dropped row, or a crash, explains some failed checks, and the markers show which cases it affected. After any
    # other failure any time could be wrong, so all are rejected.
    lost_rows = not job.finished or any(attempt.status != "ok" for attempt in attempts)
    excused = (*_AFTER_LOST_ROWS * lost_rows, *_AFTER_A_CRASH * (not job.finished))
    if errors := [finding for finding in findings if finding.severity == "error" and finding.check not in excused]:
        reason = f"the capture failed a check: {errors[0].message}"
        return [_failed(attempt, reason) if attempt.status == "ok" else attempt for attempt in attempts]
    return attempts


def _attribute(job: ProfiledJob) -> Iterator[Attempt]:
    waiting = [(serial, attempt) for serial, attempt in enumerate(job.attempts) if attempt.timing == "kernel"]
    try:
        ranks = [_attribution(job.capture(rank)) for rank in range(job.ranks)]
    except InputError as error:
        yield from (_failed(attempt, str(error)) for _, attempt in waiting)
        return
    for serial, attempt in waiting:
        try:
            times = [rank.times(serial, job.kernel_types[serial], job.calls) for rank in ranks]
        except Unattributable as error:
            yield _failed(attempt, str(error))
            continue
        facts = asdict(max(times, key=lambda each: statistics.median(each.samples_us)))
        del facts["samples_us"]
        yield replace(attempt, rank_samples_us=[each.samples_us for each in times], **facts)


def _failed(attempt: Attempt, reason: str) -> Attempt:
    return replace(attempt, status="missing", reason=reason, retry=True, rank_samples_us=[])
