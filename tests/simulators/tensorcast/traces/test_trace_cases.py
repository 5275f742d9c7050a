"""The rows that answer each call."""

import contextlib
from dataclasses import replace

import pytest
from made_up import A3, A3_CALIBRATED, CPU
from simulated import (
    CATALOGUE,
    Text,
    asked,
    attention,
    dense_model,
    event,
    experts,
    fused_experts,
    host,
    ids,
    int8,
    latent_attention,
    latent_prologue,
    lengths,
    mm,
    quant_linear,
    quantised_layer,
    t,
    unfused_norm,
)

from opledger.collectors.worker.trial import checked_call
from opledger.core.collective import Collective
from opledger.core.tensors import TensorSpec
from opledger.simulators.tensorcast.traces import Unanswerable, cases_of
from opledger.simulators.tensorcast.traces.calls import Values

A3_OLDEST = replace(A3, version="vllm0.13.0_torch2.8.0_cann8.3")
EVERYTHING = [
    *dense_model(3, 1, 200),
    *dense_model(2, 20, 0),
    *dense_model(1, 1, 0),
    *unfused_norm(3),
    *quantised_layer(3),
    *experts(),
    latent_attention(3, 1, 200),
    latent_attention(2, 20, 0),
    latent_prologue("mlapo", t),
    latent_prologue("mlapo_quant", int8),
]


def spelled(cases):
    return [str(case) for case in cases]


def test_a_dense_prefill_becomes_rows_in_the_kernels_own_layouts(planner):
    assert set(spelled(asked(planner.demand(dense_model(2, 20, 0))))) == {
        "GatherV2 bf16[500,192]; int64[40]",
        "Index bf16[4096,64]; int64[40]",
        "RmsNorm bf16[40,192]; bf16[192]",
        "MatMulV2 bf16[40,192]; bf16[512,192]",
        "RmsNorm bf16[40,4,64]; bf16[64]",
        "_triton_rope bf16[1,40,4,64]; bf16[1,40,2,64]; bf16[1,40,1,64]; bf16[1,40,1,64]",
        "ReshapeAndCacheNdKernel bf16[40,1,128]; bf16[40,1,128]; bf16[1,128,2,64]; bf16[1,128,2,64]; int64[40]",
        "FusedInferAttentionScore bf16[40,4,64]; bf16[2,128,128]; bf16[2,128,128]; int8[2048,2048]; int64[2]; "
        "int64[2]; int32[2,1] avg_seq_len=20",
        "MatMulV2 bf16[40,256]; bf16[192,256]",
        "hcom_allReduce_ bf16[7680] num_devices=2 topology_tier=2",
        "AddRmsNormBias bf16[40,192]; bf16[40,192]; bf16[192]",
        "SwiGlu bf16[40,640]",
        "Add bf16[40,192]; bf16[40,192]",
        "Index bf16[40,192]; int64[2]",
        "MatMulV2 bf16[2,192]; bf16[250,192]",
        "hcom_allGather_ bf16[500] num_devices=2 topology_tier=2",
    }


def test_attention_keeps_each_requests_lengths(planner):
    cache = t(9, 128, 2, 64)
    args = [t(6, 256), cache, cache, None, ids(2, 3), host([0, 1, 6]), host([300, 21]), host([1, 5])]
    (case,) = planner.cases(event("attention", args))
    names = ("actual_seq_lengths_values", "actual_seq_lengths_kv_values", "avg_seq_len", "block_table_valid_blocks")
    assert [case.attrs[name] for name in names] == [[1, 6], [300, 21], 160, [3, 1]]


def elided_attention(last):
    cache, ones = t(2000, 128, 2, 64), Text("tensor([1, 1, 1,  ..., 1, 1, 1])")
    totals = Text(f"tensor([9, 9, 9,  ..., 9, 9, {last}])")
    return event("attention", [t(2000, 256), cache, cache, None, ids(2000, 1), ones, totals, ones])


