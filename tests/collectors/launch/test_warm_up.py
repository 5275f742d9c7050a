"""Which of a call's first times are kept, on a device that gives the times that it is told."""

import itertools
from types import SimpleNamespace

import pytest

from opledger.collectors.worker.group import Group
from opledger.collectors.worker.sampling import Sampler
from opledger.core.stopping import StoppingRule


@pytest.mark.parametrize(
    ("first", "later", "kept"),
    [(52_000, 50_000, {52_000, 50_000}), (90_000, 50_000, {50_000}), (150_000, 1000, {1000}), (3000, 1000, {1000})],
    ids=["slow", "slow to settle", "stalled once", "fast"],
)
def test_only_a_settled_slow_calls_first_time_is_a_sample(first, later, kept):
    times = itertools.chain([first], itertools.repeat(later))
    device = SimpleNamespace(synchronize=lambda: None, time=lambda _, count, __: list(itertools.islice(times, count)))
    [samples] = Sampler(device, Group(), lambda: None, None).timed(StoppingRule(max_samples=10))
    assert set(samples) == kept
