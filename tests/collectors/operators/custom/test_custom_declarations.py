"""What the two suites accept and expect, which needs neither vendor's package."""

import re
import subprocess
import sys

import pytest
import torch
from kernel_runs import CATALOGUE, case

from opledger.collectors.operators import Maker, Picker
from opledger.collectors.operators.custom.ascend_c import check_ascend_c
from opledger.collectors.operators.custom.pypto_dumps import Dumps
from opledger.collectors.operators.custom.vector_unit import CASTS
from opledger.collectors.operators.reference import mismatch
from opledger.core.errors import InvalidCase

ALL_ONES = 2**64 - 1


def golden(case, x=None):
    """The inputs and the expected outputs."""
    operator = CATALOGUE[case.kernel_type]
    tensors = operator.inputs(case, Maker(1, lambda tensor, _: tensor)) if x is None else [x]
    return tensors[0], operator.reference(case, tensors, Picker(1))


@pytest.mark.parametrize(
    ("kernel", "inputs", "attrs", "words"),
    [
        ("PyascAbs", "fp16[4096]", {"form": "mask", "mask": 512}, "mask 512 is not within 1 to 128"),
        ("PyascAbs", "fp32[4096]", {"form": "mask", "mask": 65}, "mask 65 is not within 1 to 64"),
        ("PyascAbs", "fp16[4096]", {"form": "mask", "mask": 0}, "mask 0 is not within"),
        ("PyascAbs", "fp16[4096]", {"form": "mask", "mask": [1, 1]}, "mask is a number of elements"),
        ("PyascAbs", "fp16[4096]", {"form": "bits", "mask": [0, 0]}, "selects nothing"),
        ("PyascAbs", "fp16[4096]", {"form": "bits", "mask": [1]}, "is two words"),
        ("PyascAbs", "fp16[4096]", {"form": "bits", "mask": [2**64, 0]}, "words of 64 bits"),
        ("PyascCast", "fp32[4096]", {"form": "bits", "mask": [ALL_ONES] * 2}, "bits beyond the 64 elements"),
        ("PyascAbs", "fp16[4096]", {"mask": 8}, "the count form has no mask"),
        ("PyascAbs", "fp16[16384]", {"form": "mask", "tile": 16384}, "128 repeats are not within"),
        ("PyascAbs", "fp16[4096]", {"form": "mask", "tile": 64}, "not whole repeats of 128"),
        ("PyascAbs", "fp16[26]", {"tile": 13}, "a tile is 26 bytes"),
        ("PyascCast", "fp32[64]", {"tile": 8}, "a tile's result is 16 bytes"),
        ("PyascGatherMask", "fp16[64]", {"tile": 32, "pattern": 3}, "a tile's result is 16 bytes"),
        ("PyascAbs", "fp16[5000]", {}, "not whole tiles of 2048"),
        ("PyascAbs", "fp16[24592]", {"tile": 24592}, "take 196736 bytes, and the unified buffer has 196608"),
        ("PyascExp", "int32[4096]", {}, "Exp takes fp16 or fp32, not int32"),
        ("PyascAbs", "bf16[4096]", {}, "not bf16"),
        ("PyascBitwiseNot", "fp16[4096]", {}, "Not takes int16"),
        ("PyascCastDeq", "fp16[4096]", {}, "x must be int16"),
        ("PyascCast", "fp32[4096]", {"to": "int8"}, "not to int8"),
        ("PyascCast", "fp32[4096]", {"to": "int32", "rounding": "odd"}, "not by odd"),
        ("PyascGatherMask", "fp16[4096]", {"pattern": 8}, "pattern must be within 1 to 7"),
        ("PyascGatherMask", "fp16[4096]", {"form": "bits"}, "form must be one of count, repeat"),
        ("PyascAbs", "fp16[4096]", {"cores": 0}, "cores must be within 1 to 48"),
        ("PyascAbs", "fp16[4096]", {"tile": "T"}, "tile must be within 1 to 4096, not 'T'"),
        ("PyascAbs", "fp16[4096]", {"tiles": 2}, "has no attribute tiles"),
        ("PyptoAllHazards", "fp32[2,8]", {}, "must be within 3 to 256"),
        ("PyptoAllHazards", "fp32[5,12]", {}, "a multiple of 8"),
        ("PyptoAllHazards", "fp16[5,8]", {}, "x must be fp32"),
        ("PyptoAllHazards", "fp32[5,8]", {"order": "any"}, "dependent or independent"),
    ],
)
def test_an_illegal_case_is_refused_with_the_cause(kernel, inputs, attrs, words):
    with pytest.raises(InvalidCase, match=re.escape(words)):
        case(kernel, inputs, **attrs)


