import pytest
import yaml
from made_up import A3, A3_CALIBRATED, case, record, timed

from opledger.storage.location import store_at


def override(text, stack=A3):
    directory = store_at("opledger-store").rules(stack)
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "overrides.yaml").write_text(text)


def test_overrides_survive_regeneration_and_outrank_evidence(opledger):
    override(
        "operator_mappings:\n"
        "  aten.mm.default: {kernel_type: MatMulCommon, notes: pinned}\n"
        "  aten.topk.default: null\n"
        "  mine.fused.default: {kernel_type: Fused}\n"
    )
    store = store_at("opledger-store")
    for tokens in (100, 200):
        product = case("MatMulV2", f"bf16[{tokens},64]; bf16[32,64]")
        record(store, A3, timed(product, 5, launched_kernels=("MatMulV3",)))
        assert opledger("publish").status == 0
        entries = yaml.safe_load((store.database / str(A3) / "op_mapping.yaml").read_text())["operator_mappings"]
        assert entries["aten.mm.default"] == {"kernel_type": "MatMulCommon", "notes": "pinned", "origin": "override"}
        assert entries["mine.fused.default"]["kernel_type"] == "Fused"
        assert "aten.topk.default" not in entries


def test_a_policy_is_merged_with_the_rules(opledger):
    override("interpolation_policy: {kernel_overrides: {RmsNorm: {max_interpolation_dim: 1}}}")
    policy = opledger("mapping", "--stack", A3, "--json").json["interpolation_policy"]
    assert {"RmsNorm", "MatMulV2"} <= policy["kernel_overrides"].keys()


def test_dispatch_overhead_can_be_switched_off(opledger):
    override("dispatch_overhead_us: {}", A3_CALIBRATED)
    mapping = opledger("mapping", "--stack", A3_CALIBRATED, "--json").json
    assert "dispatch_overhead_us" not in mapping
    assert mapping["communication_data_ref"] == "../../hccl/v8.5/"


@pytest.mark.parametrize("text", ["", "# nothing yet\n", "operator_mappings: {}\n"])
def test_an_empty_file_overrides_nothing(opledger, text):
    plain = opledger("mapping", "--stack", A3, "--json").json["operator_mappings"]
    override(text)
    assert opledger("mapping", "--stack", A3, "--json").json["operator_mappings"] == plain


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("aten.mm: {kernel_type: A}", "did you mean aten.mm.default?"),
        ("aten.tpok.default: null", "did you mean aten.topk.default?"),
        ("aten.mm.default: {kernel_type: A, alternate_kernel_type: [B]}", "did you mean alternate_kernel_types?"),
        ("aten.mm.default: {tc_input_count: 2}", "replaces the whole entry"),
        ("aten.mm.default: {kernel_type: ../A}", "cannot name a table"),
        ("aten.mm.default: {kernel_type: A, alternate_kernel_types: B}", "valid list"),
        ("aten.mm.default: {kernel_type: A, query_mode: elementwize}", "elementwise"),
        ("aten.mm.default: {kernel_type: A, query_mode: v4_fysical}", "did you mean v4_physical?"),
        ("aten.mm.default: {kernel_type: A, match_dtpye: true}", "did you mean match_dtype?"),
        ("aten.mm.default: {composite: true, decomposer_options: {kv_cache_querry: 1}}", "mean kv_cache_query?"),
        ("aten.mm.default: {zero_cost: 'no'}", "valid boolean"),
        ("aten.mm.default: {kernel_type: A, notes: 2026-01-01}", "put a date in quotes"),
        ("aten.mm.default: MatMulV3", "should be `key: value` lines"),
        ("aten.t.default: {zero_cost: true}", "already set on line 2"),
        ("aten.mm.default: {kernel_type: A]", "not valid YAML"),
    ],
)
def test_a_bad_entry_is_refused_with_its_line(opledger, entry, cause):
    override(f"operator_mappings:\n  aten.t.default: {{zero_cost: true}}\n  {entry}\n")
    result = opledger("mapping", "--stack", A3)
    assert (result.status, result.out) == (2, "")
    assert cause in result.err
    assert "overrides.yaml, line 3" in result.err


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("operator_mapping: {}", "did you mean operator_mappings?"),
        ("reader: newest", "'84fec85' or '04861ff'"),
        ("latency_policy: {kernel_override: {}}", "did you mean kernel_overrides?"),
        ("latency_policy: {kernel_overrides: {Add: {prefer_profiling_row: true}}}", "mean prefer_profiling_rows?"),
        ("dispatch_overhead_us: {all_reduce: {16: -1}}", "greater than or equal to 0"),
        ("latency_policy: {kernel_overrides: [Add]}", "should be `key: value` lines"),
    ],
)
def test_a_bad_file_publishes_nothing(opledger, text, cause):
    store = store_at("opledger-store")
    record(store, A3, timed(case("Add", "bf16[4]; bf16[4]"), 5))
    override(text)
    result = opledger("publish")
    assert (result.status, store.database.exists()) == (2, False)
    assert cause in result.err
