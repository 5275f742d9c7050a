"""DeepSeek-V4's kernels, beyond what the catalogue's tests ask of every declaration."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from deepseek_v4_samples import ATTENTION, GATING, INDEXER, MIXED, SMALL_HEAD, V4_VALID, case, lengths
from operator_samples import CATALOGUE

from opledger.collectors.operators import Maker, Picker
from opledger.collectors.operators.reference import mismatch
from opledger.core.case import Case
from opledger.core.errors import InvalidCase

BY_LENGTHS = ("Compressor", INDEXER, ATTENTION)


def built(sample):
    operator = CATALOGUE[sample.kernel_type]
    whole = operator.complete(sample)
    return operator, whole, operator.inputs(whole, Maker(1, lambda tensor, spec: tensor))


def first(kernel, **attrs):
    return next(each for each in V4_VALID if each.kernel_type == kernel and attrs.items() <= each.attrs.items())


@pytest.mark.parametrize(("new", "length"), [(1, 1), (1, 3), (1, 4), (1, 129), (2, 129), (3, 8), (9, 9)])
def test_requests_at_the_edges_of_groups_match_the_reference_on_every_launch(new, length):
    requests = lengths([new], [length])
    for sample in (
        *(case("Compressor", f"bf16[{new},32]", cmp_ratio=ratio, **SMALL_HEAD, **requests) for ratio in (4, 128)),
        *(case(ATTENTION, f"bf16[{new},2,16]", cmp_ratio=ratio, **requests) for ratio in (1, 4, 128)),
        case(INDEXER, f"int8[{new},2,16]", topk=2, **requests),
    ):
        operator, whole, tensors = built(sample)
        expected, call = operator.reference(whole, tensors, Picker(1)), operator.portable(whole, tensors)
        assert [mismatch(call(), expected) for _ in range(2)] == [None, None], sample


@pytest.mark.parametrize(
    ("sample", "slot", "fault"),
    [
        pytest.param(first("Compressor"), 3, torch.zeros_like, id="the earlier tokens' state is lost"),
        pytest.param(first("Compressor"), 4, lambda bias: bias.roll(1, 0), id="the positions are off by one"),
        pytest.param(first("Compressor"), 6, torch.neg, id="keys are rotated backwards"),
        pytest.param(first(INDEXER), 4, torch.ones_like, id="the keys' scales are ignored"),
        pytest.param(first(ATTENTION), 12, lambda sinks: sinks - 99, id="there is no sink"),
        pytest.param(first(ATTENTION), 4, lambda chosen: chosen.clamp(max=0), id="the chosen keys are ignored"),
        pytest.param(first(ATTENTION, cmp_ratio=128), 2, torch.zeros_like, id="the compressed keys are lost"),
        pytest.param(first("HcPost"), 3, lambda matrix: matrix.mT, id="the matrix is transposed"),
        pytest.param(first(GATING), 1, torch.zeros_like, id="the bias is ignored"),
    ],
)
def test_a_kernel_that_misreads_one_input_is_caught(sample, slot, fault):
    operator, whole, tensors = built(sample)
    expected = operator.reference(whole, tensors, Picker(1))
    tensors[slot] = fault(tensors[slot])
    assert "differs" in mismatch(operator.portable(whole, tensors)(), expected)


@pytest.mark.parametrize(
    ("sample", "wrong"), [(first(ATTENTION), {"window": 15}), (first("HcPreSinkhorn"), {"sinkhorn_iters": 1})], ids=str
)
def test_a_kernel_that_does_less_work_is_caught(sample, wrong):
    operator, whole, tensors = built(sample)
    less = Case.of(whole.kernel_type, whole.inputs, whole.outputs, whole.attrs | wrong)
    assert "differs" in mismatch(operator.portable(less, tensors)(), operator.reference(whole, tensors, Picker(1)))


@pytest.mark.parametrize(
    ("sample", "flops", "moved"),
    [
        # A decode at 4,096 positions sees 128 recent keys, and 1,024 or 32 compressed ones.
        (case(ATTENTION, "bf16[1,8,512]", cmp_ratio=1), 4 * 8 * 512 * 128, (2 * 8 + 128) * 1024),
        (case(ATTENTION, "bf16[1,8,512]", cmp_ratio=4), 4 * 8 * 512 * 640, (2 * 8 + 640) * 1024),
        (case(ATTENTION, "bf16[1,8,512]", cmp_ratio=128), 4 * 8 * 512 * 160, (2 * 8 + 160) * 1024),
        (case(INDEXER, "int8[1,64,128]"), 2 * 64 * 128 * 1024, 512 * 4 + 1024 * 128),
        (case(INDEXER, "int8[1,64,128]", topk=1024), 0, 1024 * 4),
        (case("Compressor", "bf16[1,4096]", cmp_ratio=4), 2 * 4096 * 2048, (1 + 2048) * 4096 * 2),
    ],
    ids=str,
)
def test_only_the_keys_that_a_token_needs_count_against_the_peaks(sample, flops, moved):
    operator = CATALOGUE[sample.kernel_type]
    whole = operator.complete(Case.of(sample.kernel_type, sample.inputs, (), sample.attrs | {"avg_seq_len": 4096}))
    assert (operator.flops(whole), operator.bytes_moved(whole), operator.ascend_limit(whole)) == (flops, moved, "")


@pytest.mark.parametrize("sample", [each for each in V4_VALID if each.kernel_type not in BY_LENGTHS], ids=str)
def test_another_token_count_grows_the_work_and_can_be_undone(sample):
    operator = CATALOGUE[sample.kernel_type]
    whole = operator.complete(sample)
    (slot, axis), *_ = operator.token_axes(whole).items()
    larger = operator.with_tokens(whole, 16)
    assert operator.bytes_moved(larger) > operator.bytes_moved(whole)
    assert operator.with_tokens(larger, whole.inputs[slot].shape[axis]) == whole


def test_slots_that_contradict_the_attributes_are_refused():
    operator, whole, _ = built(first("Compressor"))
    with pytest.raises(InvalidCase, match=r"need bf16\[64,64\] in slot 1"):
        operator.complete(replace(whole, inputs=(whole.inputs[0], *whole.inputs[:-1])))


@pytest.fixture
def launched(monkeypatch):
    """Runs a sample's call for Ascend against a vllm-ascend that only keeps each operator's arguments."""
    calls = {}

    class Operators:
        def __getattr__(self, name):
            def record(*args, **kwargs):
                calls[name] = args, kwargs
                return torch.full((64, 1), torch.nan)

            return record

    monkeypatch.setitem(sys.modules, "vllm_ascend.utils", SimpleNamespace(enable_custom_op=lambda: True))
    monkeypatch.setitem(vars(torch.ops), "_C_ascend", Operators())

    def launch(sample):
        operator, whole, tensors = built(sample)
        call = operator.npu(whole, tensors)
        prepared = dict(calls)
        calls.clear()
        output = call()
        name = operator.ascend.api.rpartition(".")[2]
        assert list(calls) == [name]
        args, kwargs = calls.pop(name)
        return SimpleNamespace(args=args, kwargs=kwargs, output=output, plan=prepared.get(f"{name}_metadata"))

    return launch


def test_each_call_for_ascend_times_the_one_kernel_that_it_names(launched):
    samples = [each for each in V4_VALID if "_C_ascend" in CATALOGUE[each.kernel_type].ascend.api]
    assert all(launched(sample).output is not None for sample in samples)
    assert len({sample.kernel_type for sample in samples}) == 10


def test_the_compressor_gets_where_requests_start_and_returns_only_the_keys_that_it_wrote(launched):
    call = launched(first("Compressor"))
    assert call.kwargs["cu_seqlens"].tolist() == [0, 37, 43, 44]
    assert call.kwargs["start_pos"].tolist() == [0, 125, 255]
    assert (call.kwargs["coff"], len(call.output[0])) == (2, 9 + 1 + 1)
    # The kernel skips a write to block 0.
    assert call.kwargs["state_block_table"][1].nonzero().flatten().tolist() == [15, 16]


@pytest.mark.parametrize(("ratio", "compressed", "topk"), [(1, False, 0), (4, True, 8), (128, True, 0)])
def test_attention_and_its_metadata_agree_on_which_keys_there_are(launched, ratio, compressed, topk):
    sample = first(ATTENTION, cmp_ratio=ratio)
    call = launched(sample)
    _, plan = call.plan
    assert (plan["cmp_ratio"], plan["has_cmp_kv"], plan["cmp_topk"]) == (ratio, compressed, topk)
    given = [call.kwargs[name] is not None for name in ("cmp_kv", "cmp_block_table", "cmp_sparse_indices")]
    assert given == [compressed, compressed, bool(topk)]
    assert call.kwargs["ori_win_left"] == plan["ori_win_left"] == sample.attrs.get("window", 128) - 1


def test_the_indexer_gets_lengths_from_before_compression(launched):
    call = launched(first(INDEXER))
    assert call.kwargs["actual_seq_lengths_key"].tolist() == MIXED["actual_seq_lengths_kv_values"]
    assert (call.plan[1]["max_seqlen_q"], call.plan[1]["max_seqlen_k"], call.kwargs["cmp_ratio"]) == (37, 256, 4)


def test_the_simulators_tensors_reach_the_kernels_in_their_own_layouts(launched):
    rope = launched(first("InplacePartialRotaryMul"))
    assert (rope.args[0].shape, rope.kwargs["partial_slice"]) == ((5, 1, 2, 96), [32, 96])
    assert [tensor.shape[:2] for tensor in launched(first("HcPost")).args] == [(1, 5)] * 4
    split = launched(first("HcPreSinkhorn")).args
    assert ([each.shape for each in split[:5]], split[5:7]) == ([(5, 24), (5, 1), (3,), (24,), (5, 4, 32)], (4, 20))
    assert launched(first(GATING)).kwargs["bias"].dtype == torch.float32
