from dataclasses import replace

import pytest
import yaml
from made_up import A3, A3_CALIBRATED, CPU, case, record, timed

from opledger.core.stack import Stack
from opledger.storage.location import store_at

STACKS = [
    A3,
    A3_CALIBRATED,
    replace(A3, version="vllm0.13.0_torch2.8.0_cann8.3"),
    replace(A3, version="vllm0.23.0_torch2.12.0_cann9.1"),
    CPU,
    Stack.parse("NVIDIA_H100/pytorch/torch2.9.0_cuda12.8"),
]
QUANTISED = ("static_quant_linear", "static_quant_linear_int4", "fp8_linear", "mxfp4_linear")


@pytest.fixture(params=STACKS, ids=str)
def mapping(request, opledger):
    result = opledger("mapping", "--stack", request.param)
    assert result.status == 0
    return yaml.safe_load(result.out)


def test_a_fused_product_and_all_reduce_compares_all_its_inputs(mapping):
    entry = mapping["operator_mappings"]["tensor_cast.matmul_all_reduce.default"]
    assert entry["composite"] is True
    assert {"MatMulV2", "hcom_allReduce_"} <= set(entry["sub_kernels"])
    assert "tc_input_count" not in entry


def test_quantised_fused_products_compare_two_inputs(mapping):
    for linear in QUANTISED:
        entry = mapping["operator_mappings"][f"tensor_cast.{linear}_all_reduce.default"]
        assert (entry["composite"], entry["tc_input_count"]) == (True, 2)
        assert entry["sub_kernels"] == ["QuantBatchMatmulV3", "hcom_allReduce_"]


def test_latent_preprocessing_shares_the_cache_kernel_and_its_reference(mapping):
    entries, kernel = mapping["operator_mappings"], "KvRmsNormRopeCache"
    assert entries["tensor_cast.kv_rmsnorm_rope_cache.default"]["kernel_type"] == kernel
    assert entries["tensor_cast.mlapo.default"]["composite"] is True
    assert kernel in entries["tensor_cast.mlapo.default"]["sub_kernels"]
    reference = mapping["torch_npu_reference"][kernel]
    assert reference["microbench_api"] == "torch_npu.npu_kv_rmsnorm_rope_cache"
    assert {f"aclnn{kernel}", f"aclnn{kernel}V2"} <= set(reference["aclnn"])


def test_printing_a_mapping_creates_no_store(opledger, tmp_path):
    assert opledger("mapping", "--stack", A3, "--json").json["grid_shape"] == [48, 8, 2]
    assert not list(tmp_path.iterdir())


def test_other_devices_say_that_they_borrow_the_kernel_names(opledger):
    assert "The kernel names are Ascend's" in opledger("mapping", "--stack", CPU).out
    assert "Ascend's" not in opledger("mapping", "--stack", A3).out


@pytest.mark.parametrize(
    ("op", "entry", "fault"),
    [
        ("matmul_all_reduce", None, "is missing"),
        ("matmul_all_reduce", {"kernel_type": "MatMulV2"}, "composite"),
        ("matmul_all_reduce", {"composite": True, "sub_kernels": ["MatMulV2"]}, "hcom_allReduce_"),
        ("matmul_all_reduce", {"composite": True, "sub_kernels": ["Gemm", "hcom_allReduce_"]}, "a MatMul kernel"),
        (
            "matmul_all_reduce",
            {"composite": True, "sub_kernels": ["MatMulV2", "hcom_allReduce_"], "tc_input_count": 2},
            "must not set tc_input_count",
        ),
        (
            "fp8_linear_all_reduce",
            {"composite": True, "sub_kernels": ["QuantBatchMatmulV3", "hcom_allReduce_"]},
            "tc_input_count: 2",
        ),
        ("kv_rmsnorm_rope_cache", {"kernel_type": "RmsNorm"}, "KvRmsNormRopeCache"),
        ("mlapo", {"composite": True, "sub_kernels": ["MatMulV2"]}, "KvRmsNormRopeCache"),
    ],
)
def test_a_mapping_that_breaks_the_contract_is_never_published(opledger, op, entry, fault):
    store = store_at("opledger-store")
    record(store, A3, timed(case("Add", "bf16[4]; bf16[4]"), 5))
    assert opledger("publish").status == 0
    before = (store.database / str(A3) / "op_mapping.yaml").read_bytes()
    store.rules(A3).mkdir(parents=True)
    overrides = {"operator_mappings": {f"tensor_cast.{op}.default": entry}}
    (store.rules(A3) / "overrides.yaml").write_text(yaml.safe_dump(overrides))

    result = opledger("publish", "--json")
    assert (result.status, result.json["snapshot"]) == (1, None)
    assert any(fault in each["message"] for each in result.json["findings"] if each["check"] == "mapping-contract")
    assert (store.database / str(A3) / "op_mapping.yaml").read_bytes() == before
    assert opledger("mapping", "--stack", A3).status == 1