def test_the_limits_themselves_are_legal_and_a_completed_case_completes_to_itself():
    for whole in (
        case("PyascAbs", "fp16[24576]", tile=24576),
        case("PyascAbs", "fp16[16256]", tile=16256, form="mask", mask=128),
        case("PyascCast", "fp32[4096]", form="bits", mask=[ALL_ONES], to="half"),
    ):
        assert CATALOGUE[whole.kernel_type].complete(whole) == whole


KERNEL = """
  constexpr int32_t two = 2;
  constexpr int32_t room = {room};
  constexpr int32_t count = {count};
  constexpr int32_t skipped = {skipped};
  constexpr uint32_t address = {address};
  constexpr uint64_t mask = {mask};
  constexpr uint64_t high = {high};
  constexpr int8_t repeats = {repeats};
  AscendC::TQue<AscendC::TPosition::VECIN, 2> queue;
  pipe.InitBuffer(queue, two, room);
  AscendC::UnaryRepeatParams strides{{}};
  AscendC::LocalTensor<{dtype}> x = queue.AllocTensor<{dtype}>();
  AscendC::LocalTensor<float> whole = AscendC::LocalTensor<float>(AscendC::TPosition::VECOUT, address, room);
  AscendC::LocalTensor<float> out = whole[skipped];
  AscendC::DataCopy(x, memory, count);
  AscendC::Exp<{dtype}, {sets_mask}>(out, x, mask, repeats, strides);
  uint64_t words[] = {{mask, high}};
  AscendC::Cast<float, {dtype}, {sets_mask}>(out, x, AscendC::RoundMode::CAST_{rounding}, words, repeats, strides);
"""
LEGAL = {"room": 1024, "count": 256, "skipped": 8, "address": 2048, "mask": 64, "high": 0, "repeats": 4}
LEGAL |= {"dtype": "float", "rounding": "RINT", "sets_mask": 1}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"mask": 65}, "mask 65 is not within 1 to 64, the elements of one repeat (line 17 of its Ascend C)"),
        ({"high": 1}, "bits beyond the 64 elements"),
        ({"repeats": -1}, "-1 repeats"),
        ({"count": 13}, "a copy of 13 elements is 52 bytes"),
        ({"count": 264}, "overruns a buffer of 1024 bytes"),
        ({"skipped": 3}, "the offset of an operand of Exp is 12 bytes"),
        ({"address": 8}, "a tensor's address is 8 bytes"),
        ({"address": 192 * 1024}, "the unified buffer has"),
        ({"room": 2**20}, "its buffers take 2097152 bytes"),
        ({"dtype": "int32_t"}, "Exp takes fp16 or fp32, not int32"),
        ({"rounding": "ODD"}, "not by odd"),
    ],
)
def test_illegal_arguments_in_ascend_c_are_found(change, words):
    with pytest.raises(InvalidCase, match=re.escape(words)):
        check_ascend_c(KERNEL.format(**LEGAL | change))


@pytest.mark.parametrize("change", [{}, {"mask": 0, "sets_mask": 0}, {"mask": "computed()"}])
def test_legal_placeholder_and_computed_masks_in_ascend_c_pass(change):
    assert check_ascend_c(KERNEL.format(**LEGAL | change)) is None


@pytest.mark.parametrize(
    ("kernel", "function"),
    {
        "PyascAbs": torch.abs,
        "PyascExp": torch.exp,
        "PyascLn": torch.log,
        "PyascBitwiseNot": torch.bitwise_not,
        "PyascReciprocal": torch.reciprocal,
        "PyascRelu": torch.relu,
        "PyascRsqrt": torch.rsqrt,
        "PyascSqrt": torch.sqrt,
    }.items(),
)
def test_a_reference_agrees_with_torch_and_sees_one_wrong_element(kernel, function):
    x, expected = golden(case(kernel, "int16[4096]" if "Not" in kernel else "fp16[4096]"))
    output = function(x)
    assert mismatch(output, expected) is None
    output[1234] += 1
    assert "1 of 4096 checked elements, from [1234]" in mismatch(output, expected)


def test_elements_outside_a_mask_are_zero():
    _, (expected,) = golden(case("PyascAbs", "fp16[256]", tile=256, form="bits", mask=[0b101, 1]), torch.ones(256))
    assert expected.values.nonzero().flatten().tolist() == [0, 2, 64, 128, 130, 192]


