import re

import pytest
import torch
from operator_samples import CATALOGUE, INVALID, VALID

from opledger.collectors.operators import Expected, Maker, Picker, torch_dtype
from opledger.collectors.operators.reference import mismatch
from opledger.collectors.worker.trial import checked_call
from opledger.core.case import Case
from opledger.core.errors import InvalidCase

PORTABLE = [case for case in VALID if not CATALOGUE[case.kernel_type].ascend_only]


def on_host(tensor, spec):
    return tensor


def test_every_operator_has_a_sample():
    assert {case.kernel_type for case in VALID} == set(CATALOGUE)


@pytest.mark.parametrize("case", VALID, ids=str)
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
def test_the_reference_rejects_a_damaged_output(case, damage):
    operator = CATALOGUE[case.kernel_type]
    case = operator.complete(case)
    tensors = operator.inputs(case, Maker(1, on_host))
    expected = operator.reference(case, tensors, Picker(1))
    outputs = operator.portable(case, tensors)()
    first, *rest = outputs if isinstance(outputs, tuple) else [outputs]
    assert "output 0 differs" in mismatch([damage(first), *rest], expected)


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


def test_a_nan_outside_the_sampled_elements_is_still_wrong():
    output = torch.tensor([1.0, torch.nan])
    assert "NaN" in mismatch(output, [Expected(torch.ones(1), lambda tensor: tensor[:1])])
