"""The curves of a model's cases, and what the audit expects of a case between their rows."""

import pytest
from made_up import case
from simulated import CATALOGUE

from opledger.core.collective import Collective
from opledger.simulators.tensorcast.workloads.curves import place_of, with_pieces
from opledger.simulators.tensorcast.workloads.expected import Expectations


def experts(*tokens):
    inputs = [*(f"bf16[{count},64]" for count in tokens), *["bf16[64,96]"] * len(tokens)]
    return case("GroupedMatmul", "; ".join(inputs), experts=len(tokens))


def cache_write(tokens, blocks):
    caches = f"bf16[{blocks},128,2,64]; " * 2
    return case("ReshapeAndCacheNdKernel", f"bf16[{tokens},1,128]; bf16[{tokens},1,128]; {caches} int64[{tokens}]")


def product(tokens, dtype="bf16"):
    return case("MatMulV2", f"{dtype}[{tokens},64]; {dtype}[96,64]")


def attention(batch, length):
    inputs = f"bf16[{batch},4,64]; bf16[999,128,128]; bf16[999,128,128]"
    return case("FusedInferAttentionScore", inputs, avg_seq_len=length)


@pytest.mark.parametrize(
    ("asked", "size", "at_300"),
    [
        (product(5), 5, product(300)),
        (experts(3, 3, 2, 2), 2.5, experts(300, 300, 300, 300)),
        (cache_write(5, 77), 5, cache_write(300, 3)),
        (case("Index", "bf16[40960,64]; int64[5]"), 5, case("Index", "bf16[4096,64]; int64[300]")),
        (case("TensorMove", "int64[1,14]"), 14, case("TensorMove", "int64[1,300]")),
        (case("BatchMatMulV2", "fp32[1,16,1]; fp32[1,1,14]"), 14, case("BatchMatMulV2", "fp32[1,16,1]; fp32[1,1,300]")),
        (Collective("all_reduce", "bf16", 10, 2, 0).case, 10, Collective("all_reduce", "bf16", 300, 2, 0).case),
    ],
    ids=str,
)
def test_a_case_lies_on_the_curve_of_its_other_sizes(asked, size, at_300):
    place = place_of(asked, CATALOGUE)
    assert (place.size, place.at(300), place.curve) == (size, at_300, place_of(at_300, CATALOGUE).curve)


def test_the_arithmetic_of_an_unfused_rope_grows_along_its_second_axis():
    def turned(tokens):
        return case("Mul", f"bf16[4,{tokens},32]; bf16[1,{tokens},32]")

    assert place_of(turned(5), CATALOGUE, tokens=5).at(300) == turned(300)


def test_a_list_of_experts_can_be_made_longer():
    assert with_pieces(experts(2, 2), 4, CATALOGUE["GroupedMatmul"]) == experts(2, 2, 2, 2)


def bounds(times, asked):
    expected = Expectations(times, CATALOGUE).of(asked)
    return expected and (round(expected.low_us), round(expected.high_us), expected.measured)


def test_a_measured_case_must_get_its_own_time_and_any_other_one_between_its_neighbours():
    times = [(product(tokens), 100 * tokens) for tokens in (1, 4, 8, 64)]
    assert bounds(times, product(4)) == (396, 404, True)
    assert bounds(times, product(6)) == (320, 1000, False)
    assert bounds(times, product(65 * 2)) is None
    assert bounds(times, product(4, "fp32")) is None


def test_an_elementwise_case_may_get_the_time_of_one_with_as_many_elements_that_broadcasts_alike():
    def scaled(x, scale):
        return CATALOGUE["Mul"].complete(case("Mul", f"fp32[{x}]; fp32[{scale}]"))

    # Each of them reads and writes 576 elements.
    hidden, one_tokens_heads, two_tokens_heads = scaled("1,192", 192), scaled("1,4,64", 64), scaled("2,2,64", 64)
    assert bounds([(hidden, 100), (one_tokens_heads, 300), (two_tokens_heads, 900)], hidden) == (99, 303, True)


def test_attention_is_held_against_the_rows_around_both_its_batch_and_its_length():
    times = [(attention(batch, length), batch * length) for batch in (1, 16, 32) for length in (500, 1000)]
    assert bounds(times, attention(20, 700)) == (6400, 40000, False)
    assert bounds(times, attention(20, 2000)) is None
    assert bounds([*times, (attention(2, 4000), 1)], attention(16, 500)) == (7921, 8080, True)


def test_the_size_of_the_cache_does_not_make_a_write_another_row():
    assert bounds([(cache_write(8, 1), 100)], cache_write(8, 50)) == (80, 125, True)
