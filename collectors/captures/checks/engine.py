"""Runs every check on every capture under a path."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from opledger.collectors.captures import soundness
from opledger.collectors.captures.checks.profile import Profile, load_profiles
from opledger.collectors.captures.checks.records import check_database, check_logs, check_timeline
from opledger.collectors.captures.checks.tables import check_kernels, check_table
from opledger.collectors.captures.collectives import read_transfers
from opledger.collectors.captures.groups import summarise
from opledger.collectors.captures.layout import NO_CAPTURE, Capture, find_captures
from opledger.collectors.captures.soundness import guarded
from opledger.core.finding import Finding


def check_capture(path: Path, expect: str | None = None, parameters: Mapping[str, str] | None = None) -> list[Finding]:
    """Checks every capture under `path`, and returns all findings.

    `expect` is a built-in profile's name or a file, and the `default` profile applies without it. A damaged capture
    gives findings. InputError is raised for a path that does not exist and for a faulty profile.
    """
    profiles = load_profiles(expect or "default", parameters or {})
    captures = find_captures(path)
    if not captures:
        return [Finding("capture", "error", NO_CAPTURE, str(path))]
    findings = [finding for profile in profiles for finding in _check_count(path, captures, profile)]
    findings += (finding for capture in captures for finding in _check_one(capture, profiles))
    # Several checks may trip over the same damage, and profiles that extend each other may repeat a rule.
    distinct: dict[tuple[str, str], Finding] = {}
    for finding in findings:
        distinct.setdefault((finding.place, finding.message), finding)
    return list(distinct.values())


def _check_count(path: Path, captures: Sequence[Capture], profile: Profile) -> Iterator[Finding]:
    """Checks the number of ranks that have a capture.

    A lone capture may be one rank that is checked on its own, so the profile's `ranks` applies only if there are
    several.
    """
    expected = profile.captures or (profile.ranks if len(captures) > 1 else None)
    ranks = [capture.rank for capture in captures if capture.rank is not None]
    found = len(captures) - (len(ranks) - len(set(ranks)))
    if expected and found != expected:
        listed = f" (ranks {', '.join(map(str, sorted(set(ranks))))})" if ranks else ""
        message = f"holds the captures of {found} ranks{listed}, but should hold {expected}"
        yield Finding("ranks", "error", message, str(path), str(expected), str(found))


def _check_one(capture: Capture, profiles: Sequence[Profile]) -> Iterator[Finding]:
    yield from guarded("complete", partial(soundness.completeness, capture))
    yield from guarded("kernels", partial(_check_kernels, capture, profiles))
    for profile in profiles:
        for kind, table in profile.tables.items():
            yield from guarded("table", partial(check_table, capture, kind, table))
        yield from guarded("database", partial(check_database, capture, profile.database))
        yield from check_logs(capture, profile.logs)
        if profile.ranks:
            yield from guarded("ranks", partial(_check_group_size, capture, profile.ranks))
    yield from check_timeline(capture, [profile.timeline for profile in profiles])


def _check_kernels(capture: Capture, profiles: Sequence[Profile]) -> Iterator[Finding]:
    summary = summarise(capture)
    yield from soundness.kernel_findings(capture, summary)
    yield from guarded("op-statistic", partial(soundness.against_statistics, capture, summary))
    yield from guarded("database", partial(soundness.against_database, capture, summary))
    for profile in profiles:
        yield from check_kernels(capture, summary, profile.kernels)


def _check_group_size(capture: Capture, ranks: int) -> Iterator[Finding]:
    sizes = sorted({transfer.num_devices for transfer in read_transfers(capture).values()} - {0})
    if not sizes:
        message = f"does not record the size of its groups, so {ranks} ranks cannot be confirmed"
        yield Finding("ranks", "warning", message, str(capture))
    elif ranks not in sizes:
        seen = ", ".join(map(str, sizes))
        message = f"its collectives ran among {seen} ranks, and none among {ranks}"
        yield Finding("ranks", "error", message, str(capture), str(ranks), seen)
