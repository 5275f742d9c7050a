"""The checks between an attempt and the ledger, on made-up samples."""

import math

import pytest
from made_up import case

from opledger.collectors.launch.attempt import Attempt
from opledger.core.collective import Collective
from opledger.core.hardware import Peak
from opledger.tasks.checking.attempts import Limits, findings_of, judge, wants_another
from opledger.tasks.planning.plan import PlannedCase

LIMITS = Limits(max_spread=0.25, max_uncertainty=0.5, peak=Peak(100, 1000, 10), cache_bytes=10**6)
SWIGLU = case("SwiGlu", "bf16[4,64]")
STEADY, SPREAD, WILD = [10.0] * 10, [7.0, 10.0, 13.0] * 30, [1.0, 10.0, 100.0] * 2


def attempt(*ranks):
    return Attempt(SWIGLU.id, "ok", rank_samples_us=list(ranks))


def verdict(*attempts, planned=None):
    measurement = judge(planned or PlannedCase(SWIGLU), attempts, LIMITS)
    return measurement.status, [(each.check, each.severity) for each in findings_of(measurement, LIMITS)]


def test_a_steady_case_passes_at_once():
    assert not wants_another([attempt(STEADY)], LIMITS)
    assert verdict(attempt(STEADY)) == ("ok", [])


def test_a_case_that_no_worker_reported_is_an_error():
    assert verdict() == ("missing", [("accounting", "error")])


@pytest.mark.parametrize("sample", [0.0, -1.0, math.nan, math.inf])
def test_one_impossible_sample_on_any_rank_fails_the_case(sample):
    assert verdict(attempt(STEADY, [*STEADY, sample])) == ("implausible", [("plausibility", "error")])


@pytest.mark.parametrize(
    ("planned", "status"),
    [
        (PlannedCase(SWIGLU, flops=10**9), "ok"),
        (PlannedCase(SWIGLU, flops=10**9 + 10**6), "implausible"),
        (PlannedCase(SWIGLU, bytes_moved=11 * 10**6), "ok"),
        (PlannedCase(SWIGLU, bytes_moved=12 * 10**6), "implausible"),
        (PlannedCase(Collective("all_reduce", "int8", 100_000, 2, 0).case), "ok"),
        (PlannedCase(Collective("all_reduce", "int8", 101_000, 2, 0).case), "implausible"),
    ],
)
def test_nothing_is_faster_than_the_peak(planned, status):
    assert verdict(attempt(STEADY), planned=planned)[0] == status


def test_a_noisy_case_is_measured_once_more_and_the_firmer_attempt_counts():
    assert wants_another([attempt(SPREAD)], LIMITS)
    assert not wants_another([attempt(SPREAD)] * 2, LIMITS)
    assert verdict(attempt(STEADY), attempt(WILD)) == verdict(attempt(WILD), attempt(STEADY)) == ("ok", [])


def test_noise_that_stays_is_published_with_its_spread_or_held_back():
    assert verdict(attempt(SPREAD), attempt(SPREAD)) == ("ok", [("noise", "warning")])
    assert verdict(attempt(WILD), attempt(WILD)) == ("noisy", [("noise", "warning")])


def test_a_wrong_result_stands_whatever_another_attempt_gave():
    assert verdict(Attempt(SWIGLU.id, "wrong", "differs"), attempt(STEADY)) == ("wrong", [("values", "error")])
