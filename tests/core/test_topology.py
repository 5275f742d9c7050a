import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opledger.core.collective import BYTE_GRID, KERNEL_TYPES, TABLE_DTYPES, Collective
from opledger.core.topology import consecutive_group, coordinates, group_for, tier_of

A3 = (48, 8, 2)
A3_STACK = "ATLAS_800_A3_752T_128G_DIE/vllm_ascend/vllm0.15.0_torch2.9.0_cann8.5"


def test_ranks_are_laid_out_row_major():
    expected = {0: [0, 0, 0], 1: [0, 0, 1], 15: [0, 7, 1], 16: [1, 0, 0], 767: [47, 7, 1]}
    assert {rank: coordinates(rank, A3) for rank in expected} == expected
    assert [coordinates(5, [8]), coordinates(3, [2, 4]), coordinates(4, [2, 4])] == [[5], [0, 3], [1, 0]]


@pytest.mark.parametrize(
    ("group", "grid", "tier"),
    [
        *[([5], A3, 2), ([0, 1], A3, 2), ([0, 2], A3, 1), (range(4), A3, 1), (range(16), A3, 1), ([0, 16], A3, 0)],
        *[([0, 4], (8, 4), 0), ([0, 1], (8, 4), 1)],
    ],
)
def test_a_groups_tier_is_the_outermost_axis_on_which_its_members_differ(group, grid, tier):
    assert tier_of(group, grid) == tier


def test_a_consecutive_group_starts_at_its_anchors_block():
    assert consecutive_group(2, 2, A3) == consecutive_group(2, 1, (4, 4)) == [0, 1]
    assert consecutive_group(16, 1, A3) == list(range(16))
    assert consecutive_group(16, 1, A3, anchor=16) == consecutive_group(16, 1, A3, anchor=21) == list(range(16, 32))
    assert consecutive_group(4, 0, (4, 4)) == [0, 1, 2, 3]
    with pytest.raises(ValueError, match="do not fit"):
        consecutive_group(64, 2, A3)


def test_few_ranks_reach_an_outer_tier_by_striding():
    assert [group_for(2, tier, A3, range(768)) for tier in range(3)] == [(0, 16), (0, 2), (0, 1)]
    assert group_for(2, 0, A3, range(16)) is None


@given(st.lists(st.integers(2, 4), min_size=1, max_size=3), st.integers(2, 9), st.data())
def test_a_group_is_found_whenever_the_clusters_devices_allow_one(grid, size, data):
    ranks = data.draw(st.sets(st.integers(0, math.prod(grid) - 1)))
    for tier in range(len(grid)):
        block = math.prod(grid[tier:])
        blocks = [[rank for rank in ranks if rank // block == index] for index in range(math.prod(grid[:tier]))]
        possible = any(len(members) >= size and tier_of(members, grid) == tier for members in blocks)
        group = group_for(size, tier, grid, ranks)
        assert (group is not None) == possible
        assert not group or (len(ranks & set(group)), tier_of(group, grid)) == (size, tier)


def test_the_plan_for_the_whole_a3_grid_has_every_tier_and_group_size(opledger):
    plan = opledger("plan", "--suite", "collectives", "--stack", A3_STACK, "--json").json
    groups = {(case["attrs"]["topology_tier"], case["attrs"]["num_devices"]): case["ranks"] for case in plan["cases"]}
    sizes = {0: [2, 4, 8, 16, 32, 64, 128, 256, 384, 512, 768], 1: [2, 4, 8, 16], 2: [2]}
    assert set(groups) == {(tier, size) for tier in sizes for size in sizes[tier]}
    assert all((tier_of(ranks, A3), len(set(ranks))) == key for key, ranks in groups.items())
    assert plan["unsupported"] == []


def test_names_and_sizes_are_those_that_the_simulator_reads():
    assert KERNEL_TYPES == {
        "all_reduce": "hcom_allReduce_",
        "all_gather": "hcom_allGather_",
        "reduce_scatter": "hcom_reduceScatter_",
        "all_to_all": "hcom_alltoallv_",
    }
    assert TABLE_DTYPES == {"bf16": "DT_BF16", "fp16": "DT_FP16", "fp32": "DT_FLOAT", "int8": "DT_INT8"}
    assert [Collective("all_reduce", dtype, 1024, 2, 0).count for dtype in TABLE_DTYPES] == [512, 512, 256, 1024]
    assert list(BYTE_GRID) == [1024 << shift for shift in range(20)]


@pytest.mark.parametrize(
    ("op", "sent", "received", "algorithm", "bus"),
    [
        ("all_reduce", 4000, 4000, 1, 1.5),
        ("all_gather", 4000, 16000, 4, 3),
        ("reduce_scatter", 16000, 4000, 4, 3),
        ("all_to_all", 4000, 4000, 1, 0.75),
    ],
)
def test_message_bytes_and_bandwidths_follow_the_simulator_and_nccl_tests(op, sent, received, algorithm, bus):
    collective = Collective(op, "int8", 4000, 4, 0)
    assert (collective.case.inputs[0].nbytes, collective.case.outputs[0].nbytes) == (sent, received)
    assert collective.bandwidths_gb_s(4.0) == (algorithm, bus)
