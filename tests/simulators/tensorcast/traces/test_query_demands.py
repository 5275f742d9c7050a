"""Synthetic query-demand lines, with the fields and modes that the simulator's source writes."""

import json

import pytest
from made_up import A3_CALIBRATED
from simulated import (
    asked,
    attention,
    dense_model,
    event,
    experts,
    fused_experts,
    int8,
    latent_attention,
    latent_prologue,
    mm,
    quant_linear,
    t,
)

from opledger.core.errors import InputError
from opledger.simulators.tensorcast.traces import read_trace, resized

BF16 = "DT_BF16"


def line(op, kernel, mode, shapes=(), dtypes=None, outputs=(), rank=0, **attributes):
    return {
        "schema_version": 1,
        "projector_version": "cann-backend-projector/v1",
        "op_name": op["name"],
        "kernel_type": kernel,
        "query_mode": mode,
        "input_shapes": shapes,
        "input_dtypes": dtypes or [BF16] * len(shapes),
        "output_shapes": outputs,
        "output_dtypes": [BF16] * len(outputs),
        "attributes": attributes,
        "tensor_parallel_size": 2,
        "expert_parallel_size": 4,
        "candidate_rank": rank,
    }


def demands(directory, *lines, start=""):
    path = directory / "query-demands-17.jsonl"
    path.write_text(start + "".join(f"{json.dumps(each)}\r\n\n" for each in lines), encoding="utf-8")
    return read_trace(path)


def product(op):
    kernels = enumerate(["MatMulV2", "MatMulV3", "MatMulCommon"])
    return [line(op, kernel, "compute", [[4, 8], [8, 24]], outputs=[[4, 24]], rank=rank) for rank, kernel in kernels]


def addition(op):
    return [line(op, "Add", "elementwise", [[1, 4, 192], [4, 192]], outputs=[[4, 192]])]


def reduction(op):
    return [
        line(
            op, "hcom_allReduce_", "communication", [[64]], ["BYTES"], message_bytes=64, num_devices=2, topology_tier=2
        )
    ]


def fused_product(op):
    group = {"message_bytes": 1152, "num_devices": 2, "topology_tier": 2, "group_type": None}
    return [
        line(op, "QuantBatchMatmulV3", "composite_compute", [[3, 256], [256, 192]], ["INT8"] * 2, tc_input_count=2),
        line(op, "hcom_allReduce_", "composite_communication", [[1152]], ["BYTES"], **group),
    ]


def grouped_product(op):
    return [line(op, "GroupedMatmul", "compute", [[3, 64], [0, 64], [5, 64], *[[64, 96]] * 3], outputs=[[8, 48]])]


def prefill_attention(op):
    shapes = [[40, 256], [1, 128, 2, 64], [1, 128, 2, 64], [], [2, 1], [3], [2], [2]]
    requests = {"actual_seq_lengths_values": [20, 40], "actual_seq_lengths_kv_values": [20, 20], "batch_size": 2}
    layout = {"q_shape_3d": [40, 4, 64], "avg_seq_len": 20.0, "sparse_mode": 3, "num_kv_heads": 2, "block_size": 128}
    dtypes = [BF16, BF16, BF16, "DT_UNDEFINED", *["INT64"] * 4]
    return [line(op, "FusedInferAttentionScore", "attention_special", shapes, dtypes, **requests, **layout)]


def latent_decode(op):
    layout = {"q_shape_3d": [3, 2, 512], "avg_seq_len": 201.0, "sparse_mode": 0, "num_kv_heads": 1}
    return [
        line(op, "BatchMatMulV2", "composite_compute", [[2, 3, 128], [2, 128, 512]], composite_query_mode="compute"),
        line(op, "FusedInferAttentionScore", "composite_attention", composite_query_mode="attention", **layout),
        line(op, "TransposeBatchMatMul", "composite_compute", [[2, 3, 512], [2, 512, 128]]),
    ]


def fused_prologue(op):
    sizes = {"num_tokens": 3, "hidden_size": 256, "local_num_heads": 2, "q_lora_rank": 64, "block_size": 128}
    return [
        line(
            op,
            "mla_preprocess_0_mix_aic",
            "composite_mlapo_preprocess",
            composite_query_mode="mlapo_preprocess",
            **sizes,
        )
    ]


@pytest.mark.parametrize(
    ("call", "lines"),
    [
        (mm(4, 8, 24), product),
        (event("aten.add.Tensor", [t(1, 4, 192), t(4, 192)], t(1, 4, 192)), addition),
        (event("all_reduce", [t(4, 8), 0, [0, 1]]), reduction),
        (quant_linear(3, 256, 192, 0, [0, 1]), fused_product),
        (experts()[3], grouped_product),
        (attention(2, 20, 0), prefill_attention),
        (latent_attention(3, 1, 200), latent_decode),
        (latent_prologue("mlapo_quant", int8), fused_prologue),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_recorded_searches_of_a_call_need_the_same_cases_as_the_call(planner, tmp_path, call, lines):
    recorded = planner.demand(demands(tmp_path, *lines(call)), stack=A3_CALIBRATED)
    assert asked(recorded) == set(planner.cases(call, A3_CALIBRATED))


def test_fused_experts_take_their_group_size_from_the_line(planner, tmp_path):
    call, shapes = fused_experts(4), [[3, 256], [2, 256, 128], [2, 64, 256], [3, 2]]
    trace = demands(tmp_path, line(call, "DispatchFFNCombine", "moe_fused", shapes, [BF16, "INT8", "INT8", "INT32"]))
    assert asked(planner.demand(trace, stack=A3_CALIBRATED)) == {planner.cases(call, A3_CALIBRATED)[0]}


def test_a_line_that_lacks_what_a_case_needs_names_the_flag_that_writes_a_trace(planner, tmp_path):
    (lacking,) = reduction(event("all_reduce", []))
    lacking["attributes"]["topology_tier"] = None
    (refused,) = planner.demand(demands(tmp_path, lacking, start="\ufeff")).unsupported
    assert "topology_tier; plan from a trace written with --chrome-trace-file" in refused.reason


def test_query_demands_cannot_be_swept(tmp_path):
    with pytest.raises(InputError, match="do not say which axes are tokens"):
        resized(demands(tmp_path, *product(dense_model(4, 1, 9)[4])), 8, None)
