import pytest
from pretend import Cluster, found, sweep

PAIRS = {"ops": "all_reduce", "ranks": 2, "bytes": [1024, 2048, 4096, 8192]}


def names(summary):
    return [finding.place for finding in found(summary, "slow-device")]


@pytest.mark.parametrize("with_history", [True, False])
def test_a_slow_card_is_named_and_its_cases_move_to_the_others(tmp_path, with_history):
    cluster = Cluster(tmp_path, [sweep(sizes=range(1, 41))], grid=(4,))
    if with_history:
        cluster.run()
    summary = cluster.run(lambda case, ranks, _: 125 if ranks == (2,) else 100, published=True)
    [slow] = found(summary, "slow-device")
    assert (slow.place, slow.expected, slow.seen) == ("node:card2", "100 us", "125 us")
    assert summary.ok and summary.cases == {"ok": 40} and not found(summary, "change")
    assert set(cluster.published().values()) == {100}


def test_a_change_that_every_card_shows_blames_none(tmp_path):
    cluster = Cluster(tmp_path, [sweep(sizes=range(1, 41))], grid=(4,))
    cluster.run()
    summary = cluster.run(lambda *_: 125)
    assert not names(summary) and len(found(summary, "change")) == 40


@pytest.mark.parametrize(
    ("size", "is_slow", "culprit"),
    [
        (2, lambda ranks: 1 in ranks, "node:card1"),
        (2, lambda ranks: ranks == (0, 1), "node:card0 node:card1"),
        (4, lambda ranks: 2 in ranks, "node:card2"),
        (4, lambda ranks: {2, 3} <= set(ranks), "node:card2 node:card3"),
    ],
)
def test_a_slow_rank_or_link_is_found_by_swapping_ranks(tmp_path, size, is_slow, culprit):
    cluster = Cluster(tmp_path, collectives=[PAIRS | {"ranks": size}], grid=(8,))
    cluster.run()
    summary = cluster.run(lambda case, ranks, _: 200 if is_slow(ranks) else 100)
    assert names(summary) == [culprit] and summary.cases == {"ok": 4} and not found(summary, "change")
    rows = cluster.ledger(summary)
    assert set(rows.median_us) == {100} and set(map(tuple, rows.ranks)) == {tuple(range(size, 2 * size))}


def test_groups_are_mixed_only_within_their_tier(tmp_path):
    cluster = Cluster(tmp_path, collectives=[PAIRS | {"tiers": 1}], grid=(2, 2))
    cluster.run()
    summary = cluster.run(lambda case, ranks, _: 200 if 1 in ranks else 100)
    assert names(summary) == ["node:card0 node:card1"] and {ranks for _, ranks in cluster.tried} == {(0, 1), (2, 3)}


def test_a_collective_that_is_slower_on_every_group_has_changed(tmp_path):
    cluster = Cluster(tmp_path, collectives=[PAIRS], grid=(4,))
    cluster.run()
    summary = cluster.run(lambda *_: 200)
    assert not names(summary) and len(found(summary, "change")) == 4


@pytest.mark.parametrize("times", [[100, 100, 200, 100], [200, 200, 100, 200]])
def test_without_a_spare_group_the_odd_rank_is_named_and_the_values_held_back(tmp_path, times):
    cluster = Cluster(tmp_path, collectives=[PAIRS | {"ranks": 4}], grid=(4,))
    cluster.run()
    summary = cluster.run(lambda *_: times)
    assert names(summary) == ["node:card2"] and summary.cases == {"ok": 0, "suspect": 4} and summary.ok


def test_collectives_keep_off_a_card_that_operators_showed_to_be_slow(tmp_path):
    cluster = Cluster(tmp_path, [sweep(sizes=range(1, 41))], [PAIRS], grid=(4,))
    cluster.run(lambda case, ranks, _: 200 if 0 in ranks else 100)
    assert {ranks for _, ranks in cluster.tried if len(ranks) > 1} == {(1, 2)}


def test_a_slow_rank_says_nothing_against_its_card_s_operators(tmp_path):
    cluster = Cluster(tmp_path, collectives=[PAIRS], grid=(2,))
    cluster.run()
    cluster.configure([sweep(sizes=[1, 1024], refine="T")], [PAIRS])
    summary = cluster.run(lambda case, ranks, _: [100, 200] if len(ranks) > 1 else 100)
    assert names(summary) == ["node:card1"] and summary.cases["suspect"] == 4
    assert "node:card1" in set(cluster.ledger(summary).query("kernel_type == 'Add'").place[2:])


@pytest.mark.parametrize("times", [[100, 180], [200, 200, 100, 200]])
def test_ranks_that_always_wait_are_no_change_and_no_fault(tmp_path, times):
    cluster = Cluster(tmp_path, collectives=[PAIRS | {"ranks": len(times)}], grid=(len(times),))
    cluster.run(lambda *_: times)
    summary = cluster.run(lambda *_: times)
    assert (summary.findings, set(cluster.ledger().median_us)) == ([], {100})
