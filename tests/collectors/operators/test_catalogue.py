import contextlib
import pkgutil
import re
import subprocess
import sys
from collections import Counter
from importlib import import_module
from pathlib import Path

import pytest
import torch
from operator_samples import CATALOGUE, FIA, FUSED_EXPERTS, INVALID, REPLAYED_UPSTREAM, UNARY, VALID

from opledger.collectors.operators import Expected, Maker, Picker, builtin, torch_dtype
from opledger.collectors.operators.builtin.quantise import to_int8_by_token
from opledger.collectors.operators.engine import OVERHEADS
from opledger.collectors.operators.inputs import Weights
from opledger.collectors.operators.reference import mismatch
from opledger.collectors.worker.trial import checked_call
from opledger.core.case import Case
from opledger.core.errors import InvalidCase
from opledger.core.tensors import TensorSpec

KERNELS = [case for case in VALID if case.kernel_type not in OVERHEADS]
PORTABLE = [case for case in KERNELS if not CATALOGUE[case.kernel_type].ascend_only]


def on_host(tensor, spec):
    return tensor


def test_no_two_built_in_declarations_have_one_kernel_type():
    modules = (import_module(each.name) for each in pkgutil.walk_packages(builtin.__path__, f"{builtin.__name__}."))
    classes = {each for module in modules for each in vars(module).values() if isinstance(each, type)}
    names = Counter(vars(each)["kernel_type"] for each in classes if "kernel_type" in vars(each))

    assert names["MatMulV2"] and [name for name, count in names.items() if count > 1] == []


def test_every_operator_has_a_valid_sample_and_an_invalid_one():
    assert {case.kernel_type for case in VALID} == {case.kernel_type for case, _ in INVALID} == set(CATALOGUE)


def test_the_36_kernels_that_upstream_replays_are_declared_and_all_but_one_run_anywhere():
    kernels = set(REPLAYED_UPSTREAM.split())
    assert len(kernels) == 36
    assert [kernel for kernel in kernels if CATALOGUE[kernel].ascend_only] == [FUSED_EXPERTS]


def test_the_manual_lists_every_kernel_but_for_unary_functions_that_describe_themselves():
    manual = (Path(__file__).parents[3] / "docs/operators.md").read_text(encoding="utf-8")
    described = {kernel for kernel, operator in UNARY.items() if type(operator).__doc__}
    assert {kernel for kernel in CATALOGUE if f"`{kernel}`" not in manual} <= described


@pytest.mark.parametrize("case", KERNELS, ids=str)
def test_a_complete_case_survives_the_ledgers_text_and_a_second_completion(case):
    operator = CATALOGUE[case.kernel_type]
    whole = operator.complete(case)
    assert operator.complete(Case.from_json(whole.to_json())) == whole
    assert 0 < operator.bytes_moved(whole) <= operator.footprint(whole)


@pytest.mark.parametrize("case", PORTABLE, ids=str)
def test_the_portable_call_matches_its_reference_and_its_declared_output(case):
    operator = CATALOGUE[case.kernel_type]
    case = operator.complete(case)
    outputs = checked_call(operator, case, on_host, npu=False)()
    first = outputs[0] if isinstance(outputs, tuple) else outputs
    assert (first.numel(), first.dtype) == (case.outputs[0].numel, torch_dtype(case.outputs[0].dtype))


@pytest.mark.parametrize("case", PORTABLE, ids=str)
@pytest.mark.parametrize(
    "damage", [torch.zeros_like, lambda x: x.flatten().roll(1).view(x.shape)], ids=["zero", "shift"]
)
def test_the_reference_rejects_damage_to_any_output_that_it_covers(case, damage):
    operator = CATALOGUE[case.kernel_type]
    case = operator.complete(case)
    tensors = operator.inputs(case, Maker(1, on_host))
    expected = operator.reference(case, tensors, Picker(1))
    outputs = operator.portable(case, tensors)()
    outputs = outputs if isinstance(outputs, tuple) else [outputs]
    assert expected[0] is not None
    for at in (at for at, item in enumerate(expected) if item is not None):
        assert f"output {at} differs" in mismatch([*outputs[:at], damage(outputs[at]), *outputs[at + 1 :]], expected)


@pytest.mark.parametrize(("case", "words"), INVALID, ids=str)
def test_an_invalid_case_is_refused_with_the_cause(case, words):
    with pytest.raises(InvalidCase, match=re.escape(words)):
        CATALOGUE[case.kernel_type].complete(case)


def test_inputs_are_seeded_and_indices_span_the_whole_table():
    operator = CATALOGUE["GatherV2"]
    case = operator.complete(next(case for case in VALID if case.kernel_type == "GatherV2"))
    first, second = (operator.inputs(case, Maker(7, on_host)) for _ in range(2))
    assert all(map(torch.equal, first, second))
    assert first[1].max() > 900