def test_equal_lengths_survive_the_reprs_elision(planner):
    assert planner.cases(elided_attention(9))[0].attrs["actual_seq_lengths_kv_values"] == [9] * 2000


@pytest.mark.parametrize(
    ("call", "collective"),
    [
        (event("all_reduce", [t(4, 8), 0, [0, 2]]), Collective("all_reduce", "bf16", 64, 2, 1)),
        (event("all_gather", [t(4, 8), 0, 0, [0, 16]]), Collective("all_gather", "bf16", 64, 2, 0)),
        (event("reduce_scatter", [t(4, 8), 0, 0, [0, 1, 2, 3]]), Collective("reduce_scatter", "bf16", 16, 4, 1)),
        (event("all_to_all", [int8(4, 8), [4, 0], [1, 3], 0, [0, 1]]), Collective("all_to_all", "int8", 32, 2, 2)),
        (event("all_gather", [ids(4), 0, 0, [0, 1]]), Collective("all_gather", "fp32", 32, 2, 2)),
    ],
    ids=["strided", "across hosts", "bytes of one part", "uneven splits", "same bytes in a dtype of the tables"],
)
def test_a_collective_has_the_bytes_and_tier_that_the_simulator_asks_for(planner, call, collective):
    assert planner.cases(call) == [collective.case]


@pytest.mark.parametrize(("stack", "stored"), [(CPU, "int8[192,256]"), (A3, "int8[256,192]:nz")])
def test_a_product_fused_with_all_reduce_needs_both_and_reduces_bf16(planner, stack, stored):
    assert spelled(planner.cases(quant_linear(3, 256, 192, 0, [0, 1]), stack)) == [
        f"QuantBatchMatmulV3 int8[3,256]; {stored}; fp32[192]",
        "hcom_allReduce_ bf16[576] num_devices=2 topology_tier=2",
    ]


