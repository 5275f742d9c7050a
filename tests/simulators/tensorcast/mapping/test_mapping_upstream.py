"""The rules against the three mappings of msmodeling 84fec85, with the reason for each difference."""

from dataclasses import replace

import pytest
import yaml
from made_up import A3

from opledger.simulators.tensorcast.mapping.generate import mapping_for

V13, V15, V18 = "vllm0.13.0_torch2.8.0_cann8.3", "vllm0.15.0_torch2.9.0_cann8.5", "vllm0.18.0_torch2.9.0_cann8.5"


def simulator_ops(*names):
    return [f"tensor_cast.{name}.default" for name in names]


def one_kernel(kernel):
    return {"kernel_type": kernel, "composite": None, "sub_kernels": None}


# The simulator counts one compute kernel of a composite, so theirs never added the quantisation.
FUSED_NORMS = dict.fromkeys(
    simulator_ops(*(f"rms_norm_dynamic_quant_{kind}" for kind in ("symmetric", "asymmetric", "mxfp4"))),
    one_kernel("RmsNormDynamicQuant"),
)
# With that key, the newer reader would miss our rows for a scale per tensor or float16.
ANY_SCALE = {
    op: {"compute_subcategory": None}
    for op in simulator_ops("dynamic_quantize_symmetric", "dynamic_quantize_asymmetric")
}
LINEARS = ("static_quant_linear", "static_quant_linear_int4", "fp8_linear", "mxfp4_linear")
# Their 0.13 rows list other further inputs than the query, and so never matched. The contract asks it of the linears.
TWO_INPUTS = [
    *simulator_ops("concat_and_cache_mla", *(f"{linear}_all_reduce" for linear in LINEARS)),
    *("aten.embedding.default", "aten.gather.default", "aten.scatter.value"),
]
# An all-to-all is measured into the table hcom_alltoallv_, where theirs names hcom_alltoall_.
EXCHANGE = {
    "kernel_type": "hcom_alltoallv_",
    "group_type": "expert_parallel",
    "interpolation_method": "alpha_beta",
    "message_bytes_mode": "routed_input",
}
DIFFERENCES = {
    V13: FUSED_NORMS
    | ANY_SCALE
    | dict.fromkeys(
        simulator_ops("add_rms_norm_dynamic_quant_mxfp4", "add_rms_norm_dynamic_quant2_mxfp4"),
        one_kernel("AddRmsNormDynamicQuant"),
    )
    | {op: {"tc_input_count": 2} for op in TWO_INPUTS}
    | {op: {"tc_input_count": 1} for op in ("aten.index.Tensor", "tensor_cast.quantize.default")}
    # As in 0.15, these then match by their output, whatever is broadcast.
    | {op: {"query_mode": "elementwise"} for op in ("aten.mul.Tensor", "aten.div.Tensor")},
    V15: FUSED_NORMS | ANY_SCALE,
    V18: FUSED_NORMS
    | ANY_SCALE
    | {
        # The contract asks for these beside the decomposer, which does not read them.
        "tensor_cast.mlapo.default": {"sub_kernels": ["MatMulV2", "KvRmsNormRopeCache"]},
        "tensor_cast.dispatch_ffn_combine_quant.default": {"embedded_communication": EXCHANGE},
    },
}


def both(shared_data, version):
    return yaml.safe_load((shared_data / f"mappings/{version}.yaml").read_text()), mapping_for(
        replace(A3, version=version)
    )


@pytest.mark.parametrize("version", DIFFERENCES)
def test_every_upstream_entry_is_ours_but_for_the_listed_differences(shared_data, version):
    theirs, ours = (mapping["operator_mappings"] for mapping in both(shared_data, version))
    differences = {
        op: {key: ours[op].get(key) for key in {*entry, *ours[op]} - {"origin"} if entry.get(key) != ours[op].get(key)}
        for op, entry in theirs.items()
    }
    assert {op: changed for op, changed in differences.items() if changed} == DIFFERENCES[version]


@pytest.mark.parametrize("version", DIFFERENCES)
def test_upstream_policies_are_kept(shared_data, version):
    theirs, ours = both(shared_data, version)
    for policy in {"latency_policy", "query_selection_policy", "interpolation_policy"} & theirs.keys():
        assert theirs[policy]["kernel_overrides"].items() <= ours[policy]["kernel_overrides"].items()


def test_the_oldest_stack_names_its_own_versions():
    # Theirs says 0.15.0, and points to hccl/v8.3.RC1, which does not exist.
    mapping = mapping_for(replace(A3, version=V13))
    header = [mapping[key] for key in ("version", "pytorch_version", "communication_data_ref")]
    assert header == ["0.13.0", "2.8.0", "../../hccl/v8.3/"]