@pytest.mark.parametrize("kernel", sorted(CATALOGUE))
def test_any_other_operators_case_is_completed_or_refused_but_never_crashes(kernel):
    completed = 0
    for sample in VALID:
        for inputs in (sample.inputs, sample.inputs[:-1], sample.inputs[::-1]):
            for attrs in (sample.attrs, {}):
                with contextlib.suppress(InvalidCase):
                    CATALOGUE[kernel].complete(Case.of(kernel, inputs, sample.outputs, attrs))
                    completed += 1
    assert completed


def test_declarations_load_without_torch():
    script = "import sys; from opledger.collectors.operators.catalogue import *; load_catalogue(); print(*sys.modules)"
    assert "torch" not in subprocess.check_output([sys.executable, "-c", script], text=True).split()


def test_a_profiled_attention_row_keeps_its_requests_and_drops_its_provenance():
    operator = CATALOGUE[FIA]
    whole = operator.complete(next(case for case in VALID if case.attrs.get("kv_cache_mode") == "contiguous"))
    profiled = {"actual_seq_lengths_kv_values": [12, 24], "source_profile": "run 7", "attn_state": "PrefillNoCache"}
    assert operator.complete(Case.of(FIA, whole.inputs, whole.outputs, profiled)) == whole


@pytest.mark.parametrize("kernel", ["AddRmsNormBias", "_triton_rope", "SparseFlashAttention"])
def test_without_vllm_ascend_its_kernels_are_skipped_and_nothing_stands_in(kernel, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm_ascend", None)
    operator = CATALOGUE[kernel]
    case = operator.complete(next(case for case in VALID if case.kernel_type == kernel))
    with pytest.raises(NotImplementedError, match="comes with vllm-ascend"):
        checked_call(operator, case, on_host, npu=True)


def test_the_fused_expert_layer_spreads_tokens_evenly_and_its_reference_allows_int8_rounding(monkeypatch):
    operator = CATALOGUE[FUSED_EXPERTS]
    case = operator.complete(next(case for case in VALID if case.kernel_type == FUSED_EXPERTS))
    assert operator.ranks(case) == 2
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 1)
    x, first, second, experts, *bits, probabilities = tensors = operator.inputs(case, Maker(3, on_host))
    assert experts.flatten().bincount().tolist() == [5] * 4

    def product(rows, weights, bits, local):
        quantised, scale = to_int8_by_token(rows)
        scales = bits.int().view(torch.float32).view(2, -1)[local]
        return torch.einsum("tk,tkn->tn", quantised.float(), weights[local].float()) * scale[:, None] * scales

    def layer(choices):
        output = 0
        for local, probability in zip(choices.T % 2, probabilities.T, strict=True):
            gate, up = product(x, first, bits[0], local).chunk(2, -1)
            output += probability[:, None] * product(gate * gate.sigmoid() * up, second, bits[1], local)
        return output.bfloat16()

    expected = operator.reference(case, tensors, Picker(3))
    assert mismatch(layer(experts), expected) is None
    assert "differs" in mismatch(layer(torch.zeros_like(experts)), expected)


def test_a_nan_outside_the_sampled_elements_is_still_wrong():
    output = torch.tensor([1.0, torch.nan])
    assert "NaN" in mismatch(output, [Expected(torch.ones(1), lambda tensor: tensor[:1])])


@pytest.mark.parametrize(("kernel", "at_minus_three"), [("GeluV2", -0.0040497), ("Gelu", -0.0036374)])
def test_the_exact_gelu_and_its_tanh_form_are_different_kernels(kernel, at_minus_three):
    operator, x = CATALOGUE[kernel], torch.tensor(-3.0, dtype=torch.float64)
    assert [operator.function()(x).item(), operator.formula(x).item()] == pytest.approx([at_minus_three] * 2, abs=1e-7)


def test_a_large_input_is_filled_to_its_end_and_no_row_repeats_the_one_before():
    made = Maker(1, on_host).uniform(TensorSpec((2100, 1024), "fp32"), 1, 2)
    assert made.shape == (2100, 1024) and made.min() >= 1 and made.max() <= 2
    assert (made[1:] != made[:-1]).any(1).all()


def test_a_weight_is_kept_for_the_next_case_only_and_is_the_same_if_built_anew():
    weights, (one, other) = Weights(), (TensorSpec((4, size), "fp32") for size in (2, 3))

    def of_case(seed, *specs):
        weights.begin("MatMulV2")
        return list(map(Maker(seed, on_host, weights).weight, specs))

    first, twin = of_case(1, one, one)
    assert not first.equal(twin)
    assert [new is old for new, old in zip(of_case(2, one, one), (first, twin), strict=True)] == [True, True]
    of_case(3, other)
    [anew] = of_case(4, one)
    assert anew is not first and anew.equal(first)