@pytest.mark.parametrize(
    ("call", "stack", "kernels"),
    [
        (latent_attention(3, 1, 200), A3, "BatchMatMulV2 FusedInferAttentionScore TransposeBatchMatMul"),
        (latent_attention(2, 20, 0), A3, "MatMulV2 FusedInferAttentionScore"),
        (latent_prologue("mlapo", t), A3, "MatMulV2 RmsNorm MatMulV2 KvRmsNormRopeCache"),
        (
            latent_prologue("mlapo_quant", int8),
            A3,
            "AscendQuantV2 QuantBatchMatmulV3 RmsNorm AscendQuantV2 QuantBatchMatmulV3 KvRmsNormRopeCache",
        ),
        (latent_prologue("mlapo_quant", int8), A3_CALIBRATED, "mla_preprocess_0_mix_aic"),
        (fused_experts(4), A3, "DispatchFFNCombine"),
        (fused_experts(4), A3_CALIBRATED, "DispatchFFNCombine AddRmsNormBias Cast hcom_alltoallv_"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_latent_attention_and_fused_experts_split_as_the_stacks_mapping_has_it(planner, call, stack, kernels):
    assert [case.kernel_type for case in planner.cases(call, stack)] == kernels.split()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (event("aten.erfinv", [t(4)], t(4)), "overrides.yaml"),
        (event("aten.convolution", [t(1, 3, 8, 8), t(4, 3, 2, 2)]), "the catalogue has no Conv2D"),
        (fused_experts(4), "exists only on Ascend"),
        (event("static_quant_linear_int4", [int8(2, 64), t(32, 64, dtype="uint8")]), "never matches uint8"),
        (event("attention_quant", [int8(1, 64), *[int8(1, 128, 1, 64)] * 2, None, *lengths(1, 1, 9)]), "int8 query"),
        (event("all_reduce", [t(4), 0, list(range(1000))]), "wider than the device"),
        (elided_attention(10), "set_printoptions"),
        (event("aten.mm", [t(4, 8), t(9, 7)]), "no axis of 8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_no_row_can_answer_is_listed_with_its_reason_and_share(planner, call, words):
    (refused,) = planner.demand([call, mm(4, 8, 8, dur=30)]).unsupported
    assert (refused.op, refused.share) == (call["name"], 0.25)
    assert words in refused.reason


def test_duplicates_merge_and_the_largest_share_comes_first_with_each_trace_weighing_the_same(planner):
    free = event("aten.view", [t(4), [4]], t(4), dur=200)
    demand = planner.demand([mm(64, 8, 8, dur=1), mm(128, 8, 8, dur=3)], [mm(64, 8, 8, dur=400)] * 2 + [free])
    assert [(need.case.inputs[0].shape[0], need.calls) for need in demand.needs] == [(64, 3), (128, 1)]
    assert [*(need.share for need in demand.needs), demand.free_share] == pytest.approx([0.525, 0.375, 0.1])


@pytest.mark.parametrize(("rows", "larger"), [(2, [16, 32, 64]), (48, [64]), (64, []), (65, [72, 80, 96, 128])])
def test_the_sizes_that_a_row_would_answer_by_padding_are_planned_after_it(planner, rows, larger):
    first, *others = planner.demand([mm(rows, 8, 24)]).needs
    assert first.calls == 1
    assert [(need.case.outputs[0].shape, need.share) for need in others] == [((size, 24), 0) for size in larger]


@pytest.mark.parametrize(
    ("stack", "added"), [(A3, []), (A3_CALIBRATED, [Collective("reduce_scatter", "bf16", 12288, 2, 2)])]
)
def test_the_collective_that_sequence_parallelism_would_ask_for_is_planned_too(planner, stack, added):
    needs = planner.demand([quant_linear(64, 256, 192, 0, [0, 1])], stack=stack).needs
    assert [need.case for need in needs if not need.calls] == [collective.case for collective in added]


def test_padding_grows_the_tokens_and_leaves_weights_batches_and_attention_alone(planner):
    needs = planner.demand([*unfused_norm(48), attention(48, 1, 9)]).needs
    assert set(spelled(need.case for need in needs if not need.calls)) == {
        "Pow fp32[64,192]",
        "ReduceMean fp32[1,64,192]",
        "Rsqrt fp32[64,1]",
        "Mul fp32[64,192]; fp32[192]",
        "Gelu bf16[64,320]",
    }


def test_every_planned_operator_runs_and_matches_its_reference(planner):
    demands = [planner.demand(EVERYTHING, stack=stack) for stack in (CPU, A3_OLDEST, A3_CALIBRATED)]
    assert [demand.unsupported for demand in demands] == [[]] * 3
    cases = {need.case for demand in demands for need in demand.needs if need.case.kernel_type in CATALOGUE}
    assert len({case.kernel_type for case in cases}) > 30
    for case in cases:
        checked_call(CATALOGUE[case.kernel_type], case, lambda tensor, spec: tensor, npu=False)


ODD = [None, 0, -1, 2.5, "x", (), (None,), (0, 1), Values((0,)), Values((1.5,), elided=True)]
ODD += [TensorSpec(shape, "bf16") for shape in [(), (0,), (3,), (0, 0), (3, 5), (1, 0, 2), (2, 3, 5, 7), (2,) * 6]]
ODD += [TensorSpec((3, 64), "float8_e4m3fn"), (TensorSpec((), "bf16"),), (TensorSpec((3,), "int8"),)]


@pytest.mark.parametrize("stack", [CPU, A3_OLDEST, A3_CALIBRATED], ids=str)
def test_a_call_with_other_arguments_is_answered_or_refused_and_never_crashes(planner, stack):
    answered = 0
    for call in {call.op: call for call in planner.trace([*EVERYTHING, fused_experts(4)]).calls}.values():
        changed = [replace(call, output=odd) for odd in ODD]
        for at in range(len(call.args)):
            changed.append(replace(call, args=call.args[:at]))
            changed += [replace(call, args=(*call.args[:at], odd, *call.args[at + 1 :])) for odd in ODD]
        for each in changed:
            with contextlib.suppress(Unanswerable):
                answered += bool(cases_of(each, *planner.arguments(stack)))
    assert answered
