import math

import numpy as np
import pytest
from pretend import Cluster, size, sweep

from opledger.tasks.planning.curve_model import estimate_curves
from opledger.tasks.planning.refiner import Refiner
from opledger.tasks.planning.sweeps import Family, candidate_positions

POSITIONS = np.array(candidate_positions([1, 1024], 1), float)
POWERS = np.isin(POSITIONS, 2 ** np.arange(11))


def refined(surface, barred=None, effort=1.0):
    """Which points the refiner pays for. It is shown no others."""
    barred = np.zeros(surface.shape, bool) if barred is None else barred
    refiner = Refiner(POSITIONS, 1 + np.arange(len(surface))[:, None] / 10, effort)
    times = np.full(surface.shape, np.nan)
    while (wanted := refiner.wanted(times, barred)).any():
        assert np.isnan(times[wanted]).all()
        times[wanted] = surface[wanted]
    return ~np.isnan(times)


def error(surface, chosen):
    lines = [np.interp(POSITIONS, POSITIONS[row], times[row]) for times, row in zip(surface, chosen, strict=True)]
    return np.abs(lines / surface - 1).mean()


def tiled(curves):
    return np.outer(1 + np.arange(curves) / 10, 10 + 20 * np.ceil(POSITIONS / 128))


def test_a_straight_line_is_left_alone():
    assert refined(5 + POSITIONS[None] / 2).sum() <= 5


def test_both_sides_of_a_lone_step_are_found():
    assert {160, 161} <= set(POSITIONS[refined(np.where(POSITIONS > 160, 50.0, 10.0)[None])[0]])


def test_tiles_are_fitted_far_better_than_by_powers_of_two_at_no_more_cost():
    surface = tiled(30)
    chosen, grid, costs = refined(surface), np.tile(POWERS, (30, 1)), 10_000 + 10 * surface
    assert costs[chosen].sum() <= costs[grid].sum() and error(surface, chosen) < 0.5 * error(surface, grid)


def test_more_effort_buys_more_accuracy():
    surface = tiled(2)
    assert error(surface, refined(surface, effort=2)) < error(surface, refined(surface))


def test_a_sweep_pays_for_its_rounds_out_of_the_grids_cost():
    surface = tiled(8) * np.random.default_rng(0).lognormal(0, 0.03, (8, len(POSITIONS)))
    refiner = Refiner(POSITIONS, 1 + np.arange(8)[:, None] / 10)
    costs, times, rounds = 10_000 + 10 * surface, np.full(surface.shape, np.nan), 0
    while (wanted := refiner.wanted(times, np.zeros(surface.shape, bool))).any():
        times[wanted], rounds = surface[wanted], rounds + 1
    assert rounds > 1 and costs[~np.isnan(times)].sum() + 50_000 * (rounds - 1) <= costs[:, POWERS].sum()


def test_powers_of_two_that_are_faster_than_their_neighbours_do_not_raise_the_budget():
    surface = np.outer(np.arange(5, 11), 10 + 20 * POSITIONS) * np.where(POWERS, 0.9, 1)
    costs = 10_000 + 10 * surface
    assert costs[refined(surface)].sum() <= costs[:, POWERS].sum()


def test_a_curve_takes_its_steps_from_the_neighbours_that_share_the_variable_which_moves_them():
    sizes = np.array([(n, k) for n in range(10, 16) for k in range(10, 16)], float)
    shapes = np.random.default_rng(0).lognormal(0, 0.1, (16, len(POSITIONS)))
    surface = shapes[sizes[:, 0].astype(int)] * sizes[:, 1:]
    times = surface.copy()
    times[14, 1:-1] = np.nan
    estimated = estimate_curves(POSITIONS, sizes, times, None).times_us
    assert np.corrcoef(estimated[14], surface[14])[0, 1] > 0.9


def test_an_earlier_stack_shows_where_a_bump_lies():
    ids = [f"{each:g}" for each in POSITIONS]
    family = Family(POSITIONS.astype(int).tolist(), [[1]], [ids], 1)
    noise = np.random.default_rng(0).lognormal(0, 0.01, len(ids))
    true = dict(zip(ids, noise * np.where((POSITIONS > 128) & (POSITIONS <= 192), 30, 10), strict=True))

    def error_given(earlier_us):
        times = {}
        while wanted := family.wanted(times, ids, earlier_us):
            times |= {case_id: true[case_id] for case_id in wanted}
        return error(np.array([list(true.values())]), np.isin([ids], list(times)))

    assert error_given({case_id: 3 * time for case_id, time in true.items()}) < 0.5 * error_given(None)