@pytest.mark.parametrize(
    ("rounding", "wanted"),
    {
        "none": [2048, 2052, 2048, -2048, -2052, 2050],
        "rint": [2048, 2052, 2048, -2048, -2052, 2050],
        "floor": [2048, 2050, 2048, -2050, -2052, 2050],
        "ceil": [2050, 2052, 2050, -2048, -2050, 2050],
        "round": [2050, 2052, 2048, -2050, -2052, 2050],
        "trunc": [2048, 2050, 2048, -2048, -2050, 2050],
        "odd": [2050, 2050, 2050, -2050, -2050, 2050],
    }.items(),
)
def test_cast_rounds_to_fp16_as_its_mode_says(rounding, wanted):
    x = torch.tensor([2049, 2051, 2048.5, -2049, -2051, 2050, *[0] * 10])
    _, (expected,) = golden(case("PyascCast", "fp32[16]", tile=16, rounding=rounding), x)
    assert expected.values[:6].tolist() == wanted


@pytest.mark.parametrize(("source", "target"), CASTS)
def test_casts_inputs_fit_the_target_and_tell_its_rounding_modes_apart(source, target):
    results = set()
    for rounding in (modes := set(CASTS[source, target]) - {"none"}) or ["none"]:
        whole = case("PyascCast", f"{source}[2048]", to=target, rounding=rounding)
        x, (expected,) = golden(whole)
        output = Maker(0, lambda tensor, _: tensor).values(whole.outputs[0], expected.values)
        assert x.dtype == Maker(0, lambda tensor, _: tensor).like(whole.inputs[0]).dtype
        assert mismatch(output, [expected]) is None
        results.add(tuple(output.tolist()))
    # Without negative values, floor is trunc.
    assert len(results) == max(len(modes), 1) - (target == "uint8")


def test_cast_deq_fills_the_first_half_of_each_block():
    _, (expected,) = golden(case("PyascCastDeq", "int16[32]", tile=32), 2 * torch.arange(32))
    assert expected.values.tolist() == [[*range(3, 19), *[0] * 16], [*range(19, 35), *[0] * 16]]


def test_gather_mask_keeps_its_pattern_and_counts_each_tile():
    _, (kept, counts) = golden(case("PyascGatherMask", "fp32[64]", tile=32, pattern=5), torch.arange(64))
    assert kept.values.tolist() == list(range(2, 64, 4))
    assert counts.values.tolist() == [[8] * 8] * 2


def test_the_golden_values_of_the_three_hazards_together():
    x, (expected,) = golden(case("PyptoAllHazards", "fp32[5,8]"))
    assert x.flatten().tolist() == list(range(40))
    firsts_and_steps = [(85, 2), (832, 1), (124, 2), (132, 2), (432, 2), (440, 2), (448, 2)]
    assert expected.values.tolist() == [[first + step * at for at in range(8)] for first, step in firsts_and_steps]
    assert (expected.rtol, expected.atol) == (0, 0)


def test_a_reader_that_came_too_late_is_named():
    x, (expected,) = golden(case("PyptoAllHazards", "fp32[5,8]"))
    output = expected.values.float()
    output[5] = x[4] + 800 + x[1]
    assert "8 of 56 checked elements, from [5, 0] to [5, 7], in WAR reader 1:" in mismatch(output, [expected])
    output[0, 0] = torch.nan
    assert mismatch(output, [expected]) == "output 0 holds NaN or infinity, in WAW block"


@pytest.mark.parametrize(
    ("rows", "log", "words"),
    [
        ("Pass_36,loop,i=2,PASS,1", "", "changed 1 elements in loop at i=2"),
        ("Pass_36,loop,i=2,PASS,0", "no such opcode\n", "failed on the compiled program: no such opcode"),
    ],
)
def test_pyptos_own_pass_is_not_taken_at_its_word(tmp_path, rows, log, words):
    (folder := tmp_path / "output_1/verify_1").mkdir(parents=True)
    (folder / "verify_result_brief.csv").write_text(f"passName,verifyType,loopInfo,verifyResult,errorCount\n{rows}\n")
    (folder / "verify_exception.log").write_text(log)
    assert words in Dumps(tmp_path).pass_fault()


def test_planning_both_suites_imports_neither_torch_nor_the_vendors_packages(tmp_path):
    arguments = ["plan", "--suite", "pyasc", "--suite", "pypto", "--stack", "CPU_test/pytorch/torch2.13.0"]
    command = [sys.executable, "-X", "importtime", "-m", "opledger", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=True)
    assert "201 missing" in done.stdout and "unsupported" not in done.stdout
    assert not {line.split("|")[-1].strip() for line in done.stderr.splitlines()} & {"torch", "asc", "pypto"}
