import itertools
import random
import statistics

import pytest

from opledger.core.stopping import StoppingRule

RULE = StoppingRule()


def sampled(draw, rule=RULE):
    """The samples that the rule takes, when each costs just its own time."""
    samples = []
    while count := rule.more(samples, sum(samples) / 1e6):
        samples += [draw() for _ in range(count)]
    return samples


def noisy(microseconds, noise, seed=0):
    generator = random.Random(seed)
    return lambda: microseconds * generator.lognormvariate(0, noise)


def test_a_steady_case_stops_once_it_has_the_least_samples_and_time():
    assert len(sampled(lambda: 10_000)) == 2 * RULE.min_samples
    assert RULE.min_seconds <= sum(sampled(lambda: 500)) / 1e6 <= 2 * RULE.min_seconds


def test_the_median_is_within_the_stated_precision_about_19_times_in_20():
    medians = [statistics.median(sampled(noisy(1000, 0.05, seed))) for seed in range(200)]
    assert sum(abs(median / 1000 - 1) <= RULE.precision for median in medians) >= 185


def test_more_noise_or_more_precision_takes_more_samples():
    usual = len(sampled(noisy(2000, 0.02)))
    assert usual < len(sampled(noisy(2000, 0.1))) and usual < len(sampled(noisy(2000, 0.02), StoppingRule(0.003)))


def test_rare_outliers_do_not_prolong_sampling():
    spiky = itertools.cycle([1000] * 19 + [5000])
    assert len(sampled(lambda: next(spiky))) <= len(sampled(lambda: 1000))


def test_noise_that_has_levelled_off_ends_sampling_short_of_the_precision():
    wide = itertools.cycle([400, 1600, 700, 1300, 1000, 550, 1450, 850, 1150, 1000])
    samples = sampled(lambda: next(wide), StoppingRule(precision=0.001))
    assert len(samples) <= 32 * RULE.min_samples and sum(samples) / 1e6 < RULE.max_seconds / 4


def test_a_drifting_case_is_cut_off_at_the_time_limit():
    rising = itertools.count(5000, 100)
    assert sum(sampled(lambda: next(rising))) / 1e6 == pytest.approx(RULE.max_seconds, rel=0.25)


def test_a_slow_case_gets_the_least_samples_and_a_fast_one_the_most():
    assert (len(sampled(lambda: 2e6)), len(sampled(lambda: 1))) == (RULE.min_samples, RULE.max_samples)


@pytest.mark.parametrize("bad", [0, -1, float("nan")])
def test_an_unusable_time_ends_sampling(bad):
    assert RULE.more([100, 100, bad, 100, 100], 0.001) == 0


def test_five_slow_calls_that_agree_are_enough():
    assert len(sampled(lambda: 30_000)) == RULE.min_samples < len(sampled(noisy(30_000, 0.1)))


def test_a_case_that_needs_less_precision_gets_fewer_samples_and_never_more():
    loose = RULE.loosened(0.06)
    assert len(sampled(noisy(2000, 0.2), loose)) < len(sampled(noisy(2000, 0.2))) / 3
    assert len(sampled(lambda: 2e6, loose)) == 3
    assert RULE.loosened(0.001) == RULE.loosened(None) == RULE