def test_sizes_that_are_nearly_equal_do_not_make_a_step_look_straight():
    positions = np.array([1, 2, 500, 1000, 100_000, 100_001, 100_002, 200_000], float)
    times = np.array([[10, 10, 10, np.nan, 14, 14, 14, 14]])
    assert Refiner(positions, np.ones((1, 1))).wanted(times, np.zeros(times.shape, bool))[0, 3]


def test_a_curve_ends_at_the_last_size_that_can_be_measured():
    chosen = refined(tiled(2), barred=np.array([POSITIONS > 512, POSITIONS > 0]))
    assert POSITIONS[chosen[0]].max() == 512 and not chosen[1].any()


def stepped(case, *_):
    return 50 if size(case) > 160 else 10


@pytest.fixture
def cluster(tmp_path):
    return Cluster(tmp_path, [sweep(sizes=[1, 1024], refine="T")], canary=0)


def test_a_run_refines_a_sweep_and_later_runs_keep_its_sizes_up(cluster):
    summary = cluster.run(stepped, published=True)
    sizes = cluster.sizes
    assert {1, 160, 161, 1024} <= set(sizes) and sorted(cluster.published()) == sizes
    assert summary.needs == {"missing": 2, "refined": len(sizes) - 2}
    assert cluster.run(stepped, incremental=True).already_measured == len(sizes) and not cluster.tried
    assert cluster.run(stepped).needs == {"fresh": len(sizes)}


def test_refining_goes_on_after_an_interruption_and_repeats_nothing(cluster):
    def interrupted(case, *_):
        if len(cluster.tried) == 5:
            raise KeyboardInterrupt
        return stepped(case)

    with pytest.raises(KeyboardInterrupt):
        cluster.run(interrupted)
    before = set(cluster.sizes)
    summary = cluster.run(stepped, resume=True)
    assert not before & set(cluster.sizes) and {160, 161} <= before | set(cluster.sizes)
    assert summary.cases == {"ok": 5 + len(cluster.sizes)} and cluster.ledger().run_id.nunique() == 1


def test_a_size_that_fails_is_not_asked_for_again(cluster):
    summary = cluster.run(lambda case, *_: "out_of_memory" if size(case) == 1024 else stepped(case))
    assert summary.cases["out_of_memory"] == 1 and len(cluster.tried) == len(cluster.sizes) > 5


def test_a_protocol_switch_is_found_in_a_byte_sweep(tmp_path):
    cluster = Cluster(tmp_path, collectives=[{"ops": "all_reduce", "ranks": 2, "refine": "bytes"}], grid=(2,))
    cluster.run(lambda case, *_: (20 if size(case) <= 65536 else 200) + size(case) / 10_000)
    assert {1024, 65536, 66048, 2**29} <= set(cluster.sizes) and len(cluster.sizes) <= 30


def test_candidates_keep_to_the_multiple(cluster):
    cluster.configure([sweep(sizes=[16, 1024], refine={"along": "T", "multiple_of": 16})])
    cluster.run(lambda case, *_: 10 + math.sqrt(size(case)))
    assert len(cluster.sizes) > 3 and all(each % 16 == 0 for each in cluster.sizes)


@pytest.mark.parametrize(
    ("operators", "collectives", "message"),
    [
        ([sweep(refine="M")], [], "operators[0].refine: `sweep` has no M"),
        ([sweep(sizes=[8], refine="T")], [], "T must list two or more sizes"),
        ([sweep(sizes=[1, 8, "many"], refine="T")], [], "T must list two or more sizes"),
        ([sweep(sizes=range(1, 500), refine="T")], [], "the limit for refining is 100"),
        ([], [{"refine": "ranks"}], "collectives[0].refine: collectives are refined along `bytes`"),
    ],
)
def test_a_sweep_that_cannot_be_refined_is_refused(cluster, opledger, operators, collectives, message):
    cluster.configure(operators, collectives)
    result = opledger("plan", "--suite", "suite.yaml", "--stack", "CPU_test/pytorch/torch2.13.0")
    assert result.status == 2 and message in result.err
