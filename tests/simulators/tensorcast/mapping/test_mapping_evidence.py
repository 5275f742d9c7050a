from dataclasses import replace

import pytest
import yaml
from made_up import A3, A3_CALIBRATED, case, record, rows, timed

from opledger.core.case import Case
from opledger.core.collective import Collective
from opledger.core.tensors import parse_specs
from opledger.simulators.tensorcast.mapping.generate import mapping_for
from opledger.storage.location import store_at
from opledger.tasks.publishing.publish import publish

UNKNOWN = replace(A3, version="vllm0.21.0_torch2.11.0_cann9.0")


@pytest.fixture
def store(tmp_path):
    return store_at(tmp_path / "store")


def product(tokens, *launched, **fields):
    return timed(case("MatMulV2", f"bf16[{tokens},64]; bf16[32,64]"), tokens, launched_kernels=launched, **fields)


def entries(store, *measurements, stack=UNKNOWN):
    record(store, stack, *measurements)
    assert publish(store).snapshot
    return yaml.safe_load((store.database / str(stack) / "op_mapping.yaml").read_text())["operator_mappings"]


@pytest.mark.parametrize(
    ("version", "rules"),
    [
        ("vllm0.11.0_torch2.7.1_cann8.3", "vllm0.13"),
        ("vllm0.14.0_torch2.8.0_cann8.3", "vllm0.13"),
        ("vllm0.14.0_torch2.9.0_cann8.5", "vllm0.15"),
        ("vllm0.17.1_torch2.9.0_cann8.5", "vllm0.18"),
        ("vllm0.22.1_torch2.10.0_cann9.0", "vllm0.23"),
        ("vllm1.0.0_torch3.0.0_cann9.0", "vllm0.27"),
        ("torch2.8.0_cann8.3", "vllm0.13"),
        ("lab", "vllm0.27"),
    ],
)
def test_an_unknown_stack_starts_from_the_nearest_rules(version, rules):
    mapping = mapping_for(replace(A3, version=version))
    assert mapping["provenance"]["rules"][-1] == rules
    assert {entry["origin"] for entry in mapping["operator_mappings"].values()} == {"inherited"}
    assert "dispatch_overhead_us" not in mapping


def test_the_kernels_that_ran_come_first_by_frequency(store):
    mapped = entries(store, product(100, "MatMulV3"), product(200, "MatMulV3"), product(300, "MatMulV2"))
    assert mapped["aten.mm.default"] == {
        "kernel_type": "MatMulV3",
        "alternate_kernel_types": ["MatMulV2", "MatMulCommon"],
        "origin": "observed",
    }
    fused = mapped["tensor_cast.matmul_all_reduce.default"]
    assert fused["sub_kernels"] == ["MatMulV3", "MatMulV2", "MatMulCommon", "hcom_allReduce_"]
    assert mapped["tensor_cast.rms_norm.default"]["origin"] == "inherited"


def test_a_renamed_kernel_gets_the_entry_and_a_table(store):
    norm = timed(case("RmsNorm", "bf16[4,64]; bf16[64]"), 7, launched_kernels=("RmsNormV2", "Cast"))
    entry = entries(store, norm)["tensor_cast.rms_norm.default"]
    assert entry == {"kernel_type": "RmsNormV2", "alternate_kernel_types": ["RmsNorm"], "origin": "observed"}
    assert [row["Average Duration(us)"] for row in rows(store.database / str(UNKNOWN) / "RmsNormV2.csv")] == ["7"]


def test_a_renamed_kernel_cannot_break_the_contract(store):
    cache_write = Case.of("KvRmsNormRopeCache", parse_specs("bf16[4,1,1,576]; bf16[512]"))
    mapped = entries(store, timed(cache_write, 9, launched_kernels=("KvRmsNormRopeCacheV2",)))
    entry = mapped["tensor_cast.kv_rmsnorm_rope_cache.default"]
    assert (entry["kernel_type"], entry["alternate_kernel_types"]) == ("KvRmsNormRopeCache", ["KvRmsNormRopeCacheV2"])


@pytest.mark.parametrize(
    "measurement",
    [
        product(1, "Mul"),
        product(1, "../MatMulV9"),
        product(1, "MatMulV9", source="profile"),
        product(1, "MatMulV9", status="wrong", reason="differs"),
    ],
    ids=["another operator's kernel", "no file name", "not our call", "a failed call"],
)
def test_what_is_no_evidence_changes_nothing(store, measurement):
    entry = entries(store, measurement, product(2))["aten.mm.default"]
    assert (entry["kernel_type"], entry["origin"]) == ("MatMulV2", "inherited")


def test_kernels_without_data_and_work_that_counts_as_free_are_reported(store):
    record(store, A3_CALIBRATED, product(4))
    reported = {each.check: each.message.rpartition(": ")[2].split(", ") for each in publish(store).findings}
    assert "RmsNorm" in reported["no-data"]
    assert "MatMulV2" not in reported["no-data"]
    assert {"aten.topk.default", "aten.div.Tensor"} <= set(reported["zero-cost"])
    assert "aten.view.default" not in reported["zero-cost"]


def test_dispatch_overhead_is_added_only_in_the_tables_of_its_own_stack(store):
    record(store, A3, timed(Collective("all_reduce", "bf16", 1024, 16, 1).case, 20))
    record(store, A3_CALIBRATED, product(4))
    publish(store)

    def published(stack):
        directory = store.database / str(stack)
        shared = yaml.safe_load((directory / "op_mapping.yaml").read_text())["communication_data_ref"]
        return rows(directory / shared / "hcom_allReduce_.csv")[0]["Duration(us)"]

    assert (published(A3), published(A3_CALIBRATED)) == ("20.00", "27.70")
