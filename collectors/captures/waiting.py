"""Taking the waiting out of the kernels that several ranks of one job ran together."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from opledger.collectors.captures.groups import Group, Key, Summary
from opledger.core.statistics import Statistics


def without_waiting(summaries: Sequence[Summary]) -> list[list[Group]]:
    """Each capture's groups. A kernel that waits gets the median of each call's least time over the job's ranks.

    The rank that arrives last waits for nobody, so its time is the work. The count and the mean stay the rank's own.
    """
    groups = [list(summary.groups) for summary in summaries]
    together: dict[tuple[int, Key, int], list[tuple[int, int]]] = defaultdict(list)
    for rank, job in enumerate(_jobs(summaries)):
        for at, group in enumerate(groups[rank]):
            if group.calls_us is not None and not group.key.instant:
                together[job, group.key, len(group.calls_us)].append((rank, at))
    for members in (members for members in together.values() if members[1:]):
        least = Statistics.of(np.min(np.array([groups[rank][at].calls_us for rank, at in members]), axis=0).tolist())
        for rank, at in members:
            own = groups[rank][at]
            statistics = replace(least, mean_us=own.statistics.mean_us, std_us=own.statistics.std_us)
            groups[rank][at] = replace(own, statistics=statistics)
    return groups


def _jobs(summaries: Sequence[Summary]) -> list[int]:
    """Numbers each capture's job. Captures are of one job if they overlap in time, as far as they say."""
    jobs, job, until = [0] * len(summaries), 0, -1
    for at in sorted(range(len(summaries)), key=lambda at: summaries[at].span_ns):
        if summaries[at].span_ns:
            first, last = summaries[at].span_ns
            job += first > until
            longest_ns = max(1000 * group.statistics.mean_us for group in summaries[at].groups)
            jobs[at], until = job, max(until, last + round(longest_ns))
    return jobs
