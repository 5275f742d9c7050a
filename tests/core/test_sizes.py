"""The sizes that users type, and the ladder on which ranges are measured."""

import pytest

from opledger.core.workload import Sizes, ladder_over
from opledger.simulators.tensorcast.matching.padding import padded_sizes


@pytest.mark.parametrize(
    ("text", "spans"),
    [
        ("4", [(4, 4)]),
        ("2, 1,2,", [(1, 1), (2, 2)]),
        (" 512 - 4096 ", [(512, 4096)]),
        ("512\u201332K", [(512, 32768)]),
        ("1;8..16", [(1, 1), (8, 16)]),
    ],
)
def test_a_number_a_list_and_a_range_are_read_as_people_type_them(text, spans):
    assert list(Sizes.parse(text, 1, 2**20).spans) == spans


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is not a number"),
        ("1 2", "is not a number"),
        ("1.5", "is not a number"),
        ("4,096", "is not a number"),
        ("32-1", "write 1-32"),
        ("0-8", "outside 1 to 64"),
        ("65", "outside 1 to 64"),
    ],
)
def test_anything_else_is_refused_with_its_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        Sizes.parse(text, 1, 64)


def test_a_range_is_measured_on_the_ladder_around_it_and_a_single_number_as_it_is():
    assert Sizes.parse("5-20,100", 1, 999).to_measure == [4, 6, 8, 12, 16, 24, 100]


def test_a_range_of_parallelism_means_its_powers_of_two():
    assert Sizes.parse("1-16,6", 1, 999).degrees == [1, 2, 4, 6, 8, 16]


def test_the_ladder_holds_every_size_that_one_of_its_own_pads_to():
    ladder = ladder_over(1, 2**20)
    assert {padded for size in ladder for padded in padded_sizes(size)} <= set(ladder)
